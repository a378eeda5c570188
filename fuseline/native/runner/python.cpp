// The runner as Python functions (see runtime/runner.py). Each is made from a table of words, which is a
// `bytes`.
#include "constants.h"
#include "runner/runner.cpp"
#define FL_CPYTHON
#include "runner/cpython.h"

extern "C" void qsort(void* first, u64 count, u64 size, int (*compare)(const void*, const void*));

// These are OpenMP's functions, which runtime/openmp.py fills in, so that there is only one pool of threads.
// Calling them directly, without -fopenmp, keeps Clang from starting a second one.
struct Threads {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*thread_count)();
};
FL_EXPORT Threads fuseline_threads;
Threads fuseline_threads;

namespace {

void in_openmp(Work work, void* data, i64 threads) {
  if (!fuseline_threads.parallel) return work(data, 0, 1);
  struct Job {
    Work work;
    void* data;
  } job{work, data};
  auto in_team = [](void* job) {
    ((Job*)job)->work(((Job*)job)->data, fuseline_threads.thread_number(), fuseline_threads.thread_count());
  };
  fuseline_threads.parallel(in_team, &job, threads, 0);
}

const i64* words_of(Object* table) { return (const i64*)PyBytes_AsString(table); }

Object* call(i64 function, Object* argument) { return PyObject_Vectorcall((Object*)function, &argument, 1, 0); }

// Takes over the reference. False, with no error set, if the number needs more than 64 bits.
bool to_word(Object* number, i64& word) {
  if (!number) return false;
  int overflow;
  word = PyLong_AsLongAndOverflow(number, &overflow);
  Py_DecRef(number);
  return !overflow && !(word == -1 && PyErr_Occurred());
}

// Reads sizes or addresses of a call's values into its frame, and moves the table past them.
// The table has their number, and for each: its slot, its value's position, the function that reads it, and
// any function that gives a replacement for a value that reads as zero.
bool read_values(const i64*& table, Object* values, i64* frame) {
  for (i64 left = *table++; left; --left, table += 4) {
    const i64 slot = table[0], position = table[1], reader = table[2], replacer = table[3];
    Object* value = PyList_GetItem(values, position);
    if (!value || !to_word(call(reader, value), frame[slot])) return false;
    if (frame[slot] || !replacer) continue;
    if (!(value = call(replacer, value)) || PyList_SetItem(values, position, value)) return false;
    if (!to_word(call(reader, value), frame[slot])) return false;
  }
  return true;
}

// A step takes a call's values and its frame.
template <i64 (*work)(const i64* code, i64* frame)>
Object* step(Object* words, Object* const* args, i64) {
  Buffer frame;
  if (PyObject_GetBuffer(args[1], &frame, WRITABLE)) return nullptr;
  const i64* table = words_of(words);
  const i64 status = read_values(table, args[0], (i64*)frame.start) ? work(table, (i64*)frame.start) : -1;
  PyBuffer_Release(&frame);
  return status == -1 && PyErr_Occurred() ? nullptr : PyLong_FromLong(status);
}

i64 sizes(const i64* code, i64* frame) { return compute_sizes(code, frame) ? 0 : -1; }

i64 kernels(const i64* code, i64* frame) {
  void* thread = PyEval_SaveThread();
  const i32 faults = run_kernels(code, frame, in_openmp);
  PyEval_RestoreThread(thread);
  return faults;
}

// After a call's kernels all of this has left the caches, so each entry is fetched ahead.
constexpr i64 AHEAD = 12;

struct Answer {  // function(arguments) is `object`, or if that is null, equals `number`
  Object *function, *arguments[2], *object;
  i64 number;
};

struct Bytes {
  const char *now, *before;
  i64 count;
};

bool is_unchanged(const Answer& answer) {
  const u64 count = !!answer.arguments[0] + !!answer.arguments[1];
  Object* result = PyObject_Vectorcall(answer.function, answer.arguments, count, nullptr);
  if (i64 number; !answer.object) return to_word(result, number) && number == answer.number;
  Py_DecRef(result);
  return result == answer.object;
}

// See runtime/checklist.py. The table has the numbers of `Answer`s and of `Bytes`, and then those.
Object* check_list(Object* words, Object* const*, i64) {
  const i64* table = words_of(words);
  const Answer *answer = (const Answer*)(table + 2), *answers_end = answer + table[0];
  const Bytes *bytes = (const Bytes*)answers_end, *bytes_end = bytes + table[1];
  for (const Bytes* ahead = bytes; ahead < bytes_end; ++ahead)
    for (u64 line = u64(ahead->now) & -CACHE_LINE; line < u64(ahead->now + ahead->count); line += CACHE_LINE)
      __builtin_prefetch((const char*)line, 0, 2);
  for (; answer < answers_end; ++answer) {
    if (answers_end - answer > AHEAD) {
      __builtin_prefetch(answer[AHEAD].arguments[0]);
      __builtin_prefetch((const char*)answer[AHEAD].arguments[0] + 32);
      __builtin_prefetch(answer[AHEAD].object);
    }
    if (is_unchanged(*answer)) continue;
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
    return PyBool_FromLong(false);
  }
  while (bytes < bytes_end && !__builtin_memcmp(bytes->now, bytes->before, bytes->count)) ++bytes;
  return PyBool_FromLong(bytes == bytes_end);
}

struct Span { u64 begin, end; };
struct Storage : Span { bool is_written; };

// See runtime/separate_storages.py.
Object* are_separate(Object* words, Object* const* args, i64) {
  const struct Table {
    i64 to_tensor, to_storage, to_address, to_size, count, other_count;
  }& table = *(const Table*)words_of(words);
  const struct Input { i64 place, is_written; }* inputs = (const Input*)(&table + 1);
  const Span* const others = (const Span*)(inputs + table.count);
  auto word = [](u64 address, i64 offset) { return *(const u64*)(address + offset); };
  Storage storages[table.count];
  for (i64 at = 0; at < table.count; ++at) {
    const u64 tensor = word(u64(PyTuple_GetItem(args[0], inputs[at].place)), table.to_tensor);
    const u64 storage = word(tensor, table.to_storage);
    if (!storage) return PyBool_FromLong(false);
    const u64 begin = word(storage, table.to_address);
    storages[at] = {{begin, begin + word(storage, table.to_size)}, bool(inputs[at].is_written)};
  }
  qsort(storages, table.count, sizeof(Storage), [](const void* a, const void* b) {
    const u64 x = ((const Span*)a)->begin, y = ((const Span*)b)->begin;
    return (x > y) - (x < y);
  });
  u64 reach = 0, written_reach = 0;
  const Span* other = others;
  for (const Storage& storage : storages) {
    if (storage.begin < (storage.is_written ? reach : written_reach)) return PyBool_FromLong(false);
    reach = greater(reach, storage.end);
    if (!storage.is_written) continue;
    written_reach = storage.end;
    while (other < others + table.other_count && other->end <= storage.begin) ++other;
    if (other < others + table.other_count && other->begin < storage.end) return PyBool_FromLong(false);
  }
  return PyBool_FromLong(true);
}

Method methods[] = {
    {"compute_sizes", step<sizes>, FASTCALL},
    {"run_kernels", step<kernels>, FASTCALL},
    {"check_list", check_list, FASTCALL},
    {"are_separate", are_separate, FASTCALL},
};

}  // namespace

FL_EXPORT Object* fuseline_function(const char* name, Object* table) {
  Method* method = methods;
  while (__builtin_strcmp(method->name, name)) ++method;
  return PyCFunction_NewEx(method, table, nullptr);
}
