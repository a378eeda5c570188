// What every generated kernel includes. One that calls a driver also includes the header of its problem.
#pragma once
#include "simd/aggregates.h"
#include "simd/stretches.h"

using namespace fl;
