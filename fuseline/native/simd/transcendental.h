// Transcendental functions of f32 and f64 registers. The common ones are inline polynomials; the rest
// call libm lane by lane. tests/native/test_transcendental.py holds the error bounds.
//
// Polynomials always run at the hardware's full width, where they cost no more than on one lane.
// So a scalar or a short tail gets the same bits as the body of its loop.
#pragma once
#include "simd/vec.h"

namespace fl {
namespace detail {

// Coefficients, lowest first: written by tools/fit_polynomials.py.
constexpr f32 EXP_F32[] = {0.99999946f, 0.49999145f, 0.16668174f, 0.041898496f, 0.008262605f};
constexpr f64 EXP_F64[] = {1.0, 0.5000000000000008, 0.16666666666666302, 0.04166666666654887,
    0.008333333333558055, 0.001388888893953791, 0.00019841269380436717, 2.4801496767329053e-05,
    2.755769098945135e-06, 2.762908682817593e-07, 2.4968990688085587e-08};
constexpr f32 EXPM1[] = {0.49999997f, 0.16666546f, 0.04166744f, 0.008366253f, 0.0013870283f};
constexpr f32 HALF_EXPM1_OF_TWICE[] = {0.99999994f, 0.66666186f, 0.3333395f, 0.13386005f, 0.044384904f};
constexpr f32 LOG_F32[] = {-0.5000006f, 0.3333355f, -0.24993494f, 0.19977106f, -0.16822092f, 0.14983027f,
    -0.12069934f, 0.054172292f};
constexpr f64 LOG_F64[] = {0.666666666666666, 0.40000000000056646, 0.2857142855583766, 0.22222224295404475,
    0.18181665934811095, 0.15391110237704034, 0.13173623909859888, 0.13842901305462973};
constexpr f32 SIN[] = {-0.16666652f, 0.008332014f, -0.00019495607f};
constexpr f32 COS[] = {-0.5f, 0.04166664f, -0.001388713f, 2.441208e-05f};
constexpr f32 ERF[] = {0.12837918f, 0.34222102f, 0.0804727f, 0.01260436f, 0.0014479359f, 9.8386954e-05f,
    2.4089224e-05f, -1.4949092e-06f, 2.1557614e-07f};
alignas(64) constexpr f32 ERF_PIECES[][32] = {
   {0.0f, 0.1403162f, 0.2763264f, 0.4041169f, 0.5204999f, 0.6232409f, 0.71115565f, 0.7840751f, 0.8427008f,
    0.8883882f, 0.92290014f, 0.94817007f, 0.96610516f, 0.97844374f, 0.9866717f, 0.99199003f, 0.9953223f,
    0.997346f, 0.9985373f, 0.99921703f, 0.999593f, 0.9997946f, 0.9998994f, 0.99995214f, 0.9999779f,
    0.9999901f, 0.9999957f, 0.9999982f, 0.9999993f, 0.9999997f, 0.9999999f, 0.99999994f},
   {1.1283791f, 1.1108849f, 1.0600138f, 0.9803528f, 0.8787826f, 0.76349956f, 0.64293104f, 0.52474505f,
    0.4151075f, 0.31827396f, 0.23652112f, 0.17035978f, 0.11893029f, 0.08047226f, 0.052774996f, 0.03354583f,
    0.020666985f, 0.01234082f, 0.007142319f, 0.004006478f, 0.002178284f, 0.0011478751f, 0.0005862772f,
    0.0002902283f, 0.00013925173f, 6.475868e-05f, 2.91885e-05f, 1.2751428e-05f, 5.399269e-06f, 2.2158465e-06f,
    8.8139683e-07f, 3.3980655e-07f},
   {2.1842496e-05f, -0.13885546f, -0.2649997f, -0.36761722f, -0.43940037f, -0.4771953f, -0.48222977f,
    -0.45918363f, -0.41509095f, -0.35803643f, -0.29566914f, -0.23423542f, -0.17842758f, -0.13078475f,
    -0.09238599f, -0.06284308f, -0.04137735f, -0.026249869f, -0.01610681f, -0.009458487f, -0.005388327f,
    -0.0029690752f, -0.0016308377f, -0.0008189268f, -0.00037128554f, -0.00020711625f, -0.00011777846f,
    -9.838452e-05f, -7.567584e-05f, -2.1540664e-06f, 7.874056e-06f, 3.3535936e-05f},
   {-0.37735376f, -0.3582556f, -0.30878934f, -0.23474444f, -0.14645398f, -0.055760153f, 0.026665883f,
    0.092743374f, 0.13815635f, 0.16227397f, 0.16739985f, 0.15784577f, 0.13872199f, 0.11483552f, 0.09017073f,
    0.06746361f, 0.04824976f, 0.03306346f, 0.021746226f, 0.0137471f, 0.008362273f, 0.0048987893f,
    0.002765893f, 0.0015059317f, 0.0007926702f, 0.00040116895f, 0.0001969961f, 9.322381e-05f, 4.2617314e-05f,
    1.8827757e-05f, 8.041664e-06f, 3.320708e-06f},
   {0.021586213f, 0.0672179f, 0.12585136f, 0.16322497f, 0.18463318f, 0.17797902f, 0.15737842f, 0.11914645f,
    0.06585146f, 0.023456143f, -0.0023243902f, -0.032334354f, -0.036746096f, -0.0452902f, -0.04065704f,
    -0.056050275f, -0.023738397f, -0.020178407f, -0.010055142f, -0.027441796f, -0.023122672f, -0.016571982f,
    0.0014020836f, -0.0057926634f, -0.012924117f, 0.00063665054f, 0.0055718655f, 0.014014156f, 0.0144545855f,
    -0.0015348808f, -0.0028733828f, -0.008920607f},
};
// End of the written coefficients.

template <class T> struct FloatFormat;
template <> struct FloatFormat<f32> {
  using Unsigned = u32;
  static constexpr int MANTISSA_BITS = 23, BIAS = 127;
  static constexpr f32 SMALLEST_NORMAL = 0x1p-126f, EXP_IS_ZERO = -104, EXP_IS_INFINITE = 89;
  // The high part is short enough for its product with any exponent to be exact.
  static constexpr f32 LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;
};
template <> struct FloatFormat<f64> {
  using Unsigned = u64;
  static constexpr int MANTISSA_BITS = 52, BIAS = 1023;
  static constexpr f64 SMALLEST_NORMAL = 0x1p-1022, EXP_IS_ZERO = -746, EXP_IS_INFINITE = 710;
  static constexpr f64 LN2_HIGH = 0x1.62e42fefap-1, LN2_LOW = 0x1.cf79abc9e3b3ap-40;
};

constexpr f64 LN2 = 0.6931471805599453;
template <class V> using FormatOf = FloatFormat<Element<V>>;
template <class V> using BitsOf = Like<typename FormatOf<V>::Unsigned, V>;
// Adding this rounds a small number to an integer, which is left in the low bits of the sum.
template <class V> constexpr Element<V> ROUNDER = 3LL << (FormatOf<V>::MANTISSA_BITS - 1);
#if defined(__AVX512F__)
constexpr int CURRENT_ROUNDING = 4;
#endif

template <class V> FL_INLINE V filled(Element<V> x) { return splat<LANES<V>>(x); }
template <class V> FL_INLINE BitsOf<V> bits_of(V x) { return bit_cast<BitsOf<V>>(x); }
template <class V> FL_INLINE V without_sign(V x) { return bit_cast<V>(bits_of(x) & 0x7fffffffu); }
template <class V> FL_INLINE V times_sign(V x, BitsOf<V> sign) {
  return bit_cast<V>(bits_of(x) ^ (sign & 0x80000000u));
}

// Keeps NaN. GCC would spend a compare and a blend on the plain form.
template <class V> FL_INLINE V at_most(V x, Element<V> bound) {
  const V limit = filled<V>(bound);
#if defined(__AVX2__)
  if constexpr (same<Element<V>, f32>) {
    asm("vminps %2, %1, %0" : "=v"(x) : "v"(limit), "v"(x));
    return x;
  }
#endif
  return limit < x ? limit : x;
}

template <class V, int N> FL_INLINE V horner(V x, const Element<V> (&coefficients)[N]) {
  V sum = filled<V>(coefficients[N - 1]);
  FL_UNROLL for (int i = N - 2; i >= 0; --i) sum = fma(sum, x, filled<V>(coefficients[i]));
  return sum;
}

// As many lanes as there are indices, going round and round those of x.
template <class V, int... I> FL_INLINE Vec<Element<V>, sizeof...(I)> cycle_lanes(V x, Sequence<I...>) {
  if constexpr (sizeof...(I) == LANES<V>) return x;
  else if constexpr (sizeof...(I) == 1) return x[0];
#if __has_builtin(__builtin_shufflevector)
  else return __builtin_shufflevector(x, x, (I % LANES<V>)...);
#else
  else return Vec<Element<V>, sizeof...(I)>{x[I % LANES<V>]...};
#endif
}
// Doubles step by step: GCC takes longer leaps through the stack.
template <class V> FL_INLINE auto to_full_width(V x) {
  if constexpr (sizeof(V) == VECTOR_BYTES) return x;
  else if constexpr (LANES<V> == 1) return splat<VECTOR_BYTES / sizeof(V)>(x);
  else return to_full_width(cycle_lanes(x, Count<2 * LANES<V>>{}));
}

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

template <class V> FL_INLINE V exp_near_zero(V r) {
  if constexpr (same<Element<V>, f32>) return fma(horner(r, EXP_F32), r, filled<V>(1));
  else return fma(horner(r, EXP_F64), r, filled<V>(1));
}

// Lanes whose answer is zero never underflow on the way there: that costs a microcode assist of some
// 150 cycles, and masked softmax is full of them.
template <class V> FL_INLINE V inline_exp(V x) {
  using F = FormatOf<V>;
#if defined(__AVX512F__)
  if constexpr (same<Element<V>, f32>) {
    constexpr int NOT_LESS = 21;
    const auto nonzero =
        __builtin_ia32_cmpps512_mask(x, filled<V>(F::EXP_IS_ZERO), NOT_LESS, -1, CURRENT_ROUNDING);
    const auto [n, r, biased] = reduce_by_ln2(at_most(x, F::EXP_IS_INFINITE), 0);
    return __builtin_ia32_scalefps512_mask(exp_near_zero(r), n, V{}, nonzero, CURRENT_ROUNDING);
  }
#endif
  // 2^n is applied in two halves, to reach denormals and infinity. At n = -2 BIAS both halves are zero.
  x = x < F::EXP_IS_ZERO ? filled<V>(-2 * F::BIAS * LN2) : at_most(x, F::EXP_IS_INFINITE);
  const auto [n, r, biased] = reduce_by_ln2(x, 2 * F::BIAS);
  const BitsOf<V> half = biased >> 1 << F::MANTISSA_BITS, other_half = (biased << F::MANTISSA_BITS) - half;
  return exp_near_zero(r) * bit_cast<V>(half) * bit_cast<V>(other_half);
}

template <class V> FL_INLINE V inline_expm1(V x) {
  using F = FormatOf<V>;
  const V bounded = x < -20.0f ? filled<V>(-20) : at_most(x, F::EXP_IS_INFINITE);
  const auto [n, r, biased] = reduce_by_ln2(bounded, F::BIAS - 1);
  const V half_scale = bit_cast<V>(biased << F::MANTISSA_BITS);  // 2^n itself may overflow
  const V half = fma(fma(r * r, horner(r, EXPM1), r), half_scale, half_scale - 0.5f);
  return without_sign(x) < 0x1p-25f ? x : half + half;
}

// tanh(a) = t / (t + 1), where t = expm1(2 a) / 2. It is too flat to need ln(2) in two parts.
template <class V> FL_INLINE V inline_tanh(V x) {
  using F = FormatOf<V>;
  const V a = at_most(without_sign(x), 10), rounder = filled<V>(ROUNDER<V> + F::BIAS);
  const V rounded = fma(a, filled<V>(2 / LN2), rounder);
  const V r = fma(rounded - rounder, filled<V>(-LN2 / 2), a);
  const V scale = bit_cast<V>(bits_of(rounded) << F::MANTISSA_BITS);
  const V near_zero = fma(r * r, horner(r, HALF_EXPM1_OF_TWICE), r);
  const V t = fma(near_zero, scale, fma(scale, filled<V>(0.5f), filled<V>(-0.5f)));
  return times_sign(t / (t + 1.0f), bits_of(x));
}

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
template <class V> FL_INLINE V inline_erf(V x) {
  constexpr int DEGREE = sizeof ERF_PIECES / sizeof ERF_PIECES[0] - 1, TO_NEAREST_EIGHTH = 3 << 4;
  const V a = at_most(without_sign(x), 3.93f), piece = a + ROUNDER<V> / 8;
  V r;  // GCC and Clang disagree on this builtin's arguments
  asm("vreduceps %2, %1, %0" : "=v"(r) : "v"(a), "n"(TO_NEAREST_EIGHTH));
  V sum = look_up(ERF_PIECES[DEGREE], piece);
  FL_UNROLL for (int i = DEGREE - 1; i >= 0; --i) sum = fma(sum, r, look_up(ERF_PIECES[i], piece));
  return times_sign(sum, bits_of(x));
}
#else
// y / sqrt(1 + y^2) levels off as erf does, so one short polynomial for y serves every x.
template <class V> FL_INLINE V inline_erf(V x) {
  const V a = at_most(without_sign(x), 4.5f), y = fma(a, horner(a * a, ERF), a);
  const V square = fma(y, y, filled<V>(1));
#if __has_builtin(__builtin_elementwise_sqrt)
  const V root = __builtin_elementwise_sqrt(square);
#elif defined(__AVX2__)
  const V root = __builtin_ia32_sqrtps256(square);
#elif defined(__aarch64__)
  const V root = vsqrtq_f32(square);
#else
  const V root = each_lane([](f32 one) { return __builtin_sqrtf(one); }, square);
#endif
  return times_sign(y / root, bits_of(x));
}
#endif

// x = 2^exponent mantissa, with the mantissa in [0.75, 1.5).
// Where log(x) is infinite or NaN, one of the two carries that value.
template <class V> struct Factored {
  V exponent, mantissa;
};
template <class V> FL_INLINE Factored<V> factor(V x) {
  using F = FormatOf<V>;
  using T = Element<V>;
#if defined(__AVX512F__)
  if constexpr (same<T, f32>) {
    constexpr int FROM_THREE_QUARTERS = 3, NAN_IF_NEGATIVE = 3 << 2;
    const V mantissa =
        __builtin_ia32_getmantps512_mask(x, FROM_THREE_QUARTERS | NAN_IF_NEGATIVE, V{}, -1, CURRENT_ROUNDING);
    const V exponent = __builtin_ia32_getexpps512_mask(x, V{}, -1, CURRENT_ROUNDING);
    return {mantissa < 1.0f ? exponent + 1.0f : exponent, mantissa};
  }
#endif
  constexpr T WHOLE = 1LL << F::MANTISSA_BITS, INFINITE = __builtin_inf();
  const auto denormal = x < F::SMALLEST_NORMAL;
  const BitsOf<V> normal = bits_of(denormal ? x * WHOLE : x), one = bits_of(filled<V>(1));
  const BitsOf<V> biased = (normal + (one - bits_of(filled<V>(0.75)))) >> F::MANTISSA_BITS;
  const V bias = denormal ? filled<V>(WHOLE + F::BIAS + F::MANTISSA_BITS) : filled<V>(WHOLE + F::BIAS);
  const V exponent = bit_cast<V>(biased | bits_of(filled<V>(WHOLE))) - bias;
  const V not_positive = x == T(0) ? filled<V>(-INFINITE) : filled<V>(__builtin_nan(""));
  return {x > T(0) ? (x < INFINITE ? exponent : x) : not_positive,
          bit_cast<V>(normal + one - (biased << F::MANTISSA_BITS))};
}

template <class V> FL_INLINE V log_near_one(V mantissa) {
  const V f = mantissa - filled<V>(1);
  if constexpr (same<Element<V>, f32>) return fma(f * f, horner(f, LOG_F32), f);
  else {
    const V s = f / (f + 2.0), z = s * s;  // 2 s = f - s f, and f is exact
    return fma(s, fma(z, horner(z, LOG_F64), -f), f);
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

// Parts of pi / 2, and how far they reduce accurately. Without FMA, products with them must be exact.
#if defined(__FMA__) || defined(__aarch64__)
constexpr f32 HALF_PI[] = {0x1.921fb6p0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f};
constexpr f32 LARGEST_ANGLE = 0x1p18f;
#else
constexpr f32 HALF_PI[] = {0x1.922p0f, -0x1.2aep-18f, -0x1.deap-31f, 0x1.184698p-44f};
constexpr f32 LARGEST_ANGLE = 0x1p12f;
#endif

template <bool COSINE, class V> __attribute__((noinline, cold)) V redo_huge_angles(V x, V result) {
  for (int at = 0; at < LANES<V>; ++at)
    if (__builtin_fabsf(x[at]) > LARGEST_ANGLE)
      result[at] = COSINE ? __builtin_cosf(x[at]) : __builtin_sinf(x[at]);
  return result;
}

template <bool COSINE, class V> FL_INLINE V sine_or_cosine(V x) {
  const V a = without_sign(x), rounded = fma(a, filled<V>(1 / 1.5707963267948966), filled<V>(ROUNDER<V>));
  V r = a;
  FL_UNROLL for (f32 part : HALF_PI) r = fma(rounded - ROUNDER<V>, filled<V>(-part), r);
  const V z = r * r, sine = fma(r * z, horner(z, SIN), r), cosine = fma(z, horner(z, COS), filled<V>(1));
  const BitsOf<V> quadrant = bits_of(rounded) + u32(COSINE);
  const BitsOf<V> sign = COSINE ? quadrant << 30 : quadrant << 30 ^ bits_of(x);
  const V result = times_sign((quadrant & 1u) == 0u ? sine : cosine, sign);
  return __builtin_expect(any(a > LARGEST_ANGLE), 0) ? redo_huge_angles<COSINE>(x, result) : result;
}
template <class V> FL_INLINE V inline_sin(V x) { return sine_or_cosine<false>(x); }
template <class V> FL_INLINE V inline_cos(V x) { return sine_or_cosine<true>(x); }

}  // namespace detail

#define FL_POLYNOMIAL(name) \
  detail::cycle_lanes(detail::inline_##name(detail::to_full_width(x)), Count<LANES<V>>{})
#define FL_LIBM(name, ...)                                                      \
  each_lane([](auto... lanes) {                                                 \
    if constexpr (same<Element<V>, f32>) return __builtin_##name##f(lanes...);  \
    else return __builtin_##name(lanes...);                                     \
  }, __VA_ARGS__)
#define FL_INLINE_F32(name)                                           \
  template <class V> FL_INLINE V name(V x) {                          \
    if constexpr (same<Element<V>, f32>) return FL_POLYNOMIAL(name);  \
    else return FL_LIBM(name, x);                                     \
  }
#define FL_UNARY(name) template <class V> FL_INLINE V name(V x) { return FL_LIBM(name, x); }
#define FL_BINARY(name) template <class V> FL_INLINE V name(V x, V y) { return FL_LIBM(name, x, y); }

template <class V> FL_INLINE V exp(V x) { return FL_POLYNOMIAL(exp); }
template <class V> FL_INLINE V log(V x) { return FL_POLYNOMIAL(log); }
FL_INLINE_F32(expm1) FL_INLINE_F32(log1p) FL_INLINE_F32(tanh) FL_INLINE_F32(erf)
FL_INLINE_F32(sin) FL_INLINE_F32(cos)
FL_UNARY(exp2) FL_UNARY(log2) FL_UNARY(log10) FL_UNARY(erfc)
FL_UNARY(tan) FL_UNARY(asin) FL_UNARY(acos) FL_UNARY(atan)
FL_UNARY(sinh) FL_UNARY(cosh) FL_UNARY(asinh) FL_UNARY(acosh) FL_UNARY(atanh)
FL_BINARY(atan2) FL_BINARY(fmod) FL_BINARY(hypot)

// For a positive float32 base, float64 has enough digits to spare for exp(y * log(x)).
template <class V> FL_INLINE V pow(V x, V y) {
  if constexpr (same<Element<V>, f32> && LANES<V> >= 4) {
    using Half = Vec<f32, LANES<V> / 2>;
    struct Halves { Half half[2]; };
    if (!any((detail::bits_of(x) >= 0x7f800000u) | (y == 0) | (y - y != 0))) {  // negative, or not finite
      Halves base = bit_cast<Halves>(x), exponent = bit_cast<Halves>(y);
      for (int at = 0; at < 2; ++at)
        base.half[at] = convert<f32>(exp(convert<f64>(exponent.half[at]) * log(convert<f64>(base.half[at]))));
      return bit_cast<V>(base);
    }
  }
  return FL_LIBM(pow, x, y);
}

#undef FL_POLYNOMIAL
#undef FL_LIBM
#undef FL_INLINE_F32
#undef FL_UNARY
#undef FL_BINARY

// Plain lgamma writes the global `signgam`, and Clang has no builtin for these.
namespace detail {
extern "C" f32 lgammaf_r(f32, int*) noexcept;
extern "C" f64 lgamma_r(f64, int*) noexcept;
}  // namespace detail

template <class V> FL_INLINE V lgamma(V x) {
  return each_lane([](auto one) {
    int sign;
    if constexpr (same<Element<V>, f32>) return detail::lgammaf_r(one, &sign);
    else return detail::lgamma_r(one, &sign);
  }, x);
}

}  // namespace fl
