// The micro-kernels of the GEMM driver: each keeps one tile of sums in registers over a block of depth.
#pragma once
#include "vec.h"

namespace fl::gemm {

using T = FL_ELEMENT;
constexpr int L = VECTOR_BYTES / sizeof(T), CACHE_LINE = 64;
using V = Vec<T, L>;

// The largest tile: strands by vectors of a panel.
constexpr int STRANDS = VECTOR_REGISTERS == 32 ? 8 : 6, VECTORS = VECTOR_REGISTERS == 32 ? 3 : 2;
constexpr int UNROLL = 4;  // values of k in one step of a micro-kernel

// Walks over memory that is needed next, a few cache lines in each step, so that DRAM works during the FMAs.
struct Lookahead {
  const char *at, *run_end;
  i64 run_bytes, stride, runs, lines_per_step;

  void aim(const T* first, i64 run_count, i64 run_length, i64 run_stride, i64 steps) {
    i64 misalignment = u64(first) % CACHE_LINE;
    at = (const char*)first - misalignment;
    run_bytes = run_length * sizeof(T) + misalignment, stride = run_stride * sizeof(T);
    run_end = at + run_bytes, runs = run_count;
    lines_per_step = runs > 0 ? ceil_div(runs * ceil_div(run_bytes, CACHE_LINE), greater(steps, 1)) : 0;
  }

  FL_INLINE void step() {
    for (i64 lines = lines_per_step; lines > 0; --lines) {
      __builtin_prefetch(at, 0, 2);
      at += CACHE_LINE;
      if (__builtin_expect(at < run_end, 1)) continue;
      run_end += stride, at = run_end - run_bytes;
      if (--runs == 0) lines = lines_per_step = 0;
    }
  }
};

// sums[s * pitch + p] is, or grows by, the sum over k of strands[s * strand_stride + k] * panel(p, k).
struct Tile {
  const T* strands;
  i64 strand_stride, strand_count, depth, pitch;
  bool accumulate;

  // A micro-kernel with more strands than the tile repeats the last.
  FL_INLINE const T* strand(int s) const { return strands + lesser(s, strand_count - 1) * strand_stride; }
};

// Outer products: panel(p, k) is panel[k * stride + p], for WIDTH vectors of p.
template <int HEIGHT, int WIDTH>
void outer_tile(const Tile& tile, const T* panel, i64 stride, T* sums, Lookahead& lookahead) {
  V sum[HEIGHT][WIDTH];
  const T* strands[HEIGHT];
  FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
    strands[s] = tile.strand(s);
    FL_UNROLL for (int p = 0; p < WIDTH; ++p) sum[s][p] = V{};
  }
  auto advance = [&](i64 k) FL_LAMBDA {
    V across[WIDTH];
    FL_UNROLL for (int p = 0; p < WIDTH; ++p) across[p] = read<L>(panel + p * L);
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
      V factor = splat<L>(strands[s][k]);
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) sum[s][p] = fma(across[p], factor, sum[s][p]);
    }
    panel += stride;
  };
  i64 k = 0, depth = tile.depth;
  for (; k + UNROLL <= depth; k += UNROLL) {
    lookahead.step();
    FL_UNROLL for (int i = 0; i < UNROLL; ++i) advance(k + i);
  }
  for (; k < depth; ++k) advance(k);
  i64 pitch = tile.pitch;
  if (tile.accumulate) {
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s)
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) sum[s][p] += read<L>(sums + s * pitch + p * L);
  }
  FL_UNROLL for (int s = 0; s < HEIGHT; ++s)
    FL_UNROLL for (int p = 0; p < WIDTH; ++p) write(sums + s * pitch + p * L, sum[s][p]);
}

template <int FIRST> struct EveryOther {
  static constexpr int at(int i) { return 2 * i + FIRST; }
};

// Leaves the total of the lanes of vectors[i] in lane i of the array.
template <int COUNT, int PARTS = L> FL_INLINE void add_lanes(V* vectors) {
  FL_UNROLL for (int i = 0; i < COUNT; i += 2) {
    V a = vectors[i], b = vectors[lesser(i + 1, COUNT - 1)];
    vectors[i / 2] = shuffle<EveryOther<0>>(a, b) + shuffle<EveryOther<1>>(a, b);
  }
  if constexpr (PARTS > 2) add_lanes<(COUNT + 1) / 2, PARTS / 2>(vectors);
}

// Dot products: panel(p, k) is panel[p * stride + k], for WIDTH values of p.
template <int WIDTH> void dot_tile(const Tile& tile, const T* panel, i64 stride, T* sums, Lookahead& lookahead) {
  V sum[STRANDS * WIDTH];
  const T* strands[STRANDS];
  FL_UNROLL for (int s = 0; s < STRANDS; ++s) strands[s] = tile.strand(s);
  FL_UNROLL for (int i = 0; i < STRANDS * WIDTH; ++i) sum[i] = V{};
  i64 k = 0, depth = tile.depth;
  for (; k + L <= depth; k += L) {
    lookahead.step();
    V along[WIDTH];
    FL_UNROLL for (int p = 0; p < WIDTH; ++p) along[p] = read<L>(panel + p * stride + k);
    FL_UNROLL for (int s = 0; s < STRANDS; ++s) {
      V factor = read<L>(strands[s] + k);
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) sum[s * WIDTH + p] = fma(along[p], factor, sum[s * WIDTH + p]);
    }
  }
  add_lanes<STRANDS * WIDTH>(sum);
  T totals[STRANDS * WIDTH + L];
  FL_UNROLL for (int i = 0; i < STRANDS * WIDTH; i += L) write(totals + i, sum[i / L]);
  for (; k < depth; ++k)
    for (int s = 0; s < STRANDS; ++s)
      for (int p = 0; p < WIDTH; ++p) totals[s * WIDTH + p] += tile.strand(s)[k] * panel[p * stride + k];
  for (int s = 0; s < STRANDS; ++s, sums += tile.pitch)
    FL_UNROLL for (int p = 0; p < WIDTH; ++p)
      sums[p] = tile.accumulate ? sums[p] + totals[s * WIDTH + p] : totals[s * WIDTH + p];
}

using MicroKernel = void (*)(const Tile&, const T* panel, i64 stride, T* sums, Lookahead&);

// The micro-kernels for one panel, by strand count: they come in even heights.
struct MicroKernels { MicroKernel by_height[STRANDS / 2]; };

template <int WIDTH, int... H> constexpr MicroKernels of_width(bool dots, Sequence<H...>) {
  return {{(dots ? dot_tile<WIDTH> : outer_tile<2 * H + 2, WIDTH>)...}};
}
template <int... W> FL_INLINE const MicroKernels* micro_kernels(bool dots, i64 width, Sequence<W...>) {
  static constexpr MicroKernels table[2][VECTORS] = {{of_width<W + 1>(false, Count<STRANDS / 2>{})...},
                                                     {of_width<W + 1>(true, Count<STRANDS / 2>{})...}};
  return &table[dots][width - 1];
}

}  // namespace fl::gemm
