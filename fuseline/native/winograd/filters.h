// Takes filters of the type FL_ELEMENT from where they lie, and transforms them on their way to the FMAs.
#pragma once
#include "driver/transpose.h"
#include "winograd/tile.h"

namespace fl::winograd {

using T = FL_ELEMENT;

// Where an FMA can broadcast from memory, so many tiles are multiplied as each vector of filters is
// transformed. Elsewhere the SPAN is a whole panel, whose vectors share their cache lines.
constexpr int LEADING = VECTOR_BYTES == 64 ? 4 : 0, SPAN = LEADING ? 1 : VECTORS;

// Moves from[lane * stride + i] to to[i * pitch + lane].
inline void transpose_lanes(const T* from, i64 stride, i64 count, f32* to, i64 pitch) {
  transpose_block<Ragged::COLUMNS>(from, stride, L, count, to, pitch);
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
    transpose_lanes(from, layout.target, depth * AREA, to, BLOCK);
  } else if (step == 1 || step == -1) {
    for (i64 k = 0; k < depth; ++k, from += layout.source)
      transpose_lanes(from - lowest, layout.target, AREA, to + (k * AREA + lowest) * BLOCK, step * BLOCK);
  } else {
    for (i64 tap = 0; tap < AREA; ++tap)
      transpose_lanes(from + tap * step, layout.target, depth, to + tap * BLOCK, AREA * BLOCK);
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

// The memory of the filters for so many targets and sources, from `first` on.
inline Region region_of(const Filters& layout, const T* first, i64 targets, i64 sources) {
  const i64 blocks = ceil_div(targets, BLOCK);
  i64 runs = targets, step = layout.target, length = sources * layout.source;
  if (layout.source > layout.block) runs = sources, step = layout.source, length = blocks * layout.block;
  else if (layout.target == 1) runs = blocks, step = layout.block;
  return {(const char*)first, runs, length * i64(sizeof(T)), step * i64(sizeof(T))};
}

constexpr int PREFETCHES = 2;  // for each source that `lead` takes

// One row of points of packed filters, as the polynomial near + point * (middle + point * far).
// At the points 0 and infinity that is just `near`. With two taps it is scale * near + point * middle.
struct FilterRow {
  const f32 *near, *middle, *far;
  f32 point, scale;
  i64 depth;
};

// The points of a row, from one tile and one vector of targets on.
struct Products {
  const Images* images;
  Panel<DEPTH>* panels;
  Panel<MOST_TILES>* sums;
  i64 tile, vector;
  bool adds;
};

// Transforms the filters and multiplies the leading tiles. If it KEEPS them, those FMAs hide the stores.
template <bool IS_NEAR, bool KEEPS> void lead(FilterRow row, Products to, Prefetcher& prefetcher) {
  V sum[SIDE][LEADING + 1], g[TAPS], u[SIDE];
  FL_UNROLL for (int j = 0; j < SIDE; ++j) FL_UNROLL for (int t = 0; t < LEADING; ++t) sum[j][t] = V{};
  const Images* images = (const Images*)to.images->at[to.tile];
  const char* ahead = prefetcher.cursor;
  for (i64 k = 0; k < row.depth; ++k) {
    prefetcher.prefetch<PREFETCHES>(ahead);
    FL_UNROLL for (int v = 0; v < SPAN; ++v) {
      FL_UNROLL for (int j = 0; j < TAPS; ++j) {
        const i64 at = (k * AREA + j) * BLOCK + v * L;
        g[j] = read<L>(row.near + at);
        if (IS_NEAR) continue;
        V rest = read<L>(row.middle + at);
        if constexpr (TAPS == 3) rest = scaled_plus(row.point, read<L>(row.far + at), rest);
        else g[j] *= row.scale;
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
  prefetcher.cursor = ahead;
  FL_UNROLL for (int j = 0; j < SIDE; ++j) FL_UNROLL for (int t = 0; t < LEADING; ++t) {
    V& total = to.sums[j].at[to.tile + t][to.vector];
    total = to.adds ? total + sum[j][t] : sum[j][t];
  }
}

}  // namespace fl::winograd
