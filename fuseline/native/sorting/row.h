// A row of integer keys that is being sorted, and the steps that the algorithms in sorting.h are made of.
#pragma once
#include "simd/vec.h"

namespace fl {

// A bit for each lane of a comparison's result.
template <class M> FL_INLINE u64 lane_bits(M mask) {
  [[maybe_unused]] constexpr bool single = sizeof(Element<M>) == 4;
#if defined(__AVX512F__)
  if constexpr (sizeof(M) == 64 && single) return __builtin_ia32_cvtd2mask512(bit_cast<Vec<i32, 16>>(mask));
  else if constexpr (sizeof(M) == 64) return __builtin_ia32_cvtq2mask512(bit_cast<Vec<i64, 8>>(mask));
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(M) == 32 && single) return __builtin_ia32_movmskps256(bit_cast<Vec<f32, 8>>(mask));
  else if constexpr (sizeof(M) == 32) return __builtin_ia32_movmskpd256(bit_cast<Vec<f64, 4>>(mask));
#endif
#if defined(__SSE2__)
  if constexpr (sizeof(M) == 16 && single) return __builtin_ia32_movmskps(bit_cast<Vec<f32, 4>>(mask));
#endif
  u64 bits = 0;
  FL_UNROLL for (int at = 0; at < LANES<M>; ++at) bits |= mask[at] & u64(1) << at;
  return bits;
}

// Each key has its position in the row as it was given. Keys may be read up to SORT_MARGIN past either end.
template <class Key, class Position> struct Row {
  static constexpr int L = VECTOR_BYTES / sizeof(Key), BLOCK = 4 * L, LONGEST_RANKED = 128;
  static_assert(BLOCK <= SORT_MARGIN);
  struct Item { Key key; Position position; };
  struct Stops { i64 up, down; };

  Key* __restrict keys;
  Position* __restrict positions;

  FL_INLINE Row from(i64 first) const { return {keys + first, positions + first}; }
  FL_INLINE Item at(i64 place) const { return {keys[place], positions[place]}; }
  FL_INLINE void put(i64 place, Item item) const { keys[place] = item.key, positions[place] = item.position; }
  FL_INLINE void exchange(i64 a, i64 b) const {
    const Item held = at(a);
    put(a, at(b)), put(b, held);
  }
  FL_INLINE void order(i64 a, i64 b) const {
    if (keys[b] < keys[a]) exchange(a, b);
  }

  // A bit for each key of a block that is less than the bound, or that is greater.
  template <bool LESS> FL_INLINE u64 beyond(i64 first, Key bound) const {
    u64 bits = 0;
    FL_UNROLL for (int step = 0; step < BLOCK; step += L) {
      const auto some = read<L>(keys + first + step);
      bits |= lane_bits(LESS ? some < bound : some > bound) << step;
    }
    return bits;
  }

  // Sorts a short row stably, by counting the keys below each. It refuses, and moves nothing, if one of
  // the least `untied` keys has an equal.
  bool sort_by_rank(i64 length, i64 untied) const {
    Key ranks[LONGEST_RANKED];
    for (i64 first = 0; first < length; first += L) {
      const auto some = read<L>(keys + first);
      Vec<Key, L> below{};
      for (i64 other = 0; other < length; ++other) below -= some > keys[other];
      write(ranks + first, below);
    }
    u8 equals[LONGEST_RANKED] = {};
    Item sorted[LONGEST_RANKED];
    bool is_tied = false;
    for (i64 place = 0; place < length; ++place) {
      const int earlier = equals[ranks[place]]++;
      is_tied |= (earlier > 0) & (ranks[place] < untied);
      sorted[ranks[place] + earlier] = at(place);
    }
    if (is_tied) return false;
    for (i64 place = 0; place < length; ++place) put(place, sorted[place]);
    return true;
  }

  // Hoare's partition of the places from `low` up to `high`. Gives where its two scans stop. They find
  // the keys to exchange a block at a time, so no branch depends on a key.
  Stops partition(i64 low, i64 high, Key pivot) const {
    constexpr u64 ALL = ~u64(0) >> (64 - BLOCK);
    i64 lower = low - BLOCK, upper = high;
    Stops last{low - 1, high};
    for (u64 rising = 0, falling = 0;;) {
      while (!rising) rising = (lower += BLOCK) >= last.down ? ALL : ALL ^ beyond<true>(lower, pivot);
      while (!falling)
        falling = (upper -= BLOCK) + BLOCK <= last.up ? ALL : ALL ^ beyond<false>(upper, pivot);
      const int top = 63 ^ __builtin_clzll(falling);
      const Stops next{lower + __builtin_ctzll(rising), upper + top};
      // A block's bits may be older than the last exchange, whose keys would have stopped the scans.
      if (next.up >= next.down) return {lesser(next.up, last.down), greater(next.down, last.up)};
      exchange(next.up, next.down);
      last = next, rising &= rising - 1, falling ^= u64(1) << top;
    }
  }

  // Puts an item in a heap with the greatest key on top: the hole sinks to a leaf, and the item rises.
  void fill_hole(i64 top, i64 length, Item item) const {
    i64 hole = top;
    for (i64 child; (child = 2 * hole + 1) < length; hole = child) {
      child += (child + 1 < length) & (keys[child + 1] >= keys[child]);
      put(hole, at(child));
    }
    for (i64 parent; hole > top && keys[parent = (hole - 1) / 2] < item.key; hole = parent)
      put(hole, at(parent));
    put(hole, item);
  }

  // Makes the first `count` places a heap of the least keys. The others are then of no use.
  void select_into_heap(i64 length, i64 count) const {
    for (i64 parent = count / 2; parent-- > 0;) fill_hole(parent, count, at(parent));
    for (i64 first = count; first < length; first += BLOCK)
      for (u64 bits = beyond<true>(first, keys[0]); bits; bits &= bits - 1) {
        const i64 place = first + __builtin_ctzll(bits);
        if (place < length && keys[place] < keys[0]) fill_hole(0, count, at(place));
      }
  }

  void sort_by_heap(i64 length, i64 count) const {
    select_into_heap(length, count);
    while (--count > 0) {
      const Item last = at(count);
      put(count, at(0));
      fill_hole(0, count, last);
    }
  }
};

}  // namespace fl
