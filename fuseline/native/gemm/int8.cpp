// The GEMM driver for exact int32 sums of int8 products. See gemm/gemm.h for its contract, which it narrows:
// all products share their left operand, which fills along k, and the right ones lie in VNNI panels,
//   element (outer, k) at ((outer / P * ceil(depth / 4) + k / 4) * P + outer % P) * 4 + k % 4.
//
// A thread stages a block of rows over the whole depth, and keeps it while one panel after another passes.

#include "gemm/int8_stage.h"

namespace fl::gemm {
namespace {

constexpr i64 SUMS_SIZE = 24 << 10;  // that a task aims at
constexpr i64 HELD_ROWS = 96;        // in a task, if all panels stay in L2
constexpr i64 FEW_ROWS = 48;         // fewer do not pay for streaming the panels once more
constexpr i64 FEW_COLUMNS = 768;     // fewer do not pay for staging the same rows on one more thread

static_assert(sizeof(Stage) + (MOST_ROWS + 1) * (VECTORS + 1) * VECTOR_BYTES * GEMM_MAX_PRODUCTS <=
              GEMM_SCRATCH_BYTES);

// A task is one part of `down` by one part of `across`, in one matrix of the batch.
struct Plan {
  const Gemm<i32, i8>& gemm;
  const i64 threads;

  const i64 panel_width = gemm.products[0].right->place.inner_stride, words = ceil_div(gemm.depth, WORD);
  const i64 all_columns = gemm.columns * gemm.product_count;
  const bool holds_panels = all_columns * gemm.depth <= CACHED_BYTES;
  const bool prefetches_result = gemm.batches * gemm.rows * all_columns > CACHED_BYTES / 8;

  const i64 stride = Stage::stride_for(gemm.depth);
  const i64 tallest = lesser(quotient(STAGE_BYTES, stride) - 1, holds_panels ? HELD_ROWS : MOST_ROWS);
  Partition down = shared({gemm.rows, lesser(tallest, TALLEST), tallest}, row_blocks_wanted());
  const i64 widest = quotient(SUMS_SIZE, down.longest() * gemm.product_count);
  Partition across = shared({gemm.columns, panel_width, widest}, quotient_up(plenty(), down.parts));
  const i64 slices = ceil_div(gemm.depth, SLICE);

  Range words_of(i64 slice) const { return block_at(slice * SLICE / WORD, SLICE / WORD, words); }
  i64 plenty() const { return threads > 1 ? quotient_up(8 * threads, gemm.batches) : 1; }

  i64 row_blocks_wanted() const {
    if (holds_panels) return lesser(plenty(), quotient(gemm.rows, 2 * TALLEST));
    return lesser(quotient(threads * FEW_COLUMNS, all_columns * gemm.batches), quotient(gemm.rows, FEW_ROWS));
  }

  static Partition shared(Partition partition, i64 wanted) {
    partition.parts = greater(partition.parts, lesser(wanted, partition.units));
    return partition;
  }
};

// One thread's work on the GEMM.
struct Worker {
  const Plan& plan;
  const i64* args;
  const Team& team;

  const Gemm<i32, i8>& gemm = plan.gemm;
  const Operand<i8>& left = *gemm.products[0].left;
  Stage& stage = *(Stage*)team.scratch;
  i32* const sums = (i32*)(&stage + 1);
  const i64 pitch = plan.across.longest() | L, sums_per_product = (plan.down.longest() + 1) * pitch;
  const i64 panel_stride = plan.panel_width * WORD;

  TaskQueue queue{team, gemm.batches * plan.down.parts * plan.across.parts};
  Prefetcher prefetcher;

  // One slice of one panel of one product.
  struct Step {
    Block task;  // its batch is negative past the last
    i64 column, product, slice;
  };

  Step next_task() {
    const i64 task = queue.take();
    if (task < 0) return {{-1}};
    const i64 row = quotient(task, plan.across.parts), batch = quotient(row, plan.down.parts);
    const Range across = plan.across[task - row * plan.across.parts];
    return {{batch, plan.down[row - batch * plan.down.parts], across}, across.begin};
  }

  Step following(Step step, const Step& next) const {
    if (++step.slice == plan.slices) step.slice = 0, ++step.product;
    if (step.product == gemm.product_count) step.product = 0, step.column += plan.panel_width;
    return step.column < step.task.inner.end ? step : next;
  }

  const i8* panel_of(const Step& step) const {
    auto* panels = (const i8*)gemm.products[step.product].right->place.locate(args, step.task.batch, {});
    return panels + step.column * plan.words * WORD + step.slice * SLICE * plan.panel_width;
  }

  static bool has_same_rows(const Block& a, const Block& b) {
    return a.batch == b.batch && a.outer.begin == b.outer.begin;
  }

  void stage_rows(const Block& task) {
    const Place& place = left.place;
    const bool is_strided = left.access == Access::STRIDED && place.inner_stride == 1;
    auto* origin = is_strided ? (const i8*)place.locate(args, task.batch, task.outer) : nullptr;
    if (!origin) left.fill(args, team, {task.batch, task.outer, {0, gemm.depth}}, stage.bytes, plan.stride);
    stage.stride = plan.stride, stage.count = size(task.outer), stage.depth = gemm.depth;
    const i64 sharers = quotient_up(team.count, gemm.batches * plan.down.parts);
    stage.take(origin ? origin + task.outer.begin * place.outer_stride : stage.bytes,
               origin ? place.outer_stride : plan.stride, quotient_up(plan.all_columns, L * sharers));
  }

  // Step `number` of `count` asks for the next one's panel, and for its share of what follows the task.
  void look_ahead(const Step& now, const Step& after, const Block& next, i64 number, i64 count) {
    auto share_of = [&](Range rows) {
      return Range{rows.begin + quotient(size(rows) * number, count),
                   rows.begin + quotient(size(rows) * (number + 1), count)};
    };
    prefetcher.clear();
    if (after.task.batch >= 0 && (!plan.holds_panels || is_cold))
      prefetcher.add({(const char*)panel_of(after), 1, size(plan.words_of(after.slice)) * panel_stride});
    if (next.batch >= 0 && !has_same_rows(next, now.task))
      prefetcher.add(region_of(left.place, args, {next.batch, share_of(next.outer), {0, gemm.depth}}));
    if (plan.prefetches_result)
      for (const Place& place : gemm.touched)
        prefetcher.add(region_of(place, args, {now.task.batch, share_of(now.task.outer), now.task.inner}));
    const i64 turns = ceil_div(stage.height(), TALLEST) * size(plan.words_of(now.slice));
    prefetcher.start(prefetcher.pace_for(PREFETCHES * turns));
  }

  void multiply_step(const Step& step) {
    const Range words = plan.words_of(step.slice);
    const i64 vectors = ceil_div(size(block_at(step.column, plan.panel_width, gemm.columns)), L);
    TileJob tile{stage.bytes + words.begin * WORD, plan.stride, size(words), stage.run};
    tile.panel = panel_of(step), tile.panel_stride = panel_stride;
    tile.sums = sums + step.product * sums_per_product + (step.column - step.task.inner.begin);
    tile.pitch = pitch, tile.starts = step.slice ? nullptr : stage.starts;
    tile.outliers = stage.outliers_of_slice[step.slice];
    stage.multiply_block(tile, stage.height(), vectors, prefetcher);
    if (words.end == plan.words) stage.restore_centers(tile.sums, pitch, vectors);
  }

  bool is_cold = true;  // until this thread has been through the panels once

  void run() {
    Block staged{-1};
    for (Step now = next_task(); now.task.batch >= 0;) {
      const Block task = now.task;
      const Step next = next_task();
      if (!has_same_rows(task, staged)) is_cold = staged.batch != task.batch, stage_rows(staged = task);
      const i64 panels = quotient_up(size(task.inner), plan.panel_width) * gemm.product_count;
      const i64 count = panels * plan.slices;
      for (i64 number = 0; number < count; ++number) {
        const Step after = following(now, next);
        look_ahead(now, after, next.task, number, count);
        multiply_step(now);
        now = after;
      }
      gemm.epilogue(args, team, task, sums, pitch, sums_per_product);
    }
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Gemm<i32, i8>& gemm, const i64* args, const Team& team) {
  if (gemm.batches <= 0 || gemm.rows <= 0 || gemm.columns <= 0) return;
  Worker{Plan{gemm, team.count}, args, team}.run();
}

}  // namespace fl::gemm
