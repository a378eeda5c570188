// What every driver and the generated kernels that call it agree on.
//
// A kernel describes its work in a struct, the *problem*, and passes that to its driver. The driver cuts the
// work into blocks, shares them among the threads and multiplies. For all else it calls the kernel back.
#pragma once
#include "runner/team.h"

namespace fl {

// Part of one matrix of a batch. The problem's own header says what `outer` and `inner` stand for.
struct Block {
  i64 batch;
  Range outer, inner;
};

// Generated code that reads or writes a block in the driver's memory. That of matrix n has its elements at
//   tile[n * spacing + (outer - block.outer.begin) * pitch + inner - block.inner.begin].
// Each end of `block.inner` is a multiple of the lane count, or is the matrix's own end.
template <class T> struct Callback {
  void (*run)(const i64* args, const Team& team, const Block& block, T* tile, i64 pitch, i64 spacing);

  explicit operator bool() const { return run; }
  FL_INLINE void operator()(const i64* args, const Team& team, const Block& block, T* tile, i64 pitch,
                            i64 spacing = 0) const {
    run(args, team, block, tile, pitch, spacing);
  }
};

// Where a matrix lies in the kernel's memory, so that the driver can prefetch it or read it in place.
// Element (outer, inner) is number `outer * outer_stride + inner * inner_stride` from what `locate` gives.
// That is null for a range that does not lie in one piece, and `locate` itself is null if nothing is known.
struct Place {
  const void* (*locate)(const i64* args, i64 batch, Range outer);
  i64 outer_stride, inner_stride, element_bytes;
};

// `address` is that of the `fuseline_driver` in a driver's library. Every thread of the team calls it.
template <class Problem>
FL_INLINE void call_driver(i64 address, const Problem& problem, const i64* args, const Team& team) {
  ((void (*)(const Problem&, const i64*, const Team&))address)(problem, args, team);
}

}  // namespace fl
