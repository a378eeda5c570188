// The micro-kernels for weights of 4 or 8 bits in groups, which they read as quantization/groups.py stores them.
//
// The register tile sums one block of the depth exactly, on the codes as they are. Then it takes out the zero,
// by the sum of the row's codes, and adds the result in float32, times the steps of both operands.
#pragma once
#include "driver/policies.h"
#include "gemm/int8_tile.h"

namespace fl::gemm {

using Floats = Full<f32>;

// A tile is two vectors wide, or else one panel. With 32 registers its float32 sums stay in them too.
constexpr int GROUP_VECTORS = greater(GROUP_PANEL / L, 2), GROUP_COLUMNS = GROUP_VECTORS * L;
constexpr int GROUP_HEIGHT = VECTOR_BYTES == 64 ? 6 : VECTOR_REGISTERS == 32 || VECTOR_BYTES == 32 ? 4 : 2;

#if defined(__x86_64__) && !defined(FL_VECTOR_BYTES)
template <Method METHOD> constexpr bool TAKES_SHORTS = METHOD == WIDENED;
#else
template <Method METHOD> constexpr bool TAKES_SHORTS = false;
#endif

// One block of one row, as it is staged. Those of a tile's rows lie together, block after block.
// Where the multiplication takes 16 bits, the even bytes of each word are widened, and then the odd ones.
template <Method METHOD, int BLOCK> struct RowBlock {
  static constexpr int WORDS = BLOCK / WORD;
  i32 words[TAKES_SHORTS<METHOD> ? 2 * WORDS : WORDS];
  f32 step, sum;  // the latter is that of its codes, times a weight's step for one unit of the stored zero

  FL_INLINE void take(const i8* codes) {
    if constexpr (TAKES_SHORTS<METHOD>) {
      for (int at = 0; at < WORDS; at += 4) {
        const auto pairs = read<8>((const i16*)codes + 2 * at);
        write(words + at, pairs << 8 >> 8), write(words + WORDS + at, pairs >> 8);
      }
    } else {
      __builtin_memcpy(words, codes, BLOCK);
    }
  }
};

struct WidenedWord { V even, odd; };

template <Method METHOD, int BLOCK> struct BlockRows {
  static constexpr int STEP = WORD;
  const i32* at;

  FL_INLINE auto load(int row, i64) const {
    const i32* const word = at + row * sizeof(RowBlock<METHOD, BLOCK>) / WORD;
    if constexpr (TAKES_SHORTS<METHOD>) return WidenedWord{splat<L>(*word), splat<L>(word[BLOCK / WORD])};
    else return splat<L>(*word);
  }
  FL_INLINE void advance() { ++at; }
  FL_INLINE void hold() {}
};

// Where the lanes of a tile's vector begin, in a table with elements of type T that lies in panels.
template <class T> FL_INLINE const T* lanes_in_panels(const T* first, i64 next_panel, int vector) {
  return first + vector * L / GROUP_PANEL * next_panel + vector * L % GROUP_PANEL;
}

#if defined(__AVX2__) && !defined(FL_VECTOR_BYTES)
constexpr bool HAS_UNSIGNED_FACTOR = true;
#else
constexpr bool HAS_UNSIGNED_FACTOR = false;
#endif

// Without an unsigned factor, the codes of 8 bits are moved down, and their zero with them.
template <int BITS> constexpr int CODE_SHIFT = BITS == 8 && !HAS_UNSIGNED_FACTOR ? VNNI_ZERO_POINT : 0;

// Codes of 4 bits take two steps for each word: the low halves of its bytes, and then the high ones.
template <Method METHOD, int BITS> struct CodePanel {
  using Factor = V;
  using Sum = V;
  const i32* at;
  i64 next_panel;
  bool is_high = false;

  FL_INLINE V load(int vector) const {
    const V words = read<L>(lanes_in_panels(at, next_panel, vector));
    const V codes = BITS == 8 ? words : (is_high ? words >> 4 : words) & 0x0f0f0f0f;
    return HAS_UNSIGNED_FACTOR ? codes : codes ^ i32((CODE_SHIFT<BITS> ^ OFFSET) * 0x01010101u);
  }
  FL_INLINE void advance(const V (&)[GROUP_VECTORS]) {
    if constexpr (BITS == 4) is_high = !is_high;
    if (!is_high) at += GROUP_PANEL;
  }
  FL_INLINE void hold() {}
  static FL_INLINE void add_product(V& sum, V codes, V factor) { sum = add_words<METHOD>(sum, codes, factor); }
#if defined(__x86_64__) && !defined(FL_VECTOR_BYTES)
  static FL_INLINE void add_product(V& sum, V codes, WidenedWord factor) {
    sum += multiply_widened(codes, Shorts(factor.even), Shorts(factor.odd));
    asm volatile("" : "+v"(sum));  // as in `add_words`
  }
#endif
};

// sums[s * pitch + p] becomes the product of staged row s and column p of these panels.
struct GroupJob {
  const void* rows;
  const i32* codes;
  const u8* groups;
  i64 next_codes, next_groups;  // from the first panel to the second
  i64 group_count, blocks_in_group;
  f32* sums;
  i64 pitch;
};

// The prefetches for each block of a tile: with few rows, all lines of as much of the next panels.
template <int BITS, int BLOCK, bool STREAMS>
constexpr int GROUP_PREFETCHES = STREAMS ? ceil_div(GROUP_COLUMNS * (BLOCK * BITS / 8 + 2) * 9 / 8, CACHE_LINE) : 2;

template <Method METHOD, int BITS, int BLOCK, int HEIGHT, bool STREAMS>
__attribute__((noinline)) void multiply_groups(const GroupJob& job, Prefetcher& prefetcher) {
  constexpr int WIDTH = GROUP_VECTORS, LOCALITY = HEIGHT <= 2 ? STREAMING_LOCALITY : INTO_LEVEL2;
  Floats totals[HEIGHT][WIDTH] = {};
  auto* staged = (const RowBlock<METHOD, BLOCK>*)job.rows;
  const u8* group = job.groups;
  const i64 next_groups = job.next_groups, blocks_in_group = job.blocks_in_group;
  CodePanel<METHOD, BITS> panel{job.codes, job.next_codes};

  auto finish = [&](V (&sums)[HEIGHT][WIDTH]) FL_LAMBDA {
    FL_UNROLL for (int v = 0; v < WIDTH; ++v) {
      const u8* const lanes = lanes_in_panels(group, next_groups, v);
      const Floats step = convert<f32>(unpack<L>(lanes));
      const Floats zero = convert<f32>(unpack<L>(lanes + GROUP_PANEL) - CODE_SHIFT<BITS>);
      FL_UNROLL for (int row = 0; row < HEIGHT; ++row) {
        const Floats sum = convert<f32>(widened_sums<METHOD>(sums[row][v]));
        const Floats centered = fma(zero, splat<L>(staged[row].sum), sum);
        totals[row][v] = fma(centered, step * staged[row].step, totals[row][v]);
      }
    }
  };

  const char* ahead = prefetcher.cursor;
  for (i64 left = job.group_count; left > 0; --left, group += 2 * GROUP_PANEL)
    for (i64 block = 0; block < blocks_in_group; ++block, staged += GROUP_HEIGHT) {
      prefetcher.prefetch<GROUP_PREFETCHES<BITS, BLOCK, STREAMS>, LOCALITY>(ahead);
      BlockRows<METHOD, BLOCK> rows{staged->words};
      panel.is_high = false;
      fl::multiply_tile<HEIGHT, WIDTH, BLOCK / WORD>(BLOCK, rows, panel, nullptr, finish);
    }
  prefetcher.cursor = ahead;
  store_sums(totals, job.sums, job.pitch, false);
}

// All staged rows, in the largest tiles that fit.
template <Method METHOD, int BITS, int BLOCK>
void multiply_rows(GroupJob job, i64 count, bool streams, Prefetcher& prefetcher) {
  auto move_on = [&](i64 rows, i64 blocks) {
    count -= rows, job.sums += rows * job.pitch, job.rows = (const RowBlock<METHOD, BLOCK>*)job.rows + blocks;
  };
  for (; count >= GROUP_HEIGHT; move_on(GROUP_HEIGHT, GROUP_HEIGHT * job.group_count * job.blocks_in_group))
    if (streams) multiply_groups<METHOD, BITS, BLOCK, GROUP_HEIGHT, true>(job, prefetcher);
    else multiply_groups<METHOD, BITS, BLOCK, GROUP_HEIGHT, false>(job, prefetcher);
  for (; count >= 2; move_on(2, 2)) multiply_groups<METHOD, BITS, BLOCK, 2, true>(job, prefetcher);
  if (count) multiply_groups<METHOD, BITS, BLOCK, 1, true>(job, prefetcher);
}

}  // namespace fl::gemm
