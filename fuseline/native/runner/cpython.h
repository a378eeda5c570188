// The few parts of CPython's stable interface that the runner uses, as Python.h may not be installed.
// Whoever includes this file defines FL_CPYTHON, which is put on each declaration.
#pragma once
#include "simd/vec.h"

using fl::i64, fl::u64;

struct Object;

struct Buffer {  // Py_buffer
  void* start;
  Object* owner;
  i64 bytes, element_bytes;
  int is_read_only, rank;
  const char* format;
  const i64 *shape, *strides, *suboffsets;
  void* internal;
};

struct Method {  // PyMethodDef
  const char* name;
  Object* (*function)(Object* self, Object* const* args, i64 count);
  int flags;
  const char* documentation;
};

constexpr int WRITABLE = 0x1, CONTIGUOUS_WITH_FORMAT = 0x3c;  // flags of a buffer
constexpr int FASTCALL = 0x80;                                // of a method

extern "C" {
FL_CPYTHON extern Object* PyExc_Exception;
FL_CPYTHON void Py_DecRef(Object*);
FL_CPYTHON Object* Py_BuildValue(const char* format, ...);
FL_CPYTHON Object* PyErr_Occurred();
FL_CPYTHON void PyErr_Clear();
FL_CPYTHON int PyErr_ExceptionMatches(Object*);
FL_CPYTHON Object* PyBool_FromLong(i64);
FL_CPYTHON Object* PyLong_FromLong(i64);
FL_CPYTHON i64 PyLong_AsLongAndOverflow(Object*, int* overflow);
FL_CPYTHON void* PyLong_AsVoidPtr(Object*);
FL_CPYTHON char* PyBytes_AsString(Object*);
FL_CPYTHON Object* PyList_GetItem(Object*, i64);
FL_CPYTHON int PyList_SetItem(Object*, i64, Object*);
FL_CPYTHON Object* PyTuple_New(i64);
FL_CPYTHON Object* PyTuple_GetItem(Object*, i64);
FL_CPYTHON int PyTuple_SetItem(Object*, i64, Object*);
FL_CPYTHON Object* PyObject_Vectorcall(Object* function, Object* const* args, u64 count, Object* names);
FL_CPYTHON Object* PyObject_CallFunction(Object* function, const char* format, ...);
FL_CPYTHON int PyObject_GetBuffer(Object*, Buffer*, int flags);
FL_CPYTHON void PyBuffer_Release(Buffer*);
FL_CPYTHON Object* PyCFunction_NewEx(Method*, Object* self, Object* module);
FL_CPYTHON void* PyEval_SaveThread();
FL_CPYTHON void PyEval_RestoreThread(void*);
}
