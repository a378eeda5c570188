// Takes filters of the type FL_ELEMENT from where they lie, and transforms them on their way to the FMAs.
#pragma once
#include "simd/memory.h"
#include "winograd/tile.h"

namespace fl::winograd {

using T = FL_ELEMENT;

// Where an FMA can broadcast from memory, so many tiles are multiplied as each vector of filters is
// transformed. Elsewhere the SPAN is a whole panel, whose vectors share their cache lines.
constexpr int LEADING = VECTOR_BYTES == 64 ? 4 : 0, SPAN = LEADING ? 1 : VECTORS;

// Moves from[lane * stride + i] to to[i * pitch + lane].
inline void transpose_filters(const T* from, i64 stride, i64 count, f32* to, i64 pitch) {
  vectors<L>(0, count, [&](i64 at, auto live) FL_LAMBDA {
    V rows[L];
    FL_UNROLL for (int lane = 0; lane < L; ++lane) rows[lane] = load<L>(from + lane * stride + at * L, live);
    transpose(rows);
    FL_UNROLL for (int i = 0; i < L; ++i)
      if (same<decltype(live), All> || at * L + i < count) write(to + (at * L + i) * pitch, rows[i]);
  });
}

// A vector of targets at [(source * AREA + tap) * BLOCK]: where it lies so, or else in `to`.
inline const f32* packed(const Filters& layout, const T* from, i64 depth, f32* to) {
  const i64 step = layout.tap, lowest = step < 0 ? AREA - 1 : 0;
  if (layout.target == 1) {
    if (same<T, f32> && step == BLOCK && layout.source == AREA * BLOCK) return (const f32*)from;
    for (i64 k = 0; k < depth; ++k)
      for (i64 tap = 0; tap < AREA; ++tap)
        write(to + (k * AREA + tap) * BLOCK, load<L>(from + k * layout.source + tap * step));
  } else if (step == 1 && layout.source == AREA) {
    transpose_filters(from, layout.target, depth * AREA, to, BLOCK);
  } else if (step == 1 || step == -1) {
    for (i64 k = 0; k < depth; ++k, from += layout.source)
      transpose_filters(from - lowest, layout.target, AREA, to + (k * AREA + lowest) * BLOCK, step * BLOCK);
  } else {
    for (i64 tap = 0; tap < AREA; ++tap)
      transpose_filters(from + tap * step, layout.target, depth, to + tap * BLOCK, AREA * BLOCK);
  }
  return to;
}

// The lanes of packed filters with no more nonzero weights than one source has, such as an identity's.
FL_INLINE Mask<L> nearly_empty(const f32* filters, i64 depth) {
  Mask<L> nonzero{};
  for (i64 k = 0; k < depth && any(nonzero <= AREA); ++k)
    FL_UNROLL for (int tap = 0; tap < AREA; ++tap)
      nonzero -= read<L>(filters + (k * AREA + tap) * BLOCK) != 0;
  return nonzero <= AREA;
}

// Walks over the filters that are needed next, at an even pace: a burst of misses would starve the FMAs.
struct Lookahead {
  const char *at, *end;
  i64 runs, run_bytes, stride, pace;

  // Aims at so many targets and sources, to be done a little before so many calls of `advance`.
  static Lookahead over(const Filters& layout, const T* first, i64 targets, i64 sources, i64 calls) {
    const i64 blocks = ceil_div(targets, BLOCK);
    i64 runs = targets, step = layout.target, length = sources * layout.source;
    if (layout.source > layout.block) runs = sources, step = layout.source, length = blocks * layout.block;
    else if (layout.target == 1) runs = blocks, step = layout.block;
    const i64 bytes = length * sizeof(T) + CACHE_LINE / 2;
    const i64 pace = lesser(runs * bytes * 9 / 16 / calls + 1, CACHE_LINE);
    return {(const char*)first, (const char*)first + bytes, runs, bytes, step * i64(sizeof(T)), pace};
  }

  FL_INLINE void advance() {
    FL_UNROLL for (int i = 0; i < 2; ++i, at += pace) __builtin_prefetch(at, 0, 2);
    if (__builtin_expect(at < end, 1)) return;
    if (--runs > 0) at = (end += stride) - run_bytes;
    else at = end - 1, pace = 0;
  }
};

// One row of points of packed filters, as the polynomial near + point * (middle + point * far).
// At the points 0 and infinity that is just `near`.
struct FilterRow {
  const f32 *near, *middle, *far;
  f32 point;
  i64 depth;
};

// The six points of a row, from one tile and one vector of targets on.
struct Products {
  const Images* images;
  Panel<DEPTH>* panels;
  Panel<MOST_TILES>* sums;
  i64 tile, vector;
  bool adds;
};

// Transforms the filters and multiplies the leading tiles. If it KEEPS them, those FMAs hide the stores.
template <bool IS_NEAR, bool KEEPS> void lead(FilterRow row, Products to, Lookahead& next) {
  V sum[SIDE][LEADING + 1], g[TAPS], u[SIDE];
  FL_UNROLL for (int j = 0; j < SIDE; ++j) FL_UNROLL for (int t = 0; t < LEADING; ++t) sum[j][t] = V{};
  const Images* images = (const Images*)to.images->at[to.tile];
  Lookahead ahead = next;
  for (i64 k = 0; k < row.depth; ++k) {
    ahead.advance();
    FL_UNROLL for (int v = 0; v < SPAN; ++v) {
      FL_UNROLL for (int j = 0; j < TAPS; ++j) {
        const i64 at = (k * AREA + j) * BLOCK + v * L;
        g[j] = read<L>(row.near + at);
        if (IS_NEAR) continue;
        const V rest = scaled_plus(row.point, read<L>(row.far + at), read<L>(row.middle + at));
        g[j] = scaled_plus(row.point, rest, g[j]);
      }
      transform_filter(g, u);
      FL_UNROLL for (int j = 0; j < SIDE; ++j) {
        if (KEEPS) to.panels[j].at[k][to.vector + v] = u[j];
        FL_UNROLL for (int t = 0; t < LEADING; ++t)
          sum[j][t] = scaled_plus(images[j].at[t][k], u[j], sum[j][t]);
      }
    }
  }
  next = ahead;
  FL_UNROLL for (int j = 0; j < SIDE; ++j) FL_UNROLL for (int t = 0; t < LEADING; ++t) {
    V& total = to.sums[j].at[to.tile + t][to.vector];
    total = to.adds ? total + sum[j][t] : sum[j][t];
  }
}

}  // namespace fl::winograd
