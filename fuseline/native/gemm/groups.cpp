// Products with weights of FL_BITS in groups, for the driver in gemm/staged.h. The rows are codes of 8 bits,
// with a step for each FL_BLOCK of them.

#include "gemm/groups_tile.h"
#include "gemm/staged.h"

namespace fl::gemm {
namespace {

constexpr int BITS = FL_BITS, BLOCK = FL_BLOCK;
constexpr int MOST_BLOCKS = GROUP_MAX_DEPTH / BLOCK;
constexpr int STREAMING_ROWS = 8 * GROUP_HEIGHT;  // fewer leave a tile little time to wait for memory

// The 16 bits of HALVES hold a block's products with codes of 4 bits, but not with wider ones.
constexpr Method WITHOUT_DOT = HAS_UNSIGNED_FACTOR && BITS == 4 ? HALVES : WIDENED;
static_assert(BLOCK / 2 * 15 * 128 < 1 << 15);

template <Method METHOD> struct Stage {
  alignas(CACHE_LINE) i8 codes[GROUP_HEIGHT * GROUP_MAX_DEPTH];  // of one tile, as the kernel fills them
  f32 steps[GROUP_HEIGHT * MOST_BLOCKS];
  RowBlock<METHOD, BLOCK> blocks[GROUP_HEIGHT * MOST_BLOCKS];
};
static_assert(sizeof(Stage<WITHOUT_DOT>) + MOST_SUMS_BYTES <= GEMM_SCRATCH_BYTES);

// Adds a block's bytes in the quarters of a 64-bit integer.
FL_INLINE i32 sum_of(const i8* codes) {
  constexpr u64 SIGNS = 0x8080808080808080, EVEN = 0x00ff00ff00ff00ff, QUARTERS = 0x0001000100010001;
  u64 sums = 0;
  FL_UNROLL for (int at = 0; at < BLOCK; at += 8) {
    const u64 bytes = read<1>((const u64*)(codes + at)) ^ SIGNS;
    sums += (bytes & EVEN) + (bytes >> 8 & EVEN);
  }
  return i32(sums * QUARTERS >> 48) - 128 * BLOCK;
}

template <Method METHOD> struct Multiplier {
  using Sum = f32;
  static constexpr i64 HEIGHT = GROUP_HEIGHT, row_unit = HEIGHT, panel_width = GROUP_COLUMNS;
  static constexpr i64 slices = 1, staged_slices = 1;
  const Gemm<f32, Grouped>& gemm;
  const i64* args;
  const Team& team;

  const Operand<Grouped>& left = *gemm.products[0].left;
  Stage<METHOD>& stage = *(Stage<METHOD>*)team.scratch;
  Sum* const sums = (Sum*)(&stage + 1);
  const i64 blocks = gemm.depth / BLOCK, groups = quotient(gemm.depth, gemm.depth_unit);
  const i64 code_bytes = gemm.depth * BITS / 8, column_bytes = code_bytes + 2 * groups;
  const i64 fitting_blocks = lesser(CACHED_BYTES / sizeof(RowBlock<METHOD, BLOCK>), HEIGHT * MOST_BLOCKS);
  const i64 fitting_rows = greater(quotient(fitting_blocks, blocks * HEIGHT), 1) * HEIGHT;
  i64 count;  // of the staged rows

  void stage_rows(const Step& step, i64) {
    const Block& task = step.task;
    count = size(task.outer);
    for (i64 first = 0; first < count; first += HEIGHT) {
      const Range rows = block_at(task.outer.begin + first, HEIGHT, task.outer.end);
      left.fill(args, team, {task.batch, rows, {0, gemm.depth}}, stage.codes, gemm.depth);
      left.fill_steps(args, team, {task.batch, rows, {0, blocks}}, stage.steps, blocks);
      for (i64 row = 0, at = 0; row < size(rows); ++row)
        for (i64 block = 0; block < blocks; ++block, ++at) {
          RowBlock<METHOD, BLOCK>& to = stage.blocks[first * blocks + block * HEIGHT + row];
          to.take(stage.codes + at * BLOCK);
          to.step = stage.steps[at], to.sum = sum_of(stage.codes + at * BLOCK) * (-(1 << BITS) / 256.0f);
        }
    }
  }

  Region rows_of(const Block& task) const {
    return region_of(left.codes, args, {task.batch, task.outer, {0, gemm.depth}});
  }

  // The stored panels of a step. Past the last of them, a tile reads its first again.
  i64 panels_of(const Step& step) const {
    return ceil_div(size(block_at(step.column, panel_width, gemm.columns)), GROUP_PANEL);
  }

  const char* first_of(const Step& step, const Place Operand<Grouped>::*table, i64 bytes) const {
    const Place& place = gemm.products[step.product].right->*table;
    return (const char*)place.locate(args, step.task.batch, {}) + step.column * bytes;
  }
  const char* codes_of(const Step& step) const { return first_of(step, &Operand<Grouped>::codes, code_bytes); }
  const char* groups_of(const Step& step) const { return first_of(step, &Operand<Grouped>::groups, 2 * groups); }

  void add_panel(const Step& step, Prefetcher& prefetcher) const {
    const i64 columns = panels_of(step) * GROUP_PANEL;
    prefetcher.add({groups_of(step), 1, columns * 2 * groups});
    prefetcher.add({codes_of(step), 1, columns * code_bytes});
  }

  i64 prefetches(const Step&) const {
    constexpr i64 MANY = GROUP_PREFETCHES<BITS, BLOCK, true>, FEW = GROUP_PREFETCHES<BITS, BLOCK, false>;
    return blocks * (count < STREAMING_ROWS ? MANY * greater(count / HEIGHT, 1) : FEW * (count / HEIGHT));
  }

  void multiply(const Step& step, Sum* to, i64 pitch, Prefetcher& prefetcher) const {
    const i64 second = panels_of(step) > 1 ? GROUP_PANEL : 0;
    GroupJob job{stage.blocks, (const i32*)codes_of(step), (const u8*)groups_of(step)};
    job.next_codes = second * code_bytes / WORD, job.next_groups = second * 2 * groups;
    job.group_count = groups, job.blocks_in_group = gemm.depth_unit / BLOCK, job.sums = to, job.pitch = pitch;
    multiply_rows<METHOD, BITS, BLOCK>(job, count, count < STREAMING_ROWS, prefetcher);
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Gemm<f32, Grouped>& gemm, const i64* args, const Team& team) {
  if (HAS_DOT) run_staged<Multiplier<DOT>>(gemm, args, team);
  else run_staged<Multiplier<WITHOUT_DOT>>(gemm, args, team);
}

}  // namespace fl::gemm
