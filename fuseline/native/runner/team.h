// What a kernel knows about the thread that runs it, and how threads share out ranges of work.
// Every thread of the team calls every kernel.
#pragma once
#include "simd/vec.h"

extern "C" int sched_yield() noexcept;
extern "C" int usleep(unsigned microseconds);

namespace fl {

struct alignas(128) Counter { i64 value; };  // on cache lines of its own

FL_INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// Spins at first, since a system call costs as much as a small kernel.
inline void wait_until(const Counter& counter, i64 wanted) {
  constexpr i64 SPINS = 512, YIELDS = 2048;
  for (i64 turn = 0; __atomic_load_n(&counter.value, __ATOMIC_ACQUIRE) < wanted; ++turn) {
    if (turn >= SPINS + YIELDS) usleep(20);
    else if (turn >= SPINS) sched_yield();
    else relax();
  }
}

struct Team {
  i64 index, count;  // this thread, of how many
  char* scratch;     // this thread's own; aligned to a page
  i32* faults;       // shared; has the bits that constants.h names
  Counter* taken;    // shared; one for each thread, and zero when a phase begins
};

struct Range { i64 begin, end; };

FL_INLINE i64 size(Range range) { return range.end - range.begin; }
FL_INLINE Range block_at(i64 begin, i64 block, i64 end) { return {begin, lesser(begin + block, end)}; }
FL_INLINE Range part(i64 count, i64 at, i64 parts) { return {count * at / parts, count * (at + 1) / parts}; }

// This thread's part of `tasks` equal tasks.
FL_INLINE Range share(const Team& team, i64 tasks) { return part(tasks, team.index, team.count); }

// Hands out a phase's tasks: this thread's part in order, then what its neighbours have left of theirs.
// Cores that others share run at different speeds. A phase can have only one queue.
struct TaskQueue {
  static constexpr i64 MOST_HELPED = 3;
  const Team& team;
  const i64 tasks;
  i64 owner = team.index, helped = 0;
  Range owned = share(team, tasks);

  // Negative when none is left.
  i64 take() {
    for (;;) {
      i64 task = owned.begin + __atomic_fetch_add(&team.taken[owner].value, 1, __ATOMIC_RELAXED);
      if (task < owned.end) return task;
      if (++helped > lesser(team.count - 1, MOST_HELPED)) return -1;
      owner = owner + 1 < team.count ? owner + 1 : 0;
      owned = part(tasks, owner, team.count);
    }
  }
};

// Gives the threads that name the same counter one `State`, all zeros at first. The first of them to arrive
// lends its `own` scratch, and leaves the address in that counter, so the phase can have no `TaskQueue`.
template <class State> FL_INLINE State& shared_state(const Team& team, i64 counter, void* own) {
  __builtin_memset(own, 0, sizeof(State));
  i64 lent = 0, *const address = &team.taken[counter].value;
  const bool is_first =
      __atomic_compare_exchange_n(address, &lent, i64(own), false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return *(State*)(is_first ? i64(own) : lent);
}

FL_INLINE void report(const Team& team, i32 faults) {
  if (faults) __atomic_fetch_or(team.faults, faults, __ATOMIC_RELAXED);
}

}  // namespace fl
