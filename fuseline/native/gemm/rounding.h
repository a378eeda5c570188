// Rounds blocks of float32 to codes of 16 bits. An element stands for its code times its block's *step*.
//
// A *word* holds two codes that are neighbours along the depth. A block of a panel is a line of steps, and
// then a line for each word. ROUNDED_PANELS are such blocks one after another, as ir/formats.py describes.
#pragma once
#include "driver/policies.h"
#include "driver/transpose.h"
#include "gemm/int8_tile.h"
#include "simd/ops.h"

namespace fl::gemm {

constexpr i64 BLOCK = ROUNDED_BLOCK, BLOCK_WORDS = BLOCK / 2;
using Floats = Vec<f32, L>;

// A block with a larger step, or with NaN, is *wild*: its sums would not be those of float32.
constexpr f32 LARGEST_STEP = 0x1p96f;

FL_INLINE Mask<L> are_wild(Floats steps) { return ~(steps < LARGEST_STEP); }

// Element (outer, k) is at[outer * outer_stride + k * k_stride].
struct Matrix {
  const f32* at;
  i64 outer_stride, k_stride;

  Matrix from(i64 outer, i64 k) const {
    return {at + outer * outer_stride + k * k_stride, outer_stride, k_stride};
  }
  f32 operator()(i64 outer, i64 k) const { return *from(outer, k).at; }
};

// The steps of L blocks, and what their elements are multiplied by: first `boosts`, then `inverses`.
struct Scales {
  Floats steps, boosts, inverses;

  // squares(boosts) gives each block's sum of squares. A tiny block is boosted, or those would underflow.
  template <class Squares> FL_INLINE explicit Scales(Squares squares) : boosts(splat<L>(1.0f)) {
    constexpr f32 TINY = 0x1p-80f, BOOST = 0x1p95f;
    Floats sums;
    for (bool is_final = false;; is_final = true) {
      sums = squares(boosts);
      if (is_final || !any(sums < TINY)) break;
      boosts = sums < TINY ? splat<L>(BOOST) : boosts;
    }
    // One more in the last place keeps a denormal step from being rounded down.
    steps = sqrt(sums) * (1.0f / ROUNDED_NORM) / boosts;
    steps = sums > 0 && sums < __builtin_inff() ? bit_cast<Floats>(bit_cast<V>(steps) + 1) : steps;
    inverses = sums > 0 ? 1 / (steps * boosts) : Floats{};
  }
};

// The code is the low half of each lane.
FL_INLINE Shorts rounded(Floats x, Floats boost, Floats inverse) {
  return bit_cast<Shorts>(fma(x * boost, inverse, splat<L>(0x1.8p23f)));
}

template <class Pick> FL_INLINE Shorts picked(Shorts a, Shorts b) {
  return shuffle<Pick>(a, b, Count<2 * L>{});
}

// Calls body(k, live, live) for the vectors of a block's depth, which come in pairs.
template <class Body> FL_INLINE void pairs_of_vectors(i64 depth, Body body) {
  if (depth == BLOCK) {
    FL_UNROLL for (i64 k = 0; k < BLOCK; k += 2 * L) body(k, All{}, All{});
  } else if (depth == BLOCK / 2) {  // as in most attention
    FL_UNROLL for (i64 k = 0; k < BLOCK / 2; k += 2 * L) body(k, All{}, All{});
  } else {
    for (i64 k = 0; k < depth; k += 2 * L)
      body(k, iota<i32, L>() < i32(depth - k), iota<i32, L>() < i32(depth - k - L));
  }
}

// Rounds up to L blocks that are contiguous along k, into words[outer * BLOCK_WORDS + word].
inline Floats round_along_k(Matrix from, i64 count, i64 depth, i32* words) {
  const Scales scales([&](Floats boosts) FL_LAMBDA {
    Floats sums[L];
    for (i64 outer = 0; outer < count; ++outer) {
      const f32* const row = from.at + outer * from.outer_stride;
      const f32 boost = boosts[outer];
      Floats even{}, odd{};
      pairs_of_vectors(depth, [&](i64 k, auto first, auto second) FL_LAMBDA {
        const Floats a = load<L>(row + k, first) * boost, b = load<L>(row + k + L, second) * boost;
        even = fma(a, a, even), odd = fma(b, b, odd);
      });
      sums[outer] = even + odd;
    }
    for (i64 outer = count; outer < L; ++outer) sums[outer] = splat<L>(1.0f);
    return unfold<L, L>(sums), sums[0];
  });
  for (i64 outer = 0; outer < count; ++outer, words += BLOCK_WORDS) {
    const f32* const row = from.at + outer * from.outer_stride;
    const Floats boost = splat<L>(scales.boosts[outer]), inverse = splat<L>(scales.inverses[outer]);
    pairs_of_vectors(depth, [&](i64 k, auto first, auto second) FL_LAMBDA {
      write(words + k / 2, picked<EveryOther<0>>(rounded(load<L>(row + k, first), boost, inverse),
                                                  rounded(load<L>(row + k + L, second), boost, inverse)));
    });
  }
  return scales.steps;
}

struct LowHalves {
  static constexpr int at(int i) { return i % 2 ? 2 * L + i - 1 : i; }
};

// Rounds L blocks that are contiguous along the outer axis, into words[word * pitch + outer].
template <class Live> Floats round_along_outer(Matrix from, Live live, i64 depth, i32* words, i64 pitch) {
  auto each_word = [&](auto body) FL_LAMBDA {
    const f32* line = from.at;
    for (i64 k = 1; k < depth; k += 2, line += 2 * from.k_stride)
      body(load<L>(line, live), load<L>(line + from.k_stride, live));
    if (depth % 2) body(load<L>(line, live), Floats{});
  };
  const Scales scales([&](Floats boosts) FL_LAMBDA {
    Floats even{}, odd{};
    each_word([&](Floats a, Floats b) FL_LAMBDA {
      a *= boosts, b *= boosts;
      even = fma(a, a, even), odd = fma(b, b, odd);
    });
    return even + odd;
  });
  each_word([&](Floats a, Floats b) FL_LAMBDA {
    const Floats boosts = scales.boosts, inverses = scales.inverses;
    write(words, picked<LowHalves>(rounded(a, boosts, inverses), rounded(b, boosts, inverses))), words += pitch;
  });
  return scales.steps;
}

// Rounds the blocks of up to L rows or columns, and gives their steps. Their words go into the lines of a panel
// with this pitch, or if that is zero into rows of BLOCK_WORDS. Those past `count` hold anything.
inline Floats round_blocks(Matrix from, i64 count, i64 depth, i32* words, i64 pitch) {
  alignas(CACHE_LINE) f32 gathered[L * BLOCK];
  alignas(CACHE_LINE) i32 transposed[L * BLOCK_WORDS];
  if (from.k_stride != 1 && from.outer_stride != 1) {
    for (i64 outer = 0; outer < count; ++outer)
      for (i64 k = 0; k < depth; ++k) gathered[outer * BLOCK + k] = from(outer, k);
    from = {gathered, BLOCK, 1};
  }
  const i64 length = ceil_div(depth, 2);
  if (from.k_stride == 1) {
    const Floats steps = round_along_k(from, count, depth, pitch ? transposed : words);
    if (pitch) transpose_block<Ragged::NEITHER>(transposed, BLOCK_WORDS, L, length, words, pitch);
    return steps;
  }
  auto round_lanes = [&](auto live) {
    return round_along_outer(from, live, depth, pitch ? words : transposed, pitch ? pitch : L);
  };
  const Floats steps = count == L ? round_lanes(All{}) : round_lanes(iota<i32, L>() < i32(count));
  if (!pitch) transpose_block<Ragged::NEITHER>(transposed, L, length, L, words, BLOCK_WORDS);
  return steps;
}

// An element of a block of ROUNDED_PANELS. Where the step is infinite, so are the elements with a code of 2.
inline f32 widened(const i32* block, i64 pitch, i64 outer, i64 k) {
  const f32 step = bit_cast<f32>(block[outer]), code = i16(block[(1 + k / 2) * pitch + outer] >> k % 2 * 16);
  return step == __builtin_inff() && __builtin_fabsf(code) < 2 ? code : code * step;
}

}  // namespace fl::gemm
