// A block of the int8 driver's strands, made ready for the micro-kernels.
//
// Without a dot instruction, x86 multiplies bytes fastest into sums of 16 bits. Against a panel's bytes of up
// to 255, such a sum is exact if its positive factors add up to at most 128, and its negative ones too.
// Activations are mostly far below their largest, so that holds for nearly all *runs* of several quads.
// The quads that would break it are *outliers*: they are set to zero, and multiplied apart in 32 bits.
// A strand that lies far from zero, as with a zero point, first has its mean taken out.
#pragma once
#include "gemm_blocks.h"
#include "gemm_int8_tile.h"

namespace fl::gemm {

constexpr i64 STAGE_BYTES = 416 << 10, MOST_STRANDS = 258;

struct Outlier {
  u16 strand, quad;
  i16 even[2], odd[2];
};

template <int DISTANCE> struct Partner { static constexpr int at(int i) { return i ^ DISTANCE; } };

// Gives each lane the combination of all RUN lanes of its run.
template <int RUN, class Combine> FL_INLINE V over_runs(V x, Combine combine) {
  if constexpr (RUN == 1) return x;
  else return over_runs<RUN / 2>(combine(x, shuffle<Partner<RUN / 2>>(x, x)), combine);
}
template <int RUN> FL_INLINE V sum_runs(V x) {
  return over_runs<RUN>(x, [](V a, V b) { return a + b; });
}

// It lies in a thread's scratch.
struct Stage {
  alignas(CACHE_LINE) i8 bytes[STAGE_BYTES];
  i64 stride, count, depth, run, outlier_count;
  bool is_centered;  // then one more strand holds ones, and so sums each column of the panel
  i32 starts[MOST_STRANDS + 1], centers[MOST_STRANDS];
  Outlier outliers[STAGE_BYTES / QUAD];

  // With room for what a fill stores past the end. Odd lines spread over cache sets.
  static i64 stride_for(i64 depth) { return round_up(depth + L, CACHE_LINE) | CACHE_LINE; }

  i8* strand(i64 s) { return bytes + s * stride; }
  i64 height() const { return count + is_centered; }

  // Takes strands from `from`, which may be `bytes`. They are to meet so many vectors of columns.
  void take(const i8* from, i64 from_stride, i64 vectors) {
    const i64 whole = depth & -VECTOR_BYTES;
    run = ceil_div(depth, QUAD), outlier_count = 0, is_centered = false;
    for (i64 s = 0; s < count; ++s, from += from_stride) {
      i8* to = strand(s);
      V total{};
      auto put = [&](i64 k, V quads) FL_LAMBDA { write(to + k, quads), total = add_bytes(total, quads); };
      for (i64 k = 0; k < whole; k += VECTOR_BYTES) put(k, read<L>((const i32*)(from + k)));
      if (whole < depth) {
        if (from != to) __builtin_memcpy(to + whole, from + whole, depth - whole);
        const Bytes tail = read<VECTOR_BYTES>(to + whole);
        put(whole, V(iota<i8, VECTOR_BYTES>() < i8(depth - whole) ? tail : Bytes{}));
      }
      starts[s] = -OFFSET * sum_runs<L>(total)[0];
    }
#if defined(__AVX2__)
    if (!HAS_DOT) fit_halves(vectors);
#endif
  }

#if !defined(__AVX2__)
  static V add_bytes(V total, V) { return total; }  // signed panels have no offset to make up for
  void complete(const Tile&, i64) const {}
#else
  static constexpr int BUDGET = 128, LEAST_CENTER = 12;

  static FL_INLINE Shorts pair_sums(V quads) { return multiply_bytes(V(Bytes{} + 1), quads); }
  static FL_INLINE V add_bytes(V total, V quads) {
    return total + multiply_shorts(pair_sums(quads), Shorts{} + 1);
  }

  // For each half of a lane, the sum of its positive bytes, and the magnitude of that of its negative ones.
  struct Burden {
    V positive, negative;

    FL_INLINE explicit Burden(V quads) {
      const Shorts above = pair_sums(V(Bytes(quads) > 0 ? Bytes(quads) : Bytes{}));
      positive = V(above), negative = V(above - pair_sums(quads));
    }
    template <int RUN> FL_INLINE Shorts of_runs() const {
      const Shorts a = Shorts(sum_runs<RUN>(positive)), b = Shorts(sum_runs<RUN>(negative));
      return a > b ? a : b;
    }
    // Not zero in the lanes of each run that is too heavy.
    template <int RUN> FL_INLINE V excess() const { return V(of_runs<RUN>() + (255 - BUDGET)) & ~0x00ff00ff; }
  };

  // A bit for each lane that is not zero.
  static FL_INLINE u32 lanes_of(V x) {
#if defined(__AVX512F__)
    return __builtin_ia32_ptestmd512(x, x, -1);
#else
    return __builtin_ia32_movmskps256(Vec<f32, L>(x != 0));
#endif
  }

  static FL_INLINE V saturated_difference(V a, V b) {
    asm("vpsubsb %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }

  void fit_halves(i64 vectors) {
    const f32 to_mean = -1.0f / (OFFSET * depth);
    for (i64 s = 0; s < count; ++s) {
      const i32 mean = starts[s] * to_mean;
      centers[s] = __builtin_abs(mean) < LEAST_CENTER ? 0 : mean, is_centered |= centers[s];
    }
    if (is_centered) __builtin_memset(strand(count), 1, stride), starts[count] = 0;
    run = cheapest_run(vectors);
    run == 1 ? split_off<1>() : run == 2 ? split_off<2>() : run == 4 ? split_off<4>() : split_off<8>();
  }

  // Longer runs are widened less often, but have more outliers. A few strands tell how many.
  i64 cheapest_run(i64 vectors) {
    constexpr int SAMPLED = 11;
    i64 quads = 0, heavy[4] = {};  // the lanes in runs of 1, 2, 4 and 8 that are too heavy
    for (i64 s = 0; s < count; s += SAMPLED)
      for (i64 k = 0; k < depth; k += VECTOR_BYTES, quads += L) {
        const Burden burden(saturated_difference(read<L>((i32*)(strand(s) + k)), V(Bytes{} + i8(centers[s]))));
        const V excess[] = {burden.excess<1>(), burden.excess<2>(), burden.excess<4>(), burden.excess<8>()};
        FL_UNROLL for (int i = 0; i < 4; ++i) heavy[i] += __builtin_popcount(lanes_of(excess[i]));
      }
    constexpr i64 TO_SPLIT = 100, TO_ADD = 10;  // instructions for an outlier: once, and for each vector
    auto cost = [&](int i) { return (quads * vectors + heavy[i] * (TO_SPLIT + TO_ADD * vectors)) >> i; };
    int best = 0;
    for (int i = 1; i < 4; ++i) best = cost(i) < cost(best) ? i : best;
    return 1 << best;
  }

  template <int RUN> void split_off() {
    Outlier* next = outliers;
    for (i64 s = 0, end = depth; s < count; ++s) {
      const i32 center = centers[s];
      const V center_bytes = V(Bytes{} + i8(center));
      i8* const at = strand(s);
      for (i64 k = 0; k < end; k += VECTOR_BYTES) {
        const V given = read<L>((i32*)(at + k));
        V quads = given;
        u32 taken = 0;
        if (center) {
          quads = saturated_difference(given, center_bytes);
          const V wrapped = quads ^ V(Bytes(given) - Bytes(center_bytes));
          taken = lanes_of(wrapped), quads = wrapped ? V{} : quads;
        }
        for (;;) {  // takes the heaviest quad out of each run that is too heavy
          const Burden burden(quads);
          const V excess = burden.excess<RUN>();
          if (!lanes_of(excess)) break;
          const V rank = multiply_shorts(burden.of_runs<1>(), Shorts{} + L) + iota<i32, L>();
          const V heaviest = over_runs<RUN>(rank, [](V a, V b) { return a > b ? a : b; });
          const V chosen = rank == heaviest ? excess : V{};
          taken |= lanes_of(chosen), quads = chosen ? V{} : quads;
        }
        for (; taken; taken &= taken - 1) {
          const i64 first = k + QUAD * __builtin_ctz(taken);
          auto byte = [&](int i) { return i16(at[first + i] - center); };
          if (first < end) *next++ = {u16(s), u16(first / QUAD), {byte(0), byte(2)}, {byte(1), byte(3)}};
        }
        write(at + k, quads);
      }
    }
    outlier_count = next - outliers;
  }

  // Adds what was taken out of the strands, to the sums of a whole panel.
  void complete(const Tile& tile, i64 vectors) const {
    i32* const sums = tile.sums;
    const i8* const panel = tile.panel;
    const i64 pitch = tile.pitch, stride = tile.panel_stride;
    for (const Outlier *each = outliers, *end = each + outlier_count; each < end; ++each) {
      const Shorts even = Shorts(splat<L>(read<1>((const i32*)each->even)));
      const Shorts odd = Shorts(splat<L>(read<1>((const i32*)each->odd)));
      const u16* from = (const u16*)(panel + each->quad * stride);
      i32* to = sums + each->strand * pitch;
      FL_UNROLL for (int p = 0; p < VECTORS; ++p) {
        if (p == vectors) break;
        const UnsignedShorts pairs = read<2 * L>(from + p * 2 * L);
        const V products = multiply_shorts(Shorts(pairs & 0xff), even) + multiply_shorts(Shorts(pairs >> 8), odd);
        write(to + p * L, read<L>(to + p * L) + products);
      }
    }
    for (i64 s = 0; s < (is_centered ? count : 0); ++s)
      if (const i32 center = centers[s])
        for (i64 p = 0; p < vectors * L; p += L)
          write(sums + s * pitch + p, read<L>(sums + s * pitch + p) + center * read<L>(sums + count * pitch + p));
  }
#endif
};

}  // namespace fl::gemm
