// Shares a routed product among the threads: one call of the matmul driver for each range of rows or of the
// depth. A driver's result does not depend on how many threads share a call, so neither does the product's.
#pragma once
#include "runner/team.h"

namespace fl {

struct Route {
  i64 number;
  Range range;
};

// `advance(route)` moves on to the next route, and is false past the last. `run(route, sharers)` multiplies.
template <class Advance, class Run> FL_INLINE void run_routes(const Team& team, Advance advance, Run run) {
  constexpr i64 MOST_PARTS = 64, FETCH = 16;  // to fetch a matrix takes as long as to multiply so many rows
  constexpr Route BEFORE_ALL{-1, {0, 0}};
  i64 left = 0;
  if (team.count > 1)
    for (Route route = BEFORE_ALL; advance(route);) left += size(route.range) + FETCH;
  auto take = [&] { return __atomic_fetch_add(&team.taken->value, 1, __ATOMIC_RELAXED); };
  i64 task = take(), first = 0;
  for (Route route = BEFORE_ALL; advance(route);) {
    // Later routes are cut finer, so that all threads finish together.
    const i64 cost = size(route.range) + FETCH;
    const i64 parts = team.count > 1 ? lesser(ceil_div(team.count * cost, left), MOST_PARTS) : 1;
    for (; task < first + parts; task = take()) {
      Counter taken[MOST_PARTS];
      Team sharers = team;
      sharers.index = task - first, sharers.count = parts, sharers.taken = taken;
      // The other parts have counters of their own, so to this one their tasks must look taken.
      for (i64 at = 0; at < parts; ++at) taken[at].value = at == sharers.index ? 0 : i64(1) << 40;
      run(route, sharers);
    }
    first += parts, left -= cost;
  }
}

}  // namespace fl
