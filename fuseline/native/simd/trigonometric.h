// The trigonometric functions and their inverses.
#pragma once
#include "simd/polynomial.h"

namespace fl::detail {

// Parts of pi / 2, and how far they reduce accurately. Without FMA, products with them must be exact.
template <class T, bool FMA> struct Reducing;
template <> struct Reducing<f32, true> {
  static constexpr f32 PARTS[] = {0x1.921fb6p0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f}, LARGEST = 0x1p18f;
};
template <> struct Reducing<f32, false> {
  static constexpr f32 PARTS[] = {0x1.922p0f, -0x1.2aep-18f, -0x1.deap-31f, 0x1.184698p-44f}, LARGEST = 0x1p12f;
};
template <> struct Reducing<f64, true> {
  static constexpr f64 PARTS[] = {0x1.921fb54442d18p0, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110};
  static constexpr f64 LARGEST = 0x1p40;
};
template <> struct Reducing<f64, false> {
  static constexpr f64 PARTS[] = {0x1.921fb548p0, -0x1.de973dc8p-31, -0x1.9d9cceb8p-62, -0x1.1fc8f8cbb5bf7p-93};
  static constexpr f64 LARGEST = 0x1p22;
};

// |x| = r + quadrant pi / 2, with the sine and the cosine of r. A huge angle is left to libm.
template <class V> struct Angle {
  V sine, cosine;
  BitsOf<V> quadrant;
  decltype(V{} < V{}) is_huge;
};
template <class V> FL_INLINE Angle<V> reduce_angle(V x) {
  using R = Reducing<Element<V>, HAS_FMA>;
  const V a = abs(x), rounded = fma(a, filled<V>(2 / PI), filled<V>(ROUNDER<V>));
  V r = a;
  FL_UNROLL for (auto part : R::PARTS) r = fma(rounded - ROUNDER<V>, filled<V>(-part), r);
  const V z = r * r, sine = fma(r * z, horner(z, Fit<V>::SIN), r);
  return {sine, fma(z, horner(z, Fit<V>::COS), filled<V>(1)), bits_of(rounded), a > R::LARGEST};
}

template <class V> constexpr int TO_SIGN = 8 * sizeof(Element<V>) - 1;  // the shift of the lowest bit

#define FL_LIBM(name)                                               \
  [](Element<V> one) {                                              \
    if constexpr (IS_SINGLE<V>) return __builtin_##name##f(one);    \
    else return __builtin_##name(one);                              \
  }

template <class V> FL_INLINE V inline_sin(V x) {
  const auto [sine, cosine, quadrant, is_huge] = reduce_angle(x);
  const BitsOf<V> sign = quadrant << (TO_SIGN<V> - 1) ^ bits_of(x);
  return with_libm(is_huge, FL_LIBM(sin), x, times_sign((quadrant & 1) == 0 ? sine : cosine, sign));
}

template <class V> FL_INLINE V inline_cos(V x) {
  const auto [sine, cosine, quadrant, is_huge] = reduce_angle(x);
  const BitsOf<V> sign = (quadrant + 1) << (TO_SIGN<V> - 1);
  return with_libm(is_huge, FL_LIBM(cos), x, times_sign((quadrant & 1) == 0 ? cosine : sine, sign));
}

template <class V> FL_INLINE V inline_tan(V x) {
  const auto [sine, cosine, quadrant, is_huge] = reduce_angle(x);
  const auto is_even = (quadrant & 1) == 0;
  const V ratio = (is_even ? sine : cosine) / (is_even ? cosine : sine);
  return with_libm(is_huge, FL_LIBM(tan), x, times_sign(ratio, quadrant << TO_SIGN<V> ^ bits_of(x)));
}

#undef FL_LIBM

// quarters * pi / 2 + angle, for 0, 1 or 2 quarter turns.
template <class V> FL_INLINE V turned(V quarters, V angle) {
  const auto [high, low] = double_word<V>(Fit<V>::HALF_PI);
  return fma(quarters, high, fma(quarters, low, angle));
}

template <class V> FL_INLINE V atan_up_to_one(V t) { return fma(t * t * t, horner(t * t, Fit<V>::ATAN), t); }

template <class V> FL_INLINE V inline_atan(V x) {
  const V a = abs(x), angle = atan_up_to_one(a > 1 ? 1 / a : a);
  return times_sign(a > 1 ? turned(filled<V>(1), -angle) : angle, bits_of(x));
}

template <class V> FL_INLINE V inline_atan2(V y, V x) {
  const V run = abs(x), rise = abs(y), one = filled<V>(1);
  const auto is_steep = rise > run, is_left = copysign(one, x) < 0;
  const V ratio = (is_steep ? run : rise) / (is_steep ? rise : run);
  const V angle = atan_up_to_one(rise == run ? (run == 0 ? V{} : one) : ratio);  // as for two infinities
  const V quarters = is_steep ? one : is_left ? one + one : V{};
  return times_sign(turned(quarters, is_steep ^ is_left ? -angle : angle), bits_of(y));
}

// asin(a) up to a half, and from there on acos(a) / 2.
template <class V> FL_INLINE V arc(V a) {
  const V z = a > 0.5f ? (1 - a) * 0.5f : a * a, s = a > 0.5f ? sqrt(z) : a;
  return fma(s * z, horner(z, Fit<V>::ASIN), s);
}

template <class V> FL_INLINE V inline_asin(V x) {
  const V a = abs(x), angle = arc(a);
  return times_sign(a > 0.5f ? turned(filled<V>(1), angle * -2) : angle, bits_of(x));
}

template <class V> FL_INLINE V inline_acos(V x) {
  const V a = abs(x), angle = times_sign(arc(a), bits_of(x));
  const V quarters = a > 0.5f ? (x < 0 ? filled<V>(2) : V{}) : filled<V>(1);
  return turned(quarters, a > 0.5f ? angle + angle : -angle);
}

// Operands whose squares would overflow or underflow are scaled by a power of two. An infinity beats a NaN.
template <class V> FL_INLINE V inline_hypot(V x, V y) {
  constexpr Element<V> FAR = IS_SINGLE<V> ? 0x1p40 : 0x1p400, SHIFT = IS_SINGLE<V> ? 0x1p96 : 0x1p700;
  const V a = abs(x), b = abs(y), size = a + b, one = filled<V>(1);
  const V scale = size > FAR ? one / SHIFT : size < 1 / FAR ? one * SHIFT : one;
  const V back = size > FAR ? one * SHIFT : size < 1 / FAR ? one / SHIFT : one;
  const V length = sqrt(fma(a * scale, a * scale, b * scale * (b * scale))) * back;
  return (a == INFINITE<V>) | (b == INFINITE<V>) ? filled<V>(INFINITE<V>) : length;
}

}  // namespace fl::detail
