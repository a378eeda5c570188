// The IR's scalar ops that C++ has no operator for, on scalars and on vectors alike.
#pragma once
#include "simd/lookups.h"
#include "simd/random.h"
#include "runner/team.h"
#include "simd/transcendental.h"

namespace fl {

template <class V> FL_INLINE auto eq(V a, V b) { return to_mask(a == b); }
template <class V> FL_INLINE auto ne(V a, V b) { return to_mask(a != b); }
template <class V> FL_INLINE auto lt(V a, V b) { return to_mask(a < b); }
template <class V> FL_INLINE auto le(V a, V b) { return to_mask(a <= b); }

template <class V> FL_INLINE V where(All, V then, V) { return then; }
template <class M, class V> FL_INLINE V where(M condition, V then, V otherwise) {
  if constexpr (LANES<M> == 1 || sizeof(M) == sizeof(V)) return condition ? then : otherwise;
  else return convert<i64>(condition) ? then : otherwise;
}

// The same, but `otherwise()` is only computed if some lane needs it.
template <class M, class V, class F> FL_INLINE V where_lazily(M condition, V then, F otherwise) {
  return any(~condition) ? where(condition, then, otherwise()) : then;
}

// NaN wins, as in PyTorch.
template <bool GREATER, class V> FL_INLINE V extreme(V a, V b) {
#if defined(__AVX2__)
  if constexpr (sizeof(V) >= 16 && same<Element<V>, f32>) {  // GCC does not find these instructions
    if constexpr (GREATER) asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(b), "v"(a));
    else asm("vminps %2, %1, %0" : "=v"(a) : "v"(b), "v"(a));
    return b != b ? b : a;
  }
#endif
  return b != b ? b : (GREATER ? b > a : b < a) ? b : a;
}
template <class V> FL_INLINE V maximum(V a, V b) { return extreme<true>(a, b); }
template <class V> FL_INLINE V minimum(V a, V b) { return extreme<false>(a, b); }

// The nearest int8 to a number in that range, or -128 for NaN, which x86 converts to the least integer.
template <class V> FL_INLINE Like<i32, V> nearest_code(V x) {
#if defined(__AVX2__)
  if constexpr (sizeof(V) >= 16) {
    Like<i32, V> code;
    asm("vcvtps2dq %1, %0\n\tvpmaxsd %2, %0, %0" : "=&v"(code) : "v"(x), "v"(Like<i32, V>{} - 128));
    return code;
  }
#endif
  return convert<i32>(x != x ? V{} - 128 : round(x));
}

template <class V> FL_INLINE V muladd(V a, V b, V c) { return fma(a, b, c); }

template <class V> FL_INLINE auto bitcast(V x) {
  if constexpr (same<Element<V>, f32>) return bit_cast<Like<i32, V>>(x);
  else if constexpr (same<Element<V>, f64>) return bit_cast<Like<i64, V>>(x);
  else if constexpr (same<Element<V>, i32>) return bit_cast<Like<f32, V>>(x);
  else return bit_cast<Like<f64, V>>(x);
}

template <class V> constexpr Element<V> BITS = 8 * sizeof(Element<V>);

template <class V> FL_INLINE V shift_left(V x, V by) {
  return (by < 0) | (by >= BITS<V>) ? V{} : x << (by & (BITS<V> - 1));
}
template <class V> FL_INLINE V shift_right(V x, V by) {
  return x >> ((by < 0) | (by >= BITS<V>) ? V{} + (BITS<V> - 1) : by);
}

template <class V> FL_INLINE V power(V base, V exponent) {
  return each_lane([](Element<V> x, Element<V> n) {
    if (n < 0) return Element<V>(x == 1 ? 1 : x != -1 ? 0 : n & 1 ? -1 : 1);
    Element<V> result = 1;
    for (; n; n >>= 1, x *= x) result *= n & 1 ? x : 1;
    return result;
  }, base, exponent);
}

// A term of a three-term recurrence, as ir/scalar_ops.py defines it.
template <class V> FL_INLINE V recurrence(V degree, V latest, V a, V b, V c, V d, V e) {
  V earlier = V{} + 1;
  for (i64 step = 1;; ++step) {
    const V k = V{} + Element<V>(step);
    const auto is_open = (k < degree) & (latest == latest);
    if (!any(is_open)) return degree > 0 ? latest : degree == 0 ? V{} + 1 : V{};
    const V following = ((a + b * k) * latest - (c + d * k) * earlier) / (1 + e * k);
    earlier = latest, latest = is_open ? following : latest;
  }
}

// The hardware traps on dividing by zero, and on dividing the smallest integer by -1.
template <class V, class Live> FL_INLINE V safe_divisor(V divisor, Live live, i32& faults) {
  if (any(live & eq(divisor, V{}))) faults |= DIVISION_BY_ZERO;
  return (divisor == 0) | (divisor == -1) ? V{} + 1 : divisor;
}
template <class V, class Live> FL_INLINE V quotient(V a, V b, Live live, i32& faults) {
  return b == -1 ? -a : a / safe_divisor(b, live, faults);
}
template <class V, class Live> FL_INLINE V remainder(V a, V b, Live live, i32& faults) {
  return a % safe_divisor(b, live, faults);
}

// An operand whose values eager checks. Every lane of `fault` holds the bit to report.
template <class V, class Live> FL_INLINE V require(V x, V holds, V fault, Live live, i32& faults) {
  Element<V> bit;
  __builtin_memcpy(&bit, &fault, sizeof bit);
  if (any(live & eq(holds, V{}))) faults |= i32(bit);
  return x;
}

// An index from data. One that is out of range is a fault, and becomes 0 so that the kernel can finish.
template <bool WRAPS, class V, class Live> FL_INLINE V checked(V index, i64 bound, Live live, i32& faults) {
  using Unsigned = Element<BitsOf<V>>;
  if constexpr (WRAPS) index = index < 0 ? index + Element<V>(bound) : index;
  const auto is_bad = bits_of(index) >= Unsigned(sizeof(Unsigned) == 4 ? lesser(bound, 1LL << 31) : bound);
  if (__builtin_expect(!any_live(live, is_bad), 1) && same<Live, All>) return index;
  if (any_live(live, is_bad)) faults |= INDEX_OUT_OF_RANGE;
  return is_bad ? V{} : index;
}

FL_INLINE i64 floor_div(i64 a, i64 b) { return a / b - (a % b < 0); }
FL_INLINE i64 floor_mod(i64 a, i64 b) { return a % b + (a % b < 0 ? b : 0); }
// The same, for an `a` from -b up to 2 b.
FL_INLINE i64 wrapped(i64 a, i64 b) { return a < 0 ? a + b : a < b ? a : a - b; }

// The lanes where first + step * lane is at least zero, for a step whose multiples fit 32 bits.
template <int L> FL_INLINE Mask<L> at_least_zero(i64 first, i32 step) {
  return iota<i32, L>() * step + i32(greater(lesser(first, 1 << 30), -(1 << 30))) >= 0;
}

}  // namespace fl
