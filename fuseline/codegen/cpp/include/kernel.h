// All that a generated kernel includes.
#pragma once
#include "aggregates.h"
#include "gemm.h"

using namespace fl;
