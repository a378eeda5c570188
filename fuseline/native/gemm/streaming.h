// One or two rows by a wide matrix that lies along its columns, as in vector by matrix.
//
// The time goes into reading the matrix. The hardware prefetches a few long rows of it at once faster than any
// software does, so those rows are read from end to end, and the sums stay in L1 rather than in registers.
#pragma once
#include "gemm/copy.h"

namespace fl::gemm {

constexpr int MOST_STREAMING_ROWS = 2;  // with more, the stores of the sums hold up the loads

// The sums become, or grow by, the products of STEP values of k. `wide` is by (k, column).
template <int ROWS, int STEP>
void stream_step(Matrix rows, Matrix wide, i64 columns, T* sums, i64 pitch, bool accumulates) {
  V factors[ROWS][STEP];
  FL_UNROLL for (int row = 0; row < ROWS; ++row)
    FL_UNROLL for (int k = 0; k < STEP; ++k) factors[row][k] = splat<L>(*rows.from(row, k).at);
  vectors<L>(0, columns, [&](i64 vector, auto live) FL_LAMBDA {
    V totals[ROWS] = {};
    FL_UNROLL for (int k = 0; k < STEP; ++k) {
      const V lanes = load<L>(wide.at + k * wide.row_stride + vector * L, live);
      FL_UNROLL for (int row = 0; row < ROWS; ++row) PanelOf<T>::add_product(totals[row], lanes, factors[row][k]);
    }
    FL_UNROLL for (int row = 0; row < ROWS; ++row) {
      T* const sum = sums + row * pitch + vector * L;
      write(sum, accumulates ? read<L>(sum) + totals[row] : totals[row]);
    }
  });
}

template <int ROWS = MOST_STREAMING_ROWS>
void stream(i64 count, Matrix rows, Matrix wide, i64 depth, i64 columns, T* sums, i64 pitch, bool accumulates) {
  if constexpr (ROWS > 1)
    if (count < ROWS) return stream<ROWS - 1>(count, rows, wide, depth, columns, sums, pitch, accumulates);
  constexpr int STEP = ROWS * 8 < VECTOR_REGISTERS ? 8 : 4;
  for (i64 k = 0; k < depth; accumulates = true) {
    const bool is_whole = k + STEP <= depth;
    const auto step = is_whole ? stream_step<ROWS, STEP> : stream_step<ROWS, 1>;
    step(rows.from(0, k), wide.from(k, 0), columns, sums, pitch, accumulates);
    k += is_whole ? STEP : 1;
  }
}

}  // namespace fl::gemm
