// A saved model as a Python function of arrays (see runtime/saved/model.py). It is the end of model.cpp.
#pragma once
#define FL_CPYTHON __attribute__((weak))  // a C program has no Python
#include "runner/cpython.h"

namespace {

// The buffers that a call has taken, which it gives back when it ends.
struct Buffers {
  Buffer* taken;
  i64 count = 0;

  ~Buffers() {
    while (count) PyBuffer_Release(&taken[--count]);
  }

  Buffer* take(Object* array, int flags) { return PyObject_GetBuffer(array, &taken[count], flags) ? nullptr : &taken[count++]; }
};

Object* new_array(Object* empty, Object* dtype, const fuseline_tensor& output) {
  Object* arguments[] = {PyTuple_New(output.rank), dtype};
  for (i64 dim = 0; arguments[0] && dim < output.rank; ++dim) PyTuple_SetItem(arguments[0], dim, PyLong_FromLong(output.shape[dim]));
  Object* array = arguments[0] ? PyObject_Vectorcall(empty, arguments, 2, nullptr) : nullptr;
  Py_DecRef(arguments[0]);
  return array;
}

// `state` has the model's address, `numpy.empty`, the function that raises a failure, the format of each
// input's buffer, and the type of each output. It gives a tuple of the outputs, or None if some input is not a
// contiguous array of its type.
Object* call_model(Object* state, Object* const* args, i64 count) {
  Model& model = *(Model*)PyLong_AsVoidPtr(PyTuple_GetItem(state, 0));
  Object *empty = PyTuple_GetItem(state, 1), *raise = PyTuple_GetItem(state, 2);
  Object *formats = PyTuple_GetItem(state, 3), *dtypes = PyTuple_GetItem(state, 4);
  if (count != model.input_count) return Py_BuildValue("");
  Buffer taken[count + model.output_count + 1];
  Buffers buffers{taken};
  fuseline_tensor inputs[count + 1], outputs[model.output_count + 1];
  for (i64 at = 0; at < count; ++at) {
    const Buffer* buffer = buffers.take(args[at], CONTIGUOUS_WITH_FORMAT);
    if (!buffer || strcmp(buffer->format, PyBytes_AsString(PyTuple_GetItem(formats, at)))) return PyErr_Clear(), Py_BuildValue("");
    inputs[at].dtype = tables.inputs[at].dtype, inputs[at].rank = buffer->rank, inputs[at].data = buffer->start;
    for (i64 dim = 0; dim < lesser(i64(buffer->rank), i64(FUSELINE_MOST_DIMENSIONS)); ++dim) inputs[at].shape[dim] = buffer->shape[dim];
  }
  char error[FUSELINE_ERROR_BYTES];
  i64 frame[tables.longest_frame];
  const Variant* variant = choose(model, inputs, frame, error);
  if (!variant) return PyObject_CallFunction(raise, "iy", SAVED_REFUSED, error);
  describe_outputs(*variant, frame, outputs);
  Object* results = PyTuple_New(model.output_count);
  for (i64 at = 0; results && at < model.output_count; ++at) {
    Object* array = new_array(empty, PyTuple_GetItem(dtypes, at), outputs[at]);
    const Buffer* buffer = array && !PyTuple_SetItem(results, at, array) ? buffers.take(array, WRITABLE) : nullptr;
    if (!buffer) return Py_DecRef(results), nullptr;
    outputs[at].data = buffer->start;
  }
  if (!results) return nullptr;
  void* thread = PyEval_SaveThread();
  const int failure = execute(model, *variant, frame, inputs, outputs, error);
  PyEval_RestoreThread(thread);
  if (!failure) return results;
  Py_DecRef(results);
  return PyObject_CallFunction(raise, "iy", failure, error);
}

Method call_method{"call_model", call_model, FASTCALL};

}  // namespace

FL_EXPORT Object* fuseline_function(Object* state) { return PyCFunction_NewEx(&call_method, state, nullptr); }
