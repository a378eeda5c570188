// All that a generated kernel includes.
#pragma once
#include "simd/aggregates.h"
#include "gemm/gemm.h"

using namespace fl;
