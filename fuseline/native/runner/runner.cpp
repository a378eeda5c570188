// Runs a plan, as plan/encoding.py encodes it: computes its sizes, and runs its kernels on a team of threads.
// Whoever includes this file first declares `Slot`, `Item` and `Opcode`. It provides the threads, too.
#pragma once
#include "runner/team.h"

using namespace fl;

namespace {

i64 floor_quotient(i64 a, i64 b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

bool set_float(i64& slot, double value) {
  __builtin_memcpy(&slot, &value, sizeof slot);
  return true;
}

bool set_whole(i64& slot, double value) {
  if (!(__builtin_fabs(value) < 0x1p63)) return false;
  slot = (i64)value;
  return true;
}

// False if the result would differ from Python's, which has integers of any length and raises errors.
bool compute(Opcode opcode, i64 a, i64 b, i64& result) {
  constexpr i64 LEAST = i64(1ul << 63), LARGEST_EXACT_FLOAT = 1l << 53;
  const bool divides = b != 0 && a != LEAST;
  double x, y;
  __builtin_memcpy(&x, &a, sizeof x), __builtin_memcpy(&y, &b, sizeof y);
  switch (opcode) {
    case Opcode::ADD: return !__builtin_add_overflow(a, b, &result);
    case Opcode::MUL: return !__builtin_mul_overflow(a, b, &result);
    case Opcode::FLOORDIV: return divides && (result = floor_quotient(a, b), true);
    case Opcode::CEIL_DIV: return divides && (result = -floor_quotient(-a, b), true);
    case Opcode::MOD: return divides && (result = a - b * floor_quotient(a, b), true);
    case Opcode::MAX: return result = greater(a, b), true;
    case Opcode::MIN: return result = lesser(a, b), true;
    case Opcode::AND_: return result = a & b, true;
    case Opcode::OR_: return result = a | b, true;
    case Opcode::LT: return result = a < b, true;
    case Opcode::LE: return result = a <= b, true;
    case Opcode::EQ: return result = a == b, true;
    case Opcode::NE: return result = a != b, true;
    case Opcode::GE: return result = a >= b, true;
    case Opcode::GT: return result = a > b, true;
    case Opcode::TO_FLOAT: return -LARGEST_EXACT_FLOAT <= a && a <= LARGEST_EXACT_FLOAT && set_float(result, a);
    case Opcode::FLOAT_ADD: return set_float(result, x + y);
    case Opcode::FLOAT_MUL: return set_float(result, x * y);
    case Opcode::FLOAT_TRUEDIV: return y != 0 && set_float(result, x / y);
    case Opcode::FLOAT_SQRT: return x >= 0 && set_float(result, __builtin_sqrt(x));
    case Opcode::TRUNC: return set_whole(result, x);
    case Opcode::FLOOR: return set_whole(result, __builtin_floor(x));
    case Opcode::CEIL: return set_whole(result, __builtin_ceil(x));
    case Opcode::ROUND: return set_whole(result, __builtin_nearbyint(x));
    default: return false;
  }
}

struct Run {
  const i64 *items, *frame;
  i64 copied_slots;
  Counter* taken;  // for each thread in even phases, then in odd ones
  i32 faults;
  Counter arrivals;

  i64 operator[](Slot slot) const { return frame[(i64)slot]; }
};

// A barrier. OpenMP's makes a system call each time.
void arrive_and_wait(Counter& arrivals, i64 wanted) {
  __atomic_fetch_add(&arrivals.value, 1, __ATOMIC_RELEASE);
  wait_until(arrivals, wanted);
}

// One thread's way through a run. All threads take the same way, each with its own counters in its own frame.
struct Walker {
  Run& run;
  i64* frame;
  Team team;
  i64 phases = 0;

  i64 place(const i64* slots) const { return frame[slots[0]] + frame[slots[1]]; }
  bool has_faults() const { return __atomic_load_n(&run.faults, __ATOMIC_RELAXED); }

  // Kernels rely on this barrier, and on finding their counters at zero.
  void begin_phase() {
    if (team.count > 1 && phases) arrive_and_wait(run.arrivals, phases * team.count);
    team.taken = run.taken + phases % 2 * team.count;
    run.taken[++phases % 2 * team.count + team.index].value = 0;
  }

  // It is a phase of its own, so that no kernel runs while the threads look.
  bool is_true(const i64* flag) {
    begin_phase();
    return !has_faults() && *(const bool*)place(flag);
  }

  const i64* phase(const i64* item) {
    begin_phase();
    const i64 arguments = item[2];
    i64 args[arguments + 1];
    for (i64 at = 0; at < arguments; ++at) args[at] = place(item + 3 + 2 * at);
    args[arguments] = frame[item[1]];
    // After a fault nothing more is written, but every thread must still reach every barrier.
    if (!has_faults()) ((void (*)(const i64*, const Team&))frame[item[0]])(args, team);
    return item + 3 + 2 * arguments;
  }

  static const i64* after(const i64* body) { return body + 1 + body[0]; }

  const i64* loop(const i64* item) {
    const i64 *flag = item + 3, *body = item + 5;
    for (i64 step = 0; step < frame[item[2]] && (!flag[0] || is_true(flag)); ++step) {
      frame[item[0]] = step, frame[item[1]] = step & 1;
      walk(body + 1);
    }
    return after(body);
  }

  const i64* branch(const i64* item) {
    const i64 *first = item + 2, *second = after(first);
    walk((is_true(item) ? first : second) + 1);
    return after(second);
  }

  void walk(const i64* item) {
    for (;;) switch ((Item)*item++) {
      case Item::END: return;
      case Item::PHASE: item = phase(item); break;
      case Item::WINDOW: frame[item[0]] = frame[item[1]] + frame[item[2]] * frame[item[3]], item += 4; break;
      case Item::LOOP: item = loop(item); break;
      case Item::BRANCH: item = branch(item); break;
    }
  }
};

using Work = void (*)(void* data, i64 thread, i64 threads);

void run_phases(void* data, i64 index, i64 count) {
  Run& run = *(Run*)data;
  i64 own[run.copied_slots + 1];
  __builtin_memcpy(own, run.frame, run.copied_slots * sizeof(i64));
  const Team team{index, count, (char*)run[Slot::SCRATCH] + index * run[Slot::SCRATCH_BYTES], &run.faults};
  Walker{run, run.copied_slots ? own : (i64*)run.frame, team}.walk(run.items);
}

// Fills the frame with the sizes that follow from those of the inputs. False if one cannot be computed here.
bool compute_sizes(const i64* code, i64* frame) {
  for (; (Opcode)code[0] != Opcode::END; code += 4)
    if (!compute((Opcode)code[0], frame[code[2]], frame[code[3]], frame[code[1]])) return false;
  return true;
}

// Runs kernels in one parallel region, and returns the bits of their faults.
// `in_parallel(work, data, threads)` calls `work` on at most so many threads, and waits for them.
template <class Parallel>
i32 run_kernels(const i64* code, const i64* frame, Parallel in_parallel) {
  const i64 threads = frame[code[0]] ? frame[(i64)Slot::THREADS] : 1;
  Counter taken[2 * threads];
  for (i64 at = 0; at < threads; ++at) taken[at].value = 0;
  Run run{code + 2, frame, code[1], taken};
  if (threads == 1) run_phases(&run, 0, 1);
  else in_parallel(run_phases, &run, threads);
  return run.faults;
}

}  // namespace
