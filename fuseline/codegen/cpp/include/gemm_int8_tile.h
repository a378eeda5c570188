// The micro-kernels of the int8 driver. Each 32-bit lane holds a *quad*: four bytes along the depth.
#pragma once
#include "gemm_lookahead.h"

extern "C" unsigned long getauxval(unsigned long type) noexcept;

namespace fl::gemm {

constexpr int QUAD = 4, L = VECTOR_BYTES / QUAD;
using V = Vec<i32, L>;
using Bytes = Vec<i8, VECTOR_BYTES>;
using Shorts = Vec<i16, 2 * L>;
using UnsignedShorts = Vec<u16, 2 * L>;

constexpr int VECTORS = VECTOR_BYTES == 32 ? 2 : 4, TALLEST = VECTOR_REGISTERS * 3 / 4 / VECTORS;

// From AVX2 on, one factor of a product of bytes is unsigned. So there the panels hold 128 more.
constexpr int OFFSET = VECTOR_BYTES >= 32 ? 128 : 0;

// Whether one instruction adds the products of a quad to its lane: VNNI, or NEON's sdot.
inline bool detect_dot() {
#if defined(__AVX2__)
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

#if defined(__x86_64__)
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
#endif

#if defined(__AVX2__)
// In each half of a lane, the sum of two products of bytes. It saturates.
FL_INLINE Shorts multiply_bytes(V unsigned_bytes, V signed_bytes) {
  Shorts sums;
  asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}
#endif

// Without a dot instruction, AVX2 and AVX-512 sum in halves of lanes. See gemm_int8_stage.h.
template <bool DOT> constexpr bool SUMS_IN_HALVES = OFFSET && !DOT;

template <bool DOT> FL_INLINE V add_quads(V sums, V panel, V factor) {
#if defined(__AVX2__)
  if constexpr (!DOT) sums = V(Shorts(sums) + multiply_bytes(panel, factor));
  else if constexpr (VECTOR_BYTES == 64) asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(panel), "v"(factor));
  else asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(panel), "x"(factor));
  asm volatile("" : "+v"(sums));  // or GCC puts the additions off, and spills the products
#elif defined(__aarch64__)
  if constexpr (DOT) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(panel), "w"(factor));
  } else {
    const int8x16_t a = int8x16_t(panel), b = int8x16_t(factor);
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
    sums += V(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)));
  }
#else
  const Shorts a = Shorts(panel), b = Shorts(factor);
  sums += multiply_shorts(a << 8 >> 8, b << 8 >> 8) + multiply_shorts(a >> 8, b >> 8);
#endif
  return sums;
}

// sums[s * pitch + p] grows by the products of `quads` quads of strand s and of the panel's column p.
struct Tile {
  const i8* strands;
  i64 strand_stride, quads;
  i64 run;  // the quads that are summed in registers at a time
  const i8* panel;
  i64 panel_stride;
  i32* sums;
  i64 pitch;
  const i32* starts;  // if not null, what the sums of each strand start from
};

constexpr int PREFETCHES = 2;  // for each quad of a tile

template <bool DOT, int HEIGHT, int WIDTH> void multiply_tile(const Tile& tile, Lookahead& lookahead) {
  const i64 pitch = tile.pitch, stride = tile.panel_stride, run = tile.run * QUAD;
  i32* const sums = tile.sums;
  if (const i32* starts = tile.starts)
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
      const V start = splat<L>(starts[s]);
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) write(sums + s * pitch + p * L, start);
    }
  const i8 *panel = tile.panel, *strand_ends[HEIGHT];
  const char* ahead = lookahead.at;
  i64 k = -tile.quads * QUAD;  // counts up to zero
  FL_UNROLL for (int s = 0; s < HEIGHT; ++s) pin(strand_ends[s] = tile.strands + s * tile.strand_stride - k);
  while (k) {
    V sum[HEIGHT][WIDTH] = {};
    auto advance = [&]() FL_LAMBDA {
      V across[WIDTH];
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) across[p] = read<L>((const i32*)panel + p * L);
      FL_UNROLL for (int s = 0; s < HEIGHT; ++s) {
        const V factor = splat<L>(read<1>((const i32*)(strand_ends[s] + k)));
        FL_UNROLL for (int p = 0; p < WIDTH; ++p) sum[s][p] = add_quads<DOT>(sum[s][p], across[p], factor);
      }
      FL_UNROLL for (int i = 0; i < PREFETCHES; ++i, pin(ahead += lookahead.pace))
        __builtin_prefetch(ahead, 0, 2);
      align_branch_on(ahead);
      if (__builtin_expect(ahead >= lookahead.row_end, 0)) ahead = lookahead.next_row();
      pin(panel += stride), k += QUAD, align_branch_on(k);
    };
    const i64 end = lesser(k + run, 0);
    advance();  // apart, since it need not add
    while (k < end) advance();
    i32* to = sums;
    FL_UNROLL for (int s = 0; s < HEIGHT; ++s, pin(to += pitch))
      FL_UNROLL for (int p = 0; p < WIDTH; ++p) {
#if defined(__AVX2__)
        if constexpr (SUMS_IN_HALVES<DOT>) sum[s][p] = multiply_shorts(Shorts(sum[s][p]), Shorts{} + 1);
#endif
        write(to + p * L, sum[s][p] + read<L>(to + p * L));
      }
  }
  lookahead.at = ahead;
}

// A block of any height and of up to WIDTH vectors, in the largest tiles that fit.
template <bool DOT, int WIDTH = VECTORS> void multiply(Tile tile, i64 strands, i64 vectors, Lookahead& lookahead) {
  if (vectors >= WIDTH) {
    Tile part = tile;
    for (i64 left = strands, height; left > 0; left -= height) {
      if (left >= TALLEST) height = TALLEST, multiply_tile<DOT, TALLEST, WIDTH>(part, lookahead);
      else if (left >= 2) height = 2, multiply_tile<DOT, 2, WIDTH>(part, lookahead);
      else height = 1, multiply_tile<DOT, 1, WIDTH>(part, lookahead);
      part.strands += height * part.strand_stride, part.sums += height * part.pitch;
      if (part.starts) part.starts += height;
    }
    vectors -= WIDTH, tile.panel += WIDTH * VECTOR_BYTES, tile.sums += WIDTH * L;
  }
  if constexpr (WIDTH > 1)
    if (vectors) multiply<DOT, WIDTH / 2>(tile, strands, vectors, lookahead);
}

}  // namespace fl::gemm
