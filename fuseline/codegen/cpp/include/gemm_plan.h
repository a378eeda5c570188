// Decides how one GEMM runs: which operand becomes panels, the blocks of depth, and the tasks.
#pragma once
#include "gemm.h"
#include "gemm_tile.h"

extern "C" long sysconf(int name) noexcept;

namespace fl::gemm {

// The parts of the scratch, in elements.
constexpr i64 PANELS_SIZE = (640 << 10) / sizeof(T), STAGE_SIZE = (448 << 10) / sizeof(T);
constexpr i64 SUMS_SIZE = GEMM_SCRATCH_BYTES / sizeof(T) - PANELS_SIZE - 2 * STAGE_SIZE;

constexpr i64 SLICE_SIZE = (18 << 10) / sizeof(T);  // of a panel: it stays in L1 while the strands pass
constexpr i64 GROUP = 48, MOST_STRANDS = 256;       // in a task; a group is whole tiles and whole vectors
constexpr i64 STRAND_UNIT = 16, MOST_HELD_PANELS = 64, WIDEST_FOR_LONG_STRANDS = 144;

// Older x86 divides 64 bits three times slower than 32, which tiny products would notice.
FL_INLINE i64 quotient(u64 a, u64 b) { return (a | b) >> 32 ? a / b : u32(a) / u32(b); }
FL_INLINE i64 quotient_up(i64 a, i64 b) { return quotient(a + b - 1, b); }
FL_INLINE i64 round_up(i64 a, i64 unit) { return ceil_div(a, unit) * unit; }

// Half of L2: what is used again may take so much, while everything else passes through the rest.
inline i64 cached_elements() {
  static i64 known;
  if (i64 elements = __atomic_load_n(&known, __ATOMIC_RELAXED)) return elements;
  constexpr int GLIBC_LEVEL2_CACHE_SIZE = 191;
  i64 reported = sysconf(GLIBC_LEVEL2_CACHE_SIZE);
  i64 bytes = reported > 0 ? lesser(greater(reported, 256 << 10), 1280 << 10) : 512 << 10;
  __atomic_store_n(&known, bytes / 2 / sizeof(T), __ATOMIC_RELAXED);
  return bytes / 2 / sizeof(T);
}

// An extent in parts of nearly equal length, cut at multiples of a unit.
struct Partition {
  i64 extent, unit, units, parts;

  Partition(i64 extent, i64 unit, i64 longest) : extent(extent), unit(unit), units(quotient_up(extent, unit)) {
    parts = quotient_up(units, greater(quotient(longest, unit), 1));
  }
  i64 longest() const { return quotient_up(units, parts) * unit; }
  Range operator[](i64 index) const {
    if (parts == 1) return {0, extent};
    return {quotient(units * index, parts) * unit, lesser(quotient(units * (index + 1), parts) * unit, extent)};
  }
};

// The left or the right operands of all products.
struct Side {
  const Operand<T>* operands[GEMM_MAX_PRODUCTS];
  int first_use[GEMM_MAX_PRODUCTS];  // the first product with the same operand
  int slot[GEMM_MAX_PRODUCTS];       // the operand's number among the distinct ones
  i64 extent, distinct = 0;
  bool computed = false, along_k = true, along_outer = true;  // the last two: contiguous that way
  bool packed;

  Side(const Gemm<T>& gemm, bool left) : extent(left ? gemm.rows : gemm.columns) {
    for (int i = 0; i < gemm.product_count; ++i) {
      const Operand<T>& operand = *(operands[i] = left ? gemm.products[i].left : gemm.products[i].right);
      for (first_use[i] = 0; operands[first_use[i]] != &operand;) ++first_use[i];
      slot[i] = first_use[i] == i ? distinct++ : slot[first_use[i]];
      bool is_computed = operand.access == Access::COMPUTED;
      computed |= is_computed;
      along_k &= is_computed ? operand.fills_along_k : operand.place.inner_stride == 1;
      along_outer &= is_computed ? !operand.fills_along_k : operand.place.outer_stride == 1;
    }
    packed = operands[0]->access >= Access::PANELS;
  }
};

// A task is one part of `across` by one part of `down`, in one matrix of the batch.
struct Plan {
  const Gemm<T>& gemm;
  const Side &panels, &strands;
  const bool transposed;  // the panels are the result's rows

  const i64 cached = cached_elements(), vectors = ceil_div(panels.extent, L), depth = greater(gemm.depth, 1);
  const bool strands_in_place = !strands.computed && strands.along_k;
  // Where one operand comes from memory to meet little of the other, it is read a few long rows at a time.
  const bool long_strands = strands_in_place && !panels.packed && panels.extent <= lesser(strands.extent, KNOB(0, 256));
  // All panels stay in L2 for one task after another, so that a thread packs each once.
  const bool holds_panels = strands.extent >= lesser(panels.extent, MOST_STRANDS + 1) &&
                            vectors * L * round_up(depth, L) * panels.distinct <= cached &&
                            vectors <= MOST_HELD_PANELS * lesser(VECTORS, 3);
  // Or else the strands do, if enough of them fit.
  const i64 fitting_strands = quotient(cached * 7 / 8, depth * strands.distinct);
  const bool holds_strands =
      !holds_panels && !long_strands && strands_in_place && fitting_strands >= lesser(strands.extent, KNOB(3, 128));
  const bool long_panel_rows = !holds_panels && !panels.packed && !panels.computed && panels.along_outer;

  // These fix the order of summation, so they must not depend on the team.
  const i64 panel_width = panels.packed                      ? lesser(panels.operands[0]->place.inner_stride, PANEL)
                          : VECTORS == 4 && vectors % 3 == 0 ? 3 * L
                                                             : PANEL;
  const i64 depth_block = Partition(depth, gemm.depth_unit, deepest_block()).longest();
  const bool may_fold = !panels.packed && (depth_block % L == 0 || depth_block >= depth);

  Partition down{strands.extent, STRAND_UNIT, tallest_task()}, across{panels.extent, panel_width, widest_task()};

  // What is small has just been used, and costs more to prefetch than to miss.
  const bool prefetches_strands = long_strands || gemm.batches * strands.extent * depth > cached * 7 / 8;
  const bool prefetches_result = gemm.batches * gemm.rows * gemm.columns > cached / 2;

  i64 tasks() const { return gemm.batches * across.parts * down.parts; }

  // The strands that pass all panels of a step together.
  i64 group() const { return !long_strands ? strands.extent : across.units > 1 ? GROUP / 2 : GROUP; }

  i64 deepest_block() const {
    if (long_strands) {
      i64 fitting = quotient(cached * (holds_panels ? 8 : 6) / 8, lesser(vectors * L, WIDEST_FOR_LONG_STRANDS));
      return lesser(fitting, GEMM_MAX_DEPTH_UNIT);
    }
    i64 slice = KNOB(10, quotient(SLICE_SIZE, panel_width));
    if (!strands_in_place) slice *= KNOB(1, 2);
    if (!panels.packed) slice = greater(slice, KNOB(2, 128));  // packing has its own cost for each block
    if (long_panel_rows) slice = lesser(slice, round_up(strands.extent, 16));
    return lesser(slice, GEMM_MAX_DEPTH_UNIT);
  }

  i64 tallest_task() const {
    i64 height = holds_strands ? lesser(round_up(fitting_strands, STRAND_UNIT), MOST_STRANDS) : MOST_STRANDS;
    if (holds_panels) height = long_strands && depth > 256 ? GROUP : 2 * GROUP;
    if (long_strands) return holds_panels ? height : KNOB(13, MOST_STRANDS);
    return lesser(height, quotient(STAGE_SIZE, depth_block + 3 * L) - 2 * L);
  }

  i64 widest_task() const {
    i64 width = quotient(cached * 3 / 8, (down.longest() + TALLEST) * gemm.product_count);  // of the sums
    if (long_panel_rows) return lesser(width, quotient(cached / 4, depth_block));
    if (long_strands && !holds_panels) return lesser(width, WIDEST_FOR_LONG_STRANDS);
    return holds_strands ? lesser(width, KNOB(11, 64)) : width;
  }

  // Roughly the instructions for each k of one matrix.
  struct Cost {
    f32 once, each_part_down, each_part_across;
    f32 total(const Plan& plan) const {
      return once + each_part_down * plan.down.parts + each_part_across * plan.across.parts;
    }
  };

  Cost cost() const {
    const i64 full_panels = across.units - 1;
    const Family& last = family_for(panels.extent - full_panels * panel_width, may_fold);
    f32 used = full_panels * panel_width / L + f32(last.vectors) / last.fold;
    f32 per_sum = 1.45f + 3.0f / depth_block + (transposed ? 8.0f / depth : 0);
    f32 arithmetic = per_sum * used * round_up(strands.extent, 2) * gemm.product_count;
    f32 per_vector = panels.packed ? 6 : (panels.along_outer ? 4 : 12) + (panels.computed ? 8 : 0);
    f32 packing = panels.distinct * (per_vector * used + (last.fold > 1 && panels.along_outer ? 12 : 0));
    per_vector = holds_strands || long_strands ? 1 : (strands.along_k ? 4 : 12) + (strands.computed ? 8 : 0);
    f32 staging = strands.distinct * per_vector * strands.extent / L;
    return holds_panels ? Cost{arithmetic + packing, used, staging} : Cost{arithmetic, packing, staging};
  }

  // Cuts the tasks smaller, as far as a better balance is worth the work that they then repeat.
  void share_among(i64 threads) {
    const i64 plenty = 8 * threads;
    if (threads == 1 || tasks() >= plenty) return;
    Cost work = cost();
    if (long_panel_rows) work.each_part_across += KNOB(7, 200), work.each_part_down += 24 * vectors;
    const i64 streaming = holds_panels || long_strands ? 0 : 36 * vectors * panels.distinct;  // panels from memory
    auto time = [&] {  // the last thread ends late by a part of a task
      f32 largest = f32(quotient_up(across.units, across.parts) * quotient_up(down.units, down.parts));
      f32 earlier = f32(quotient_up(tasks(), threads) - 1) / (across.parts * down.parts);
      return greater(work.total(*this), streaming * down.parts) * (earlier + 1.4f * largest / (across.units * down.units));
    };
    Partition best_across = across, best_down = down;
    for (f32 best = time(); tasks() < plenty && across.parts * down.parts < across.units * down.units;) {
      bool is_cheaper = work.each_part_across * across.parts < work.each_part_down * down.parts;
      Partition& cut = across.parts < across.units && (is_cheaper || down.parts == down.units) ? across : down;
      cut.parts = lesser(cut.parts + 1 + cut.parts / 8, cut.units);
      if (f32 now = time(); now < best) best = now, best_across = across, best_down = down;
    }
    across = best_across, down = best_down;
  }
};

}  // namespace fl::gemm
