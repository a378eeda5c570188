// Exponentials, logarithms, powers and the hyperbolic functions.
#pragma once
#include "simd/polynomial.h"

namespace fl::detail {

// x = n ln(2) + r with |r| <= ln(2) / 2. The low bits of `biased` hold n + bias.
template <class V> struct PowerOfTwo {
  V n, r;
  BitsOf<V> biased;
};
template <class V> FL_INLINE PowerOfTwo<V> reduce_by_ln2(V x, int bias) {
  using F = FormatOf<V>;
  const V rounder = filled<V>(ROUNDER<V> + bias);
  const V rounded = fma(x, filled<V>(1 / LN2), rounder), n = rounded - rounder;
  return {n, fma(n, filled<V>(-F::LN2_LOW), fma(n, filled<V>(-F::LN2_HIGH), x)), bits_of(rounded)};
}

template <class V> FL_INLINE V exp_near_zero(V r) { return fma(horner(r, Fit<V>::EXP), r, filled<V>(1)); }
template <class V> FL_INLINE V expm1_near_zero(V r) { return fma(r * r, horner(r, Fit<V>::EXPM1), r); }

// x 2^n for a whole n, which may reach denormals and infinity. Lanes whose argument is below the limit are zero,
// and never underflow: that costs a microcode assist of some 150 cycles, and masked softmax is full of them.
template <class V> FL_INLINE V scaled(V x, V n, V argument, Element<V> vanishes_below) {
#if defined(__AVX512F__)
  constexpr int NOT_LESS = 21;
  const V limit = filled<V>(vanishes_below);
  if constexpr (IS_SINGLE<V>) {
    const auto nonzero = __builtin_ia32_cmpps512_mask(argument, limit, NOT_LESS, -1, CURRENT_ROUNDING);
    return __builtin_ia32_scalefps512_mask(x, n, V{}, nonzero, CURRENT_ROUNDING);
  } else {
    const auto nonzero = __builtin_ia32_cmppd512_mask(argument, limit, NOT_LESS, -1, CURRENT_ROUNDING);
    return __builtin_ia32_scalefpd512_mask(x, n, V{}, nonzero, CURRENT_ROUNDING);
  }
#else
  using F = FormatOf<V>;  // 2^n is applied in two halves
  const auto vanishes = argument < vanishes_below;
  const BitsOf<V> biased = vanishes ? BitsOf<V>{} : bits_of(n + (ROUNDER<V> + 2 * F::BIAS));
  const BitsOf<V> half = biased >> 1 << F::MANTISSA_BITS, other_half = (biased << F::MANTISSA_BITS) - half;
  return (vanishes ? V{} : x) * bit_cast<V>(half) * bit_cast<V>(other_half);
#endif
}

template <class V> FL_INLINE V inline_exp(V x) {
  const auto [n, r, biased] = reduce_by_ln2(at_most(x, FormatOf<V>::EXP_IS_INFINITE), 0);
  return scaled(exp_near_zero(r), n, x, FormatOf<V>::EXP_IS_ZERO);
}

template <class V> FL_INLINE V inline_exp2(V x) {
  using F = FormatOf<V>;
  const V bounded = at_most(x, F::BIAS + 2), n = bounded + ROUNDER<V> - ROUNDER<V>;
  return scaled(expm1_near_zero((bounded - n) * Element<V>(LN2)) + 1, n, x, -F::BIAS - F::MANTISSA_BITS - 2);
}

// Its error before the last rounding is far below half an ULP, so a result that can be exact is.
template <class V> FL_INLINE V exp_of(DoubleWord<V> x) {
  using F = FormatOf<V>;
  const V bounded = at_most(x.high, F::EXP_IS_INFINITE), n = reduce_by_ln2(bounded, 0).n;
  const V low = x.high < F::EXP_IS_INFINITE ? x.low : V{};
  const auto r = exact_sum(fma(n, filled<V>(-F::LN2_HIGH), bounded), fma(n, filled<V>(-F::LN2_LOW), low));
  const auto linear = exact_sum(filled<V>(1), r.high);
  const V rest = fma(r.high * r.high, horner(r.high, Fit<V>::EXPM1), fma(r.low, linear.high, linear.low));
  return scaled(linear.high + rest, n, x.high, F::EXP_IS_ZERO);
}

template <class V> FL_INLINE V inline_expm1(V x) {
  using F = FormatOf<V>;
  const V bounded = x < -40 ? filled<V>(-40) : at_most(x, F::EXP_IS_INFINITE);
  const auto [n, r, biased] = reduce_by_ln2(bounded, F::BIAS - 1);
  const V half_scale = bit_cast<V>(biased << F::MANTISSA_BITS);  // 2^n itself may overflow
  const V half = fma(expm1_near_zero(r), half_scale, half_scale - 0.5f);
  return abs(x) < 0x1p-60f ? x : half + half;
}

// exp(a) / 2 for a positive a. It is still finite where exp(a) has just overflowed.
template <class V> FL_INLINE V half_exp(V a) {
  const auto [n, r, biased] = reduce_by_ln2(at_most(a, FormatOf<V>::EXP_IS_INFINITE + 1), 0);
  return scaled(expm1_near_zero(r) + 1, n - 1, a, 0);
}

template <class V> FL_INLINE V inline_cosh(V x) {
  const V half = half_exp(abs(x));
  return half + 0.25f / at_most(half, 0x1p60f);
}

template <class V> FL_INLINE V inline_sinh(V x) {
  const V a = abs(x), half = half_exp(a), near_zero = fma(a * a * a, horner(a * a, Fit<V>::SINH), a);
  return times_sign(a < 1 ? near_zero : half - 0.25f / at_most(half, 0x1p60f), bits_of(x));
}

// tanh(a) = t / (t + 1), where t = expm1(2 a) / 2. It is too flat to need ln(2) in two parts.
template <class V> FL_INLINE V inline_tanh(V x) {
  using F = FormatOf<V>;
  const V a = at_most(abs(x), IS_SINGLE<V> ? 10 : 20), rounder = filled<V>(ROUNDER<V> + F::BIAS);
  const V rounded = fma(a, filled<V>(2 / LN2), rounder);
  const V r = fma(rounded - rounder, filled<V>(-LN2 / 2), a);
  const V scale = bit_cast<V>(bits_of(rounded) << F::MANTISSA_BITS);
  const V near_zero = fma(r * r, horner(r, Fit<V>::HALF_EXPM1_OF_TWICE), r);
  const V t = fma(near_zero, scale, fma(scale, filled<V>(0.5f), filled<V>(-0.5f)));
  return times_sign(t / (t + 1.0f), bits_of(x));
}

// x = 2^exponent mantissa, with the mantissa in [0.75, 1.5).
// Where log(x) is infinite or NaN, one of the two carries that value.
template <class V> struct Factored {
  V exponent, mantissa;
};
template <class V> FL_INLINE Factored<V> factor(V x) {
#if defined(__AVX512F__)
  constexpr int FROM_THREE_QUARTERS = 3, NAN_IF_NEGATIVE = 3 << 2, MODE = FROM_THREE_QUARTERS | NAN_IF_NEGATIVE;
  V mantissa, exponent;
  if constexpr (IS_SINGLE<V>) {
    mantissa = __builtin_ia32_getmantps512_mask(x, MODE, V{}, -1, CURRENT_ROUNDING);
    exponent = __builtin_ia32_getexpps512_mask(x, V{}, -1, CURRENT_ROUNDING);
  } else {
    mantissa = __builtin_ia32_getmantpd512_mask(x, MODE, V{}, -1, CURRENT_ROUNDING);
    exponent = __builtin_ia32_getexppd512_mask(x, V{}, -1, CURRENT_ROUNDING);
  }
  return {mantissa < 1 ? exponent + 1 : exponent, mantissa};
#else
  using F = FormatOf<V>;
  constexpr Element<V> WHOLE = 1LL << F::MANTISSA_BITS;
  const auto denormal = x < F::SMALLEST_NORMAL;
  const BitsOf<V> normal = bits_of(denormal ? x * WHOLE : x), one = bits_of(filled<V>(1));
  const BitsOf<V> biased = (normal + (one - bits_of(filled<V>(0.75)))) >> F::MANTISSA_BITS;
  const V bias = denormal ? filled<V>(WHOLE + F::BIAS + F::MANTISSA_BITS) : filled<V>(WHOLE + F::BIAS);
  const V exponent = bit_cast<V>(biased | bits_of(filled<V>(WHOLE))) - bias;
  const V not_positive = x == 0 ? filled<V>(-INFINITE<V>) : filled<V>(NOT_A_NUMBER<V>);
  return {x > 0 ? (x < INFINITE<V> ? exponent : x) : not_positive,
          bit_cast<V>(normal + one - (biased << F::MANTISSA_BITS))};
#endif
}

template <class V> FL_INLINE V log_near_one(V mantissa) {
  const V f = mantissa - filled<V>(1);
  if constexpr (IS_SINGLE<V>) return fma(f * f, horner(f, Fit<V>::LOG), f);
  else {
    const V s = f / (f + 2.0), z = s * s;  // 2 s = f - s f, and f is exact
    return fma(s, fma(z, horner(z, Fit<V>::LOG), -f), f);
  }
}

template <class V> FL_INLINE V inline_log(V x) {
  const auto [exponent, mantissa] = factor(x);
  return fma(exponent, filled<V>(LN2), log_near_one(mantissa));
}

template <class V> FL_INLINE V inline_log1p(V x) {
  const V sum = x + 1.0f, kept = sum - 1.0f;
  const V correction = kept == x ? V{} : (x - kept) / sum;  // for what rounding the sum lost
  return sum == 1.0f ? x : inline_log(sum) + correction;
}

// log(m) = 2 s + 2/3 s^3 + s^5 P(s^2), where s = (m - 1) / (m + 1). The first two terms keep twice the digits.
// Where the logarithm is not finite, it is the high word, and the low one means nothing.
template <class V> FL_INLINE DoubleWord<V> precise_log(V x) {
  using F = FormatOf<V>;
  const auto [exponent, mantissa] = factor(x);
  const V f = mantissa - 1;
  const auto divisor = exact_sum(filled<V>(2), f);
  const V inverse = 1 / divisor.high, s = f * inverse;
  const auto back = exact_product(s, divisor.high);
  const V s_low = fma(-s, divisor.low, f - back.high - back.low) * inverse;
  const auto square = exact_product(s, s), cube = exact_product(square.high, s);
  const auto cubic = times<V>({cube.high, fma(square.low, s, cube.low)}, double_word<V>(Fit<V>::TWO_THIRDS));
  const auto series = exact_sum(s + s, cubic.high), sum = exact_sum(exponent * F::LN2_HIGH, series.high);
  const V small = fma(s_low + s_low, square.high + 1, cubic.low) + series.low + sum.low;
  const V tail = fma(cube.high * square.high, horner(square.high, Fit<V>::LOG_TAIL), small);
  const auto [high, low] = exact_sum(sum.high, fma(exponent, filled<V>(F::LN2_LOW), tail));
  return {abs(sum.high) < INFINITE<V> ? high : sum.high, low};
}

// That of a power of ten is exact.
template <class V> FL_INLINE V inline_log10(V x) {
  const auto logarithm = precise_log(x), product = times(logarithm, double_word<V>(Fit<V>::LOG10_OF_E));
  return abs(logarithm.high) < INFINITE<V> ? product.high + product.low : logarithm.high;
}

template <class V> FL_INLINE V inline_log2(V x) {
  const auto [exponent, mantissa] = factor(x);
  return fma(log_near_one(mantissa), filled<V>(1 / LN2), exponent);
}

template <class V> FL_INLINE V inline_pow(V x, V y) {
  const V a = abs(x);
  const auto logarithm = precise_log(a), product = exact_product(y, logarithm.high);
  const V size = exp_of<V>({product.high, fma(y, logarithm.low, product.low)});
  if (!any(~((x > 0) & (size == size)))) return size;
  const V positive = (y == 0) | (x == 1) | ((a == 1) & (y == y)) ? filled<V>(1) : size;
  const auto is_whole = trunc(y) == y, is_odd = is_whole & (trunc(y * 0.5f) * 2 != y);
  const V result = is_odd ? times_sign(positive, bits_of(x)) : positive;
  return (x < 0) & (a < INFINITE<V>) & ~is_whole ? filled<V>(NOT_A_NUMBER<V>) : result;
}

// log1p(small) while the square of `a` cannot overflow, and then log(2 a), to which both inverses tend.
template <class V> FL_INLINE V area(V a, V small) {
  const auto is_huge = a > 0x1p60f;
  return inline_log1p(is_huge ? a : small) + (is_huge ? filled<V>(LN2) : V{});
}

template <class V> FL_INLINE V inline_asinh(V x) {
  const V a = abs(x);
  return times_sign(area(a, a + a * a / (1 + sqrt(fma(a, a, filled<V>(1))))), bits_of(x));
}

template <class V> FL_INLINE V inline_acosh(V x) {
  const V t = x - 1;
  return x < 1 ? filled<V>(NOT_A_NUMBER<V>) : area(x, t + sqrt(fma(t, t, t + t)));
}

template <class V> FL_INLINE V inline_atanh(V x) {
  const V a = abs(x);
  return times_sign(inline_log1p((a + a) / (1 - a)) * 0.5f, bits_of(x));
}

}  // namespace fl::detail
