// Moves blocks between layouts for the GEMM driver: packing operands and transposing results.
#pragma once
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

// Transposes a square of units of FOLD elements. Its rows past `count` are not read, and count as zero.
template <int FOLD> FL_INLINE void transpose_square(const T* from, i64 stride, i64 count, T* to, i64 pitch) {
  constexpr int SIDE = L / FOLD;
  V rows[SIDE];
  FL_UNROLL for (int i = 0; i < SIDE; ++i, from += stride) rows[i] = i < count ? read<L>(from) : V{};
  transpose(rows);
  FL_UNROLL for (int i = 0; i < SIDE; ++i, to += pitch) write(to, rows[i]);
}

// Moves from[i * stride + j] to to[j / fold * pitch + i * fold + j % fold], in whole vectors both ways.
template <int FOLD = 1>
void transpose_block(int fold, const T* from, i64 stride, i64 rows, i64 columns, T* to, i64 pitch) {
  if constexpr (FOLD < L)
    if (fold > FOLD) return transpose_block<2 * FOLD>(fold, from, stride, rows, columns, to, pitch);
  for (i64 i = 0; i < rows; i += L / FOLD)
    for (i64 j = 0; j < columns; j += L) {
      T* corner = to + j / FOLD * pitch + i * FOLD;
      transpose_square<FOLD>(from + i * stride + j, stride, rows - i, corner, pitch);
    }
}

// Copies to to[i * pitch + j], and pads each row with zeros to whole vectors.
inline void copy(Matrix from, i64 rows, i64 columns, T* to, i64 pitch) {
  i64 i = from.row_stride == 1 && from.column_stride != 1 ? rows & -L : 0;
  if (i) transpose_block(1, from.at, from.column_stride, columns, i, to, pitch);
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
