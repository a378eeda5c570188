// The functions of f32 and f64 registers that have one right answer, and so give eager's bits.
#pragma once
#include "simd/vec.h"

namespace fl {

template <class V> using BitsOf = Like<Either<sizeof(Element<V>) == 4, u32, u64>, V>;
template <class V> FL_INLINE BitsOf<V> bits_of(V x) { return bit_cast<BitsOf<V>>(x); }

template <class V> FL_INLINE V copysign(V size, V sign) {
  const BitsOf<V> sign_bit = bits_of(-V{});
  return bit_cast<V>((bits_of(size) & ~sign_bit) | (bits_of(sign) & sign_bit));
}

template <class V> FL_INLINE V abs(V x) {
  if constexpr (IS_FLOAT<V>) return copysign(x, V{});
  else return x < 0 ? -x : x;
}

#if defined(__AVX512F__)
#define FL_ROUND "vrndscale"
#else
#define FL_ROUND "vround"
#endif

// One instruction on x86 with AVX2 or on NEON; otherwise the C function, lane by lane.
#if defined(__AVX2__)
#define FL_INSTRUCTION(x86, immediate, neon)                                  \
  if constexpr (sizeof(V) >= 16 && same<Element<V>, f32>) {                   \
    asm(x86 "ps " immediate "%1, %0" : "=v"(x) : "v"(x));                     \
    return x;                                                                 \
  } else if constexpr (sizeof(V) >= 16) {                                     \
    asm(x86 "pd " immediate "%1, %0" : "=v"(x) : "v"(x));                     \
    return x;                                                                 \
  } else
#elif defined(__aarch64__)
#define FL_INSTRUCTION(x86, immediate, neon)                                  \
  if constexpr (same<V, Vec<f32, 4>>) return neon##q_f32(x);                  \
  else if constexpr (same<V, Vec<f64, 2>>) return neon##q_f64(x);             \
  else
#else
#define FL_INSTRUCTION(x86, immediate, neon)
#endif

#define FL_EXACT_FUNCTION(name, c_name, x86, immediate, neon)                 \
  template <class V> FL_INLINE V name(V x) {                                  \
    FL_INSTRUCTION(x86, immediate, neon)                                      \
    if constexpr (same<Element<V>, f32>)                                      \
      return each_lane([](f32 one) { return __builtin_##c_name##f(one); }, x); \
    else return each_lane([](f64 one) { return __builtin_##c_name(one); }, x); \
  }

FL_EXACT_FUNCTION(sqrt, sqrt, "vsqrt", "", vsqrt)
FL_EXACT_FUNCTION(round, nearbyint, FL_ROUND, "$8, ", vrndn)
FL_EXACT_FUNCTION(floor, floor, FL_ROUND, "$9, ", vrndm)
FL_EXACT_FUNCTION(ceil, ceil, FL_ROUND, "$10, ", vrndp)
FL_EXACT_FUNCTION(trunc, trunc, FL_ROUND, "$11, ", vrnd)

template <class V> FL_INLINE V fmod(V x, V y) {
#if defined(__FMA__) || defined(__aarch64__)
  // A quotient that fits the mantissa is at most one too large, and an FMA then leaves the exact rest.
  constexpr Element<V> LARGEST = same<Element<V>, f32> ? 0x1p23 : 0x1p52, INFINITE = __builtin_inf();
  if constexpr (sizeof(V) >= 16) {
    const V a = abs(x), b = abs(y), whole = trunc(a / b), rest = fma(-whole, b, a);
    if (!any(~((whole < LARGEST) & (b < INFINITE)))) return copysign(rest < 0 ? rest + b : rest, x);
  }
#endif
  if constexpr (same<Element<V>, f32>) return each_lane([](f32 a, f32 b) { return __builtin_fmodf(a, b); }, x, y);
  else return each_lane([](f64 a, f64 b) { return __builtin_fmod(a, b); }, x, y);
}

}  // namespace fl
