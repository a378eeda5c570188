// The transposing copy of all drivers, in squares that are shuffled in registers.
#pragma once
#include "simd/memory.h"

namespace fl {

// The side of a block that may end within a square. The other is padded to whole squares, in both places.
enum class Ragged {
  NEITHER,
  ROWS,     // the rows past its end are not read, and count as zeros
  COLUMNS,  // the columns past its end are neither read nor written
  BOTH,
};

struct Unchanged {
  template <class V> FL_INLINE V operator()(V vector, i64) const { return vector; }
};

// Moves from[i * stride + j] to to[j / FOLD * pitch + i * FOLD + j % FOLD], widened to the type of `to`.
// On the way, each vector of a row goes through adjust(vector, its first j).
template <Ragged RAGGED, int FOLD = 1, class From, class To, class Adjust = Unchanged>
void transpose_block(const From* from, i64 stride, i64 rows, i64 columns, To* to, i64 pitch,
                     Adjust adjust = {}) {
  constexpr int L = VECTOR_BYTES / sizeof(To), SIDE = L / FOLD;
  constexpr bool ENDS_IN_ROWS = RAGGED == Ragged::ROWS || RAGGED == Ragged::BOTH;
  constexpr bool ENDS_IN_COLUMNS = RAGGED == Ragged::COLUMNS || RAGGED == Ragged::BOTH;
  static_assert(FOLD == 1 || !ENDS_IN_COLUMNS);
  using V = Vec<To, L>;
  for (i64 i = 0; i < rows; i += SIDE) {
    auto move_square = [&](i64 j, auto live) FL_LAMBDA {
      V square[SIDE];
      const From* source = from + i * stride + j;
      FL_UNROLL for (int at = 0; at < SIDE; ++at, source += stride)
        square[at] = !ENDS_IN_ROWS || at < rows - i ? adjust(load<L>(source, live), j) : V{};
      transpose(square);
      To* target = to + j / FOLD * pitch + i * FOLD;
      FL_UNROLL for (int at = 0; at < SIDE; ++at, target += pitch)
        if (same<decltype(live), All> || j + at < columns) write(target, square[at]);
    };
    const i64 whole = ENDS_IN_COLUMNS ? columns & -L : columns;
    for (i64 j = 0; j < whole; j += L) move_square(j, All{});
    if constexpr (ENDS_IN_COLUMNS)
      if (whole < columns) move_square(whole, iota<i32, L>() < i32(columns - whole));
  }
}

}  // namespace fl
