// What both Winograd drivers share: cutting an image into tiles, and the micro-kernel for each of their points.
#pragma once
#include "winograd.h"
#include "winograd_transforms.h"

namespace fl::winograd {

#ifndef P_DEPTH
#define P_DEPTH 64
#endif
#ifndef P_TILES
#define P_TILES 28
#endif
#ifndef P_VECTORS
#define P_VECTORS (VECTOR_REGISTERS / 8)
#endif
#ifndef P_HEIGHT
#define P_HEIGHT 6
#endif
#ifndef P_STRIP
#define P_STRIP 3
#endif
constexpr int CACHE_LINE = 64;
constexpr int HEIGHT = P_HEIGHT, VECTORS = P_VECTORS, PANEL = VECTORS * L;  // the sums in registers
constexpr int DEPTH = P_DEPTH, MOST_TILES = P_TILES;  // sources and tiles in one step
constexpr int STRIP = P_STRIP;  // neighbouring tiles, whose rows the kernel handles together

// The matrices at one point. The odd line spreads the points over the sets of the cache.
// The last rows are spare: a micro-kernel may overhang.
constexpr int TILE_ROWS = MOST_TILES + 2;
struct Images { f32 at[TILE_ROWS][DEPTH]; char odd[CACHE_LINE]; };
template <int ROWS> struct Panel { V at[ROWS][VECTORS]; char odd[CACHE_LINE]; };

using Patch = f32[SIDE][STRIP * TILE + TAPS - 1][DEPTH];
struct Strip { i64 sample, y, x, tiles; };

FL_INLINE i64 size(Range range) { return range.end - range.begin; }
FL_INLINE Range block_at(i64 begin, i64 block, i64 end) { return {begin, lesser(begin + block, end)}; }
FL_INLINE Range part(i64 count, i64 at, i64 parts) { return {count * at / parts, count * (at + 1) / parts}; }
FL_INLINE i64 count_tiles(const Shape& shape) {
  return shape.samples * ceil_div(shape.height, TILE) * ceil_div(shape.width, TILE);
}
FL_INLINE auto is_not_finite(V x) { return x - x != 0; }

// One group of a convolution, as one thread sees it.
struct Tiling {
  const Shape& shape;
  const i64* args;
  const Team& team;
  const i64 group;
  Patch& patch;

  // Calls visit(strip, how many of the tiles come before it).
  template <class Visit> FL_INLINE void each_strip(Range tiles, Visit visit) const {
    const i64 across = ceil_div(shape.width, TILE), down = ceil_div(shape.height, TILE);
    for (i64 tile = tiles.begin; tile < tiles.end;) {
      const i64 column = tile % across, row = tile / across;
      const i64 count = lesser(STRIP, lesser(across - column, tiles.end - tile));
      visit(Strip{row / down, row % down * TILE, column * TILE, count}, tile - tiles.begin);
      tile += count;
    }
  }

  // Fills the patch from an operand that is larger than the result by a margin. What overhangs it is zero.
  void read_patch(Fill fill, i64 margin, const Strip& strip, Range channels) const {
    const i64 height = shape.height + margin, length = strip.tiles * TILE + margin;
    const Range pixels = block_at(strip.x, length, shape.width + margin);
    for (i64 i = 0; i < TILE + margin; ++i) {
      const i64 y = strip.y + i, number = (strip.sample * shape.groups + group) * height + y;
      if (y < height) fill(args, team, {number, pixels, channels}, patch[i][0], DEPTH);
      for (i64 x = y < height ? size(pixels) : 0; x < length; ++x)
        FL_UNROLL for (int k = 0; k < DEPTH; k += L) write(&patch[i][x][k], V{});
    }
  }

  void transform_images(Fill image, const Strip& strip, Range sources, Images* images, i64 first) const {
    read_patch(image, TAPS - 1, strip, sources);
    const Patch& from = patch;
    for (i64 t = 0, tiles = strip.tiles; t < tiles; ++t)
      for (i64 k = 0; k < size(sources); k += L)
        both_ways<SIDE, SIDE, transform_image>(
            [&](int i, int j) FL_LAMBDA { return read<L>(&from[i][t * TILE + j][k]); },
            [&](int i, int j, V v) FL_LAMBDA { write(&images[i * SIDE + j].at[first + t][k], v); });
  }
};

// sums[row] becomes, or grows by, the sum over k of factors[row * DOWN + k * ALONG] * panel[k].
template <int DOWN, int ALONG, int ROWS, int WIDTH>
void multiply(const f32* factors, const V (*panel)[VECTORS], V (*sums)[VECTORS], i64 depth, bool accumulates) {
  V sum[ROWS][WIDTH];
  FL_UNROLL for (int row = 0; row < ROWS; ++row) FL_UNROLL for (int v = 0; v < WIDTH; ++v) sum[row][v] = V{};
  for (i64 k = 0; k < depth; ++k)
    FL_UNROLL for (int row = 0; row < ROWS; ++row) FL_UNROLL for (int v = 0; v < WIDTH; ++v)
      sum[row][v] = scaled_plus(factors[row * DOWN + k * ALONG], panel[k][v], sum[row][v]);
  FL_UNROLL for (int row = 0; row < ROWS; ++row) FL_UNROLL for (int v = 0; v < WIDTH; ++v)
    sums[row][v] = accumulates ? sums[row][v] + sum[row][v] : sum[row][v];
}

// The smallest kernel for so many rows and vectors. Only those of the full width come in every height.
template <int DOWN, int ALONG, int ROWS = HEIGHT, int WIDTH = VECTORS>
FL_INLINE auto kernel_for(i64 rows, i64 vectors) {
  if constexpr (ROWS == HEIGHT && WIDTH * L > BLOCK)
    if (vectors <= WIDTH - BLOCK / L) return kernel_for<DOWN, ALONG, ROWS, WIDTH - BLOCK / L>(rows, vectors);
  if constexpr (WIDTH == VECTORS && ROWS > 2)
    if (rows < ROWS) return kernel_for<DOWN, ALONG, ROWS - 1, WIDTH>(rows, vectors);
  return multiply<DOWN, ALONG, ROWS, WIDTH>;
}

}  // namespace fl::winograd
