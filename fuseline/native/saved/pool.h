// The threads of a saved model, which has no OpenMP.
#pragma once
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "runner/runner.cpp"

namespace {

// Serves one caller at a time, who takes part as thread 0. All its fields start as zeros.
class Pool {
 public:
  void run(Work work, void* data, i64 threads) {
    if (process != getpid()) start(threads);  // a forked child has none of its parent's threads
    job = work, job_data = data;
    announce();
    work(data, 0, count);
    arrive_and_wait(finished, ++jobs * count);
  }

  void stop() {
    if (process != getpid()) return;
    job = nullptr;
    announce();
    for (i64 at = 1; at < count; ++at) pthread_join(workers[at], nullptr);
    free(workers);
  }

 private:
  // Waking a thread takes as long as a small model's call, so threads spin for a while between calls.
  static constexpr i64 SPIN_NANOSECONDS = 1'000'000;
  static constexpr i64 STACK_BYTES = 8 << 20;

  pid_t process;
  pthread_t* workers;
  i64 count, jobs, started;
  Work job;
  void* job_data;
  alignas(128) i32 announced;
  i32 sleepers;
  Counter finished;

  // It makes do with fewer threads if the system refuses more.
  void start(i64 threads) {
    *this = {};
    process = getpid(), count = 1;
    workers = (pthread_t*)calloc(threads, sizeof(pthread_t));
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);  // signals are for the program's own threads
    while (workers && count < threads && !pthread_create(&workers[count], &attributes, serve, this)) ++count;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    pthread_attr_destroy(&attributes);
  }

  void announce() {
    __atomic_fetch_add(&announced, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&sleepers, __ATOMIC_SEQ_CST))
      syscall(SYS_futex, &announced, FUTEX_WAKE_PRIVATE, 0x7fffffff, nullptr, nullptr, 0);
  }

  static i64 now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
  }

  void wait_for_job(i32 done) {
    const i64 deadline = now() + SPIN_NANOSECONDS;
    for (i64 turn = 1; __atomic_load_n(&announced, __ATOMIC_ACQUIRE) == done; ++turn) {
      if (turn % 256) {
        relax();
      } else if (now() < deadline) {
        sched_yield();
      } else {
        __atomic_fetch_add(&sleepers, 1, __ATOMIC_SEQ_CST);
        syscall(SYS_futex, &announced, FUTEX_WAIT_PRIVATE, done, nullptr, nullptr, 0);
        __atomic_fetch_sub(&sleepers, 1, __ATOMIC_SEQ_CST);
      }
    }
  }

  static void* serve(void* argument) {
    Pool& pool = *(Pool*)argument;
    const i64 index = __atomic_add_fetch(&pool.started, 1, __ATOMIC_RELAXED);
    for (u32 done = 0;; ++done) {
      pool.wait_for_job(done);
      if (!pool.job) return nullptr;
      pool.job(pool.job_data, index, pool.count);
      __atomic_fetch_add(&pool.finished.value, 1, __ATOMIC_RELEASE);
    }
  }
};

}  // namespace
