// A block of the int8 driver's rows, made ready for the micro-kernels.
//
// Without a dot instruction, x86 multiplies bytes fastest into sums of 16 bits. Against a panel's bytes of up
// to 255, such a sum is exact if its positive factors add up to at most 128, and its negative ones too.
// Activations are mostly far below their largest, so that holds for nearly all *runs* of several words.
// The words that would break it are *outliers*: they are set to zero, and multiplied apart in 32 bits.
// A row that lies to one side of zero, after a ReLU or with a zero point, first has a *center* taken out.
// A block with too many outliers is multiplied the slower way, widened.
#pragma once
#include "gemm/staged.h"

namespace fl::gemm {

constexpr i64 STAGE_BYTES = 416 << 10;
constexpr i64 SLICE = 256;  // of the depth: that much of a panel stays in L1 while the rows pass
constexpr i64 MOST_SLICES = (1 << 17) / SLICE;

// Gives each lane the combination of all RUN lanes of its run.
template <int RUN, class Combine> FL_INLINE V over_runs(V x, Combine combine) {
  if constexpr (RUN == 1) return x;
  else return over_runs<RUN / 2>(combine(x, shuffle<Partner<RUN / 2>>(x, x)), combine);
}
template <int RUN> FL_INLINE V sum_runs(V x) {
  return over_runs<RUN>(x, [](V a, V b) { return a + b; });
}
FL_INLINE V least_bytes(V a, V b) { return V(Bytes(a) < Bytes(b) ? Bytes(a) : Bytes(b)); }

#if defined(__AVX2__)
constexpr int BUDGET = 128;

FL_INLINE Shorts pair_sums(V words) { return multiply_bytes(V(Bytes{} + 1), words); }
FL_INLINE V word_sums(V words) { return multiply_shorts(pair_sums(words), Shorts{} + 1); }

FL_INLINE V saturated_difference(V words, i8 center) {
  asm("vpsubsb %2, %1, %0" : "=v"(words) : "v"(words), "v"(Bytes{} + center));
  return words;
}

// A bit for each lane that is not zero.
FL_INLINE u32 lanes_of(V x) {
#if defined(__AVX512F__)
  return __builtin_ia32_cmpd512_mask(x, V{}, /* not equal */ 4, -1);
#else
  return __builtin_ia32_movmskps256(Vec<f32, L>(x != 0));
#endif
}

// For each half of a lane, the sum of its positive bytes, and the magnitude of that of its negative ones.
struct Burden {
  V positive, negative;

  FL_INLINE explicit Burden(V words) {
    const Shorts below = pair_sums(least_bytes(words, V{}));
    positive = V(pair_sums(words) - below), negative = V(-below);
  }
  template <int RUN> FL_INLINE Shorts of_runs() const {
    const Shorts a = Shorts(sum_runs<RUN>(positive)), b = Shorts(sum_runs<RUN>(negative));
    return a > b ? a : b;
  }
  // Not zero in the lanes of each run that is too heavy.
  template <int RUN> FL_INLINE V excess() const { return V(of_runs<RUN>() + (255 - BUDGET)) & ~0x00ff00ff; }
};
#else
FL_INLINE V word_sums(V) { return V{}; }  // no offset reaches the sums here
#endif

// The block of rows, which lies in a thread's scratch.
struct Stage {
  alignas(CACHE_LINE) i8 bytes[STAGE_BYTES];
  i64 stride, count, depth, run;
  Multiply multiply_block;
  bool is_centered;  // then one more row holds ones, and so sums each column of the panel
  i32 starts[MOST_ROWS + 1], centers[MOST_ROWS];
  const Outlier* outliers_of_slice[MOST_SLICES];
  Outlier outliers[STAGE_BYTES / WORD + MOST_SLICES];

  // With room for what a fill stores past the end. Odd lines spread over cache sets.
  static i64 stride_for(i64 depth) { return round_up(depth + L, CACHE_LINE) | CACHE_LINE; }

  i8* row(i64 s) { return bytes + s * stride; }
  i64 height() const { return count + is_centered; }

  // Takes rows from `from`, which may be `bytes`. They are to meet so many vectors of columns.
  void take(const i8* from, i64 from_stride, i64 vectors) {
    const i64 whole = depth & -VECTOR_BYTES;
    multiply_block = HAS_DOT ? multiply<DOT> : multiply<WIDENED>, run = depth, is_centered = false;
    V least{};
    for (i64 s = 0; s < count; ++s, from += from_stride) {
      i8* to = row(s);
      V total{};
      auto put = [&](i64 k, V words) FL_LAMBDA {
        write(to + k, words), total += word_sums(words), least = least_bytes(least, words);
      };
      for (i64 k = 0; k < whole; k += VECTOR_BYTES) put(k, read<L>((const i32*)(from + k)));
      if (whole < depth) {
        if (from != to) __builtin_memcpy(to + whole, from + whole, depth - whole);
        const Bytes tail = read<VECTOR_BYTES>(to + whole);
        put(whole, V(iota<i8, VECTOR_BYTES>() < i8(depth - whole) ? tail : Bytes{}));
      }
      starts[s] = -OFFSET * sum_runs<L>(total)[0];
    }
#if defined(__AVX2__)
    const Bytes word = Bytes(over_runs<L>(least, least_bytes));
    if (!HAS_DOT) fit_halves(vectors, lesser(lesser(word[0], word[1]), lesser(word[2], word[3])));
#endif
  }

  // Adds to the finished sums of a panel what the centers took from them.
  void restore_centers(i32* sums, i64 pitch, i64 vectors) const {
    const i32* const columns = sums + count * pitch;
    for (i64 s = 0; s < (is_centered ? count : 0); ++s, sums += pitch)
      if (const i32 center = centers[s])
        for (i64 p = 0; p < vectors * L; p += L)
          write(sums + p, read<L>(sums + p) + center * read<L>(columns + p));
  }

#if defined(__AVX2__)
  static constexpr int FAR_MEAN = 12, SAMPLED_VECTORS = 32, NO_FLOOR = -256;
  // In instructions: an outlier once and for each vector, and a center for each vector.
  static constexpr int TO_SPLIT = 100, TO_ADD = 7, TO_RESTORE = 6;

  struct Choice {
    f32 cost;  // the instructions for each word and vector, beyond the two that any takes
    i64 run;
    i32 floor;  // of the centers
  };

  // `centers` holds the means until a choice is made.
  i32 center_of(i64 s, i32 floor) const {
    const i32 mean = centers[s];
    return floor > NO_FLOOR ? greater(mean, floor) : __builtin_abs(mean) < FAR_MEAN ? 0 : mean;
  }

  // Longer runs are widened less often, but have more outliers. Centers cost a little and may spare many:
  // at the least value plus its share of the budget, no run is too heavy on the negative side.
  void fit_halves(i64 vectors, i32 least) {
    const f32 to_mean = -1.0f / (OFFSET * depth);
    i64 total = 0;
    for (i64 s = 0; s < count; ++s) total += centers[s] = starts[s] * to_mean;
    Choice best{3};  // to widen
    consider<2>(best, NO_FLOOR, vectors);
    if (total < (least + BUDGET / 2) * count) consider<2>(best, least, vectors);
    if (!best.run) return;
    for (i64 s = 0; s < count; ++s) is_centered |= centers[s] = center_of(s, best.floor);
    if (is_centered) __builtin_memset(row(count), 1, stride), starts[count] = 0;
    multiply_block = multiply<HALVES>, run = best.run;
    run == 1 ? split_off<1>() : run == 2 ? split_off<2>() : run == 4 ? split_off<4>() : split_off<8>();
  }

  // Tries a run on a sample of the vectors, and then a longer or a shorter one if that might do better.
  template <int RUN> void consider(Choice& best, i32 least, i64 vectors) {
    const i32 floor = least > NO_FLOOR ? least + BUDGET / 2 / RUN : NO_FLOOR;
    const f32 for_centers = f32(TO_RESTORE * WORD) / depth + 3.0f / count;
    const i64 length = ceil_div(depth, VECTOR_BYTES);
    const i64 samples = lesser(SAMPLED_VECTORS, count * length / 4 + 1);
    i64 heavy = 0;  // lanes
    i32 any_center = 0;
    for (u32 i = 0, spot = 0; i < samples; ++i, spot += 0x9e3779b9) {
      const i64 s = (spot >> 16) * count >> 16, k = (spot & 0xffff) * length >> 16;
      const i32 center = center_of(s, floor);
      const Burden burden(saturated_difference(read<L>((const i32*)row(s) + k * L), center));
      heavy += __builtin_popcount(lanes_of(burden.excess<RUN>())), any_center |= center;
    }
    const f32 for_outliers = heavy * (TO_ADD + f32(TO_SPLIT) / vectors) / (samples * L * RUN);
    const f32 cost = 1.0f / RUN + for_outliers + (any_center ? for_centers : 0);
    if (cost < best.cost) best = {cost, RUN, floor};
    if constexpr (RUN == 2)
      if (for_outliers > 0.5f) consider<1>(best, least, vectors);
    if constexpr (RUN == 2 || RUN == 4)
      if (for_outliers < 0.25f / RUN) consider<2 * RUN>(best, least, vectors);
  }

  template <int RUN> void split_off() {
    Outlier* next = outliers;
    for (i64 begin = 0; begin < depth; begin += SLICE, next++->row = MOST_ROWS + TALLEST) {
      outliers_of_slice[begin / SLICE] = next;
      const i64 end = lesser(begin + SLICE, depth);
      for (i64 s = 0; s < count; ++s) {
        const i32 center = centers[s];
        i8* const at = row(s);
        for (i64 k = begin; k < end; k += VECTOR_BYTES) {
          V words = read<L>((const i32*)(at + k));
          for (u32 taken = lighten<RUN>(words, center); taken; taken &= taken - 1) {
            const i64 first = k + WORD * __builtin_ctz(taken);
            const u16 word = (first - begin) / WORD;
            auto byte = [&](int i) { return i16(at[first + i] - center); };
            if (first < end) *next++ = {u16(s), word, {byte(0), byte(2)}, {byte(1), byte(3)}};
          }
          write(at + k, words);
        }
      }
    }
  }

  // Takes out the center, and then the heaviest word of each run that is too heavy. Gives a bit for each.
  template <int RUN> static FL_INLINE u32 lighten(V& words, i8 center) {
    u32 taken = 0;
    if (center) {
      const V centered = saturated_difference(words, center), wrapped = centered ^ V(Bytes(words) - center);
      taken = lanes_of(wrapped), words = wrapped ? V{} : centered;
    }
    for (;;) {
      const Burden burden(words);
      const V excess = burden.excess<RUN>();
      if (!lanes_of(excess)) return taken;
      const V rank = multiply_shorts(burden.of_runs<1>(), Shorts{} + L) + iota<i32, L>();
      const V heaviest = over_runs<RUN>(rank, [](V a, V b) { return a > b ? a : b; });
      const V chosen = rank == heaviest ? excess : V{};
      taken |= lanes_of(chosen), words = chosen ? V{} : words;
    }
  }
#endif
};

}  // namespace fl::gemm
