// Decides how one GEMM runs: which operand becomes panels, the blocks of depth, and the tasks.
#pragma once
#include "gemm/blocks.h"
#include "gemm/streaming.h"

namespace fl::gemm {

// The parts of the scratch, in elements.
constexpr i64 PANELS_SIZE = (640 << 10) / sizeof(T), STAGE_SIZE = (448 << 10) / sizeof(T);
constexpr i64 SUMS_SIZE = GEMM_SCRATCH_BYTES / sizeof(T) - PANELS_SIZE - 2 * STAGE_SIZE;

// A task that must copy its rows gets at least this room for sums. They may then overflow a small L2,
// but that costs less than copying the rows again for more tasks.
constexpr i64 STAGED_SUMS_SIZE = (192 << 10) / sizeof(T);
constexpr i64 SLICE_SIZE = (18 << 10) / sizeof(T);  // of a panel: it stays in L1 while the rows pass
constexpr i64 GROUP = 48, MOST_ROWS = 256;          // rows at a time, and in a task
constexpr i64 ROW_UNIT = 16;                        // whole vectors of any type
constexpr i64 FEW_PANELS = 144;                     // the columns that long rows meet at a time
constexpr i64 MOST_HELD_PANELS = 64;
constexpr i64 STREAMED_SUMS_SIZE = (16 << 10) / sizeof(T), NARROWEST_STREAM = 1024 / sizeof(T);
constexpr i64 MOST_COLUMNS_MET = 8, LEAST_STREAMED = (128 << 10) / sizeof(T);  // see `streams_rows`
constexpr i64 SHALLOWEST_STREAM = 128, DEEPEST_STREAM = (12 << 10) / sizeof(T);
constexpr i64 STREAM_UNIT = 6;  // rows that fill any folded tile

// The left or the right operands of all products.
struct Side {
  const Operand<T>* operands[GEMM_MAX_PRODUCTS];
  int first_use[GEMM_MAX_PRODUCTS];  // the first product with the same operand
  int slot[GEMM_MAX_PRODUCTS];       // the operand's number among the distinct ones
  i64 extent, distinct = 0;
  bool computed = false, along_k = true, along_outer = true;  // the last two: contiguous that way
  bool packed, has_fill = false;
  bool from_rows = true;  // each row lies along k, or is computed from a narrower one that does

  Side(const Gemm<T>& gemm, bool left) : extent(left ? gemm.rows : gemm.columns) {
    for (int i = 0; i < gemm.product_count; ++i) {
      const Operand<T>& operand = *(operands[i] = left ? gemm.products[i].left : gemm.products[i].right);
      for (first_use[i] = 0; operands[first_use[i]] != &operand;) ++first_use[i];
      slot[i] = first_use[i] == i ? distinct++ : slot[first_use[i]];
      bool is_computed = operand.access == Access::COMPUTED;
      computed |= is_computed, has_fill |= bool(operand.fill);
      along_k &= is_computed ? operand.fills_along_k : operand.place.inner_stride == 1;
      const Place& place = operand.place;
      from_rows &= place.inner_stride == 1 && (!is_computed || place.element_bytes < i64(sizeof(T)));
      along_outer &= is_computed ? !operand.fills_along_k : operand.place.outer_stride == 1;
    }
    packed = operands[0]->access >= Access::PANELS;
  }
};

// A task is one part of `across` by one part of `down`, in one matrix of the batch.
struct Plan {
  const Gemm<T>& gemm;
  const Side &panels, &broadcast;
  const bool transposed;  // the panels are the result's rows

  static constexpr i64 cached = CACHED_BYTES / sizeof(T);
  const i64 vectors = ceil_div(panels.extent, L), depth = greater(gemm.depth, 1);
  const bool rows_in_place = !broadcast.computed && broadcast.along_k;

  // All panels stay in L2 for one task after another, so that a thread packs each once.
  const bool holds_panels = broadcast.extent >= lesser(panels.extent, MOST_ROWS + 1) &&
                            vectors * L * round_up(depth, L) * panels.distinct <= cached &&
                            vectors <= MOST_HELD_PANELS * lesser(BESIDE_SIX, 3);
  // A large matrix meets so few columns that the time goes into reading it. It is read in the order of memory,
  // and a few rows at a time, so that any which are computed stay in L1.
  const bool streams_rows = holds_panels && !panels.packed && panels.extent <= MOST_COLUMNS_MET && broadcast.along_k &&
                            broadcast.from_rows && depth >= SHALLOWEST_STREAM &&
                            broadcast.extent * depth >= LEAST_STREAMED;
  // With more columns, low tiles lose on a matrix that is in the cache. Pairs are mostly a large model's.
  const bool has_low_tiles =
      STREAMS_IN_LOW_TILES && streams_rows && rows_in_place && panels.extent <= (IN_PAIRS ? BESIDE_SIX : 1);
  // Weights that are not packed come from memory best in a few long rows at a time, whichever way they lie.
  const bool long_rows =
      streams_rows || (rows_in_place && !panels.packed && panels.extent <= lesser(broadcast.extent, MOST_ROWS));
  const bool long_panel_rows = !holds_panels && !panels.packed && !panels.computed && panels.along_outer;
  const bool streams = long_panel_rows && !panels.has_fill && broadcast.extent <= MOST_STREAMING_ROWS &&
                       panels.extent >= NARROWEST_STREAM && gemm.depth > 0;  // see gemm/streaming.h
  // The rows of one task stay in L2 for the next, while one panel after another streams past.
  const i64 fitting_rows = quotient(cached * 7 / 8, depth * broadcast.distinct);
  const bool holds_rows = !holds_panels && !long_rows && rows_in_place &&
                             fitting_rows >= lesser(broadcast.extent, MOST_ROWS / 2);

  // These fix the order of summation, so they must not depend on the team.
  const i64 panel_width = panels.packed ? lesser(panels.operands[0]->place.inner_stride, PANEL)
                                        : (VECTORS >= 3 && vectors % 3 == 0 ? 3 : BESIDE_SIX) * L;
  const i64 depth_block = Partition(depth, gemm.depth_unit, deepest()).longest();
  const bool may_fold = !panels.packed && (depth_block % L == 0 || depth_block >= depth);

  Partition down{broadcast.extent, ROW_UNIT, tallest()}, across{panels.extent, panel_width, widest()};

  // A small operand is probably still in the cache, and costs more to prefetch than to miss.
  const bool prefetches_rows = long_rows || gemm.batches * broadcast.extent * depth > cached * 7 / 8;
  const bool prefetches_result = gemm.batches * gemm.rows * gemm.columns > cached / 2;

  i64 tasks() const { return gemm.batches * across.parts * down.parts; }

  // The rows that pass all panels of a step together.
  i64 group() const {
    if (!streams_rows) return long_rows ? GROUP : broadcast.extent;
    return lesser(greater(quotient(SLICE_SIZE / STREAM_UNIT, depth_block), 1) * STREAM_UNIT, GROUP);
  }

  // How many long rows the prefetches run ahead. Low tiles prefetch into L1, and computed rows are read at once.
  i64 lead() const {
    if (has_low_tiles) return 2 + quotient(4096 / sizeof(T), depth_block);
    return streams_rows && !rows_in_place ? 2 * group() : across.units > 1 ? GROUP : TALLEST;
  }

  i64 deepest() const {
    if (!streams_rows || !rows_in_place) return lesser(deepest_in_cache(), GEMM_MAX_DEPTH_UNIT);
    return lesser(greater(quotient(2 * DEEPEST_STREAM, panels.extent), GEMM_MAX_DEPTH_UNIT), DEEPEST_STREAM);
  }

  i64 deepest_in_cache() const {
    if (streams) return GEMM_MAX_DEPTH_UNIT;
    if (long_rows) return quotient(cached / 4 * (holds_panels ? 4 : 3), lesser(vectors * L, FEW_PANELS));
    i64 slice = quotient(SLICE_SIZE, panel_width);
    if (broadcast.computed && broadcast.along_k) slice *= 2;  // to fill or pack a block has a cost of its own
    if (!panels.packed) slice = greater(slice, 128);
    if (long_panel_rows) return lesser(slice, round_up(broadcast.extent, 16));
    return lesser(slice, greater(8 * broadcast.extent, 128));  // nothing hides the wait for the first block
  }

  i64 tallest() const {
    if (has_low_tiles) return MOST_ROWS;
    if (long_rows) return !holds_panels ? MOST_ROWS : depth > 256 ? GROUP : 2 * GROUP;
    i64 height = holds_panels ? 2 * GROUP : MOST_ROWS;
    height = lesser(height, round_up(quotient(cached / 2, depth_block), ROW_UNIT));  // met by each panel
    if (holds_rows) height = lesser(round_up(fitting_rows, ROW_UNIT), height);
    return lesser(height, quotient(STAGE_SIZE, depth_block + 3 * L) - 2 * L);
  }

  i64 widest() const {
    const i64 sums = greater(cached * 3 / 8, rows_in_place ? 0 : STAGED_SUMS_SIZE);
    const i64 width = quotient(sums, (down.longest() + TALLEST) * gemm.product_count);
    if (streams) return lesser(width, quotient(STREAMED_SUMS_SIZE, broadcast.extent));
    if (long_panel_rows && rows_in_place) return lesser(width, quotient(cached / 4, depth_block));
    if (long_rows && !holds_panels)
      return lesser(lesser(width, FEW_PANELS), quotient(PANELS_SIZE, depth_block + L));
    return holds_rows ? lesser(width, 64) : width;
  }

  // Roughly the instructions for each k of one matrix.
  struct Cost {
    f32 once, per_part_down, per_part_across;
    f32 total(const Plan& plan) const {
      return once + per_part_down * plan.down.parts + per_part_across * plan.across.parts;
    }
  };

  Cost cost() const {
    const i64 full_panels = across.units - 1;
    const Family& last = family_for(panels.extent - full_panels * panel_width, may_fold);
    f32 used = full_panels * panel_width / L + f32(last.vectors) / last.fold;
    f32 per_sum = 1.45f + 3.0f / depth_block + (transposed ? 8.0f / depth : 0);
    f32 arithmetic = per_sum * used * round_up(broadcast.extent, 2) * gemm.product_count;
    f32 to_pack = panels.packed ? 6 : (panels.along_outer ? 4 : 12) + (panels.computed ? 8 : 0);
    f32 packing = panels.distinct * (to_pack * used + (last.fold > 1 && panels.along_outer ? 12 : 0));
    f32 to_stage = (broadcast.along_k ? 4 : 12) + (broadcast.computed ? 12 : 0);
    f32 staging = broadcast.distinct * (holds_rows || long_rows ? 1 : to_stage) * broadcast.extent / L;
    return holds_panels ? Cost{arithmetic + packing, used, staging} : Cost{arithmetic, packing, staging};
  }

  // Cuts the tasks smaller, as far as a better balance is worth the work that they then repeat.
  void share_among(i64 threads) {
    const i64 plenty = 8 * threads;
    if (threads == 1 || tasks() >= plenty) return;
    if (streams) {  // the longer its rows, the faster a task reads
      const i64 wanted = round_up(across.parts, quotient_up(threads, gemm.batches));
      across.parts = greater(across.parts, lesser(wanted, quotient(panels.extent, NARROWEST_STREAM / 2)));
      return;
    }
    Cost work = cost();
    if (long_panel_rows) work.per_part_across += 200, work.per_part_down += 24 * vectors;  // for memory
    const i64 streaming = holds_panels || long_rows ? 0 : 36 * vectors * panels.distinct;
    auto time = [&] {
      f32 largest = across.largest_share() * down.largest_share();
      f32 earlier = f32(quotient_up(tasks(), threads) - 1) / (across.parts * down.parts);
      f32 late = 1 / (10 * threads + 2.5f / largest);  // a slow core: by a tenth, or by a part of a task
      return greater(work.total(*this), streaming * down.parts) * (earlier + largest + late);
    };
    Partition best_across = across, best_down = down;
    for (f32 best = time(); tasks() < plenty && (across.can_be_cut() || down.can_be_cut());) {
      bool is_cheaper = work.per_part_across * across.parts < work.per_part_down * down.parts;
      Partition& cut = across.can_be_cut() && (is_cheaper || !down.can_be_cut()) ? across : down;
      cut.parts = lesser(cut.parts + 1 + cut.parts / 8, cut.units);
      if (f32 now = time(); now < best) best = now, best_across = across, best_down = down;
    }
    across = best_across, down = best_down;
    // Threads that are still idle share the vectors of packed panels, though a tile of one is slower.
    const bool may_narrow = panels.operands[0]->access == Access::PANELS && !across.can_be_cut();
    const i64 rounds = quotient_up(gemm.batches * down.parts * vectors, threads);
    if (may_narrow && 3 * rounds * L <= 2 * panel_width && tasks() < threads) across = {panels.extent, L, L};
  }
};

}  // namespace fl::gemm
