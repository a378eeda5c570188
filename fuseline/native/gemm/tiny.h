// A batch of matrices so small that to plan and pack each would take longer than to multiply it.
// The compiler gives these to ordinary loops if it knows their sizes. A tiny result of any depth comes here
// too if its operands lie across the depth, as in the Gram matrix of a list of points.
#pragma once
#include "gemm/gemm.h"
#include "gemm/tile.h"
#include "driver/transpose.h"

namespace fl::gemm {

constexpr i64 TINY_SIDE = 16, TINY_HEIGHT = 4;

inline bool is_tiny(const Gemm<T>& gemm) {
  auto lies_whole = [](const Operand<T>* operand) { return operand->access == Access::STRIDED && !operand->fill; };
  const Operand<T>*left = gemm.products->left, *right = gemm.products->right;
  if (gemm.rows > TINY_SIDE || gemm.columns > L || gemm.product_count > 1) return false;
  if (!lies_whole(left) || !lies_whole(right)) return false;
  if (gemm.depth <= TINY_SIDE) return gemm.batches > 1;
  return left->place.inner_stride > 1 && right->place.outer_stride == 1;
}

// Adds a block of at most TINY_SIDE of the depth to the sums.
FL_INLINE void add_tiny(const Place& left, const T* a, const V* panel, i64 rows, i64 depth, V* sums, bool is_first) {
  for (i64 first = 0; first < rows; first += TINY_HEIGHT) {
    V tile[TINY_HEIGHT] = {};
    const T* starts[TINY_HEIGHT];  // the last row stands in for any past it
    FL_UNROLL for (int row = 0; row < TINY_HEIGHT; ++row)
      starts[row] = a + lesser(first + row, rows - 1) * left.outer_stride;
    for (i64 k = 0; k < depth; ++k)
      FL_UNROLL for (int row = 0; row < TINY_HEIGHT; ++row)
        PanelOf<T>::add_product(tile[row], panel[k], splat<L>(starts[row][k * left.inner_stride]));
    FL_UNROLL for (int row = 0; row < TINY_HEIGHT; ++row)
      sums[first + row] = is_first ? tile[row] : sums[first + row] + tile[row];
  }
}

inline void multiply_tiny(const Gemm<T>& gemm, const i64* args, const Team& team) {
  const Place left = gemm.products->left->place, right = gemm.products->right->place;
  const i64 rows = gemm.rows, columns = gemm.columns;
  const Mask<L> exists = iota<i32, L>() < i32(columns);
  V panel[TINY_SIDE] = {}, sums[TINY_SIDE];
  const bool transposes = right.outer_stride != 1 && right.inner_stride == 1 && columns * gemm.depth > 2 * L;
  const Range batches = share(team, gemm.batches);
  for (i64 batch = batches.begin; batch < batches.end; ++batch) {
    auto* a = (const T*)left.locate(args, batch, {0, rows});
    auto* b = (const T*)right.locate(args, batch, {0, columns});
    for (i64 done = 0; !done || done < gemm.depth; done += TINY_SIDE) {
      const i64 depth = lesser(TINY_SIDE, gemm.depth - done);
      if (transposes) {
        transpose_block<Ragged::BOTH>(b, right.outer_stride, columns, depth, (T*)panel, L);
      } else {
        for (i64 k = 0; k < depth; ++k, b += right.inner_stride)
          if (right.outer_stride == 1) panel[k] = load<L>(b, exists);
          else for (i64 column = 0; column < columns; ++column) panel[k][column] = b[column * right.outer_stride];
      }
      add_tiny(left, a + done * left.inner_stride, panel, rows, depth, sums, !done);
    }
    gemm.epilogue(args, team, {batch, {0, rows}, {0, columns}}, (T*)sums, L);
  }
}

}  // namespace fl::gemm
