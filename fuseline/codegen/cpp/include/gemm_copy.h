// Moves blocks between layouts for the GEMM driver: packing operands and transposing results.
#pragma once
#include "gemm_tile.h"

namespace fl::gemm {

// Element (i, j) is at[i * row_stride + j * column_stride].
struct Matrix {
  const T* at;
  i64 row_stride, column_stride;

  Matrix from(i64 i, i64 j) const { return {at + i * row_stride + j * column_stride, row_stride, column_stride}; }
  Matrix transposed() const { return {at, column_stride, row_stride}; }
};

// Copies L rows of `count` columns that are each contiguous; further columns, up to L, become zero.
FL_INLINE void copy_square(const T* from, i64 stride, i64 count, T* to, i64 pitch) {
  V square[L];
  FL_UNROLL for (int j = 0; j < L; ++j, from += stride) square[j] = j < count ? read<L>(from) : V{};
  transpose(square);
  FL_UNROLL for (int i = 0; i < L; ++i, to += pitch) write(to, square[i]);
}

// Copies to to[i * pitch + j], and pads each row with zeros to whole vectors.
inline void copy(Matrix from, i64 rows, i64 columns, T* to, i64 pitch) {
  i64 i = 0;
  if (from.row_stride == 1 && from.column_stride != 1) {
    i = rows / L * L;
    for (i64 j = 0; j < columns; j += L)
      for (i64 top = 0; top < i; top += L) {
        const T* corner = from.from(top, j).at;
        if (j + L <= columns) copy_square(corner, from.column_stride, L, to + top * pitch + j, pitch);
        else copy_square(corner, from.column_stride, columns - j, to + top * pitch + j, pitch);
      }
  }
  for (; i < rows; ++i) {
    const T* source = from.from(i, 0).at;
    T* target = to + i * pitch;
    i64 j = 0;
    if (from.column_stride == 1)
      for (; j + L <= columns; j += L) write(target + j, read<L>(source + j));
    if (columns % L) write(target + columns / L * L, V{});
    for (; j < columns; ++j) target[j] = source[j * from.column_stride];
  }
}

}  // namespace fl::gemm
