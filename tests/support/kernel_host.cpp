// Runs one kernel in a process of its own, with an allocation for each buffer. See elsewhere.py.
//
// Arguments: the library, then each phase's function and its driver's library, or "".
// Input: the counts of threads, of scratch bytes, of buffers and of symbols; each buffer's size and bytes;
// the symbols. Output: the faults, then each buffer's bytes.
#include <dlfcn.h>
#include <omp.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#include <vector>

// elsewhere.py declares Slot and Opcode ahead of this file.
#include "runner/runner.cpp"

static void receive(void* place, i64 bytes) {
  if (bytes && fread(place, bytes, 1, stdin) != 1) abort();
}

static i64 next_word() {
  i64 word;
  receive(&word, sizeof word);
  return word;
}

static char* allocate(i64 bytes, i64 alignment) {
  void* place;
  if (posix_memalign(&place, alignment, bytes)) abort();
  return (char*)place;
}

static i64 find(const char* library, const char* function) {
  void* handle = dlopen(library, RTLD_NOW);
  if (!handle) fputs(dlerror(), stderr), abort();
  return (i64)dlsym(handle, function);
}

int main(int count, char** arguments) {
  constexpr i64 PAGE = 4096;
  const i64 threads = next_word(), used = next_word(), buffers = next_word(), symbols = next_word();
  const i64 stride = (used / PAGE + 2) * PAGE;
  char* scratch = allocate(threads * stride, PAGE);
  for (i64 at = 0; at < threads; ++at) ASAN_POISON_MEMORY_REGION(scratch + at * stride + used, stride - used);

  // The frame has the runner's own slots, then the arguments, then whatever the code below refers to.
  constexpr i64 FIRST = (i64)Slot::SCRATCH_BYTES + 1;
  std::vector<i64> sizes, frame(FIRST);
  frame[(i64)Slot::THREADS] = threads;
  frame[(i64)Slot::SCRATCH] = (i64)scratch;
  frame[(i64)Slot::SCRATCH_BYTES] = stride;
  auto slot_of = [&](i64 value) { return frame.push_back(value), (i64)frame.size() - 1; };
  for (i64 at = 0; at < buffers; ++at) {
    sizes.push_back(next_word());
    slot_of((i64)allocate(sizes[at], 64));
    receive((char*)frame.back(), sizes[at]);
  }
  for (i64 at = 0; at < symbols; ++at) slot_of(next_word());
  const i64 zero = slot_of(0);
  std::vector<i64> code{slot_of(true), 0};
  for (int at = 2; at < count; at += 2) {
    const i64 driver = *arguments[at + 1] ? find(arguments[at + 1], "fuseline_driver") : 0;
    code.push_back((i64)Item::PHASE);
    code.insert(code.end(), {slot_of(find(arguments[1], arguments[at])), slot_of(driver), buffers + symbols});
    for (i64 slot = 0; slot < buffers + symbols; ++slot) code.insert(code.end(), {FIRST + slot, zero});
  }
  code.push_back((i64)Item::END);

  const i64 faults = run_kernels(code.data(), frame.data(), [](Work work, void* data, i64 threads) {
#pragma omp parallel num_threads(threads)
    work(data, omp_get_thread_num(), omp_get_num_threads());
  });
  fwrite(&faults, sizeof faults, 1, stdout);
  for (i64 at = 0; at < buffers; ++at) fwrite((char*)frame[FIRST + at], 1, sizes[at], stdout);
}
