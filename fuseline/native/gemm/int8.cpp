// Exact int32 sums of int8 products, for the driver in gemm/staged.h. The right operands lie in VNNI panels,
//   element (outer, k) at ((outer / P * ceil(depth / 4) + k / 4) * P + outer % P) * 4 + k % 4.

#include "gemm/int8_stage.h"

namespace fl::gemm {
namespace {

static_assert(sizeof(Stage) + MOST_SUMS_BYTES <= GEMM_SCRATCH_BYTES);

struct Multiplier {
  using Sum = i32;
  static constexpr i64 row_unit = TALLEST;
  const Gemm<i32, i8>& gemm;
  const i64* args;
  const Team& team;

  const Operand<i8>& left = *gemm.products[0].left;
  Stage& stage = *(Stage*)team.scratch;
  Sum* const sums = (Sum*)(&stage + 1);
  const i64 panel_width = gemm.products[0].right->place.inner_stride, panel_stride = panel_width * WORD;
  const i64 slices = ceil_div(gemm.depth, SLICE), staged_slices = slices, column_bytes = gemm.depth;
  const i64 all_words = ceil_div(gemm.depth, WORD), stride = Stage::stride_for(gemm.depth);
  const i64 fitting_rows = quotient(STAGE_BYTES, stride) - 1;

  Range words_of(const Step& step) const { return block_at(step.slice * SLICE / WORD, SLICE / WORD, all_words); }

  const i8* panel_of(const Step& step) const {
    auto* panels = (const i8*)gemm.products[step.product].right->place.locate(args, step.task.batch, {});
    return panels + step.column * all_words * WORD + step.slice * SLICE * panel_width;
  }

  void stage_rows(const Step& step, i64 vectors) {
    const Block& task = step.task;
    const Place& place = left.place;
    const bool is_strided = left.access == Access::STRIDED && place.inner_stride == 1;
    auto* origin = is_strided ? (const i8*)place.locate(args, task.batch, task.outer) : nullptr;
    if (!origin) left.fill(args, team, {task.batch, task.outer, {0, gemm.depth}}, stage.bytes, stride);
    stage.stride = stride, stage.count = size(task.outer), stage.depth = gemm.depth;
    stage.take(origin ? origin + task.outer.begin * place.outer_stride : stage.bytes,
               origin ? place.outer_stride : stride, vectors);
  }

  Region rows_of(const Block& task) const {
    return region_of(left.place, args, {task.batch, task.outer, {0, gemm.depth}});
  }

  void add_panel(const Step& step, Prefetcher& prefetcher) const {
    prefetcher.add({(const char*)panel_of(step), 1, size(words_of(step)) * panel_stride});
  }

  i64 prefetches(const Step& step) const {
    return PREFETCHES * ceil_div(stage.height(), TALLEST) * size(words_of(step));
  }

  void multiply(const Step& step, Sum* to, i64 pitch, Prefetcher& prefetcher) {
    const Range words = words_of(step);
    const i64 vectors = ceil_div(size(block_at(step.column, panel_width, gemm.columns)), L);
    TileJob tile{stage.bytes + words.begin * WORD, stride, size(words), stage.run};
    tile.panel = panel_of(step), tile.panel_stride = panel_stride;
    tile.sums = to, tile.pitch = pitch, tile.starts = step.slice ? nullptr : stage.starts;
    tile.outliers = stage.outliers_of_slice[step.slice];
    stage.multiply_block(tile, stage.height(), vectors, prefetcher);
    if (words.end == all_words) stage.restore_centers(to, pitch, vectors);
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Gemm<i32, i8>& gemm, const i64* args, const Team& team) {
  run_staged<Multiplier>(gemm, args, team);
}

}  // namespace fl::gemm
