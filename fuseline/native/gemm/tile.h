// The micro-kernels of the GEMM driver: each keeps one tile of sums in registers over a block of depth.
#pragma once
#include "simd/elements.h"
#include "gemm/lookahead.h"

namespace fl::gemm {

using T = FL_ELEMENT;
constexpr int L = VECTOR_BYTES / sizeof(T);
using V = Vec<T, L>;

// Of all tiles that fit, the widest needs the fewest loads for each FMA. With AVX2 that is 4 rows by 3
// vectors, which takes every register. Otherwise it is 6 rows by BESIDE_SIX.
constexpr int BESIDE_SIX = VECTOR_REGISTERS / 8, VECTORS = VECTOR_BYTES == 32 ? 3 : BESIDE_SIX;
constexpr int PANEL = VECTORS * L, TALLEST = 8;

// sums[s * pitch + p] becomes, or grows by, the sum over k of rows[s * row_stride + k] * panel(p, k).
struct Tile {
  const T* rows;
  i64 row_stride, row_count, depth;
  const void* panel;
  i64 panel_stride;
  T* sums;
  i64 pitch;
  bool accumulate;
  T* keep;  // for a kernel that packs the panel as it reads it
};

// FOLD consecutive elements, repeated across a vector by a single load.
template <int FOLD> FL_INLINE V repeat(const T* from) {
  constexpr int BYTES = FOLD * sizeof(T);
  if constexpr (FOLD == L) return read<L>(from);
  else if constexpr (FOLD == 1) return splat<L>(*from);
  else if constexpr (BYTES == 8) return bit_cast<V>(splat<L / 2>(read<1>((const i64*)from)));
#if defined(__AVX2__)
  else {  // GCC does not find these instructions by itself
    V result;
    auto& source = *(const T(*)[FOLD])from;
    if constexpr (BYTES == 32) asm("vbroadcastf32x8 %1, %0" : "=v"(result) : "m"(source));
    else if constexpr (VECTOR_BYTES == 64) asm("vbroadcastf32x4 %1, %0" : "=v"(result) : "m"(source));
    else asm("vbroadcastf128 %1, %0" : "=x"(result) : "m"(source));
    return result;
  }
#else
  else {
    V result;
    FL_UNROLL for (int at = 0; at < L; ++at) result[at] = from[at % FOLD];
    return result;
  }
#endif
}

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

// Holds the FMA in its place and its factors in their registers, or GCC adds copies to the loop.
FL_INLINE void add_product(V& sum, V a, V b) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (same<T, f32>) asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  else asm volatile("vfmadd231pd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Longer loops fall out of the micro-op cache beside a busy sibling thread, and GCC spills in them.
constexpr int unroll(int fold) { return fold > 2 ? 1 : fold == 1 ? 8 / BESIDE_SIX : 2; }

// A narrow panel fills its vectors with FOLD values of k for each p, so that it too gets a whole tile of
// independent sums: panel(p, k) is panel[k / FOLD * stride + p * FOLD + k % FOLD]. With FOLD = 1 these are
// outer products, with FOLD = L dot products. The depth is rounded up to a multiple of FOLD.
// With a type for Kept, the panel has elements of that type, and is packed on the way.
// Moves the tile on, and goes on while the rows that are left nearly fill it.
template <int HEIGHT, int WIDTH, int FOLD, int PREFETCHES, class Kept>
void multiply_tiles(Tile& tile, Lookahead& lookahead) {
  constexpr int UNROLL = unroll(FOLD), RESULTS = (WIDTH + FOLD - 1) / FOLD;
  constexpr bool KEEPS = !same<Kept, void>, STREAMS = FOLD == 1 && PREFETCHES > 2 && !KEEPS;
  do {
    V sum[HEIGHT][WIDTH];
    const T* row_ends[HEIGHT];
    auto* panel = (const Either<KEEPS, Kept, T>*)tile.panel;
    T* keep = tile.keep;
    i64 stride = tile.panel_stride, k = -tile.depth & -FOLD;  // counts up to zero
    const T *row = tile.rows - k, *last = row + (tile.row_count - 1) * tile.row_stride;
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
      pin(row_ends[s] = row < last ? row : last);
      row += tile.row_stride;
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) sum[s][p] = V{};
    }
    auto advance = [&](i64 at) FL_LAMBDA {
      V across[WIDTH];
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) across[p] = unpack<L>(panel + p * L);
      FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
        V factor = repeat<FOLD>(row_ends[s] + at);
        FL_UNROLL for (int p = 0; p < WIDTH; ++p) add_product(sum[s][p], across[p], factor);
      }
      FL_UNROLL for (int p = 0; p < (KEEPS ? WIDTH : 0); ++p, keep += L) write(keep, across[p]);
      pin(panel += stride);
    };
    if constexpr (UNROLL > 1)
      for (; __builtin_expect(k & (UNROLL * FOLD - 1), 0); pin(k += FOLD)) advance(k);
    const char* ahead = lookahead.at;
    for (; k; align_branch_on(k), k += UNROLL * FOLD) {
      FL_UNROLL for (int i = 0; i < PREFETCHES; ++i, pin(ahead += lookahead.pace))
        __builtin_prefetch(ahead, 0, STREAMS ? STREAMING_LOCALITY : 2);
      align_branch_on(ahead);
      if (__builtin_expect(ahead >= lookahead.row_end, 0)) ahead = lookahead.next_row();
      FL_UNROLL for (int i = 0; i < UNROLL; ++i) advance(k + i * FOLD);
    }
    lookahead.at = ahead;
    T* sums = tile.sums;
    const i64 pitch = tile.pitch;
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s) unfold<FOLD, WIDTH>(sum[s]);
    if (const T* earlier = sums; tile.accumulate)
      FL_UNROLL for (int s = 0; s < HEIGHT; ++s, pin(earlier += pitch))
        FL_UNROLL for (int p = 0; p < RESULTS; ++p) sum[s][p] += read<L>(earlier + p * L);
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s, pin(sums += pitch))
      FL_UNROLL for (int p = 0; p < RESULTS; ++p) write(sums + p * L, sum[s][p]);
    tile.sums = sums, tile.rows += HEIGHT * tile.row_stride, tile.row_count -= HEIGHT;
  } while (!KEEPS && tile.row_count >= HEIGHT - 1);
}

struct MicroKernel {
  void (*run)(Tile&, Lookahead&);
  int height;
  f32 prefetches_per_k;
};

template <int HEIGHT, int WIDTH, int FOLD, int PREFETCHES, class Kept = void>
constexpr MicroKernel MICRO_KERNEL{multiply_tiles<HEIGHT, WIDTH, FOLD, PREFETCHES, Kept>, HEIGHT,
                                   f32(PREFETCHES) / (unroll(FOLD) * FOLD)};

// The micro-kernels for one shape of panel.
struct Family {
  int vectors, fold;
  MicroKernel tall, prefetch_heavy, middle, low;  // `prefetch_heavy` is as tall, and prefetches faster
  MicroKernel keeping, widening[2][2];    // the last by bfloat16 or float16, then by tall or low

  const MicroKernel& for_rows(i64 count, bool is_prefetch_heavy) const {
    return count >= tall.height - 1 ? (is_prefetch_heavy ? prefetch_heavy : tall) : count > 2 ? middle : low;
  }
};

template <int WIDTH, int FOLD> constexpr Family family() {
  constexpr int HEIGHT = WIDTH > BESIDE_SIX ? 4 : FOLD > 1 || WIDTH == BESIDE_SIX ? 6 : TALLEST;
  if constexpr (FOLD > 1) {  // so few rows that the rows are all there is to prefetch
    constexpr int LINES = ceil_div(HEIGHT * unroll(FOLD) * FOLD * sizeof(T), CACHE_LINE);
    constexpr MicroKernel ONLY = MICRO_KERNEL<HEIGHT, WIDTH, FOLD, LINES>;
    return {WIDTH, FOLD, ONLY, ONLY, ONLY, ONLY};
  } else if constexpr (2 * WIDTH <= BESIDE_SIX) {
    constexpr MicroKernel TALL = MICRO_KERNEL<HEIGHT, WIDTH, 1, 1>, LOW = MICRO_KERNEL<4, WIDTH, 1, 2>;
    return {WIDTH, 1, TALL, TALL, LOW, LOW};
  } else {
    Family result{WIDTH, 1, MICRO_KERNEL<HEIGHT, WIDTH, 1, 1>, MICRO_KERNEL<HEIGHT, WIDTH, 1, 3>,
                  MICRO_KERNEL<4, WIDTH, 1, 3>, MICRO_KERNEL<2, WIDTH, 1, 4>,
                  MICRO_KERNEL<HEIGHT, WIDTH, 1, 3, T>};
    if constexpr (same<T, f32>) {
      result.widening[0][0] = MICRO_KERNEL<HEIGHT, WIDTH, 1, 3, bf16>;
      result.widening[0][1] = MICRO_KERNEL<2, WIDTH, 1, 3, bf16>;
      result.widening[1][0] = MICRO_KERNEL<HEIGHT, WIDTH, 1, 3, f16>;
      result.widening[1][1] = MICRO_KERNEL<2, WIDTH, 1, 3, f16>;
    }
    return result;
  }
}
template <int WIDTH, int FOLD> constexpr Family FAMILY = family<WIDTH, FOLD>();

// For a panel of this width: folded as far as it fits, if it may be, then as few vectors as hold it.
template <int WIDTH = VECTORS, int FOLD = 1> FL_INLINE const Family& family_for(i64 width, bool may_fold) {
  if constexpr (FOLD < L && WIDTH >= BESIDE_SIX)
    if (may_fold && 2 * FOLD * width <= BESIDE_SIX * L) return family_for<BESIDE_SIX, 2 * FOLD>(width, true);
  if constexpr (WIDTH - 1 > (FOLD == 1 || FOLD == L ? 0 : BESIDE_SIX / 2))
    if (FOLD * width <= (WIDTH - 1) * L) return family_for<WIDTH - 1, FOLD>(width, false);
  return FAMILY<WIDTH, FOLD>;
}

}  // namespace fl::gemm
