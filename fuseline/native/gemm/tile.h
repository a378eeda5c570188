// The micro-kernels of the GEMM driver: each keeps one tile of sums in registers over a block of depth.
#pragma once
#include "driver/policies.h"

namespace fl::gemm {

using T = FL_ELEMENT;
constexpr int L = VECTOR_BYTES / sizeof(T);
using V = Vec<T, L>;

#if defined(FL_PAIRS)  // each element of an operand is the bits of two bfloat16 numbers
constexpr bool IN_PAIRS = true;
#else
constexpr bool IN_PAIRS = false;
#endif
template <class Stored> using PanelOf = Either<IN_PAIRS, PairPanel, FloatPanel<T, Stored, i64, true>>;

// Of all tiles that fit, the widest needs the fewest loads for each FMA. With AVX2 that is 4 rows by 3
// vectors, which takes every register. Otherwise it is 6 rows by BESIDE_SIX.
constexpr int BESIDE_SIX = VECTOR_REGISTERS / 8, VECTORS = VECTOR_BYTES == 32 ? 3 : BESIDE_SIX;
constexpr int PANEL = VECTORS * L, TALLEST = 8;

// Zen 5 reads two rows from memory at once faster than six, whatever is prefetched.
#if defined(FL_AMD)
constexpr bool STREAMS_IN_LOW_TILES = VECTOR_BYTES == 64;
#else
constexpr bool STREAMS_IN_LOW_TILES = false;
#endif

// sums[s * pitch + p] becomes, or grows by, the sum over k of rows[s * row_stride + k] * panel(p, k).
struct TileJob {
  const T* rows;
  i64 row_stride, row_count, depth;
  const void* panel;
  i64 panel_stride;
  T* sums;
  i64 pitch;
  bool accumulate;
  T* keep;  // for a micro-kernel that packs the panel as it reads it
};

// It reads the job only after the loop, which has no registers to spare.
template <int FOLD> struct Finish {
  TileJob& tile;
  template <class Sums> FL_INLINE void operator()(Sums& sums) const {
    tile.sums = store_sums<FOLD>(sums, tile.sums, tile.pitch, tile.accumulate);
  }
};

// Longer loops fall out of the micro-op cache beside a busy sibling thread, and GCC spills in them.
constexpr int unroll(int fold) { return fold > 2 ? 1 : fold == 1 ? 8 / BESIDE_SIX : 2; }

// A narrow panel fills its vectors with FOLD values of k for each p, so that it too gets a whole tile of
// independent sums: panel(p, k) is panel[k / FOLD * stride + p * FOLD + k % FOLD]. With FOLD = 1 these are
// outer products, with FOLD = L dot products. The depth is rounded up to a multiple of FOLD.
// The panel has elements of the type Stored. With KEEPS it is packed on the way.
// Moves the tile on, and goes on while the rows that are left nearly fill it.
template <int HEIGHT, int WIDTH, int FOLD, int PREFETCHES, class Stored, bool KEEPS>
void multiply_tiles(TileJob& tile, Prefetcher& prefetcher) {
  constexpr bool STREAMS = (FOLD == 1 || HEIGHT == 2) && PREFETCHES > 2 && !KEEPS;
  constexpr int LOCALITY = STREAMS ? STREAMING_LOCALITY : INTO_LEVEL2;
  using Panel = PanelOf<Stored>;
  do {
    ClampedRows<T, HEIGHT, FOLD> rows(tile.rows, tile.row_stride, tile.row_count, tile.depth);
    Either<KEEPS, CopiedPanel<Panel>, Panel> panel{Panel((const Stored*)tile.panel, tile.panel_stride)};
    if constexpr (KEEPS) panel.copy = (V*)tile.keep;
    multiply_tile<HEIGHT, WIDTH, unroll(FOLD), PREFETCHES, LOCALITY>(tile.depth, rows, panel, &prefetcher,
                                                                     Finish<FOLD>{tile});
    tile.rows += HEIGHT * tile.row_stride, tile.row_count -= HEIGHT;
  } while (!KEEPS && tile.row_count >= HEIGHT - 1);
}

struct MicroKernel {
  void (*run)(TileJob&, Prefetcher&);
  int height;
  f32 prefetches_per_k;
};

template <int HEIGHT, int WIDTH, int FOLD, int PREFETCHES, class Stored = T, bool KEEPS = false>
constexpr MicroKernel MICRO_KERNEL{multiply_tiles<HEIGHT, WIDTH, FOLD, PREFETCHES, Stored, KEEPS>, HEIGHT,
                                   f32(PREFETCHES) / (unroll(FOLD) * FOLD)};

// For panels of half precision. Rows that fit one tile need no widened copy.
struct Widening {
  MicroKernel keeping, middle, low;

  const MicroKernel& for_rows(i64 count) const { return count > middle.height ? keeping : count > 2 ? middle : low; }
};

template <int HEIGHT, int WIDTH, class Half>
constexpr Widening WIDENING{MICRO_KERNEL<HEIGHT, WIDTH, 1, 3, Half, true>, MICRO_KERNEL<4, WIDTH, 1, 3, Half>,
                            MICRO_KERNEL<2, WIDTH, 1, 4, Half>};

// The micro-kernels for one shape of panel.
struct Family {
  int vectors, fold;
  MicroKernel tall, prefetch_heavy, middle, low;  // `prefetch_heavy` is as tall, and prefetches faster
  MicroKernel keeping;
  Widening widening[2];  // from bfloat16, and from float16

  const MicroKernel& for_rows(i64 count, bool is_heavy) const {
    return count >= tall.height - 1 ? (is_heavy ? prefetch_heavy : tall) : count > 2 ? middle : low;
  }
};

template <int WIDTH, int FOLD, bool IS_LOW> constexpr Family family() {
  constexpr int HEIGHT = IS_LOW ? 2 : WIDTH > BESIDE_SIX ? 4 : FOLD > 1 || WIDTH == BESIDE_SIX ? 6 : TALLEST;
  if constexpr (FOLD > 1) {  // so few rows that the rows are all there is to prefetch
    constexpr int LINES = ceil_div(HEIGHT * unroll(FOLD) * FOLD * sizeof(T), CACHE_LINE) + IS_LOW;
    constexpr MicroKernel ONLY = MICRO_KERNEL<HEIGHT, WIDTH, FOLD, LINES>;
    return {WIDTH, FOLD, ONLY, ONLY, ONLY, ONLY};
  } else if constexpr (2 * WIDTH <= BESIDE_SIX) {
    constexpr MicroKernel TALL = MICRO_KERNEL<HEIGHT, WIDTH, 1, 1>, LOW = MICRO_KERNEL<4, WIDTH, 1, 2>;
    return {WIDTH, 1, TALL, TALL, LOW, LOW};
  } else {
    Family result{WIDTH, 1, MICRO_KERNEL<HEIGHT, WIDTH, 1, 1>, MICRO_KERNEL<HEIGHT, WIDTH, 1, 3>,
                  MICRO_KERNEL<4, WIDTH, 1, 3>, MICRO_KERNEL<2, WIDTH, 1, 4>,
                  MICRO_KERNEL<HEIGHT, WIDTH, 1, 3, T, true>};
    if constexpr (same<T, f32> && !IN_PAIRS)
      result.widening[0] = WIDENING<HEIGHT, WIDTH, bf16>, result.widening[1] = WIDENING<HEIGHT, WIDTH, f16>;
    return result;
  }
}
template <int WIDTH, int FOLD, bool IS_LOW> constexpr Family FAMILY = family<WIDTH, FOLD, IS_LOW>();

// For a panel of this width: folded as far as it fits, if it may be, then as few vectors as hold it.
// STREAMS says that the rows come from memory.
template <bool STREAMS = false, int WIDTH = VECTORS, int FOLD = 1>
FL_INLINE const Family& family_for(i64 width, bool may_fold) {
  if constexpr (FOLD < L && WIDTH >= BESIDE_SIX)
    if (may_fold && 2 * FOLD * width <= BESIDE_SIX * L)
      return family_for<STREAMS, BESIDE_SIX, 2 * FOLD>(width, true);
  if constexpr (WIDTH - 1 > (FOLD == 1 || FOLD == L ? 0 : BESIDE_SIX / 2))
    if (FOLD * width <= (WIDTH - 1) * L) return family_for<STREAMS, WIDTH - 1, FOLD>(width, false);
  return FAMILY<WIDTH, FOLD, STREAMS && STREAMS_IN_LOW_TILES && FOLD == L>;
}

}  // namespace fl::gemm
