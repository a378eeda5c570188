// The arithmetic of the attention driver, on one block of keys. Operands are padded with zeros.
#pragma once
#include "driver/policies.h"
#include "simd/aggregates.h"

namespace fl::attention {

using T = FL_ELEMENT;
constexpr int L = VECTOR_BYTES / sizeof(T);
using V = Vec<T, L>;

constexpr int HEIGHT = VECTOR_REGISTERS / 4, VECTORS = 3, PANEL = VECTORS * L;  // a tile of sums in registers
constexpr i64 MOST_PANELS = 16;                                                  // in a group
constexpr T INFINITE = __builtin_inf();
constexpr T NEGLIGIBLE = sizeof(T) == 4 ? NEGLIGIBLE_IN_FLOAT32 : NEGLIGIBLE_IN_FLOAT64;

// exp(x) for x up to about 0. It is never denormal, which would stall each product that it enters.
FL_INLINE V weight_of(V x) {
  using F = detail::FloatFormat<T>;
  const auto [n, r, biased] = detail::reduce_by_ln2(x, F::BIAS);
  return x < -NEGLIGIBLE ? V{} : detail::exp_near_zero(r) * bit_cast<V>(biased << F::MANTISSA_BITS);
}

// Passes over NaN, which reaches the result through its weight.
template <class X> FL_INLINE X higher(X peak, X x) {
#if defined(__AVX2__)
  if constexpr (same<X, V> && sizeof(T) == 4) {
    asm("vmaxps %0, %1, %0" : "+v"(peak) : "v"(x));
    return peak;
  }
#endif
  return x > peak ? x : peak;
}
struct Higher { template <class X> static FL_INLINE X of(X a, X b) { return higher(a, b); } };

// What is subtracted from a row's scores.
template <class X> FL_INLINE X shift_of(X peak) { return peak == -INFINITE ? X{} : peak; }

// Panels: lanes run along rows, so that softmax needs no work across lanes, and neither keys nor values
// are transposed. sums[s] = sums[s] * decay + the sum over k of a(s, k) * panel[k], for s below `count`.
// Keys have a(s, k) = a[s * pitch + k] and no decay; values have a[k * pitch + s].
template <int WIDTH, bool VALUES>
void multiply_panel(const T* a, i64 pitch, i64 count, i64 depth, const T* panel, T* sums, const T* decay,
                    Prefetcher& prefetcher) {
  auto finish = [&](auto& products) FL_LAMBDA {
    if (VALUES && decay) add_to_decayed(products, sums, PANEL, decay);
    else store_sums(products, sums, Fixed<PANEL>{}, false);
  };
  for (i64 first = 0; first < count; first += HEIGHT, sums += HEIGHT * PANEL) {
    FloatPanel<T, T, Fixed<PANEL>, (WIDTH > 1)> lanes(panel);
    if constexpr (VALUES) {
      StridedRows<T, 1, i64> values(a + first, pitch);
      multiply_tile<HEIGHT, WIDTH, 2, 1>(depth, values, lanes, &prefetcher, finish);
    } else {
      ClampedRows<T, HEIGHT, 1> keys(a + first * pitch, pitch, count - first, depth);
      multiply_tile<HEIGHT, WIDTH, 2, 1>(depth, keys, lanes, &prefetcher, finish);
    }
  }
}

// One step of the online softmax: scores become weights, and earlier sums must shrink by `decay`.
template <int WIDTH> void weigh_panel(T* tile, i64 keys, bool normalizes, T* peaks, T* totals, T* decay) {
  V peak[WIDTH], shift[WIDTH], total[WIDTH];
  FL_UNROLL for (int p = 0; p < WIDTH; ++p) peak[p] = shift[p] = read<L>(peaks + p * L), total[p] = V{};
  for (i64 key = 0; normalizes && key < keys; key += 2)
    FL_UNROLL for (int p = 0; p < WIDTH; ++p) {
      peak[p] = higher(peak[p], read<L>(tile + key * PANEL + p * L));
      shift[p] = higher(shift[p], read<L>(tile + lesser(key + 1, keys - 1) * PANEL + p * L));
    }
  FL_UNROLL for (int p = 0; p < WIDTH; ++p) peak[p] = higher(peak[p], shift[p]), shift[p] = shift_of(peak[p]);
  for (T *at = tile, *end = tile + keys * PANEL; at < end; at += PANEL)
    FL_UNROLL for (int p = 0; p < WIDTH; ++p) {
      const V weight = weight_of(read<L>(at + p * L) - shift[p]);
      write(at + p * L, weight), total[p] += weight;
    }
  FL_UNROLL for (int p = 0; p < WIDTH; ++p) {
    const V shrink = weight_of(read<L>(peaks + p * L) - shift[p]);
    write(totals + p * L, fma(read<L>(totals + p * L), shrink, total[p]));
    write(peaks + p * L, peak[p]), write(decay + p * L, shrink);
  }
}

// Lane s is the sum of the lanes of vectors[s].
template <int COUNT> FL_INLINE V lane_sums(const V* vectors) {
  if constexpr (COUNT == 1) return *vectors;
  else {
    const V a = lane_sums<COUNT / 2>(vectors), b = lane_sums<COUNT / 2>(vectors + COUNT / 2);
    return shuffle<EveryOther<0>>(a, b) + shuffle<EveryOther<1>>(a, b);
  }
}

constexpr int LOADS_PER_PREFETCH = 2;  // for single rows

// Single rows: lanes run along the depth, then along the keys, then along the columns.
inline void multiply_keys(const T* keys, i64 pitch, i64 count, i64 depth, const T* row, T* products,
                          const T*, Prefetcher& prefetcher) {
  const char* ahead = prefetcher.cursor;
  for (i64 first = 0; first < count; first += L, keys += L * pitch) {
    V sum[L];
    FL_UNROLL for (int s = 0; s < L; ++s) sum[s] = V{};
    vectors<L>(0, depth, [&](i64 vector, auto live) FL_LAMBDA {
      prefetcher.prefetch<L / LOADS_PER_PREFETCH, STREAMING_LOCALITY>(ahead);
      const V query = read<L>(row + vector * L);
      const T* from = keys + vector * L;
      FL_UNROLL for (int s = 0; s < L; ++s, from += pitch) sum[s] = fma(load<L>(from, live), query, sum[s]);
    });
    write(products + first, lane_sums<L>(sum));
  }
  prefetcher.cursor = ahead;
}

inline void weigh_row(T* scores, i64 keys, bool normalizes, T* peak, T* total, T* decay) {
  write(scores + keys, splat<L>(-INFINITE));
  V highest = splat<L>(*peak), sum{};
  for (i64 key = 0; normalizes && key < keys; key += L) highest = higher(highest, read<L>(scores + key));
  const T new_peak = combine_lanes<Higher>(highest), shift = shift_of(new_peak);
  for (i64 key = 0; key < keys; key += L) {
    const V weight = weight_of(read<L>(scores + key) - shift);
    write(scores + key, weight), sum += weight;
  }
  *decay = weight_of(splat<L>(*peak - shift))[0];
  *total = *total * *decay + combine_lanes<Add>(sum), *peak = new_peak;
}

constexpr int ROW_VECTORS = 8;  // of sums, in registers

// One row's weighted sum, for columns that take at most WIDTH vectors. `last` says which lanes of the last exist.
template <int WIDTH = ROW_VECTORS>
FL_INLINE void weigh_values(i64 count, Mask<L> last, const T* values, i64 pitch, i64 keys, const T* weights, T* sums,
                            const T* decay, Prefetcher& prefetcher) {
  if constexpr (WIDTH > 1)
    if (count < WIDTH)
      return weigh_values<WIDTH - 1>(count, last, values, pitch, keys, weights, sums, decay, prefetcher);
  const char* ahead = prefetcher.cursor;
  V sum[WIDTH] = {};
  for (i64 key = 0; key < keys; ++key, values += pitch) {
    prefetcher.prefetch<ceil_div(WIDTH, LOADS_PER_PREFETCH), STREAMING_LOCALITY>(ahead);
    FL_UNROLL for (int p = 0; p < WIDTH; ++p) {
      const V lanes = p + 1 < WIDTH ? read<L>(values + p * L) : load<L>(values + p * L, last);
      sum[p] = fma(lanes, splat<L>(weights[key]), sum[p]);
    }
  }
  FL_UNROLL for (int p = 0; p < WIDTH; ++p, sums += L)
    write(sums, decay ? fma(read<L>(sums), splat<L>(*decay), sum[p]) : sum[p]);
  prefetcher.cursor = ahead;
}

inline void multiply_values(const T* values, i64 pitch, i64 columns, i64 keys, const T* weights, T* sums,
                            const T* decay, Prefetcher& prefetcher) {
  const i64 vectors = ceil_div(columns, L), passes = ceil_div(vectors, ROW_VECTORS);
  for (i64 pass = 0; pass < passes; ++pass) {
    const Range own = passes > 1 ? part(vectors, pass, passes) : Range{0, vectors};
    const Mask<L> last = iota<i32, L>() < i32(columns - (own.end - 1) * L);
    weigh_values(size(own), last, values + own.begin * L, pitch, keys, weights, sums + own.begin * L, decay,
                 prefetcher);
  }
}

struct Arithmetic {
  decltype(&multiply_keys) products, sums;
  decltype(&weigh_row) weigh;
};
template <int WIDTH>
constexpr Arithmetic OF_PANEL{multiply_panel<WIDTH, false>, multiply_panel<WIDTH, true>, weigh_panel<WIDTH>};
// By the vectors in a panel; a single row has none.
constexpr Arithmetic ARITHMETIC[] = {
    {multiply_keys, multiply_values, weigh_row}, OF_PANEL<1>, OF_PANEL<2>, OF_PANEL<VECTORS>};

}  // namespace fl::attention
