// The interface between a generated kernel and the Winograd drivers, for 3 by 3 filters of stride 1:
//   result[y][x][target] = sum of image[y + i][x + j][source] * filter[target][source][i][j]
// The image includes its padding. The kernel computes the operands, and takes the result, row by row.
#pragma once
#include "runner/team.h"

namespace fl::winograd {

constexpr i64 BLOCK = WINOGRAD_BLOCK;  // targets; filters come in whole blocks

// The size of the result, and the channels in each group.
struct Shape { i64 samples, groups, height, width, sources, targets; };

// Part of one row. Its element is at [(x - pixels.begin) * pitch + channel - channels.begin].
struct Row {
  i64 number;  // counts through samples, groups and y
  Range pixels, channels;
};
using Fill = void (*)(const i64* args, const Team& team, const Row& row, f32* to, i64 pitch);
using Epilogue = void (*)(const i64* args, const Team& team, const Row& row, const f32* sums, i64 pitch);

// Distances in elements, of which one of the last three is a unit. Taps count in row-major order.
struct Filters {
  const void* first;
  i64 group, block, target, source, tap;
};

// For winograd/winograd.cpp.
struct Convolution : Shape {
  Fill image;
  Epilogue epilogue;
  Filters filters;
};

// For winograd/gradient.cpp: the filters' gradient, from the result's. The epilogue gets a row for each
// group, with (source, tap) as its pixels; or if `by_tap`, for each group and tap, with the sources.
struct Gradient : Shape {
  Fill image;
  Epilogue epilogue;
  Fill gradient;
  bool by_tap;
};

template <class Problem> using Driver = void (*)(const Problem& problem, const i64* args, const Team& team);

}  // namespace fl::winograd
