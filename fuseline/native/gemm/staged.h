// How the drivers that multiply integers share out a product. See gemm/gemm.h for its contract, which this
// narrows: all products share their left operand, and the right ones become panels.
//
// A thread stages a block of rows, and keeps it while one panel after another passes. A *multiplier* knows the
// layouts and the arithmetic. Those in use are in gemm/int8.cpp, gemm/groups.cpp and gemm/rounded.cpp.
//
//   Sum, row_unit                      the type of the sums, and the rows that blocks are made of
//   gemm, sums                         the problem, and the scratch that the stage leaves
//   panel_width, slices, column_bytes  a step's columns, the steps along a panel, and the memory of a column
//   fitting_rows, staged_slices        that the stage holds; mostly that is the whole depth
//   stage_rows(step, vectors)          from this step's slice on; they are to meet so many vectors of columns
//   rows_of(task), add_panel(step, prefetcher), prefetches(step)
//                                      what to prefetch for a task and for a step, and how often a step does
//   multiply(step, sums, pitch, prefetcher)
#pragma once
#include "gemm/blocks.h"
#include "gemm/int8_tile.h"

namespace fl::gemm {

constexpr i64 MOST_ROWS = 258;       // in a task
constexpr i64 SUMS_SIZE = 24 << 10;  // that a task aims at
constexpr i64 HELD_ROWS = 96;        // in a task, if all panels stay in L2
constexpr i64 FEW_ROWS = 48;         // fewer do not pay for streaming the panels once more
constexpr i64 FEW_COLUMNS = 768;     // fewer do not pay for staging the same rows on one more thread
constexpr i64 MOST_SUMS_BYTES = (MOST_ROWS + 1) * (VECTORS + 1) * VECTOR_BYTES * GEMM_MAX_PRODUCTS;

// One slice of one panel of one product.
struct Step {
  Block task;  // its batch is negative past the last
  i64 column, product, slice;
};

// A task is one part of `down` by one part of `across`, in one matrix of the batch.
template <class Multiplier> struct Plan {
  const Multiplier& multiplier;
  const i64 threads;

  const decltype(Multiplier::gemm) gemm = multiplier.gemm;
  const i64 all_columns = gemm.columns * gemm.product_count;
  const bool holds_panels = all_columns * multiplier.column_bytes <= CACHED_BYTES;
  const bool prefetches_result = gemm.batches * gemm.rows * all_columns > CACHED_BYTES / 8;

  const i64 tallest = lesser(multiplier.fitting_rows, holds_panels ? HELD_ROWS : MOST_ROWS);
  Partition down = shared({gemm.rows, lesser(tallest, multiplier.row_unit), tallest}, row_blocks_wanted());
  const i64 widest = quotient(SUMS_SIZE, down.longest() * gemm.product_count);
  Partition across = shared({gemm.columns, multiplier.panel_width, widest}, quotient_up(plenty(), down.parts));

  i64 plenty() const { return threads > 1 ? quotient_up(8 * threads, gemm.batches) : 1; }

  i64 row_blocks_wanted() const {
    if (holds_panels) return lesser(plenty(), quotient(gemm.rows, 2 * multiplier.row_unit));
    return lesser(quotient(threads * FEW_COLUMNS, all_columns * gemm.batches), quotient(gemm.rows, FEW_ROWS));
  }

  static Partition shared(Partition partition, i64 wanted) {
    partition.parts = greater(partition.parts, lesser(wanted, partition.units));
    return partition;
  }
};

// One thread's work on the GEMM.
template <class Multiplier> struct Worker {
  Multiplier multiplier;
  const i64* args;
  const Team& team;

  const Plan<Multiplier> plan{multiplier, team.count};
  const decltype(Multiplier::gemm) gemm = multiplier.gemm;
  const i64 pitch = plan.across.longest() | L, sums_per_product = (plan.down.longest() + 1) * pitch;

  TaskQueue queue{team, gemm.batches * plan.down.parts * plan.across.parts};
  Prefetcher prefetcher;
  bool is_cold = true;  // until this thread has been through the panels once

  Worker(decltype(Multiplier::gemm) gemm, const i64* args, const Team& team)
      : multiplier{gemm, args, team}, args(args), team(team) {}

  Step next_task() {
    const i64 task = queue.take();
    if (task < 0) return {{-1}};
    const i64 row = quotient(task, plan.across.parts), batch = quotient(row, plan.down.parts);
    const Range across = plan.across[task - row * plan.across.parts];
    return {{batch, plan.down[row - batch * plan.down.parts], across}, across.begin};
  }

  // All panels pass the staged slices before the next are staged.
  Step following(Step step, Range staged, const Step& next) const {
    if (++step.slice == staged.end) step.slice = staged.begin, ++step.product;
    if (step.product == gemm.product_count) step.product = 0, step.column += multiplier.panel_width;
    if (step.column >= step.task.inner.end) step.column = step.task.inner.begin, step.slice = staged.end;
    return step.slice < multiplier.slices ? step : next;
  }

  static bool has_same_rows(const Block& a, const Block& b) {
    return a.batch == b.batch && a.outer.begin == b.outer.begin;
  }

  // Gives the slices that it has staged.
  Range stage_rows(const Step& step) {
    const i64 sharers = quotient_up(team.count, gemm.batches * plan.down.parts);
    multiplier.stage_rows(step, quotient_up(plan.all_columns, L * sharers));
    return block_at(step.slice, multiplier.staged_slices, multiplier.slices);
  }

  // Step `number` of `count` asks for the next one's panel, and for its share of what follows the task.
  void look_ahead(const Step& now, const Step& after, const Block& next, i64 number, i64 count) {
    auto share_of = [&](const Block& task) {
      const Range rows = task.outer;
      const i64 begin = quotient(size(rows) * number, count), end = quotient(size(rows) * (number + 1), count);
      return Block{task.batch, {rows.begin + begin, rows.begin + end}, task.inner};
    };
    prefetcher.clear();
    if (after.task.batch >= 0 && (!plan.holds_panels || is_cold)) multiplier.add_panel(after, prefetcher);
    if (next.batch >= 0 && !has_same_rows(next, now.task)) prefetcher.add(multiplier.rows_of(share_of(next)));
    if (plan.prefetches_result)
      for (const Place& place : gemm.touched) prefetcher.add(region_of(place, args, share_of(now.task)));
    prefetcher.start(prefetcher.pace_for(multiplier.prefetches(now)));
  }

  void run() {
    Block rows{-1};
    Range staged{};
    for (Step now = next_task(); now.task.batch >= 0;) {
      const Block task = now.task;
      const Step next = next_task();
      if (!has_same_rows(task, rows)) is_cold = rows.batch != task.batch, rows = task, staged = {};
      const i64 panels = quotient_up(size(task.inner), multiplier.panel_width) * gemm.product_count;
      const i64 count = panels * multiplier.slices;
      for (i64 number = 0; number < count; ++number) {
        if (now.slice < staged.begin || now.slice >= staged.end) staged = stage_rows(now);
        const Step after = following(now, staged, next);
        look_ahead(now, after, next.task, number, count);
        const i64 first = now.product * sums_per_product + (now.column - task.inner.begin);
        multiplier.multiply(now, multiplier.sums + first, pitch, prefetcher);
        now = after;
      }
      gemm.epilogue(args, team, task, multiplier.sums, pitch, sums_per_product);
    }
  }
};

template <class Multiplier, class Problem> void run_staged(const Problem& gemm, const i64* args, const Team& team) {
  if (gemm.batches > 0 && gemm.rows > 0 && gemm.columns > 0) Worker<Multiplier>(gemm, args, team).run();
}

}  // namespace fl::gemm
