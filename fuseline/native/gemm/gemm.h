// The problem that a generated matmul kernel gives to the driver in gemm/gemm.cpp or gemm/staged.h:
//   result[batch][row][column] = sum over k of left[batch][row][k] * right[batch][column][k]
// The kernel describes the operands and supplies the epilogue. The driver blocks, packs and threads.
#pragma once
#include "driver/driver.h"

namespace fl {

// In panels of width P = inner_stride, each padded to that width, element (outer, k) is number
//   (outer - outer % P) * outer_stride + k * P + outer % P.
// gemm/rounding.h describes ROUNDED_PANELS.
enum class Access { COMPUTED, STRIDED, PANELS, BF16_PANELS, F16_PANELS, ROUNDED_PANELS };

template <class T> struct Operand {
  Access access;
  Place place;  // by (row or column, k); of a computed operand, it is only what is worth prefetching
  // Writes a block that cannot be read where it lies. If it fills along k, that is a block of (row or column,
  // k), and it may write up to a vector past the end of each line. Otherwise it is one of (k, row or column).
  // The range of k begins at a multiple of the depth's unit, and an inner range of rows or columns at one of
  // the lane count.
  Callback<T> fill;
  bool fills_along_k;
};

// Codes with a step for each few values of k. The right operands are weights, of which only the two tables'
// starts are given, and their groups are the depth's unit. The left one is filled.
struct Grouped;
template <> struct Operand<Grouped> {
  Place codes, groups;
  Callback<i8> fill;         // by (row, k)
  Callback<f32> fill_steps;  // by (row, block of k)
};

// Products that share an operand point to the same one, so that it is packed once.
// On at most one side the operands lie in panels, and then all of them do.
template <class T> struct Product { const Operand<T>*left, *right; };

// Sums of type T, of products of operands of type Factor.
template <class T, class Factor = T> struct Gemm {
  i64 batches, rows, columns, depth, depth_unit;
  int product_count;
  Product<Factor> products[GEMM_MAX_PRODUCTS];
  Callback<T> epilogue;             // reads each (row, column) once, with a matrix for each product
  Place touched[GEMM_MAX_TOUCHED];  // by the epilogue, and worth prefetching
  bool is_repeated;                 // a loop meets the same right operands in each of its steps
};

}  // namespace fl
