// Loads at places that a vector holds.
#pragma once
#include "simd/exact.h"
#include "simd/memory.h"

namespace fl {

// Whether one or two instructions take any lanes from a pair of these vectors.
#if defined(__AVX512F__)
template <class V> constexpr bool HAS_PERMUTES = sizeof(V) >= 32;
#elif defined(__AVX2__)
template <class V> constexpr bool HAS_PERMUTES = sizeof(V) == 32 && LANES<V> == 8;
#else
template <class V> constexpr bool HAS_PERMUTES = false;
#endif

// Lane i of the result is lane picks[i] of a followed by b.
template <class V, class I> FL_INLINE V permute(V a, V b, I picks) {
#if defined(__AVX512F__)
  const auto fitting = convert<Either<sizeof(Element<V>) == 4, i32, i64>>(picks);
#if defined(__clang__)
  if constexpr (sizeof(Element<V>) == 4) asm("vpermt2d %2, %1, %0" : "+v"(a) : "v"(fitting), "v"(b));
  else asm("vpermt2q %2, %1, %0" : "+v"(a) : "v"(fitting), "v"(b));
#else
  a = __builtin_shuffle(a, b, fitting);
#endif
#elif defined(__AVX2__)
  asm("vpermd %1, %2, %0" : "=x"(a) : "x"(a), "x"(picks));
  asm("vpermd %1, %2, %0" : "=x"(b) : "x"(b), "x"(picks));
  a = picks < LANES<V> ? a : b;
#endif
  return a;
}

// Only with AVX-512 is the instruction for it faster than a load for each lane on every maker's CPUs.
template <class T, class I> FL_INLINE Register<T, LANES<I>> gather_at(const T* table, I places) {
  constexpr int L = LANES<I>;
#if defined(__AVX512F__)
  if constexpr (sizeof(T) >= 4 && L >= 8) {
    Vec<T, L> v{};
    u16 waiting = -1;
#define FL_GATHER(name) \
  asm(name " (%2,%3,%c4), %0%{%1%}" : "+&v"(v), "+Yk"(waiting) : "r"(table), "v"(places), "n"(sizeof(T)), "m"(*table))
    if constexpr (sizeof(Element<I>) == 4 && sizeof(T) == 4) FL_GATHER("vpgatherdd");
    else if constexpr (sizeof(Element<I>) == 4) FL_GATHER("vpgatherdq");
    else if constexpr (sizeof(T) == 4) FL_GATHER("vpgatherqd");
    else FL_GATHER("vpgatherqq");
#undef FL_GATHER
    return v;
  } else if constexpr (L >= 8) {  // each narrow element is cut from the aligned word that holds it
    constexpr int IN_WORD = 4 / sizeof(T);
    const int before = u64(table) / sizeof(T) % IN_WORD;
    const auto counted = bits_of(places) + before;
    const auto words = gather_at((const i32*)(table - before), bit_cast<I>(counted / IN_WORD));
    return unpack_bits<T>(words >> convert<i32>(counted % IN_WORD * (32 / IN_WORD)));
  }
#endif
  return gather<T, L>(All{}, [&](int at) FL_LAMBDA { return table[places[at]]; });
}

// The elements at these places of a table, all of which lie below `size`, even in lanes that are not live.
// Places that lie close together take two loads and a permute. They do in a small table, and mostly do
// in resizing, whose places have 32 bits.
template <class T, class I, class Live>
FL_INLINE Register<T, LANES<I>> look_up(const T* table, I places, i64 size, Live live) {
  constexpr int L = LANES<I>;
  if constexpr (HAS_PERMUTES<Register<T, L>>) {
    if (size <= 2 * L) {
      const Mask<L> low = iota<i32, L>() < i32(size), high = iota<i32, L>() < i32(size - L);
      return permute(load<L>(table, low), load<L>(table + L, high), places);
    }
    if constexpr (sizeof(Element<I>) == 4) {
      const i32 start = lesser(places[0], size - 2 * L);
      if (!any_live(live, bits_of(places - start) >= 2 * L))
        return permute(load<L>(table + start), load<L>(table + start + L), places - start);
    }
  }
  return gather_at(table, places);
}

}  // namespace fl
