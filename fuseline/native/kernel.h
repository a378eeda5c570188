// What every generated kernel includes. One that calls a driver also includes the header of its problem.
#pragma once
#include "simd/aggregates.h"
#include "simd/stretches.h"

using namespace fl;

// A table's row is read once. AMD's cores gather a tenth faster if they are told so.
FL_INLINE void prefetch_looked_up(const void* line) {
#if defined(FL_AMD)
  __builtin_prefetch(line, 0, 0);
#else
  __builtin_prefetch(line);
#endif
}
