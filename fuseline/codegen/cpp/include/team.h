// What a kernel knows about the thread that runs it. Every thread of the team calls every kernel.
#pragma once
#include "vec.h"

namespace fl {

struct Team {
  i64 index, count;  // this thread, of how many
  char* scratch;     // this thread's own; aligned to a page
  i32* faults;       // shared; bits of Fault
};

enum Fault : i32 { INDEX_OUT_OF_RANGE = 1, DIVISION_BY_ZERO = 2 };

struct Range { i64 begin, end; };

// This thread's part of `tasks` equal tasks.
FL_INLINE Range share(const Team& team, i64 tasks) {
  return {tasks * team.index / team.count, tasks * (team.index + 1) / team.count};
}

FL_INLINE void report(const Team& team, i32 faults) {
  if (faults) __atomic_fetch_or(team.faults, faults, __ATOMIC_RELAXED);
}

}  // namespace fl
