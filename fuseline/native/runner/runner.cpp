// Runs a sequence of kernels in one parallel region of the OpenMP runtime that PyTorch has loaded.
// Calling that runtime directly, without -fopenmp, keeps Clang from starting a second thread pool.
#include "runner/team.h"

using namespace fl;

extern "C" {
int sched_yield() noexcept;
int usleep(unsigned microseconds);
}

// Filled in by runtime/openmp.py, unless there is no runtime.
struct OpenMP {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*thread_count)();
};
FL_EXPORT OpenMP fuseline_openmp;
OpenMP fuseline_openmp;

namespace {

// What the launcher packs for each call.
struct Frame {
  // For each phase of each kernel: its function, the address of its library function, the number
  // of its arguments, and the slot of each. A null function ends the list.
  const i64* phases;
  i64 threads;
  char* scratch;
  i64 scratch_bytes;  // for each thread
  i64 slots[];        // addresses and sizes
};

struct Run {
  const Frame& frame;
  Counter* taken;  // for each thread in even phases, then in odd ones
  i32 faults;
  Counter arrivals;
};

// OpenMP's barrier makes a system call each time, which costs as much as a small kernel.
void wait_for(Counter& arrivals, i64 wanted) {
  constexpr i64 SPINS = 512, YIELDS = 2048;
  __atomic_fetch_add(&arrivals.value, 1, __ATOMIC_RELEASE);
  for (i64 turn = 0; __atomic_load_n(&arrivals.value, __ATOMIC_ACQUIRE) < wanted; ++turn) {
    if (turn >= SPINS + YIELDS) usleep(20);
    else if (turn >= SPINS) sched_yield();
#if defined(__x86_64__)
    else __builtin_ia32_pause();
#endif
  }
}

void run_phases(Run& run, i64 index, i64 count) {
  const Frame& frame = run.frame;
  Team team{index, count, frame.scratch + index * frame.scratch_bytes, &run.faults};
  const i64* phase = frame.phases;
  for (i64 number = 0; *phase; ++number) {
    team.taken = run.taken + number % 2 * count;
    run.taken[(number + 1) % 2 * count + index].value = 0;
    const i64 arguments = phase[2];
    i64 args[arguments + 1];
    for (i64 at = 0; at < arguments; ++at) args[at] = frame.slots[phase[3 + at]];
    args[arguments] = phase[1];
    // After a fault nothing more is written, but every thread must still reach every barrier.
    if (!__atomic_load_n(&run.faults, __ATOMIC_RELAXED))
      ((void (*)(const i64*, const Team&))*phase)(args, team);
    phase += 3 + arguments;
    if (count > 1 && *phase) wait_for(run.arrivals, (number + 1) * count);
  }
}

}  // namespace

// Returns the bits of Fault.
FL_EXPORT i32 fuseline_run(const Frame& frame) {
  Counter taken[2 * frame.threads];
  for (i64 at = 0; at < frame.threads; ++at) taken[at].value = 0;
  Run run{frame, taken};
  auto in_team = [](void* run) {
    run_phases(*(Run*)run, fuseline_openmp.thread_number(), fuseline_openmp.thread_count());
  };
  if (frame.threads == 1 || !fuseline_openmp.parallel) run_phases(run, 0, 1);
  else fuseline_openmp.parallel(in_team, &run, frame.threads, 0);
  return run.faults;
}
