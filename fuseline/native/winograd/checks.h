// The measures by which both Winograd drivers find the results that they must compute again, directly.
//
// The transforms mix all terms of a tile, and those that are not a result's own cancel only up to rounding.
// So a result's error is about 1e-7 of the largest sum at any point, however small its own terms are.
#pragma once
#include "winograd/transforms.h"

namespace fl::winograd {

// A result is accurate if the magnitudes of its own terms add up to this share of the largest sum.
constexpr f32 ENOUGH = 0x1p-6f;

FL_INLINE auto is_not_finite(V x) { return x - x != 0; }
FL_INLINE V magnitude(V x) { return bit_cast<V>(bit_cast<Mask<L>>(x) & 0x7fffffff); }

// The larger or the smaller of a magnitude and that of x. Their bits are in the same order, with NaN on top.
FL_INLINE V larger(V known, V x) {
  const Mask<L> a = bit_cast<Mask<L>>(known), b = bit_cast<Mask<L>>(magnitude(x));
  return bit_cast<V>(a > b ? a : b);
}
FL_INLINE V smaller(V known, V x) {
  const Mask<L> a = bit_cast<Mask<L>>(known), b = bit_cast<Mask<L>>(magnitude(x));
  return bit_cast<V>(a < b ? a : b);
}

FL_INLINE Mask<L> first_lanes(i64 count) { return iota<i32, L>() < i32(count); }

// Gives every lane the largest of all.
template <int DISTANCE = 1> FL_INLINE V largest_lane(V x) {
  if constexpr (DISTANCE >= L) return x;
  else return largest_lane<2 * DISTANCE>(larger(x, shuffle<Partner<DISTANCE>>(x, x)));
}

// The largest magnitude of value_at(point). The points -A and -B are left out: they are like A and B.
template <class Get> FL_INLINE V largest_point(Get value_at) {
  constexpr int KEPT[] = {0, 1, 3, 5};
  V peak{};
  FL_UNROLL for (int i : KEPT) FL_UNROLL for (int j : KEPT)
    if (i < SIDE && j < SIDE) peak = larger(peak, value_at(i * SIDE + j));
  return peak;
}

// The largest magnitudes in a tile of the image: on its rim, and in each quarter of the rest.
// The window of every result holds a whole quarter. For two taps, that is a single pixel.
struct TilePeaks {
  static constexpr f32 WIDEST_RANGE = 32;  // trained networks seldom exceed it
  V rim[2], quarters[2][2];

  template <class Get> FL_INLINE void take(Get pixel_at) {
    FL_UNROLL for (int i = 0; i < SIDE; ++i) FL_UNROLL for (int j = 0; j < SIDE; ++j) {
      constexpr int RIM_PERIOD = TAPS == 3 ? SIDE - 1 : 2;
      const bool is_rim = i % RIM_PERIOD == 0 || j % RIM_PERIOD == 0;
      V& peak = is_rim ? rim[(i + j) % 2] : quarters[i / 3][j / 3];
      peak = larger(peak, pixel_at(i, j));
    }
  }

  // Whether a result in the first rows and columns may have a window far below the rest of the tile.
  FL_INLINE bool is_uneven(i64 rows, i64 columns) const {
    V peak = larger(rim[0], rim[1]);
    FL_UNROLL for (int at = 0; at < 4; ++at) peak = larger(peak, quarters[at / 2][at % 2]);
    const V least = largest_lane(peak) * (1 / WIDEST_RANGE);
    FL_UNROLL for (int i = 0; i < 2; ++i) FL_UNROLL for (int j = 0; j < 2; ++j)
      if (2 * i < rows && 2 * j < columns && !any(quarters[i][j] >= least)) return true;
    return false;
  }
};

// For each channel, statistics of the exponents of its tiles' magnitudes, apart from tiles that are all zero.
struct Spread {
  static constexpr f32 FEWEST_TILES = 8, WIDEST_DEVIATION = 3.5;
  V peak, count, total, squares;

  static FL_INLINE V exponent(V x) { return convert<f32>((bit_cast<Mask<L>>(x) >> 23) - 127); }

  // The four corners of a transformed image hold all its pixels, as the point (A, A) does of a gradient.
  template <class Get> FL_INLINE void take(Get value_at) {
    constexpr int KEPT[] = {0, SIDE - 1, POINTS - SIDE, POINTS - 1, SIDE + 1};
    V x{};
    FL_UNROLL for (int point : KEPT) x = larger(x, value_at(point));
    const V own = x > 0 ? exponent(x) : V{};
    peak = larger(peak, x), count += x > 0 ? splat<L>(1.f) : V{};
    total += own, squares = fma(own, own, squares);
  }

  // The channels in which one tile far outweighs all the typical ones, or whole regions differ in scale.
  FL_INLINE Mask<L> is_uneven() const {
    const V mean = total / count, variance = squares / count - mean * mean;
    const Mask<L> has_outlier = exponent(peak) - mean > exponent(count * 8);
    return has_outlier | ((count >= FEWEST_TILES) & (variance > WIDEST_DEVIATION * WIDEST_DEVIATION));
  }

  // The channels that leave tiles empty which a neighbour fills, as behind a ReLU and unlike behind a mask.
  FL_INLINE Mask<L> is_sparse(i64 tiles, Mask<L> exists) const {
    const V most = largest_lane(exists ? count : V{});
    return (count < most) & (2 * most > f32(tiles));
  }
};

}  // namespace fl::winograd
