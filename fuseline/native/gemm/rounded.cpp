// Products of float32 operands that are rounded to 16 bits, for the driver in gemm/staged.h.
//
// The rows are rounded as they are staged. The right operands are ROUNDED_PANELS, or else are rounded as they
// pass. Wild blocks, which gemm/rounding.h defines, are multiplied in float32.

#include "gemm/rounded_tile.h"
#include "gemm/staged.h"

namespace fl::gemm {
namespace {

constexpr i64 PANEL = WIDEST * L;
constexpr i64 READ_BLOCKS = 2;  // of floats, that are filled or located at a time
constexpr i64 STAGED_BLOCKS = CACHED_BYTES * 5 / 4 / (BLOCK * 2);  // of all rows together
constexpr i64 DEEP_ROWS = 128;  // that are staged for a part of the depth, if too few fit for all of it
constexpr i64 FILLED_DEPTH = READ_BLOCKS * BLOCK + 2 * GEMM_MAX_DEPTH_UNIT + 2 * L;  // out to whole units

struct Stage {
  alignas(CACHE_LINE) i32 words[STAGED_BLOCKS * BLOCK_WORDS];  // by block, row and word
  f32 steps[STAGED_BLOCKS];                                   // by block and row; that of a wild block is -0
  bool has_wild_rows[STAGED_BLOCKS / L];                      // by block
  alignas(CACHE_LINE) i32 panel[(1 + BLOCK_WORDS) * PANEL];
  f32 wild_panel[BLOCK * PANEL];
  f32 filled_rows[FILLED_DEPTH * L], filled_columns[FILLED_DEPTH * PANEL];
};
static_assert(sizeof(Stage) + MOST_SUMS_BYTES <= GEMM_SCRATCH_BYTES);

struct Multiplier {
  using Sum = f32;
  const Gemm<f32>& gemm;
  const i64* args;
  const Team& team;

  const Operand<f32>&left = *gemm.products[0].left, &first_right = *gemm.products[0].right;
  Stage& stage = *(Stage*)team.scratch;
  Sum* const sums = (Sum*)(&stage + 1);

  const bool is_packed = first_right.access == Access::ROUNDED_PANELS;
  const i64 best_width = WIDEST > 3 && gemm.columns % (3 * L) == 0 ? 3 * L : PANEL;
  const i64 panel_width = is_packed ? first_right.place.inner_stride : best_width;
  const i64 slice_blocks = is_packed ? 1 : READ_BLOCKS;  // this block and the next then fit L1
  const i64 blocks = greater(ceil_div(gemm.depth, BLOCK), 1), slices = ceil_div(blocks, slice_blocks);
  const i64 panel_lines = blocks + ceil_div(gemm.depth, 2);
  const i64 column_bytes = is_packed ? panel_lines * 4 : CACHED_BYTES + 1;  // other panels are never held
  const i64 row_unit = left.fill || left.place.inner_stride != 1 ? L : height_for(panel_width / L);
  const bool is_deep = STAGED_BLOCKS < blocks * lesser(round_up(gemm.rows, L), FEW_ROWS);
  const i64 staged_slices = is_deep ? STAGED_BLOCKS / DEEP_ROWS / slice_blocks : slices;
  const i64 fitting_rows = quotient(STAGED_BLOCKS, is_deep ? staged_slices * slice_blocks : blocks) & -L;
  i64 first_block, height;  // of the stage

  Range blocks_from(i64 first, i64 count) const { return block_at(first * BLOCK, count * BLOCK, gemm.depth); }
  Range depth_of(i64 slice) const { return blocks_from(slice * slice_blocks, slice_blocks); }
  Range columns_of(const Step& step) const { return block_at(step.column, panel_width, gemm.columns); }
  const Operand<f32>& right_of(const Step& step) const { return *gemm.products[step.product].right; }

  // Part of an operand, where it lies or else computed into `room`.
  Matrix part_of(const Operand<f32>& operand, i64 batch, Range outer, Range k, f32* room) const {
    const Place& place = operand.place;
    if (operand.access == Access::STRIDED)
      if (auto* origin = (const f32*)place.locate(args, batch, outer))
        return Matrix{origin, place.outer_stride, place.inner_stride}.from(outer.begin, k.begin);
    const i64 unit = gemm.depth_unit;
    const Range units{quotient(k.begin, unit) * unit, lesser(quotient_up(k.end, unit) * unit, gemm.depth)};
    const bool is_along_k = operand.fills_along_k;
    const i64 pitch = is_along_k ? (round_up(size(units), L) + L) | L : round_up(size(outer), L);
    const Block block = is_along_k ? Block{batch, outer, units} : Block{batch, units, outer};
    if (size(k)) operand.fill(args, team, block, room, pitch);
    return (is_along_k ? Matrix{room, pitch, 1} : Matrix{room, 1, pitch}).from(0, k.begin - units.begin);
  }

  void stage_rows(const Step& step, i64) {
    const Range all = step.task.outer, staged = block_at(step.slice, staged_slices, slices);
    first_block = step.slice * slice_blocks, height = round_up(size(all), L);
    const i64 end = lesser(staged.end * slice_blocks, blocks);
    __builtin_memset(stage.has_wild_rows, 0, end - first_block);
    for (i64 row = 0; row < size(all); row += L) {
      const Range rows = block_at(all.begin + row, L, all.end);
      Matrix part;
      for (i64 block = first_block; block < end; ++block) {
        const i64 k = (block - first_block) % READ_BLOCKS * BLOCK, at = (block - first_block) * height + row;
        if (!k) part = part_of(left, step.task.batch, rows, blocks_from(block, READ_BLOCKS), stage.filled_rows);
        i32* const words = stage.words + at * BLOCK_WORDS;
        const Floats steps = round_blocks(part.from(0, k), size(rows), size(blocks_from(block, 1)), words, 0);
        write(stage.steps + at, are_wild(steps) ? splat<L>(-0.0f) : steps);
        stage.has_wild_rows[block - first_block] |= any(are_wild(steps));
      }
    }
  }

  // Rows that would push the staged ones out of the cache are left to the hardware.
  Region rows_of(const Block& task) const {
    const bool is_small = height * gemm.depth * 4 <= CACHED_BYTES;
    return is_small ? region_of(left.place, args, {task.batch, task.outer, {0, gemm.depth}}) : Region{};
  }

  const i32* packed_slice(const Step& step) const {
    auto* panels = (const i32*)right_of(step).place.locate(args, step.task.batch, {});
    return panels + step.column * panel_lines + step.slice * (1 + BLOCK_WORDS) * panel_width;
  }

  void add_panel(const Step& step, Prefetcher& prefetcher) const {
    const Range k = depth_of(step.slice);
    const i64 lines = 1 + ceil_div(size(k), 2);
    if (is_packed) prefetcher.add({(const char*)packed_slice(step), 1, lines * panel_width * 4});
    else prefetcher.add(region_of(right_of(step).place, args, {step.task.batch, columns_of(step), k}));
  }

  f32 prefetches(const Step& step) const {
    const i64 vectors = ceil_div(size(columns_of(step)), L);
    return prefetches_of_block(size(step.task.outer), vectors) * (size(depth_of(step.slice)) / 2);
  }

  void multiply(const Step& step, Sum* to, i64 pitch, Prefetcher& prefetcher) const {
    const Range columns = columns_of(step), depth = depth_of(step.slice);
    const i64 vectors = ceil_div(size(columns), L);
    const i32* const panel = is_packed ? packed_slice(step) : stage.panel;
    Matrix slice{};
    if (!is_packed) slice = part_of(right_of(step), step.task.batch, columns, depth, stage.filled_columns);
    for (i64 first = depth.begin; first < greater(depth.end, 1); first += BLOCK) {
      const Range k = block_at(first, BLOCK, depth.end);
      const Matrix given = slice.from(0, first - depth.begin);
      Mask<L> is_wild{};
      for (i64 at = 0; at < size(columns); at += L) {
        if (!is_packed) {
          const i64 count = lesser(size(columns) - at, L);
          i32* const steps = stage.panel + at;
          write(steps, round_blocks(given.from(at, 0), count, size(k), steps + panel_width, panel_width));
        }
        is_wild |= are_wild(read<L>((const f32*)panel + at));
      }
      const i64 block = first / BLOCK - first_block;
      const BlockJob job{stage.words + block * height * BLOCK_WORDS, stage.steps + block * height,
                         size(step.task.outer), ceil_div(size(k), 2), panel, panel_width, to, pitch, first > 0};
      if (!any(is_wild)) (HAS_DOT ? multiply_block<DOT> : multiply_block<WIDENED>)(job, vectors, prefetcher);
      if (any(is_wild) || stage.has_wild_rows[block]) multiply_wild(step, k, job, given, any(is_wild));
    }
  }

  // The wild rows of a block, or all rows if the panel is wild.
  __attribute__((cold)) void multiply_wild(const Step& step, Range depth, const BlockJob& job, Matrix given,
                                           bool is_panel_wild) const {
    const i64 width = size(columns_of(step));
    for (i64 k = 0; k < size(depth); ++k)
      for (i64 column = 0; column < round_up(width, L); ++column)
        stage.wild_panel[k * PANEL + column] =
            column >= width ? 0 : is_packed ? widened(job.panel, panel_width, column, k) : given(column, k);
    Matrix rows;
    for (i64 row = 0; row < job.row_count; ++row) {
      const Range next = block_at(step.task.outer.begin + row, L, step.task.outer.end);
      if (row % L == 0) rows = part_of(left, step.task.batch, next, depth, stage.filled_rows);
      if (!is_panel_wild && bit_cast<i32>(job.row_steps[row]) >= 0) continue;
      for (i64 column = 0; column < width; column += L) {
        f32* const to = job.sums + row * job.pitch + column;
        Floats sum = job.accumulates ? read<L>(to) : Floats{};
        for (i64 k = 0; k < size(depth); ++k)
          sum = fma(splat<L>(rows(row % L, k)), read<L>(stage.wild_panel + k * PANEL + column), sum);
        write(to, sum);
      }
    }
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Gemm<f32>& gemm, const i64* args, const Team& team) {
  run_staged<Multiplier>(gemm, args, team);
}

}  // namespace fl::gemm
