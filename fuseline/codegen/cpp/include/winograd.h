// The interface between a generated kernel and the driver in winograd.cpp, for 3 by 3 filters of stride 1:
//   result[y][x][target] = sum over i, j, source of image[y + i][x + j][source] * filter[target][source][i][j]
// The image includes its padding. The kernel computes its rows, and takes those of the result.
#pragma once
#include "team.h"

namespace fl::winograd {

constexpr i64 BLOCK = 16;  // targets; their number is rounded up to whole blocks
// Of Team::scratch: so much, and more for each step of 64 sources.
constexpr i64 SCRATCH_BYTES = 640 << 10, STEP_BYTES = 256 << 10;

// Part of one row. Its element is at [(x - pixels.begin) * pitch + channel - channels.begin].
struct Row {
  i64 number;  // counts through samples, groups and y
  Range pixels, channels;
};

// Distances in elements. `tap` leads from (i, j) to the next in row-major order. One of the last three is 1 or -1.
struct Filters {
  const void* first;
  i64 group, block, target, source, tap;
};

struct Convolution {
  i64 samples, groups, height, width, sources, targets;  // the result's size, and the channels in each group
  Filters filters;
  void (*image)(const i64* args, const Row& row, f32* to, i64 pitch);
  void (*epilogue)(const i64* args, const Team& team, const Row& row, const f32* sums, i64 pitch);
};

using Driver = void (*)(const Convolution& convolution, const i64* args, const Team& team);

}  // namespace fl::winograd
