// Reads filters where they lie, and transforms them on their way to the micro-kernels.
#pragma once
#include "memory.h"
#include "winograd_tile.h"

namespace fl::winograd {

using T = FL_ELEMENT;
#ifndef P_LEAD
#define P_LEAD (VECTOR_REGISTERS == 32 ? 4 : 0)
#endif
constexpr int LEADING = P_LEAD;  // tiles that are multiplied while the filters are transformed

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
void lead(const FilterRow& row, const Images* images, Panel<DEPTH>* panels, Panel<TILE_ROWS>* sums, int vector, Lookahead& next) {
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

}  // namespace fl::winograd
