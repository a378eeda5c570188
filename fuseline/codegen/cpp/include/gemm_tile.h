// The micro-kernels of the GEMM driver: each keeps one tile of sums in registers over a block of depth.
#pragma once
#include "vec.h"

namespace fl::gemm {

using T = FL_ELEMENT;
constexpr int L = VECTOR_BYTES / sizeof(T), CACHE_LINE = 64;
using V = Vec<T, L>;

// A full tile is STRANDS by VECTORS. Of all tiles that fit, it needs the fewest loads for each FMA.
constexpr int STRANDS = 6, VECTORS = VECTOR_REGISTERS / 8, PANEL = VECTORS * L;

// Element (i, j) is at[i * row_stride + j * column_stride].
struct Matrix {
  const T* at;
  i64 row_stride, column_stride;

  Matrix from(i64 i, i64 j) const {
    return {at + i * row_stride + j * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {at, column_stride, row_stride}; }
};

// Walks over rows that are needed next. The micro-kernels prefetch them at an even pace, since a burst of
// misses would take all the fill buffers and starve the FMAs.
struct Lookahead {
  const char *at = (const char*)this, *row_end = at + 1;
  i64 pace = 0, rows = 0, row_bytes = 0, stride = 0;

  void aim(Matrix block, i64 row_count, i64 columns, f32 prefetches) {
    i64 misalignment = u64(block.at) % CACHE_LINE;
    rows = row_count, row_bytes = columns * sizeof(T) + misalignment, stride = block.row_stride * sizeof(T);
    at = (const char*)block.at - misalignment, row_end = at + row_bytes;
    pace = f32(rows * row_bytes) / (prefetches + 1) * 1.08f + 1;  // finishing a little early
  }
  FL_INLINE const char* next_row() {
    if (--rows > 0) return (row_end += stride) - row_bytes;
    pace = 0, row_end = (const char*)this + 1;
    return (const char*)this;
  }
};

// sums[s * pitch + p] becomes, or grows by, the sum over k of strands[s * strand_stride + k] * panel(p, k).
struct Tile {
  const T* strands;
  i64 strand_stride, strand_count, depth, pitch;
  bool accumulate;
  T* keep;  // for a kernel that packs the panel as it reads it
};

// FOLD consecutive elements, repeated across a vector by a single load.
template <int FOLD> FL_INLINE V repeat(const T* from) {
  constexpr int BYTES = FOLD * sizeof(T);
  if constexpr (FOLD == L) return read<L>(from);
  else if constexpr (FOLD == 1) return splat<L>(*from);
  else if constexpr (BYTES == 8) return bit_cast<V>(splat<L / 2>(read<1>((const i64*)from)));
  else {  // only x86 gets here; GCC does not find these instructions by itself
    V result;
    auto& source = *(const T(*)[FOLD])from;
    if constexpr (BYTES == 32) asm("vbroadcastf32x8 %1, %0" : "=v"(result) : "m"(source));
    else if constexpr (VECTOR_BYTES == 64) asm("vbroadcastf32x4 %1, %0" : "=v"(result) : "m"(source));
    else asm("vbroadcastf128 %1, %0" : "=x"(result) : "m"(source));
    return result;
  }
}

template <int FIRST> struct EveryOther {
  static constexpr int at(int i) { return 2 * i + FIRST; }
};

// Adds each FOLD neighbouring lanes, and leaves the totals in order at the front of the array.
template <int FOLD, int COUNT> FL_INLINE void unfold(V* vectors) {
  if constexpr (FOLD > 1) {
    FL_UNROLL for (int i = 0; i < COUNT; i += 2) {
      V a = vectors[i], b = vectors[lesser(i + 1, COUNT - 1)];
      vectors[i / 2] = shuffle<EveryOther<0>>(a, b) + shuffle<EveryOther<1>>(a, b);
    }
    unfold<FOLD / 2, (COUNT + 1) / 2>(vectors);
  }
}

// Hides a loop counter's value, or the compiler trades it for more counters than there are registers.
template <class Counter> FL_INLINE void pin(Counter& counter) { asm("" : "+r"(counter)); }

// Longer loops fall out of the micro-op cache beside a busy sibling thread, and GCC spills in them.
constexpr int unroll(int fold) { return fold <= VECTORS / 2 ? 2 : 1; }

// In each turn of the loop: enough for the strands of a full tile, or for most of the panel of a low one.
constexpr int prefetches(int height, int fold) {
  int elements = height < STRANDS ? 2 * PANEL / height : STRANDS * fold;
  return ceil_div(unroll(fold) * elements * sizeof(T), CACHE_LINE);
}

// A narrow panel fills its vectors with FOLD values of k for each p, so that it too gets a whole tile of
// independent sums: panel(p, k) is panel[k / FOLD * stride + p * FOLD + k % FOLD]. With FOLD = 1 these are
// outer products, with FOLD = L dot products. The depth is rounded up to a multiple of FOLD.
template <int HEIGHT, int WIDTH, int FOLD, bool KEEP>
void multiply_tile(const Tile& tile, const T* panel, i64 stride, T* sums, Lookahead& lookahead) {
  constexpr int UNROLL = unroll(FOLD), PREFETCHES = prefetches(HEIGHT, FOLD);
  V sum[HEIGHT][WIDTH];
  const T* strand_ends[HEIGHT];
  T* keep = tile.keep;
  i64 k = -tile.depth & -FOLD;  // counts up to zero
  FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
    strand_ends[s] = tile.strands + lesser(s, tile.strand_count - 1) * tile.strand_stride - k;
    FL_UNROLL for (int p = 0; p < WIDTH; ++p) sum[s][p] = V{};
  }
  auto advance = [&](i64 at) FL_LAMBDA {
    V across[WIDTH];
    FL_UNROLL for (int p = 0; p < WIDTH; ++p) across[p] = read<L>(panel + p * L);
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
      V factor = repeat<FOLD>(strand_ends[s] + at);
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) sum[s][p] = fma(across[p], factor, sum[s][p]);
    }
    FL_UNROLL for (int p = 0; p < (KEEP ? WIDTH : 0); ++p, keep += L) write(keep, across[p]);
    panel += stride;
    if constexpr (UNROLL > 1) pin(panel);
  };
  if (UNROLL > 1 && k & FOLD) advance(k), k += FOLD;
  const char *ahead = lookahead.at, *row_end = lookahead.row_end;
  for (i64 pace = lookahead.pace; k; k += UNROLL * FOLD) {
    pin(k);
    FL_UNROLL for (int i = 0; i < PREFETCHES; ++i, ahead += pace) __builtin_prefetch(ahead, 0, 2);
    if (__builtin_expect(ahead >= row_end, 0))
      ahead = lookahead.next_row(), row_end = lookahead.row_end, pace = lookahead.pace;
    FL_UNROLL for (int i = 0; i < UNROLL; ++i) advance(k + i * FOLD);
  }
  lookahead.at = ahead;
  i64 pitch = tile.pitch;
  bool accumulate = tile.accumulate;
  FL_UNROLL for (int s = 0; s < HEIGHT; ++s, sums += pitch) {
    unfold<FOLD, WIDTH>(sum[s]);
    FL_UNROLL for (int p = 0; p < (WIDTH + FOLD - 1) / FOLD; ++p)
      write(sums + p * L, accumulate ? sum[s][p] + read<L>(sums + p * L) : sum[s][p]);
  }
}

struct MicroKernel {
  void (*run)(const Tile&, const T* panel, i64 stride, T* sums, Lookahead&);
  int vectors, fold;
  f32 prefetches_per_k;
};

template <int HEIGHT, int WIDTH, int FOLD, bool KEEP = false>
constexpr MicroKernel MICRO_KERNEL{multiply_tile<HEIGHT, WIDTH, FOLD, KEEP>, WIDTH, FOLD,
                                   f32(prefetches(HEIGHT, FOLD)) / (unroll(FOLD) * FOLD)};

FL_INLINE const MicroKernel& full_kernel(i64 strands, bool keep = false) {
  if (keep) return MICRO_KERNEL<STRANDS, VECTORS, 1, true>;
  if (strands > 4) return MICRO_KERNEL<STRANDS, VECTORS, 1>;
  return strands > 2 ? MICRO_KERNEL<4, VECTORS, 1> : MICRO_KERNEL<2, VECTORS, 1>;
}

// The kernel for a panel narrower than PANEL: folded as far as it fits, then as few vectors as hold it.
template <int WIDTH = VECTORS, int FOLD = 1> FL_INLINE const MicroKernel& narrow_kernel(i64 width) {
  if constexpr (FOLD < L && WIDTH == VECTORS)
    if (2 * FOLD * width <= PANEL) return narrow_kernel<VECTORS, 2 * FOLD>(width);
  if constexpr (WIDTH - 1 > (FOLD < L ? VECTORS / 2 : 0))
    if (FOLD * width <= (WIDTH - 1) * L) return narrow_kernel<WIDTH - 1, FOLD>(width);
  return MICRO_KERNEL<STRANDS, WIDTH, FOLD>;
}

}  // namespace fl::gemm
