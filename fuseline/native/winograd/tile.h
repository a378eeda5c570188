// What both Winograd drivers share: cutting an image into tiles, and the micro-kernel for each of the points.
#pragma once
#include "driver/policies.h"
#include "winograd/checks.h"
#include "winograd/winograd.h"

namespace fl::winograd {

// The sums that a micro-kernel keeps in registers: HEIGHT rows of a panel of targets.
constexpr int VECTORS = L == 4 && VECTOR_REGISTERS == 32 ? 4 : 2, PANEL = VECTORS * L;
constexpr int HEIGHT = VECTOR_REGISTERS * 3 / 4 / VECTORS;
constexpr int DEPTH = FL_DEPTH, MOST_TILES = 28;  // sources and tiles in one step
constexpr int STRIP = 3;  // neighbouring tiles, whose rows the kernel handles together

// The matrices at one point. The odd line spreads the points over the sets of the cache.
struct Images { f32 at[MOST_TILES][DEPTH]; char odd[CACHE_LINE]; };
template <int ROWS> struct Panel { V at[ROWS][VECTORS]; char odd[CACHE_LINE]; };

using PatchRow = f32[STRIP * TILE + TAPS - 1][DEPTH];
using Patch = PatchRow[SIDE];

// A dilated convolution is a plain one of each lattice: the pixels that lie whole dilations from (top, left).
struct Lattice { i64 sample, top, left, height, width; };
struct Strip : Lattice {
  i64 y, x, tiles;
  FL_INLINE Strip tile(i64 t) const { return {*this, y, x + t * TILE, 1}; }
};

// All lattices have as many tiles as the largest.
FL_INLINE i64 tiles_down(const Shape& shape) { return ceil_div(shape.height, TILE * shape.down); }
FL_INLINE i64 tiles_across(const Shape& shape) { return ceil_div(shape.width, TILE * shape.across); }
FL_INLINE i64 count_tiles(const Shape& shape) {
  return shape.samples * shape.down * shape.across * tiles_down(shape) * tiles_across(shape);
}

// Spare rows and lanes are computed too. What other kernels left there may be denormal, which is slow.
template <class Spare> FL_INLINE void clear(Spare& spare) { __builtin_memset(&spare, 0, sizeof spare); }

// One group of a convolution, as one thread sees it.
struct Tiling {
  const Shape& shape;
  const i64* args;
  const Team& team;
  const i64 group;
  Patch& patch;

  FL_INLINE i64 row_number(const Strip& strip, i64 i, i64 margin = 0) const {
    const i64 first = (strip.sample * shape.groups + group) * (shape.height + margin * shape.down);
    return (first + strip.top + (strip.y + i) * shape.down) * shape.across + strip.left;
  }

  // How many rows and columns of a strip's results exist.
  FL_INLINE i64 height_of(const Strip& strip) const { return lesser(TILE, strip.height - strip.y); }
  FL_INLINE i64 width_of(const Strip& strip) const {
    return lesser(strip.tiles * TILE, strip.width - strip.x);
  }

  FL_INLINE Lattice lattice(i64 number) const {
    if (shape.down * shape.across == 1) return {number, 0, 0, shape.height, shape.width};
    const i64 left = number % shape.across, top = number / shape.across % shape.down;
    const i64 height = ceil_div(shape.height - top, shape.down);
    return {number / shape.across / shape.down, top, left, height, ceil_div(shape.width - left, shape.across)};
  }

  // Calls visit(strip, how many of the tiles come before it).
  template <class Visit> FL_INLINE void for_each_strip(Range tiles, Visit visit) const {
    const i64 across = tiles_across(shape), down = tiles_down(shape);
    for (i64 tile = tiles.begin; tile < tiles.end;) {
      const i64 column = tile % across, row = tile / across;
      const i64 count = lesser(STRIP, lesser(across - column, tiles.end - tile));
      visit(Strip{lattice(row / down), row % down * TILE, column * TILE, count}, tile - tiles.begin);
      tile += count;
    }
  }

  // Fills the patch from an operand that is larger than the result by a margin. What overhangs it is zero.
  void read_patch(Callback<f32> fill, i64 margin, const Strip& strip, Range channels) const {
    const i64 length = strip.tiles * TILE + margin;
    const Range pixels = block_at(strip.x, length, strip.width + margin);
    for (i64 i = 0; i < TILE + margin; ++i) {
      const bool exists = strip.y + i < strip.height + margin;
      if (exists) fill(args, team, {row_number(strip, i, margin), pixels, channels}, patch[i][0], DEPTH);
      for (i64 x = exists ? size(pixels) : 0; x < length; ++x)
        FL_UNROLL for (int k = 0; k < DEPTH; k += L) write(&patch[i][x][k], V{});
    }
  }

  void transform_images(Callback<f32> image, const Strip& strip, Range sources, Images* images,
                        i64 first) const {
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
template <int DOWN, int ALONG, int ROWS>
void multiply(const f32* factors, const V (*panel)[VECTORS], V (*sums)[VECTORS], i64 depth, bool adds) {
  StridedRows<f32, DOWN, Fixed<ALONG>> rows(factors);
  FloatPanel<f32, f32, Fixed<PANEL>, false> lanes((const f32*)panel);
  multiply_tile<ROWS, VECTORS>(depth, rows, lanes, nullptr, [&](auto& products) FL_LAMBDA {
    store_sums(products, (f32*)sums, Fixed<PANEL>{}, adds);
  });
}

// The lowest kernel with at least so many rows. Heights are even.
template <int DOWN, int ALONG, int ROWS = HEIGHT> FL_INLINE auto kernel_for(i64 rows) {
  if constexpr (ROWS > 2)
    if (rows <= ROWS - 2) return kernel_for<DOWN, ALONG, ROWS - 2>(rows);
  return multiply<DOWN, ALONG, ROWS>;
}

}  // namespace fl::winograd
