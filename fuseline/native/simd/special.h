// The error function, its complement, and the logarithm of the gamma function.
#pragma once
#include "simd/exponential.h"
#include "simd/trigonometric.h"

namespace fl::detail {

#if defined(__AVX512F__)
template <class V> FL_INLINE V look_up(const f32 (&table)[32], V index_in_low_bits) {
  const Mask<16> index = bit_cast<Mask<16>>(index_in_low_bits);
#if defined(__clang__)
  return __builtin_ia32_vpermi2varps512(read<16>(table), index, read<16>(table + 16));
#else
  return __builtin_shuffle(read<16>(table), read<16>(table + 16), index);
#endif
}

// One quartic around each multiple of 1/8.
template <class V> FL_INLINE V single_erf(V x) {
  constexpr int DEGREE = sizeof ERF_PIECES / sizeof ERF_PIECES[0] - 1, TO_NEAREST_EIGHTH = 3 << 4;
  const V a = at_most(abs(x), 3.93f), piece = a + ROUNDER<V> / 8;
  V r;  // GCC and Clang disagree on this builtin's arguments
  asm("vreduceps %2, %1, %0" : "=v"(r) : "v"(a), "n"(TO_NEAREST_EIGHTH));
  V sum = look_up(ERF_PIECES[DEGREE], piece);
  FL_UNROLL for (int i = DEGREE - 1; i >= 0; --i) sum = fma(sum, r, look_up(ERF_PIECES[i], piece));
  return times_sign(sum, bits_of(x));
}
#else
// y / sqrt(1 + y^2) levels off as erf does, so one short polynomial for y serves every x.
template <class V> FL_INLINE V single_erf(V x) {
  const V a = at_most(abs(x), 4.5f), y = fma(a, horner(a * a, Fit<V>::ERF), a);
  return times_sign(y / sqrt(fma(y, y, filled<V>(1))), bits_of(x));
}
#endif

// In float64, erf(a) = 1 - exp(-a - a P(a)).
template <class V> FL_INLINE V inline_erf(V x) {
  if constexpr (IS_SINGLE<V>) return single_erf(x);
  else {
    const V a = at_most(abs(x), 6);
    return copysign(inline_expm1(-fma(a, horner(a, Fit<V>::ERF), a)), x);
  }
}

// erfc(a) = exp(-a^2) (1 + P(t)) / (1 + 2 a), where t = (a - 3) / (a + 3).
template <class V> FL_INLINE V inline_erfc(V x) {
  const V a = at_most(abs(x), 28), t = (a - 3) / (a + 3), decay = exp_of(exact_product(-a, a));
  const V tail = fma(decay, horner(t, Fit<V>::ERFC), decay) / fma(a, filled<V>(2), filled<V>(1));
  return x < 0 ? 2 - tail : x == 0 ? filled<V>(1) : tail;
}

// From 1 to 3 it is (a - 1) (a - 2) P(a - 2), which keeps both zeros. Below, it is lgamma(a + 1) - log(a).
// Above, it is Stirling's (a - 1/2) (log(a) - 1) + P(1 / a^2) / a and a constant.
template <class V> FL_INLINE V positive_lgamma(V a) {
  const auto [exponent, mantissa] = factor(a);
  const V near_one = log_near_one(mantissa), inverse = 1 / at_most(a, 0x1p60f);
  const V t = a < 1 ? a - 1 : at_most(a, 3) - 2, other_zero = a < 1 ? a : a - 1;
  const V logarithm = a < 1 ? fma(exponent, filled<V>(LN2), near_one) : V{};
  const V small = fma(other_zero * t, horner(t, Fit<V>::LGAMMA), 0 - logarithm);
  const V rest = fma(inverse, horner(inverse * inverse, Fit<V>::STIRLING), filled<V>(0.4189385332046727));
  const V coarse = fma(exponent, filled<V>(FormatOf<V>::LN2_HIGH), filled<V>(-1));
  const V less_one = coarse + fma(exponent, filled<V>(FormatOf<V>::LN2_LOW), near_one);
  return a > 3 ? fma(a - 0.5f, less_one, rest) : small;
}

// Plain lgamma writes the global `signgam`, and Clang has no builtin for these.
extern "C" f32 lgammaf_r(f32, int*) noexcept;
extern "C" f64 lgamma_r(f64, int*) noexcept;

// Below zero it is log(pi / |x sin(pi x)|) - lgamma(-x). Where those two cancel, and at the poles, libm serves.
template <class V> FL_INLINE V inline_lgamma(V x) {
  const V a = abs(x), mirrored = positive_lgamma(a);
  if (!any(x < 0)) return mirrored;
  const V sine = inline_sin(abs(a - round(a)) * Element<V>(PI));
  const V reflected = inline_log(Element<V>(PI) / (a * sine)) - mirrored, size = abs(reflected);
  const auto is_accurate = (size > fma(abs(mirrored), filled<V>(0.5), filled<V>(0.5))) & (size < INFINITE<V>);
  const auto exactly = [](Element<V> one) {
    int sign;
    if constexpr (IS_SINGLE<V>) return lgammaf_r(one, &sign);
    else return lgamma_r(one, &sign);
  };
  return with_libm((x < 0) & ~is_accurate, exactly, x, x < 0 ? reflected : mirrored);
}

}  // namespace fl::detail
