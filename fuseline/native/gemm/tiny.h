// A batch of matrices so small that to plan and pack each would take longer than to multiply it.
// The compiler gives these to ordinary loops if it knows their sizes.
#pragma once
#include "gemm/gemm.h"
#include "gemm/tile.h"
#include "driver/transpose.h"

namespace fl::gemm {

constexpr i64 TINY_SIDE = 16, TINY_HEIGHT = 4;

inline bool is_tiny(const Gemm<T>& gemm) {
  auto lies_whole = [](const Operand<T>* operand) { return operand->access == Access::STRIDED && !operand->fill; };
  return gemm.batches > 1 && gemm.rows <= TINY_SIDE && gemm.depth <= TINY_SIDE && gemm.columns <= L &&
         gemm.product_count == 1 && lies_whole(gemm.products->left) && lies_whole(gemm.products->right);
}

inline void multiply_tiny(const Gemm<T>& gemm, const i64* args, const Team& team) {
  const Place left = gemm.products->left->place, right = gemm.products->right->place;
  const i64 rows = gemm.rows, columns = gemm.columns, depth = gemm.depth;
  const Mask<L> exists = iota<i32, L>() < i32(columns);
  V panel[TINY_SIDE] = {}, sums[TINY_SIDE];
  const bool transposes = right.outer_stride != 1 && right.inner_stride == 1 && columns * depth > 2 * L;
  const Range batches = share(team, gemm.batches);
  for (i64 batch = batches.begin; batch < batches.end; ++batch) {
    auto* a = (const T*)left.locate(args, batch, {0, rows});
    auto* b = (const T*)right.locate(args, batch, {0, columns});
    if (transposes) {
      transpose_block<Ragged::BOTH>(b, right.outer_stride, columns, depth, (T*)panel, L);
    } else {
      for (i64 k = 0; k < depth; ++k, b += right.inner_stride)
        if (right.outer_stride == 1) panel[k] = load<L>(b, exists);
        else for (i64 column = 0; column < columns; ++column) panel[k][column] = b[column * right.outer_stride];
    }
    for (i64 first = 0; first < rows; first += TINY_HEIGHT) {
      V tile[TINY_HEIGHT] = {};
      const T* starts[TINY_HEIGHT];  // the last row stands in for any past it
      FL_UNROLL for (int row = 0; row < TINY_HEIGHT; ++row)
        starts[row] = a + lesser(first + row, rows - 1) * left.outer_stride;
      for (i64 k = 0; k < depth; ++k)
        FL_UNROLL for (int row = 0; row < TINY_HEIGHT; ++row)
          PanelOf<T>::add_product(tile[row], panel[k], splat<L>(starts[row][k * left.inner_stride]));
      FL_UNROLL for (int row = 0; row < TINY_HEIGHT; ++row) sums[first + row] = tile[row];
    }
    gemm.epilogue(args, team, {batch, {0, rows}, {0, columns}}, (T*)sums, L);
  }
}

}  // namespace fl::gemm
