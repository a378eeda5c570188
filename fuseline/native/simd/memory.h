// Loads and stores. `live` says which lanes exist: a mask, or All. No other lane touches memory.
#pragma once
#include "simd/elements.h"

namespace fl {

struct All {};
constexpr All live;  // a loop with a tail has a `live` of its own
template <class M> FL_INLINE M operator&(All, M mask) { return mask; }
FL_INLINE bool is_live(All, int) { return true; }
template <class M> FL_INLINE bool is_live(M mask, int at) { return lane(mask, at); }
// Whether a comparison holds in any live lane.
template <class Live, class C> FL_INLINE bool any_live(Live live, C comparison) {
  if constexpr (same<Live, All>) return any(comparison);
  else return any(live & to_mask(comparison));
}

// Calls body(number of the vector, live) over the elements from `begin`, a multiple of L, to `end`.
template <int L, class Body> FL_INLINE void vectors(i64 begin, i64 end, Body body) {
  const i64 whole = end / L;
  for (i64 at = begin / L; at < whole; ++at) body(at, All{});
  if (end % L) body(whole, iota<i32, L>() < i32(end % L));
}

// The same for a run of at most N vectors, unrolled: body(place in the run, number of the vector, live).
template <int L, int N, bool HAS_TAIL, class Body> FL_INLINE void run_of_vectors(i64 begin, i64 end, Body body) {
  FL_UNROLL for (int at = 0; at < N; ++at) {
    const i64 left = end - begin - at * L;
    if (left >= L) body(at, begin / L + at, All{});
    else if constexpr (HAS_TAIL) {
      if (left > 0) body(at, begin / L + at, iota<i32, L>() < i32(left));
    }
  }
}

template <int N> struct Unrolled {
  constexpr operator i64() const { return N; }
};
template <class N> constexpr bool IS_UNROLLED = false;
template <int N> constexpr bool IS_UNROLLED<Unrolled<N>> = true;

// Calls body(first, count) for each tile of at most L points. A count of UNROLLED is passed as a type.
// If UNROLLED is from 1 to L - 1, there are just so many points.
template <int L, int UNROLLED, class Body> FL_INLINE void each_tile(i64 first, i64 end, Body body) {
  if constexpr (UNROLLED > 0)
    for (; first + UNROLLED <= end; first += UNROLLED) body(first, Unrolled<UNROLLED>{});
  if constexpr (UNROLLED % L == 0)
    for (; first < end; first += L) body(first, lesser(L, end - first));
}

// Calls body(point) for the points of a tile.
template <class Body> FL_INLINE void each_point(i64 first, i64 count, Body body) {
  for (i64 point = first; point < first + count; ++point) body(point);
}
template <int N, class Body> FL_INLINE void each_point(i64 first, Unrolled<N>, Body body) {
  FL_UNROLL for (int at = 0; at < N; ++at) body(first + at);
}

#if defined(__AVX512F__)
template <class M> FL_INLINE u16 mask_register(M mask) {
  if constexpr (LANES<M> == 16) return __builtin_ia32_cvtd2mask512(mask);
  else return __builtin_ia32_cvtd2mask256(mask);
}
#endif

#if defined(__AVX2__)
template <class T, int L> constexpr bool HAS_MASKED_MOVES = sizeof(T) >= 4 && L >= VECTOR_BYTES / 8;
#else
template <class T, int L> constexpr bool HAS_MASKED_MOVES = false;
#endif

#if defined(__AVX512F__)
template <class T, int L> constexpr bool HAS_MASKED_HALVES = (same<T, f16> || same<T, bf16>) && L >= 8;
template <class T, int L> constexpr bool HAS_MASKED_BYTES = (same<T, i8> || same<T, u8>) && L >= 8;
#else
template <class T, int L> constexpr bool HAS_MASKED_BYTES = false;
template <class T, int L> constexpr bool HAS_MASKED_HALVES = false;
#endif

// The vector whose live lanes are element(lane).
template <class T, int L, class Live, class Element>
FL_INLINE Register<T, L> gather(Live live, Element element) {
  Vec<Raw<T>, L> lanes{};
  if constexpr (same<Live, All>) {
    FL_UNROLL for (int at = 0; at < L; ++at) lanes[at] = bit_cast<Raw<T>>(T(element(at)));
  } else {
    for (int at = 0; at < L; ++at)
      if (live[at]) lanes[at] = bit_cast<Raw<T>>(T(element(at)));
  }
  return unpack<L>((const T*)&lanes);
}

template <int L, class T> FL_INLINE Register<T, L> load(const T* from, All = {}) { return unpack<L>(from); }

template <int L, class T> FL_INLINE Register<T, L> load(const T* from, Mask<L> live) {
  if constexpr (HAS_MASKED_MOVES<T, L>) {
    Vec<T, L> v;
    [[maybe_unused]] const auto& source = *(const T(*)[L])from;
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4)
      asm("vmovdqu32 %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(source), "Yk"(mask_register(live)));
    else asm("vmovdqu64 %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(source), "Yk"(mask_register(live)));
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) asm("vpmaskmovd %1, %2, %0" : "=x"(v) : "m"(source), "x"(live));
    else asm("vpmaskmovq %1, %2, %0" : "=x"(v) : "m"(source), "x"(convert<i64>(live)));
#endif
    return v;
  } else if constexpr (HAS_MASKED_BYTES<T, L>) {
    Vec<i32, L> v;
#if defined(__AVX512F__)
    const auto& source = *(const T(*)[L])from;
    if constexpr (same<T, i8>) asm("vpmovsxbd %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(source), "Yk"(mask_register(live)));
    else asm("vpmovzxbd %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(source), "Yk"(mask_register(live)));
#endif
    return v;
  } else if constexpr (HAS_MASKED_HALVES<T, L>) {
    Vec<f32, L> v;
#if defined(__AVX512F__)
    const auto& source = *(const T(*)[L])from;
    if constexpr (same<T, f16>) asm("vcvtph2ps %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(source), "Yk"(mask_register(live)));
    else asm("vpmovzxwd %1, %0%{%2%}%{z%}\n\tvpslld $16, %0, %0" : "=v"(v) : "m"(source), "Yk"(mask_register(live)));
#endif
    return v;
  } else {
    if (!any(~live)) return unpack<L>(from);
    if (!any(live)) return Register<T, L>{};
    return gather<T, L>(live, [&](int at) { return from[at]; });
  }
}

// The same vector, which the compiler can no longer trace back to memory.
template <class V> FL_INLINE V in_register(V x) {
#if defined(__AVX2__)
  if constexpr (sizeof(V) >= 16) asm("" : "+v"(x));
#endif
  return x;
}

template <int L> struct Reversed { static constexpr int at(int i) { return L - 1 - i; } };

template <class Pick> FL_INLINE All shuffled(All) { return {}; }
template <class Pick, class M> FL_INLINE M shuffled(M live) { return shuffle<Pick>(live, M{}); }

// One of the STEP vectors that hold L lanes STEP elements apart. The last ends with the last lane.
template <int L, int STEP, int PART> struct Stretch {
  static constexpr int START = PART * L - (PART == STEP - 1 ? STEP - 1 : 0);
  struct Owner {  // of each element, or L if no lane is
    static constexpr int at(int i) { return (START + i) % STEP ? L : (START + i) / STEP; }
  };
  // Takes its lanes from the second operand, and the others from the first: the first stretch, or the lanes so far.
  static constexpr int at(int i) {
    const int place = i * STEP;
    return place >= START && place < START + L ? L + place - START : PART == 1 && place < L ? place : i;
  }
  template <class T, class Live> static FL_INLINE auto of(const T* from, Live live) {
    return load<L>(from + START, shuffled<Owner>(live));
  }
};

template <int L, int STEP, class T, class Live, int... PART>
FL_INLINE Register<T, L> load_stretches(const T* from, Live live, Sequence<PART...>) {
  auto lanes = Stretch<L, STEP, 0>::of(from, live);
  ((lanes = shuffle<Stretch<L, STEP, PART + 1>>(lanes, Stretch<L, STEP, PART + 1>::of(from, live))), ...);
  return lanes;
}

// Lanes that lie STEP elements apart, for the steps that shuffles serve: -1, and from 2 to L.
template <int L, int STEP, class T, class Live>
FL_INLINE Register<T, L> load_stepping(const T* from, Live live) {
  if constexpr (STEP > 0) return load_stretches<L, STEP>(from, live, Count<STEP - 1>{});
  else {
    const auto lanes = load<L>(from - (L - 1), shuffled<Reversed<L>>(live));
    return shuffle<Reversed<L>>(lanes, lanes);
  }
}

// Calls put(lane, element) for each live lane, in order.
template <class V, class Live, class Put> FL_INLINE void scatter(V x, Live live, Put put) {
  if constexpr (same<Live, All>) {
    FL_UNROLL for (int at = 0; at < LANES<V>; ++at) put(at, lane(x, at));
  } else {
    for (int at = 0; at < LANES<V>; ++at)
      if (is_live(live, at)) put(at, lane(x, at));
  }
}

template <class T, class V> FL_INLINE void store(T* to, V x, All = {}) { pack(to, x); }

template <class T, class V> FL_INLINE void store(T* to, V x, Mask<LANES<V>> live) {
  constexpr int L = LANES<V>;
  if constexpr (HAS_MASKED_MOVES<T, L>) {
    [[maybe_unused]] auto& target = *(T(*)[L])to;
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4)
      asm("vmovdqu32 %1, %0%{%2%}" : "+m"(target) : "v"(x), "Yk"(mask_register(live)));
    else asm("vmovdqu64 %1, %0%{%2%}" : "+m"(target) : "v"(x), "Yk"(mask_register(live)));
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) asm("vpmaskmovd %1, %2, %0" : "+m"(target) : "x"(x), "x"(live));
    else asm("vpmaskmovq %1, %2, %0" : "+m"(target) : "x"(x), "x"(convert<i64>(live)));
#endif
  } else if constexpr (HAS_MASKED_HALVES<T, L>) {
#if defined(__AVX512F__)
    auto& target = *(T(*)[L])to;
    if constexpr (same<T, f16>) asm("vcvtps2ph $0, %1, %0%{%2%}" : "+m"(target) : "v"(x), "Yk"(mask_register(live)));
    else asm("vpmovdw %1, %0%{%2%}" : "+m"(target) : "v"(bit_cast<Mask<L>>(x) >> 16), "Yk"(mask_register(live)));
#endif
  } else {
    T packed[L];
    pack(packed, x);
    for (int at = 0; at < L; ++at)
      if (live[at]) to[at] = packed[at];
  }
}

// Up to L vectors whose lanes lie `step` apart in memory, but which themselves lie side by side.
template <class T, int L> struct Tile {
  Register<T, L> vectors[L];

  template <class N, class Live> FL_INLINE void load(const T* from, i64 step, N count, Live live) {
    const Mask<L> present = iota<i32, L>() < i32(count);
    if (same<Live, All> && count == L) {
      FL_UNROLL for (int at = 0; at < L; ++at) vectors[at] = unpack<L>(from + at * step);
    } else {
      each_point(0, rows<N, Live>(), [&](int at) FL_LAMBDA {
        vectors[at] = is_live(live, at) ? fl::load<L>(from + at * step, present) : Register<T, L>{};
      });
    }
    transpose(vectors);
  }

  template <class N, class Live> FL_INLINE void store(T* to, i64 step, N count, Live live) {
    transpose(vectors);
    const Mask<L> present = iota<i32, L>() < i32(count);
    each_point(0, rows<N, Live>(), [&](int at) FL_LAMBDA {
      if (!is_live(live, at)) return;
      if (count == L) pack(to + at * step, vectors[at]);
      else fl::store(to + at * step, vectors[at], present);
    });
  }

  // The loop over the rows in memory is unrolled if that over the vectors is, and all lanes are live.
  template <class N, class Live> static FL_INLINE auto rows() {
    if constexpr (same<Live, All> && (same<N, Unrolled<L>> || (IS_UNROLLED<N> && HAS_MASKED_MOVES<T, L>))) return Unrolled<L>{};
    else return i64(L);
  }
};

// A tile of N vectors whose `step` is N too, so that it fills one stretch of memory: a few shuffles do.
template <class T, int L, int N> struct InterleavedTile {
  Register<T, L> vectors[N];

  // Takes from vector FROM the lanes that it gives to vector TO, and keeps the other lanes.
  template <bool STORES, int TO, int FROM> struct Pick {
    static constexpr int at(int i) {
      if (STORES) return (TO * L + i) % N == FROM ? L + (TO * L + i) / N : i;
      return (i * N + TO) / L == FROM ? L + (i * N + TO) % L : i;
    }
  };
  template <bool STORES, int TO, int... FROM> FL_INLINE auto mixed(Sequence<FROM...>) const {
    auto result = vectors[0];
    ((result = shuffle<Pick<STORES, TO, FROM>>(result, vectors[FROM])), ...);
    return result;
  }
  template <bool STORES, int... TO> FL_INLINE void mix(Sequence<TO...> all) {
    *this = {{mixed<STORES, TO>(all)...}};
  }

  // Which lanes are live in each vector as it lies in memory.
  template <class Live> struct Lives { Live of_vector[N]; };
  template <int AT> struct Owner { static constexpr int at(int i) { return (AT * L + i) / N; } };
  template <int... AT> static FL_INLINE auto in_memory(All, Sequence<AT...>) { return Lives<All>{}; }
  template <int... AT> static FL_INLINE auto in_memory(Mask<L> live, Sequence<AT...>) {
    return Lives<Mask<L>>{{shuffled<Owner<AT>>(live)...}};
  }

  template <class Live> FL_INLINE void load(const T* from, i64, i64, Live live) {
    const auto lives = in_memory(live, Count<N>{});
    FL_UNROLL for (int at = 0; at < N; ++at) vectors[at] = fl::load<L>(from + at * L, lives.of_vector[at]);
    mix<false>(Count<N>{});
  }

  template <class Live> FL_INLINE void store(T* to, i64, i64, Live live) {
    const auto lives = in_memory(live, Count<N>{});
    mix<true>(Count<N>{});
    FL_UNROLL for (int at = 0; at < N; ++at) fl::store(to + at * L, vectors[at], lives.of_vector[at]);
  }
};

}  // namespace fl
