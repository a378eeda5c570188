// Moves blocks between layouts for the GEMM driver: packing operands and transposing results.
#pragma once
#include "driver/transpose.h"
#include "gemm/tile.h"

namespace fl::gemm {

// Element (i, j) is at[i * row_stride + j * column_stride].
struct Matrix {
  const T* at;
  i64 row_stride, column_stride;

  Matrix from(i64 i, i64 j) const {
    return {at + i * row_stride + j * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {at, column_stride, row_stride}; }
};

// As `transpose_block`, for a fold that is known only at run time.
template <int FOLD = 1>
void transpose_folded(int fold, const T* from, i64 stride, i64 rows, i64 columns, T* to, i64 pitch) {
  if constexpr (FOLD < L)
    if (fold > FOLD) return transpose_folded<2 * FOLD>(fold, from, stride, rows, columns, to, pitch);
  transpose_block<Ragged::ROWS, FOLD>(from, stride, rows, columns, to, pitch);
}

// Copies to to[i * pitch + j], and pads each row with zeros to whole vectors.
inline void copy(Matrix from, i64 rows, i64 columns, T* to, i64 pitch) {
  i64 i = from.row_stride == 1 && from.column_stride != 1 ? rows & -L : 0;
  if (i) transpose_block<Ragged::ROWS>(from.at, from.column_stride, columns, i, to, pitch);
  for (; i < rows; ++i) {
    const T* source = from.from(i, 0).at;
    T* target = to + i * pitch;
    i64 j = 0;
    if (from.column_stride == 1)
      for (; j + L <= columns; j += L) write(target + j, read<L>(source + j));
    if (columns % L) write(target + (columns & -L), V{});
    for (; j < columns; ++j) target[j] = source[j * from.column_stride];
  }
}

}  // namespace fl::gemm
