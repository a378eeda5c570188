// The tables that describe a saved model to its runner. compiler/export/tables.py writes them.
#pragma once
#include "simd/vec.h"

namespace fl {

template <class T>
struct List {
  const T* items;
  i64 count;

  const T* begin() const { return items; }
  const T* end() const { return items + count; }
  const T& operator[](i64 at) const { return items[at]; }
};

struct TensorType {
  const char *name, *dtype;
  i64 rank;
};

// Code that computes sizes from those of the inputs (see plan/encoding.py).
struct Sizes {
  List<i64> frame;
  const i64* extents;  // the slot of each dimension of each input
  const i64* code;
};

// A condition on the inputs' shapes. Its message is `before`, one size, `after`, and maybe another size.
struct Condition {
  i64 holds, found, expected;  // slots; `expected` may be negative
  const char *before, *after;
};

struct Placed {
  i64 slot, offset;  // in the file of weights
};

struct Linked {
  i64 slot;
  void (*function)();
};

// One plan. A model has several if some of its sizes need other kernels than the rest.
struct Variant {
  Sizes sizes;
  i64 fits;              // the slot that says whether it serves these sizes
  const i64* addresses;  // the slot of each input, then of each output
  const i64* extents;    // the slot of each dimension of each output
  List<Placed> weights;
  List<Linked> functions;
  List<const i64*> steps;
};

struct Fault {
  i32 bit;
  const char* message;
};

struct Tables {
  const char* cpu;
  List<const char*> features;
  i64 weight_bytes, longest_frame;
  List<TensorType> inputs, outputs;
  Sizes sizes;
  List<Condition> conditions;
  List<Variant> variants;
  List<Fault> faults;
};

}  // namespace fl
