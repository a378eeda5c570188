// The methods of the IR's `Sort`. Those that are not stable make the same exchanges as eager's, which are
// libstdc++'s for the most part, so equal keys end in eager's order.
// Where no keys are equal they take shortcuts.
#pragma once
#include "sorting/row.h"

namespace fl {

template <class Key, class Position> struct Sorter {
  using Items = Row<Key, Position>;
  static constexpr i64 LEAF = 16, SELECTED_LEAF = 3, HEAP_SHARE = 64;  // eager's
  static constexpr i64 SHORT = greater(LEAF, 2 * Items::L);          // up to here, ranking beats partitioning

  const i64 length, room = length + 2 * SORT_MARGIN;
  Items row, spare;

  // Its caller fills `row.keys`, calls a method, and reads `row.positions`.
  Sorter(char* scratch, i64 length) : length(length) {
    row = {(Key*)scratch + SORT_MARGIN, (Position*)((Key*)scratch + 2 * room)};
    spare = row.from(room);
  }

  FL_INLINE void number() const {
    constexpr int L = VECTOR_BYTES / sizeof(Position);
    for (i64 first = 0; first < length; first += L)
      write(row.positions + first, iota<Position, L>() + Position(first));
  }

  // A radix sort from the lowest digit, of only those bits in which keys differ.
  void stable(i64) {
    number();
    if (length <= Items::LONGEST_RANKED) return void(row.sort_by_rank(length, 0));
    constexpr int WIDEST_DIGIT = 11;
    Key least = row.keys[0], greatest = least;
    for (i64 place = 0; place < length; ++place)
      least = lesser(least, row.keys[place]), greatest = greater(greatest, row.keys[place]);
    const int bits = bit_length(u64(greatest) - u64(least));
    const int passes = ceil_div(bits, lesser(bit_length(length) - 1, WIDEST_DIGIT));
    for (int pass = 0; pass < passes; ++pass) {
      const int width = ceil_div(bits, passes);
      const auto digit = [&](Key key) { return (u64(key) - u64(least)) >> pass * width & (1 << width) - 1; };
      const Items from = row, to = spare;
      Position next[1 << WIDEST_DIGIT];
      __builtin_memset(next, 0, sizeof(Position) << width);
      for (i64 place = 0, end = length; place < end; ++place) ++next[digit(from.keys[place])];
      for (i64 value = 0, before = 0; value < 1 << width; ++value)
        before += next[value], next[value] = before - next[value];
      for (i64 place = 0, end = length; place < end; ++place)
        to.put(next[digit(from.keys[place])]++, from.at(place));
      row = to, spare = from;
    }
  }

  void unstable(i64) const {
    number();
    introsort(row, length, depth_limit(length));
  }

  void top(i64 count, bool is_sorted = true) const {
    number();
    if (count * HEAP_SHARE <= length) return row.sort_by_heap(length, count);
    if (is_sorted && length <= SHORT && row.sort_by_rank(length, count)) return;
    introselect(count - 1);
    if (is_sorted) introsort(row, count - 1, depth_limit(count - 1));
  }

  void unsorted_top(i64 count) const { top(count, false); }

  // Quickselect, around the median of the two ends and the middle.
  void last(i64 count) const {
    number();
    i64 low = 0, high = length - 1;
    while (high > low + 1) {
      row.exchange((low + high) / 2, low + 1);
      row.order(low + 1, high), row.order(low, high), row.order(low + 1, low);
      auto [up, down] = row.partition(low + 2, high, row.keys[low]);
      if (up == down) ++up, --down;
      row.exchange(low, down);
      if (down < count) low = up;
      if (down >= count - 1) high = down - 1;
    }
    if (high > low) row.order(low, high);
  }

  static FL_INLINE int bit_length(u64 number) { return number ? 64 - __builtin_clzll(number) : 0; }
  static FL_INLINE int depth_limit(i64 length) { return 2 * (bit_length(length) - 1); }

  // Partitions around the median of three keys. Gives the length of the lower part.
  static i64 split(Items part, i64 length) {
    const Key second = part.keys[1], middle = part.keys[length / 2], last = part.keys[length - 1];
    const bool rises = second < middle;
    const bool is_middle = rises ? middle < last : last <= middle && last <= second;
    const bool is_second = rises ? last <= second : second < last;
    part.exchange(0, is_middle ? length / 2 : is_second ? 1 : length - 1);
    return part.partition(1, length, part.keys[0]).up;
  }

  static void introsort(Items part, i64 length, int depth) {
    while (length > SHORT || !part.sort_by_rank(length, length > LEAF ? length : 0)) {
      if (depth-- == 0) return part.sort_by_heap(length, length);
      const i64 lower = split(part, length);
      introsort(part.from(lower), length - lower, depth);
      length = lower;
    }
  }

  // Gives one place its key, with no greater key before it.
  void introselect(i64 place) const {
    i64 low = 0, high = length;
    for (int depth = depth_limit(length); high - low > SELECTED_LEAF; --depth) {
      if (depth == 0) {
        row.from(low).select_into_heap(high - low, place + 1 - low);
        return row.exchange(low, place);
      }
      const i64 cut = low + split(row.from(low), high - low);
      (cut <= place ? low : high) = cut;
    }
    row.from(low).sort_by_rank(high - low, 0);
  }
};

}  // namespace fl
