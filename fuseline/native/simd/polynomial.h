// What the transcendental functions are built from. All of it works on whole vectors of f32 or f64.
#pragma once
#include "simd/coefficients.h"
#include "simd/exact.h"

namespace fl::detail {

template <class T> struct FloatFormat;
template <> struct FloatFormat<f32> {
  static constexpr int MANTISSA_BITS = 23, BIAS = 127;
  static constexpr f32 SMALLEST_NORMAL = 0x1p-126f, EXP_IS_ZERO = -104, EXP_IS_INFINITE = 89;
  // The high part is short enough for its product with any exponent to be exact.
  static constexpr f32 LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;
};
template <> struct FloatFormat<f64> {
  static constexpr int MANTISSA_BITS = 52, BIAS = 1023;
  static constexpr f64 SMALLEST_NORMAL = 0x1p-1022, EXP_IS_ZERO = -746, EXP_IS_INFINITE = 710;
  static constexpr f64 LN2_HIGH = 0x1.62e42fefap-1, LN2_LOW = 0x1.cf79abc9e3b3ap-40;
};

constexpr f64 LN2 = 0.6931471805599453, PI = 3.141592653589793;
template <class V> using FormatOf = FloatFormat<Element<V>>;
template <class V> using Fit = Coefficients<Element<V>>;
template <class V> constexpr bool IS_SINGLE = same<Element<V>, f32>;
template <class V> constexpr Element<V> INFINITE = __builtin_inf();
template <class V> constexpr Element<V> NOT_A_NUMBER = __builtin_nan("");
// Adding this rounds a small number to an integer, which is left in the low bits of the sum.
template <class V> constexpr Element<V> ROUNDER = 3LL << (FormatOf<V>::MANTISSA_BITS - 1);
#if defined(__AVX512F__)
constexpr int CURRENT_ROUNDING = 4;
#endif
#if defined(__FMA__) || defined(__aarch64__)
constexpr bool HAS_FMA = true;
#else
constexpr bool HAS_FMA = false;
#endif

template <class V> FL_INLINE V filled(Element<V> x) { return splat<LANES<V>>(x); }
template <class V> FL_INLINE V times_sign(V x, BitsOf<V> sign) {
  return bit_cast<V>(bits_of(x) ^ (sign & bits_of(-V{})));
}

// Keeps NaN. GCC would spend a compare and a blend on the plain form.
template <class V> FL_INLINE V at_most(V x, Element<V> bound) {
  const V limit = filled<V>(bound);
#if defined(__AVX2__)
  if constexpr (IS_SINGLE<V>) asm("vminps %2, %1, %0" : "=v"(x) : "v"(limit), "v"(x));
  else asm("vminpd %2, %1, %0" : "=v"(x) : "v"(limit), "v"(x));
  return x;
#else
  return limit < x ? limit : x;
#endif
}

// The higher terms of a long polynomial form two chains, the even and the odd, which halves the wait.
template <class V, int N> FL_INLINE V horner(V x, const Element<V> (&coefficients)[N]) {
  constexpr int LONGEST_CHAIN = 9, SERIAL = N <= LONGEST_CHAIN ? N - 1 : 2 + N % 2;
  V sum = filled<V>(coefficients[N - 1]);
  if constexpr (N > LONGEST_CHAIN) {
    V lower = filled<V>(coefficients[N - 2]);
    FL_UNROLL for (int i = N - 3; i > SERIAL; i -= 2) {
      sum = fma(sum, x * x, filled<V>(coefficients[i]));
      lower = fma(lower, x * x, filled<V>(coefficients[i - 1]));
    }
    sum = fma(sum, x, lower);
  }
  FL_UNROLL for (int i = SERIAL - 1; i >= 0; --i) sum = fma(sum, x, filled<V>(coefficients[i]));
  return sum;
}

// A number with twice the digits: the sum of two, of which the second is far smaller.
template <class V> struct DoubleWord { V high, low; };

template <class V> FL_INLINE DoubleWord<V> double_word(const Element<V> (&parts)[2]) {
  return {filled<V>(parts[0]), filled<V>(parts[1])};
}

// The first operand must be zero, or at least as large as the second.
template <class V> FL_INLINE DoubleWord<V> exact_sum(V larger, V smaller) {
  const V sum = larger + smaller;
  return {sum, smaller - (sum - larger)};
}

template <class V> FL_INLINE DoubleWord<V> exact_product(V a, V b) {
  const V product = a * b;
  if constexpr (HAS_FMA) return {product, fma(a, b, -product)};
  constexpr int HALF = FormatOf<V>::MANTISSA_BITS / 2 + 1;
  const V a1 = bit_cast<V>(bits_of(a) >> HALF << HALF), b1 = bit_cast<V>(bits_of(b) >> HALF << HALF);
  return {product, a1 * b1 - product + a1 * (b - b1) + (a - a1) * b1 + (a - a1) * (b - b1)};
}

template <class V> FL_INLINE DoubleWord<V> times(DoubleWord<V> a, DoubleWord<V> b) {
  const auto [high, low] = exact_product(a.high, b.high);
  return {high, fma(a.high, b.low, fma(a.low, b.high, low))};
}

// Has libm compute the chosen lanes again. It is for arguments that are rare.
template <class M, class F, class V> __attribute__((noinline, cold)) V redo(M chosen, F function, V x, V result) {
  for (int at = 0; at < LANES<V>; ++at)
    if (chosen[at]) result[at] = function(x[at]);
  return result;
}
template <class M, class F, class V> FL_INLINE V with_libm(M chosen, F function, V x, V result) {
  return __builtin_expect(any(chosen), 0) ? redo(chosen, function, x, result) : result;
}

}  // namespace fl::detail
