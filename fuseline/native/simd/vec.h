// Vectors over GCC and Clang's vector extension. Nothing from the standard library is included:
// parsing it would take longer than building a kernel.
//
// Registers hold f32, f64, i32 or i64, as a scalar or as Vec<T, L>. A truth value is an i32 of
// all ones or all zeros. No vector may be wider than the hardware's: GCC scalarizes those.
#pragma once
// From version 12 on, GCC flattens the branches of loops at -O2. For AVX-512 it then turns
// `scalar ? a * b : c` on vectors into a masked multiply whose mask is 0 or 1, which reaches only lane 0.
#if !defined(__clang__) && __GNUC__ >= 12 && defined(__AVX512F__)
#pragma GCC optimize("no-tree-loop-if-convert")
#endif
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "constants.h"

#define FL_INLINE inline __attribute__((always_inline))
#if defined(FL_LINKED)  // into a saved model, which shows only its entry points
#define FL_EXPORT extern "C"
#else
#define FL_EXPORT extern "C" __attribute__((visibility("default")))  // all else is private to its library
#endif
#define FL_LAMBDA __attribute__((always_inline))
#define FL_UNROLL _Pragma("GCC unroll 64")

namespace fl {

using f32 = float;
using f64 = double;
using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#if defined(FL_VECTOR_BYTES)  // to test a width that the machine lacks
constexpr int VECTOR_BYTES = FL_VECTOR_BYTES, VECTOR_REGISTERS = FL_VECTOR_BYTES == 64 ? 32 : 16;
#elif defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, VECTOR_REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32, VECTOR_REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int VECTOR_BYTES = 16, VECTOR_REGISTERS = 32;
#else
constexpr int VECTOR_BYTES = 16, VECTOR_REGISTERS = 16;
#endif

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool FIRST, class A, class B> struct EitherOf { using type = A; };
template <class A, class B> struct EitherOf<false, A, B> { using type = B; };
template <bool FIRST, class A, class B> using Either = typename EitherOf<FIRST, A, B>::type;

template <class T, int L> struct VecOf { typedef T type __attribute__((vector_size(sizeof(T) * L))); };
template <class T> struct VecOf<T, 1> { using type = T; };
template <class T, int L> using Vec = typename VecOf<T, L>::type;  // one lane is a plain scalar

template <class V> auto first_lane(V v, int) -> decltype(+v[0]);
template <class V> V first_lane(V v, long);
template <class V> using Element = decltype(first_lane(V{}, 0));  // of a register type
template <class V> constexpr int LANES = sizeof(V) / sizeof(Element<V>);
template <class V> constexpr bool IS_FLOAT = same<Element<V>, f32> || same<Element<V>, f64>;
template <class T, class V> using Like = Vec<T, LANES<V>>;
template <int L> using Mask = Vec<i32, L>;

template <class V> FL_INLINE Element<V> lane(V v, int at) {
  if constexpr (LANES<V> == 1) return v;
  else return v[at];
}

// Subtracting zero keeps the sign of -0.0, which adding it would lose.
template <int L, class T> FL_INLINE Vec<T, L> splat(T x) { return x - Vec<T, L>{}; }

template <class To, class From> FL_INLINE To bit_cast(From x) { return __builtin_bit_cast(To, x); }

// The conversion of C, lane by lane.
template <class T, class V> FL_INLINE Like<T, V> convert(V x) {
#if defined(__AVX2__) && !defined(__clang__) && !defined(FL_VECTOR_BYTES)  // GCC would widen each half apart
  if constexpr (sizeof(T) == 8 && 2 * sizeof(V) == VECTOR_BYTES && LANES<V> * 8 == VECTOR_BYTES) {
    Like<T, V> wide;
    if constexpr (same<T, f64> && same<Element<V>, f32>) asm("vcvtps2pd %1, %0" : "=v"(wide) : "vm"(x));
    else if constexpr (same<T, f64> && same<Element<V>, i32>) asm("vcvtdq2pd %1, %0" : "=v"(wide) : "vm"(x));
    else wide = __builtin_convertvector(x, Like<T, V>);
    return wide;
  }
#endif
  if constexpr (LANES<V> == 1) return T(x);
  else return __builtin_convertvector(x, Like<T, V>);
}

template <int... I> struct Sequence {};
#if defined(__clang__)
template <class T, T... I> struct SequenceOf { using type = Sequence<I...>; };
template <int N> using Count = typename __make_integer_seq<SequenceOf, int, N>::type;
#else
template <int N> using Count = Sequence<__integer_pack(N)...>;
#endif

template <class T, int... I> FL_INLINE Vec<T, sizeof...(I)> iota(Sequence<I...>) {
  return Vec<T, sizeof...(I)>{T(I)...};
}
template <class T, int L> FL_INLINE Vec<T, L> iota() { return iota<T>(Count<L>{}); }

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, class V, int... I> FL_INLINE V shuffle(V a, V b, Sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  using Bits = decltype(a < b);
  // GCC 12 makes a `vpermilpd` of some shuffles of eight doubles that it cannot do. Integers have no such one.
  if constexpr (same<V, Vec<f64, 8>>) return V(__builtin_shuffle(Bits(a), Bits(b), Bits{Pick::at(I)...}));
  else return __builtin_shuffle(a, b, Bits{Pick::at(I)...});
#endif
}
template <class Pick, class V> FL_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, Count<LANES<V>>{});
}

// a * b + c, rounded once wherever the hardware can.
template <class V> FL_INLINE V fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool single = same<Element<V>, f32>;
  [[maybe_unused]] constexpr int bytes = sizeof(V);
#if defined(__FMA__) || defined(__aarch64__)
  if constexpr (same<V, f32>) return __builtin_fmaf(a, b, c);
  else if constexpr (same<V, f64>) return __builtin_fma(a, b, c);
#if __has_builtin(__builtin_elementwise_fma)
  else return __builtin_elementwise_fma(a, b, c);
#elif defined(__aarch64__)
  else if constexpr (bytes == 8) return vfma_f32(c, a, b);
  else if constexpr (single) return vfmaq_f32(c, a, b);
  else return vfmaq_f64(c, a, b);
#else
#if defined(__AVX512F__)
  else if constexpr (bytes == 64 && single) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  else if constexpr (bytes == 64) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
  else if constexpr (bytes == 32 && single) return __builtin_ia32_vfmaddps256(a, b, c);
  else if constexpr (bytes == 32) return __builtin_ia32_vfmaddpd256(a, b, c);
  else if constexpr (single) return __builtin_ia32_vfmaddps(a, b, c);
  else return __builtin_ia32_vfmaddpd(a, b, c);
#endif
#else
  return a * b + c;
#endif
}

// Whether any lane of a comparison's result is set.
template <class M> FL_INLINE bool any(M mask) {
  if constexpr (LANES<M> == 1) return mask;
#if defined(__AVX512F__)
  else if constexpr (sizeof(M) == 64) return __builtin_ia32_cvtd2mask512(bit_cast<Mask<16>>(mask));
#endif
#if defined(__AVX2__)
  else if constexpr (sizeof(M) == 32) return __builtin_ia32_movmskps256(bit_cast<Vec<f32, 8>>(mask));
#endif
  else if constexpr (sizeof(M) == 8) return bit_cast<i64>(mask);
  else {
    i64 bits = 0;
    FL_UNROLL for (int at = 0; at < sizeof(M) / 8; ++at) bits |= bit_cast<Vec<i64, sizeof(M) / 8>>(mask)[at];
    return bits;
  }
}

// Applies a scalar function to each lane: for rare functions and rare arguments.
template <class F, class V, class... More> FL_INLINE V each_lane(F function, V x, More... more) {
  if constexpr (LANES<V> == 1) return function(x, more...);
  else {
    V result = x;
    for (int at = 0; at < LANES<V>; ++at) result[at] = function(x[at], more[at]...);
    return result;
  }
}

template <int DISTANCE> struct Partner { static constexpr int at(int i) { return i ^ DISTANCE; } };
template <int FIRST> struct EveryOther { static constexpr int at(int i) { return 2 * i + FIRST; } };
// Alternates units of UNIT lanes from one half of two vectors, in each SPAN lanes by themselves.
template <int L, int HALF, int UNIT = 1, int SPAN = L> struct Interleave {
  static constexpr int at(int i) {
    const int unit = i % SPAN / UNIT;
    return i - i % SPAN + HALF * SPAN / 2 + unit / 2 * UNIT + i % UNIT + unit % 2 * L;
  }
};

// Interleaves the first half of the rows with the second half.
template <int SIDE, int UNIT, int SPAN, class V> FL_INLINE void perfect_shuffle(V* rows) {
  V mixed[SIDE];
  FL_UNROLL for (int i = 0; i < SIDE / 2; ++i) {
    mixed[2 * i] = shuffle<Interleave<LANES<V>, 0, UNIT, SPAN>>(rows[i], rows[i + SIDE / 2]);
    mixed[2 * i + 1] = shuffle<Interleave<LANES<V>, 1, UNIT, SPAN>>(rows[i], rows[i + SIDE / 2]);
  }
  FL_UNROLL for (int i = 0; i < SIDE; ++i) rows[i] = mixed[i];
}

// Transposes a square whose elements are units of lanes, in log2(SIDE) perfect shuffles.
// Only one of them crosses the middle of an AVX2 register: there, doing so takes a second instruction.
template <class V, int SIDE> FL_INLINE void transpose(V (&rows)[SIDE]) {
  constexpr int L = LANES<V>, UNIT = L / SIDE, SPAN = sizeof(V) == 32 ? L / 2 : L;
  if constexpr (SIDE > 1) {
    if constexpr (SPAN < L) perfect_shuffle<SIDE, SPAN, L>(rows);
    if constexpr (UNIT < SPAN)
      FL_UNROLL for (int round = UNIT; round < SPAN; round *= 2) perfect_shuffle<SIDE, UNIT, SPAN>(rows);
  }
}

// Unaligned access to L elements, as they lie in memory.
template <int L, class T> FL_INLINE Vec<T, L> read(const T* from) {
  Vec<T, L> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
template <class T, class V> FL_INLINE void write(T* to, V v) { __builtin_memcpy(to, &v, sizeof v); }

FL_INLINE constexpr i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
FL_INLINE constexpr i64 greater(i64 a, i64 b) { return a > b ? a : b; }
FL_INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
FL_INLINE constexpr i64 round_up(i64 a, i64 unit) { return ceil_div(a, unit) * unit; }

}  // namespace fl
