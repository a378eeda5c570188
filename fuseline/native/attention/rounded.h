// Attention's products on the codes of gemm/rounding.h, for precision="fast".
//
// Each query and each key has a step. So has, in one block of keys, each row of the weights and each column of
// the values. The driver keeps its floats too, and multiplies those wherever a function here gives false.
#pragma once
#include "attention/tile.h"
#include "gemm/rounded_tile.h"

namespace fl::attention {

constexpr i64 WORDS = gemm::BLOCK_WORDS;
static_assert(ATTENTION_KEYS == gemm::BLOCK);

// As `multiply_panel`, for words. The panel's lanes have `lane_steps`, and each s has steps[s].
template <gemm::Method METHOD, int WIDTH, bool VALUES>
void multiply_codes(const i32* a, i64 pitch, const T* steps, i64 count, i64 words, const i32* panel,
                    const T* lane_steps, T* sums, const T* decay, Prefetcher& prefetcher) {
  constexpr int ROWS = METHOD == gemm::DOT ? HEIGHT : HEIGHT / 2;  // the other way needs a spare register
  auto finish = [&](auto& codes) FL_LAMBDA {
    FL_UNROLL for (int v = 0; v < WIDTH; ++v) {
      const V lanes = read<L>(lane_steps + v * L), shrink = VALUES && decay ? read<L>(decay + v * L) : V{};
      FL_UNROLL for (int row = 0; row < ROWS; ++row) {
        T* const place = sums + row * PANEL + v * L;
        const V product = convert<T>(codes[row][v]) * lanes * steps[row];
        write(place, VALUES && decay ? fma(read<L>(place), shrink, product) : product);
      }
    }
  };
  for (i64 first = 0; first < count; first += ROWS, sums += ROWS * PANEL, steps += ROWS) {
    gemm::WordPanel<gemm::add_pairs<METHOD>> lanes{{panel, PANEL}};
    if constexpr (VALUES) {
      StridedRows<i32, 1, i64> values(a + first, pitch);
      multiply_tile<ROWS, WIDTH, 2, 1>(words, values, lanes, &prefetcher, finish);
    } else {
      StridedRows<i32, WORDS, Fixed<1>> keys(a + first * WORDS);
      multiply_tile<ROWS, WIDTH, 2, 1>(words, keys, lanes, &prefetcher, finish);
    }
  }
}

template <bool VALUES> auto multiplier(i64 vectors) {
  using gemm::DOT, gemm::WIDENED;
  static constexpr decltype(&multiply_codes<DOT, 1, VALUES>) TABLE[][VECTORS] = {
      {multiply_codes<WIDENED, 1, VALUES>, multiply_codes<WIDENED, 2, VALUES>, multiply_codes<WIDENED, 3, VALUES>},
      {multiply_codes<DOT, 1, VALUES>, multiply_codes<DOT, 2, VALUES>, multiply_codes<DOT, 3, VALUES>}};
  return TABLE[gemm::HAS_DOT][vectors - 1];
}

// The largest of some steps, or NaN if there is one: their bits order as integers.
inline T largest_of(const T* steps, i64 count) {
  Mask<L> largest{};
  for (i64 at = 0; at < count; at += L) {
    const auto bits = read<L>((const i32*)steps + at) & 0x7fffffff & (iota<i32, L>() < i32(count - at));
    largest = higher(largest, bits);
  }
  return bit_cast<T>(combine_lanes<Higher>(largest));
}

// Rounds a panel's weights, whose codes take their place unless a row is wild.
template <int WIDTH> bool round_weights(T* weights, i64 keys, T* steps) {
  FL_UNROLL for (int v = 0; v < WIDTH; ++v) write(weights + keys * PANEL + v * L, V{});
  T* const end = weights + keys * PANEL;
  V squares[WIDTH][2] = {}, inverses[WIDTH];
  for (const T* pair = weights; pair < end; pair += 2 * PANEL)
    FL_UNROLL for (int v = 0; v < WIDTH; ++v)
      FL_UNROLL for (int half = 0; half < 2; ++half) {
        const V weight = read<L>(pair + half * PANEL + v * L);
        squares[v][half] = fma(weight, weight, squares[v][half]);
      }
  FL_UNROLL for (int v = 0; v < WIDTH; ++v) {
    const gemm::Scales scales([&](V boosts) FL_LAMBDA {
      if (!any(boosts != 1)) return squares[v][0] + squares[v][1];
      V sum{};
      for (const T* from = weights + v * L; from < end; from += PANEL)
        sum = fma(read<L>(from) * boosts, read<L>(from) * boosts, sum);
      return sum;
    });
    // A row too tiny for one factor to scale it is wild too.
    write(steps + v * L, scales.steps), inverses[v] = scales.inverses * scales.boosts;
    if (any(gemm::are_wild(scales.steps) | gemm::are_wild(inverses[v] * 0x1p-30f))) return false;
  }
  for (T *pair = weights, *to = weights; pair < end; pair += 2 * PANEL, to += PANEL)
    FL_UNROLL for (int v = 0; v < WIDTH; ++v) {
      auto codes = [&](i64 at) FL_LAMBDA { return gemm::rounded(read<L>(pair + at + v * L), V{} + 1, inverses[v]); };
      write((i32*)to + v * L, gemm::picked<gemm::LowHalves>(codes(0), codes(PANEL)));
    }
  return true;
}

// The codes of one product of rows and keys.
struct alignas(CACHE_LINE) RoundedDot {
  struct alignas(CACHE_LINE) Rows {
    i32 words[WORDS * PANEL];
    T steps[PANEL], largest;
  } panels[lesser(ATTENTION_GROUP_ROWS / PANEL, MOST_PANELS)];
  i32 words[(ATTENTION_KEYS + L) * WORDS];  // a tile may overrun the keys
  T steps[ATTENTION_KEYS + L], largest;

  void take_rows(i64 member, const T* panel, i64 count, i64 depth) {
    Rows& rows = panels[member];
    for (i64 at = 0; at < count; at += L)
      write(rows.steps + at, gemm::round_along_outer({panel + at, 1, PANEL}, All{}, depth, rows.words + at, PANEL));
    rows.largest = largest_of(rows.steps, count);
  }

  void take_keys(const T* from, i64 pitch, i64 count, i64 depth) {
    for (i64 at = 0; at < count; at += L, from += L * pitch)
      write(steps + at, gemm::round_along_k({from, pitch, 1}, lesser(count - at, L), depth, words + at * WORDS));
    largest = largest_of(steps, count);
  }

  // A product's error is in proportion to the norms of its operands, which may multiply to `most_norms`.
  bool multiply(i64 member, i64 vectors, Range keys, i64 depth, T most_norms, T* to, Prefetcher& prefetcher) const {
    const Rows& rows = panels[member];
    if (!(rows.largest * largest * (T(ROUNDED_NORM) * ROUNDED_NORM) <= most_norms)) return false;
    multiplier<false>(vectors)(words + keys.begin * WORDS, WORDS, steps + keys.begin, size(keys),
                               ceil_div(depth, 2), rows.words, rows.steps, to, nullptr, prefetcher);
    return true;
  }
};

// The codes of one block of values.
struct alignas(CACHE_LINE) RoundedSum {
  static constexpr i64 PITCH = gemm::BLOCK + CACHE_LINE / sizeof(i32);
  static constexpr T COARSEST = 1.0f / 256;  // the columns' steps, over the elements of any one value

  i32 words[WORDS * PITCH];
  T steps[gemm::BLOCK];
  bool is_fine;

  // A row may attend to one small value alone, so none may be lost beside far larger ones, which it may mask.
  // The values must be padded with zeros to whole vectors.
  void take_values(const T* from, i64 pitch, i64 count, i64 columns) {
    V all_steps{};
    for (i64 at = 0; at < columns; at += L) {
      const V found = gemm::round_along_outer({from + at, 1, pitch}, All{}, count, words + at, PITCH);
      write(steps + at, found), all_steps += found;
    }
    const T least = combine_lanes<Add>(all_steps) / COARSEST;
    is_fine = least < gemm::LARGEST_STEP;
    for (i64 first = 0; first < count; first += L) {
      V sizes[L] = {};
      for (i64 at = 0; at < columns; at += L)
        FL_UNROLL for (int key = 0; key < L; ++key)
          sizes[key] += abs(read<L>(from + lesser(first + key, count - 1) * pitch + at));
      const V size = lane_sums<L>(sizes);
      is_fine &= !any((size > 0) & (size < least));
    }
  }

  // The keys must begin at a whole word.
  bool multiply(T* weights, i64 vectors, Range keys, i64 columns, T* sums, const T* decay,
                Prefetcher& prefetcher) const {
    static constexpr decltype(&round_weights<1>) BY_WIDTH[] = {round_weights<1>, round_weights<2>, round_weights<3>};
    alignas(CACHE_LINE) T row_steps[PANEL];
    if (!is_fine || !BY_WIDTH[vectors - 1](weights, size(keys), row_steps)) return false;
    multiplier<true>(vectors)(words + keys.begin / 2 * PITCH, PITCH, steps, columns, ceil_div(size(keys), 2),
                              (const i32*)weights, row_steps, sums, decay, prefetcher);
    return true;
  }
};

struct Rounded {
  RoundedDot dots[ATTENTION_MAX_DOTS];
  RoundedSum sums[ATTENTION_MAX_SUMS];
};
static_assert(sizeof(Rounded) <= ATTENTION_ROUNDED_BYTES);

}  // namespace fl::attention
