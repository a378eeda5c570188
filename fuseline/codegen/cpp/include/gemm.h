// The interface between a generated matmul kernel and the shared driver in gemm.cpp:
//   result[batch][row][column] = sum over k of left[batch][row][k] * right[batch][column][k]
// The kernel describes the operands and supplies the epilogue; the driver blocks, packs and threads.
#pragma once
#include "team.h"

namespace fl {

constexpr i64 GEMM_SCRATCH_BYTES = 2 << 20;  // of Team::scratch
constexpr int GEMM_MAX_PRODUCTS = 4;

// A block of one matrix of the batch. An operand's `outer` is a row or a column and its `inner` is k;
// the result's `outer` is a row and its `inner` a column.
struct Block {
  i64 batch;
  Range outer, inner;
};

template <class T> struct Operand {
  // For an operand that lies in memory, element (outer, k) is at
  //   locate(...)[outer * outer_stride + k * k_stride].
  const T* (*locate)(const i64* args, i64 batch);
  i64 outer_stride, k_stride;
  // A computed operand has no `locate`. `fill` writes a block of it to
  //   to[(outer - outer.begin) * pitch + k - inner.begin]   if k_stride is 1,
  //   to[(k - inner.begin) * pitch + outer - outer.begin]   otherwise.
  // The block begins at a multiple of the lane count along the direction that is contiguous in `to`.
  void (*fill)(const i64* args, const Block& block, T* to, i64 pitch);
};

// Products that share an operand point to the same one, so that it is packed once.
template <class T> struct Product { const Operand<T>*left, *right; };

template <class T> struct Gemm {
  i64 batches, rows, columns, depth;
  int product_count;
  Product<T> products[GEMM_MAX_PRODUCTS];
  // Receives each element of the result once. That of product p is at
  //   tiles[p][(row - outer.begin) * pitch + column - inner.begin],
  // and inner.begin is a multiple of the lane count.
  void (*epilogue)(const i64* args, const Team& team, const Block& block, const T* const* tiles, i64 pitch);
};

template <class T> using GemmDriver = void (*)(const Gemm<T>& gemm, const i64* args, const Team& team);

}  // namespace fl
