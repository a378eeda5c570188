// The micro-kernels of the int8 driver. Each 32-bit lane holds a *word*: four bytes along the depth.
#pragma once
#include "driver/policies.h"
#include "simd/memory.h"

extern "C" unsigned long getauxval(unsigned long type) noexcept;

namespace fl::gemm {

constexpr int WORD = VNNI_WORD, L = VECTOR_BYTES / WORD;
using V = Vec<i32, L>;
using Bytes = Vec<i8, VECTOR_BYTES>;
using Shorts = Vec<i16, 2 * L>;

constexpr int VECTORS = VECTOR_BYTES == 32 ? 2 : 4, TALLEST = VECTOR_REGISTERS * 3 / 4 / VECTORS;

// From AVX2 on, one factor of a product of bytes is unsigned. So there the panels hold 128 more.
constexpr int OFFSET = VECTOR_BYTES >= 32 ? VNNI_ZERO_POINT : 0;

// Whether one instruction adds the products of a word to its lane: VNNI, or NEON's sdot.
inline bool detect_dot() {
#if defined(FL_NO_DOT)  // to test the other ways on a machine that has it
  return false;
#elif defined(__AVX2__)
  u32 eax = 7, ebx, ecx = VECTOR_BYTES == 32, edx;
  asm("cpuid" : "+a"(eax), "=b"(ebx), "+c"(ecx), "=d"(edx));
  return VECTOR_BYTES == 64 ? ecx >> 11 & 1 : eax >> 4 & 1;
#elif defined(__aarch64__)
  constexpr int AT_HWCAP = 16, ASIMDDP = 20;
  return getauxval(AT_HWCAP) >> ASIMDDP & 1;
#else
  return false;
#endif
}
static const bool HAS_DOT = detect_dot();

#if defined(__x86_64__) && !defined(FL_VECTOR_BYTES)
// In each lane, the sum of two products of 16 bits.
FL_INLINE V multiply_shorts(Shorts a, Shorts b) {
#if defined(__AVX2__)
  V sums;
  asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return __builtin_ia32_pmaddwd128(a, b);
#endif
}

// The products of a panel's words with a word whose even and odd bytes have been widened.
FL_INLINE V multiply_widened(V panel, Shorts even, Shorts odd) {
  const auto pairs = Vec<Either<OFFSET != 0, u16, i16>, 2 * L>(panel);
  return multiply_shorts(Shorts(pairs << 8 >> 8), even) + multiply_shorts(Shorts(pairs >> 8), odd);
}
#endif

#if defined(__AVX2__)
// In each half of a lane, the sum of two products of bytes. It saturates.
FL_INLINE Shorts multiply_bytes(V unsigned_bytes, V signed_bytes) {
  Shorts sums;
  asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}
#endif

enum Method {
  DOT,      // where HAS_DOT
  WIDENED,  // to 16 bits: for any processor and any values
  HALVES,   // sums of 16 bits, two in each lane: for AVX2 and AVX-512, see gemm/int8_stage.h
};

template <Method METHOD> FL_INLINE V add_words(V sums, V panel, V factor) {
#if defined(__x86_64__) && !defined(FL_VECTOR_BYTES)
  if constexpr (METHOD == WIDENED) {
    sums += multiply_widened(panel, Shorts(factor) << 8 >> 8, Shorts(factor) >> 8);
#if defined(__AVX2__)
  } else if constexpr (METHOD == HALVES) {
    sums = V(Shorts(sums) + multiply_bytes(panel, factor));
  } else if constexpr (VECTOR_BYTES == 64) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(panel), "v"(factor));
  } else {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(panel), "x"(factor));
#endif
  }
  asm volatile("" : "+v"(sums));  // or GCC puts the additions off, and spills the products
#elif defined(__aarch64__) && !defined(FL_VECTOR_BYTES)
  if constexpr (METHOD == DOT) {
    asm(".arch armv8.4-a\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(panel), "w"(factor));
  } else {
    const int8x16_t a = int8x16_t(panel), b = int8x16_t(factor);
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
    sums += V(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)));
  }
#else
  for (int at = 0; at < VECTOR_BYTES; ++at)
    sums[at / WORD] += i8(Bytes(panel)[at] - OFFSET) * Bytes(factor)[at];
#endif
  return sums;
}

// A policy for driver/register_tile.h. ADD adds the products of two words to their lane.
template <V ADD(V sums, V panel, V factor)> struct WordPanel : Stepper<i32, i64> {
  using Factor = V;
  using Sum = V;

  FL_INLINE V load(int vector) const { return in_register(read<L>(at + vector * L)); }
  template <int WIDTH> FL_INLINE void advance(const V (&)[WIDTH]) { Stepper::advance(); }
  static FL_INLINE void add_product(V& sums, V panel, V factor) { sums = ADD(sums, panel, factor); }
};

// What `add_words` has summed, with one sum in each lane.
template <Method METHOD> FL_INLINE V widened_sums(V sums) {
#if defined(__AVX2__) && !defined(FL_VECTOR_BYTES)
  if constexpr (METHOD == HALVES) return multiply_shorts(Shorts(sums), Shorts{} + 1);
#endif
  return sums;
}

// A word that was taken out of its row, with its bytes widened.
struct Outlier {
  u16 row, word;
  i16 even[2], odd[2];
};

// sums[s * pitch + p] grows by the products of `words` words of row s and of the panel's column p.
struct TileJob {
  const i8* rows;
  i64 row_stride, words;
  i64 run;  // the words that are summed in registers at a time
  const i8* panel;
  i64 panel_stride;
  i32* sums;
  i64 pitch;
  const i32* starts;  // if not null, what the sums of each row start from
  const Outlier* outliers;  // for HALVES: in the order of the rows, and then one past all rows
  i64 first_row;
};

constexpr int PREFETCHES = VECTORS / 2;  // for each word of a tile

// With a dot instruction, the sums stay in registers throughout.
template <int HEIGHT, int WIDTH> FL_INLINE void multiply_at_once(TileJob& tile, Prefetcher& prefetcher) {
  auto finish = [&](auto& sums) FL_LAMBDA {
    if (const i32* starts = tile.starts)
      FL_UNROLL for (int s = 0; s < HEIGHT; ++s)
        FL_UNROLL for (int p = 0; p < WIDTH; ++p) sums[s][p] += starts[s];
    store_sums(sums, tile.sums, tile.pitch, !tile.starts);
  };
  ClampedRows<i32, HEIGHT, 1> rows((const i32*)tile.rows, tile.row_stride / WORD, HEIGHT, tile.words);
  WordPanel<add_words<DOT>> panel{{(const i32*)tile.panel, tile.panel_stride / WORD}};
  multiply_tile<HEIGHT, WIDTH, 2, 2 * PREFETCHES, STREAMING_LOCALITY>(tile.words, rows, panel, &prefetcher,
                                                                      finish);
}

template <Method METHOD, int HEIGHT, int WIDTH>
FL_INLINE void multiply_in_runs(TileJob& tile, Prefetcher& prefetcher) {
  const i64 pitch = tile.pitch, stride = tile.panel_stride, run = tile.run * WORD;
  i32* const sums = tile.sums;
  if (const i32* starts = tile.starts)
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
      const V start = splat<L>(starts[s]);
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) write(sums + s * pitch + p * L, start);
    }
  const i8 *panel = tile.panel, *row_ends[HEIGHT];
  const char* ahead = prefetcher.cursor;
  i64 k = -tile.words * WORD;  // counts up to zero
  FL_UNROLL for (int s = 0; s < HEIGHT; ++s) pin(row_ends[s] = tile.rows + s * tile.row_stride - k);
  while (k) {
    V sum[HEIGHT][WIDTH] = {};
    auto advance = [&]() FL_LAMBDA {
      V across[WIDTH];
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) across[p] = read<L>((const i32*)panel + p * L);
      FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
        const V factor = splat<L>(read<1>((const i32*)(row_ends[s] + k)));
        FL_UNROLL for (int p = 0; p < WIDTH; ++p) sum[s][p] = add_words<METHOD>(sum[s][p], across[p], factor);
      }
      prefetcher.prefetch<PREFETCHES>(ahead);
      pin(panel += stride), k += WORD, align_branch_on(k);
    };
    const i64 end = lesser(k + run, 0);
    advance();  // apart, since it need not add
    while (k < end) advance();
    i32* to = sums;
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s, pin(to += pitch))
      FL_UNROLL for (int p = 0; p < WIDTH; ++p)
        write(to + p * L, widened_sums<METHOD>(sum[s][p]) + read<L>(to + p * L));
  }
  prefetcher.cursor = ahead;
#if defined(__AVX2__)
  if constexpr (METHOD == HALVES) {
    const Outlier* outlier = tile.outliers;
    const i8* const origin = tile.panel;
    for (const i64 first = tile.first_row; outlier->row - first < HEIGHT; ++outlier) {
      const Shorts even = Shorts(splat<L>(read<1>((const i32*)outlier->even)));
      const Shorts odd = Shorts(splat<L>(read<1>((const i32*)outlier->odd)));
      const i32* from = (const i32*)(origin + outlier->word * stride);
      i32* to = sums + (outlier->row - first) * pitch;
      FL_UNROLL for (int p = 0; p < WIDTH * L; p += L)
        write(to + p, read<L>(to + p) + multiply_widened(read<L>(from + p), even, odd));
    }
    tile.outliers = outlier;
  }
#endif
}

// Moves the tile on to the next rows.
template <Method METHOD, int HEIGHT, int WIDTH> void next_tile(TileJob& tile, Prefetcher& prefetcher) {
  if constexpr (METHOD == DOT) multiply_at_once<HEIGHT, WIDTH>(tile, prefetcher);
  else multiply_in_runs<METHOD, HEIGHT, WIDTH>(tile, prefetcher);
  tile.first_row += HEIGHT, tile.rows += HEIGHT * tile.row_stride, tile.sums += HEIGHT * tile.pitch;
  if (tile.starts) tile.starts += HEIGHT;
}

// A block of any height and of up to WIDTH vectors, in the largest tiles that fit.
template <Method METHOD, int WIDTH = VECTORS>
void multiply(TileJob tile, i64 rows, i64 vectors, Prefetcher& prefetcher) {
  constexpr int TALL = METHOD == WIDENED ? TALLEST * 2 / 3 : TALLEST;  // widened factors take more registers
  if (vectors >= WIDTH) {
    TileJob part = tile;
    while (part.first_row + TALL <= rows) next_tile<METHOD, TALL, WIDTH>(part, prefetcher);
    while (part.first_row + 2 <= rows) next_tile<METHOD, 2, WIDTH>(part, prefetcher);
    if (part.first_row < rows) next_tile<METHOD, 1, WIDTH>(part, prefetcher);
    vectors -= WIDTH, tile.panel += WIDTH * VECTOR_BYTES, tile.sums += WIDTH * L;
  }
  if constexpr (WIDTH > 1)
    if (vectors) multiply<METHOD, WIDTH / 2>(tile, rows, vectors, prefetcher);
}

using Multiply = void (*)(TileJob, i64 rows, i64 vectors, Prefetcher&);

}  // namespace fl::gemm
