// The error function, its complement, and the logarithm of the gamma function.
#pragma once
#include "simd/exponential.h"
#include "simd/lookups.h"
#include "simd/trigonometric.h"

namespace fl::detail {

#if defined(__AVX512F__)
// One polynomial around each multiple of a width. Two vectors hold all the coefficients of one power.
template <class V> FL_INLINE V inline_erf(V x) {
  constexpr auto& PIECES = Fit<V>::ERF_PIECES;
  constexpr int L = LANES<V>, DEGREE = sizeof PIECES / sizeof PIECES[0] - 1;
  const V a = at_most(abs(x), IS_SINGLE<V> ? 3.93f : 6);
  V piece, r;  // the number of the piece is in the low bits
  if constexpr (IS_SINGLE<V>) {
    constexpr int TO_NEAREST_EIGHTH = 3 << 4;
    piece = a + ROUNDER<V> / 8;  // GCC and Clang disagree on the arguments of the next instruction's builtin
    asm("vreduceps %2, %1, %0" : "=v"(r) : "v"(a), "n"(TO_NEAREST_EIGHTH));
  } else {
    constexpr f64 WIDTH = 13.0 / 32;
    piece = fma(a, filled<V>(1 / WIDTH), filled<V>(ROUNDER<V>));
    r = fma(piece - ROUNDER<V>, filled<V>(-WIDTH), a);
  }
  const auto coefficient = [&](int power) FL_LAMBDA {
    return permute(read<L>(PIECES[power]), read<L>(PIECES[power] + L), bit_cast<decltype(a < a)>(piece));
  };
  V sum = coefficient(DEGREE);
  FL_UNROLL for (int power = DEGREE - 1; power >= 0; --power) sum = fma(sum, r, coefficient(power));
  return times_sign(sum, bits_of(x));
}
#else
// In float32, y / sqrt(1 + y^2) levels off as erf does, so one short polynomial for y serves every x.
// In float64, erf(a) = 1 - exp(-y).
template <class V> FL_INLINE V inline_erf(V x) {
  const V a = at_most(abs(x), IS_SINGLE<V> ? 4.5f : 6), y = fma(a, horner(IS_SINGLE<V> ? a * a : a, Fit<V>::ERF), a);
  if constexpr (IS_SINGLE<V>) return times_sign(y / sqrt(fma(y, y, filled<V>(1))), bits_of(x));
  else return copysign(inline_expm1(-y), x);
}
#endif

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
