// The interface between a generated matmul kernel and the shared driver in gemm/gemm.cpp or gemm/int8.cpp:
//   result[batch][row][column] = sum over k of left[batch][row][k] * right[batch][column][k]
// The kernel describes the operands and supplies the epilogue; the driver blocks, packs and threads.
#pragma once
#include "runner/team.h"

namespace fl {

// A block of one matrix of the batch. An operand's `outer` is a row or a column and its `inner` is k;
// the result's `outer` is a row and its `inner` a column.
struct Block {
  i64 batch;
  Range outer, inner;
};

// Element (outer, inner) is number `outer * outer_stride + inner * inner_stride` from `locate`, which gives
// null for a range that does not lie in one piece.
struct Place {
  const void* (*locate)(const i64* args, i64 batch, Range outer);
  i64 outer_stride, inner_stride, element_bytes;
};

// In panels of width P = inner_stride, each padded to that width, element (outer, k) is number
//   (outer - outer % P) * outer_stride + k * P + outer % P.
enum class Access { COMPUTED, STRIDED, PANELS, BF16_PANELS, F16_PANELS };

template <class T> struct Operand {
  Access access;
  Place place;  // of a computed operand, if it has one: only what is worth prefetching
  // For a block that cannot be read where it lies. Writes it to
  //   to[(outer - outer.begin) * pitch + k - inner.begin]   if it fills along k, and up to a vector more,
  //   to[(k - inner.begin) * pitch + outer - outer.begin]   otherwise.
  // `outer` begins at a multiple of the lane count, and `inner` at a multiple of the depth's unit.
  void (*fill)(const i64* args, const Block& block, T* to, i64 pitch);
  bool fills_along_k;
};

// Products that share an operand point to the same one, so that it is packed once.
// On at most one side the operands lie in panels, and then all of them do.
template <class T> struct Product { const Operand<T>*left, *right; };

// Sums of type T, of products of operands of type Factor.
template <class T, class Factor = T> struct Gemm {
  i64 batches, rows, columns, depth, depth_unit;
  int product_count;
  Product<Factor> products[GEMM_MAX_PRODUCTS];
  // Receives each element of the result once. That of product p is at
  //   tiles[p][(row - outer.begin) * pitch + column - inner.begin],
  // and inner.begin is a multiple of the lane count.
  void (*epilogue)(const i64* args, const Team& team, const Block& block, const T* const* tiles, i64 pitch);
  Place touched[GEMM_MAX_TOUCHED];  // by the epilogue, and worth prefetching
};

template <class T, class Factor = T>
using GemmDriver = void (*)(const Gemm<T, Factor>& gemm, const i64* args, const Team& team);

}  // namespace fl
