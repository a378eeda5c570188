// The problems that a generated kernel gives to the Winograd drivers, for 3 by 3 or 2 by 2 filters of stride 1:
//   result[y][x][target] = sum of image[y + down * i][x + across * j][source] * filter[target][source][i][j]
// The image includes its padding. The kernel computes the operands, and takes the result, row by row.
// So each block is one of (x / across, channel), and its batch counts through samples, groups, y and x % across.
#pragma once
#include "driver/driver.h"

namespace fl::winograd {

constexpr i64 BLOCK = WINOGRAD_BLOCK;  // targets; filters come in whole blocks

// The size of the result, the channels in each group, and the dilations. A `Gradient` has none.
struct Shape { i64 samples, groups, height, width, sources, targets, down, across; };

// Distances in elements, of which one of the last three is a unit. Taps count in row-major order.
struct Filters {
  const void* first;
  i64 group, block, target, source, tap;
};

// For winograd/winograd.cpp.
struct Convolution {
  Shape shape;
  Callback<f32> image, epilogue;
  Filters filters;
};

// For winograd/gradient.cpp: the filters' gradient, from the result's. The epilogue gets a block of
// (source and tap, target) for each group; or if `by_tap`, one of (source, target) for each group and tap.
struct Gradient {
  Shape shape;
  Callback<f32> image, epilogue, gradient;
  bool by_tap;
};

}  // namespace fl::winograd
