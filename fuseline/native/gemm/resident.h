// Few rows by packed panels that are still in the cache, as in each step of a recurrence.
//
// Such a product takes a microsecond or so, and to plan it or to prefetch for it would double that. Each thread
// takes the same panels in every step, so that they stay in its own cache.
#pragma once
#include "gemm/gemm.h"
#include "gemm/tile.h"

namespace fl::gemm {

constexpr i64 MOST_RESIDENT_ROWS = 24, MOST_RESIDENT_ELEMENTS = (32 << 20) / sizeof(T);
constexpr i64 RESIDENT_DEPTH = 512;  // of one sum, which would otherwise gather rounding errors

inline bool is_resident(const Gemm<T>& gemm) {
  bool suits = gemm.is_repeated && gemm.rows <= MOST_RESIDENT_ROWS && gemm.depth > 0 &&
               gemm.batches * gemm.product_count * gemm.columns * gemm.depth <= MOST_RESIDENT_ELEMENTS;
  for (int i = 0; suits && i < gemm.product_count; ++i) {
    const Operand<T>&left = *gemm.products[i].left, &right = *gemm.products[i].right;
    suits = left.access == Access::STRIDED && !left.fill && left.place.inner_stride == 1 &&
            left.place.outer_stride >= 0 && right.access == Access::PANELS && right.place.inner_stride <= PANEL;
  }
  return suits;
}

inline void multiply_resident(const Gemm<T>& gemm, const i64* args, const Team& team) {
  constexpr i64 SPACING = (MOST_RESIDENT_ROWS + TALLEST) * PANEL;
  const i64 width = gemm.products->right->place.inner_stride, panels = quotient_up(gemm.columns, width);
  T* const sums = (T*)team.scratch;
  Prefetcher idle;
  idle.clear(), idle.start(0);
  const Range tasks = share(team, gemm.batches * panels);
  for (i64 task = tasks.begin; task < tasks.end; ++task) {
    const i64 batch = quotient(task, panels);
    const Range rows{0, gemm.rows}, columns = block_at((task - batch * panels) * width, width, gemm.columns);
    const Family& family = family_for(size(columns), false);
    for (int i = 0; i < gemm.product_count; ++i) {
      const Place &left = gemm.products[i].left->place, &right = gemm.products[i].right->place;
      const T* first_row = (const T*)left.locate(args, batch, rows);
      const T* panel = (const T*)right.locate(args, batch, columns) + columns.begin * right.outer_stride;
      for (i64 k = 0; k < gemm.depth; k += RESIDENT_DEPTH) {
        const i64 depth = lesser(RESIDENT_DEPTH, gemm.depth - k);
        TileJob tile{first_row + k, left.outer_stride, gemm.rows, depth, panel + k * width, width, sums + i * SPACING, PANEL, k > 0};
        while (tile.row_count > 0) family.for_rows(tile.row_count, false).run(tile, idle);
      }
    }
    gemm.epilogue(args, team, {batch, rows, columns}, sums, PANEL, SPACING);
  }
}

}  // namespace fl::gemm
