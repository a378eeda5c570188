// The running state of reductions and scans.
#pragma once
#include "simd/ops.h"

namespace fl {

struct Add { template <class V> static FL_INLINE V of(V a, V b) { return a + b; } };
struct Mul { template <class V> static FL_INLINE V of(V a, V b) { return a * b; } };
struct Maximum { template <class V> static FL_INLINE V of(V a, V b) { return maximum(a, b); } };
struct Minimum { template <class V> static FL_INLINE V of(V a, V b) { return minimum(a, b); } };
struct Logaddexp {
  template <class V> static FL_INLINE V of(V a, V b) {
    const V gap = a == b ? V{} : abs(a - b);  // equal infinities have none
    return maximum(a, b) + log1p(exp(-gap));
  }
};

template <class Combiner, int DISTANCE = 1, class V> FL_INLINE Element<V> combine_lanes(V x) {
  if constexpr (DISTANCE >= LANES<V>) return lane(x, 0);
  else return combine_lanes<Combiner, 2 * DISTANCE>(Combiner::of(x, shuffle<Partner<DISTANCE>>(x, x)));
}

// Two accumulators take turns, which halves the wait for each step's result.
template <class Combiner, class V> struct Reduction {
  const V identity;
  V next = identity, other = identity;

  template <class Live> FL_INLINE void take(V x, Live live) {
    const V combined = Combiner::of(next, where(live, x, identity));
    next = other, other = combined;
  }
  FL_INLINE V lanes() const { return Combiner::of(next, other); }
};

// A long float32 sum moves to float64 every so often, so that its error does not grow with its length.
template <class V> struct LongSum {
  static constexpr int RUN = 128;
  const V identity;
  V recent = identity;
  Like<f64, V> earlier{};
  int count = 0;

  template <class Live> FL_INLINE void take(V x, Live live) {
    recent += where(live, x, identity);
    if (__builtin_expect(++count == RUN, 0)) earlier += convert<f64>(recent), recent = identity, count = 0;
  }
  FL_INLINE V lanes() const { return convert<f32>(earlier + convert<f64>(recent)); }
};

// Each thread has `width` sums of its own. A team may be smaller than the `parts` that there is room for.
FL_INLINE void clear_partial_sums(f64* sums, i64 width, i64 parts, const Team& team) {
  for (i64 part = team.index; part < parts; part += team.count)
    __builtin_memset(sums + part * width, 0, width * sizeof(f64));
}

// Half of the lanes of float32, as float64. GCC would convert them by quarters, or through the stack.
template <int HALF, class V> FL_INLINE Vec<f64, LANES<V> / 2> widened_half(V x) {
#if defined(__AVX2__)
  Vec<f64, LANES<V> / 2> wide;
  if constexpr (HALF) x = shuffle<Partner<LANES<V> / 2>>(x, x);
  if constexpr (sizeof(V) == 64) asm("vcvtps2pd %t1, %0" : "=v"(wide) : "v"(x));
  else asm("vcvtps2pd %x1, %0" : "=v"(wide) : "v"(x));
  return wide;
#else
  return convert<f64>(read<LANES<V> / 2>((const f32*)&x + HALF * LANES<V> / 2));
#endif
}

// The sums have room for whole vectors.
template <class V, class Live = All> FL_INLINE void add_partial_sum(f64* sums, V x, Live live = {}) {
  constexpr int L = LANES<V>;
  x = where(live, x, V{});
  if constexpr (L * sizeof(f64) <= VECTOR_BYTES) write(sums, read<L>(sums) + convert<f64>(x));
  else {
    write(sums, read<L / 2>(sums) + widened_half<0>(x));
    write(sums + L / 2, read<L / 2>(sums + L / 2) + widened_half<1>(x));
  }
}

// S is a vector if each lane is a scan of its own, and a scalar if one scan runs through the lanes, in order.
template <class Combiner, class S> struct Scan {
  S running;

  template <class V, class Live> FL_INLINE V take(V x, Live live) {
    if constexpr (same<S, V>) return running = Combiner::of(running, x);
    else {
      FL_UNROLL for (int at = 0; at < LANES<V>; ++at)
        if (is_live(live, at)) x[at] = running = Combiner::of(running, Element<V>(x[at]));
      return x;
    }
  }
};

// One scan through the lanes, in log2(lanes) steps. Each lane takes in what lies 1, 2, 4... lanes before it.
template <class Combiner, class V> struct ParallelScan {
  static constexpr int L = LANES<V>;
  template <int DISTANCE> struct Before { static constexpr int at(int i) { return L + i - DISTANCE; } };
  struct Last { static constexpr int at(int) { return L - 1; } };
  const V identity;
  V running = identity;

  template <int DISTANCE = 1> FL_INLINE V within(V x) const {
    if constexpr (DISTANCE >= L) return x;
    else return within<2 * DISTANCE>(Combiner::of(shuffle<Before<DISTANCE>>(identity, x), x));
  }
  template <class Live> FL_INLINE V take(V x, Live live) {
    const V own = within(where(live, x, identity)), result = Combiner::of(running, own);
    running = Combiner::of(running, shuffle<Last>(own, own));
    return result;
  }
};

}  // namespace fl
