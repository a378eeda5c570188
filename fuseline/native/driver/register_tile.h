// The inner loop of matmul, attention and Winograd: HEIGHT by WIDTH vectors of sums that stay in registers,
//   sums[row][vector] = the sum over k of rows(row, k) * panel(vector, k).
//
// Policies say how the operands load and what becomes of the sums. Those in use are in driver/policies.h.
//
//   Rows    STEP                             the values of k in one step
//           load(row, k)                     a row's factor, repeated across a vector; k counts up to zero
//           advance(), hold()                after each step; and once in each turn, to pin its pointers
//   Panel   Factor, Sum                      the types of its vectors, and of the sums
//           load(vector)                     a vector of this step, widened from however it is stored
//           add_product(sum, lanes, factor)  the instruction that multiplies
//           advance(loaded), hold()
//   Finish  finish(sums)                     takes the array of sums
#pragma once
#include "driver/prefetcher.h"

namespace fl {

// Each turn of the loop takes UNROLL steps, a power of two, and issues PREFETCHES prefetches.
// The depth is rounded up to whole steps.
template <int HEIGHT, int WIDTH, int UNROLL = 1, int PREFETCHES = 0, int LOCALITY = INTO_LEVEL2, class Rows,
          class Panel, class Finish>
FL_INLINE void multiply_tile(i64 depth, Rows& rows, Panel& panel, Prefetcher* prefetcher, Finish finish) {
  constexpr int STEP = Rows::STEP;
  typename Panel::Sum sums[HEIGHT][WIDTH];
  FL_UNROLL for (int row = 0; row < HEIGHT; ++row)
    FL_UNROLL for (int v = 0; v < WIDTH; ++v) sums[row][v] = typename Panel::Sum{};

  auto step = [&](i64 k) FL_LAMBDA {
    typename Panel::Factor lanes[WIDTH];
    FL_UNROLL for (int v = 0; v < WIDTH; ++v) lanes[v] = panel.load(v);
    FL_UNROLL for (int row = 0; row < HEIGHT; ++row) {
      const auto factor = rows.load(row, k);
      FL_UNROLL for (int v = 0; v < WIDTH; ++v) Panel::add_product(sums[row][v], lanes[v], factor);
    }
    panel.advance(lanes), rows.advance();
  };

  i64 k = -depth & -STEP;
  if constexpr (UNROLL > 1)
    for (; __builtin_expect(k & (UNROLL * STEP - 1), 0); pin(k += STEP)) step(k);
  const char* ahead = PREFETCHES ? prefetcher->cursor : nullptr;
  for (; k; align_branch_on(k), k += UNROLL * STEP) {
    if constexpr (PREFETCHES > 0) prefetcher->prefetch<PREFETCHES, LOCALITY>(ahead);
    FL_UNROLL for (int i = 0; i < UNROLL; ++i) step(k + i * STEP);
    panel.hold(), rows.hold();
  }
  if constexpr (PREFETCHES > 0) prefetcher->cursor = ahead;
  finish(sums);
}

}  // namespace fl
