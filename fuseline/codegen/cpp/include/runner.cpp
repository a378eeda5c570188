// Runs a sequence of kernels in one parallel region of the OpenMP runtime that PyTorch has loaded.
// Calling that runtime directly, without -fopenmp, keeps Clang from starting a second thread pool.
#include "team.h"

using namespace fl;

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num();
int omp_get_num_threads();
}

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
  i32 faults;
};

void run_phases(Run& run, i64 index, i64 count) {
  const Frame& frame = run.frame;
  const Team team{index, count, frame.scratch + index * frame.scratch_bytes, &run.faults};
  for (const i64* phase = frame.phases; *phase;) {
    const i64 arguments = phase[2];
    i64 args[arguments + 1];
    for (i64 at = 0; at < arguments; ++at) args[at] = frame.slots[phase[3 + at]];
    args[arguments] = phase[1];
    // After a fault nothing more is written, but every thread must still reach every barrier.
    if (!__atomic_load_n(&run.faults, __ATOMIC_RELAXED))
      ((void (*)(const i64*, const Team&))*phase)(args, team);
    phase += 3 + arguments;
    if (count > 1 && *phase) GOMP_barrier();
  }
}

}  // namespace

// Returns the bits of Fault.
FL_EXPORT i32 fuseline_run(const Frame& frame) {
  Run run{frame, 0};
  auto in_team = [](void* run) { run_phases(*(Run*)run, omp_get_thread_num(), omp_get_num_threads()); };
  if (frame.threads == 1) run_phases(run, 0, 1);
  else GOMP_parallel(in_team, &run, frame.threads, 0);
  return run.faults;
}
