// The micro-kernels of the Winograd driver. At each of the 36 points, tiles by sources meet sources by targets.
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
#ifndef P_LEAD
#define P_LEAD (VECTOR_REGISTERS == 32 ? 4 : 0)
#endif
constexpr int CACHE_LINE = 64, LINE = CACHE_LINE / sizeof(f32);
constexpr int HEIGHT = P_HEIGHT, VECTORS = P_VECTORS, PANEL = VECTORS * L;  // tiles by targets, in registers
constexpr int LEADING = P_LEAD;  // tiles that are multiplied while the filters are transformed
constexpr int DEPTH = P_DEPTH, MOST_TILES = P_TILES;  // sources and tiles in one step

// The odd line spreads the points over the sets of the cache.
struct Images { f32 at[MOST_TILES][DEPTH], odd[LINE]; };
struct Sums { V at[MOST_TILES][VECTORS]; f32 odd[LINE]; };
struct Panel { V at[DEPTH][VECTORS]; f32 odd[LINE]; };

// Walks over the filters that are needed next, at an even pace: a burst of misses would starve the FMAs.
struct Lookahead {
  const char *at, *end;
  i64 runs, run_bytes, stride, pace;

  FL_INLINE void advance() {
    __builtin_prefetch(at, 0, 2), __builtin_prefetch(at + pace, 0, 2);
    if (__builtin_expect((at += 2 * pace) < end, 1)) return;
    if (--runs > 0) at = (end += stride) - run_bytes;
    else at = end - 1, pace = 0;
  }
};

// One row of points of one vector of filters, as the polynomial near + point * (middle + point * far).
struct FilterRow {
  const f32 *near, *middle, *far;  // each by source and tap, in whole blocks
  f32 point;
  i64 depth;
  bool accumulates;
};

// Transforms the filters, and uses them at once for the leading tiles, whose FMAs hide the stores. A map that
// has no more tiles never stores them. At the points 0 and infinity the polynomial is just `near`.
template <bool IS_NEAR, bool KEEPS>
void lead(const FilterRow& row, const Images* images, Panel* panels, Sums* sums, int vector, Lookahead& next) {
  V sum[SIDE][LEADING + 1], g[TAPS], u[SIDE];
  FL_UNROLL for (int j = 0; j < SIDE; ++j) FL_UNROLL for (int t = 0; t < LEADING; ++t) sum[j][t] = V{};
  const auto [near, middle, far, point, depth, accumulates] = row;
  Lookahead ahead = next;
  for (i64 k = 0; k < depth; ++k) {
    ahead.advance();
    FL_UNROLL for (int j = 0; j < TAPS; ++j) {
      const i64 at = (k * TAPS * TAPS + j) * BLOCK;
      g[j] = read<L>(near + at);
      if (!IS_NEAR) g[j] = scaled_plus(point, scaled_plus(point, read<L>(far + at), read<L>(middle + at)), g[j]);
    }
    transform_filter(g, u);
    FL_UNROLL for (int j = 0; j < SIDE; ++j) {
      if (KEEPS) panels[j].at[k][vector] = u[j];
      FL_UNROLL for (int t = 0; t < LEADING; ++t) sum[j][t] = scaled_plus(images[j].at[t][k], u[j], sum[j][t]);
    }
  }
  next = ahead;
  FL_UNROLL for (int j = 0; j < SIDE; ++j) FL_UNROLL for (int t = 0; t < LEADING; ++t)
    sums[j].at[t][vector] = accumulates ? sums[j].at[t][vector] + sum[j][t] : sum[j][t];
}

template <int TILES, int WIDTH>
void multiply(const f32 (*images)[DEPTH], const Panel& panel, V (*sums)[VECTORS], i64 depth, bool accumulates) {
  V sum[TILES][WIDTH];
  FL_UNROLL for (int t = 0; t < TILES; ++t) FL_UNROLL for (int v = 0; v < WIDTH; ++v) sum[t][v] = V{};
  for (i64 k = 0; k < depth; ++k)
    FL_UNROLL for (int t = 0; t < TILES; ++t) FL_UNROLL for (int v = 0; v < WIDTH; ++v)
      sum[t][v] = scaled_plus(images[t][k], panel.at[k][v], sum[t][v]);
  FL_UNROLL for (int t = 0; t < TILES; ++t) FL_UNROLL for (int v = 0; v < WIDTH; ++v)
    sums[t][v] = accumulates ? sums[t][v] + sum[t][v] : sum[t][v];
}

// The smallest kernel for so many tiles and vectors.
template <int TILES = HEIGHT, int WIDTH = VECTORS> FL_INLINE auto kernel_for(i64 tiles, i64 vectors) {
  if constexpr (TILES > 2)
    if (tiles < TILES) return kernel_for<TILES - 1, WIDTH>(tiles, vectors);
  if constexpr (WIDTH * L > BLOCK)
    if (vectors < WIDTH) return kernel_for<TILES, WIDTH - BLOCK / L>(tiles, vectors);
  return multiply<TILES, WIDTH>;
}

}  // namespace fl::winograd
