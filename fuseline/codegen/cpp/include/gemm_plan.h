// Decides how one GEMM runs: which operand becomes panels, the block sizes and the split between threads.
#pragma once
#include "gemm.h"
#include "gemm_tile.h"

extern "C" long sysconf(int name);

namespace fl::gemm {

constexpr i64 PANEL = VECTORS * L;  // the width of a full panel
constexpr i64 GROUP = 48;           // strands for each call of the epilogue: whole tiles and whole vectors
constexpr i64 MAX_PANELS = 64;      // in one block

// The parts of the scratch, in elements.
constexpr i64 MAX_DEPTH = 4096 / sizeof(T), STAGE_SIZE = GROUP * (MAX_DEPTH + L);
constexpr i64 PANELS_SIZE = (800 << 10) / sizeof(T);
constexpr i64 SUMS_SIZE = GEMM_SCRATCH_BYTES / sizeof(T) - PANELS_SIZE - 2 * STAGE_SIZE;

FL_INLINE constexpr i64 round_up(i64 a, i64 unit) { return ceil_div(a, unit) * unit; }

// The size of the fewest equal blocks, in multiples of `unit`, that cover `extent` within `limit`.
FL_INLINE i64 even_block(i64 extent, i64 limit, i64 unit) {
  if (extent <= limit) return round_up(greater(extent, 1), unit);
  return round_up(ceil_div(extent, ceil_div(extent, greater(limit / unit, 1) * unit)), unit);
}

// How many elements of panels stay in L2 while the strands and the sums pass through it.
inline i64 cached_elements() {
  static i64 known;
  i64 elements = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (elements) return elements;
  i64 bytes = 0;
#if defined(__linux__)
  constexpr int LEVEL2_CACHE_SIZE = 191;
  bytes = sysconf(LEVEL2_CACHE_SIZE);
#endif
  elements = (bytes > 0 ? lesser(greater(bytes, 256 << 10), 1280 << 10) : 512 << 10) / 2 / sizeof(T);
  __atomic_store_n(&known, elements, __ATOMIC_RELAXED);
  return elements;
}

// The left or the right operands of all products.
struct Side {
  const Operand<T>* operands[GEMM_MAX_PRODUCTS];
  int first_use[GEMM_MAX_PRODUCTS];  // the first product with the same operand
  i64 extent, distinct = 0;
  bool in_memory = true, along_k = true, along_outer = true;  // the last two: contiguous that way

  Side(const Gemm<T>& gemm, bool left) : extent(left ? gemm.rows : gemm.columns) {
    for (int i = 0; i < gemm.product_count; ++i) {
      const Operand<T>& operand = *(operands[i] = left ? gemm.products[i].left : gemm.products[i].right);
      for (first_use[i] = 0; operands[first_use[i]] != &operand;) ++first_use[i];
      distinct += first_use[i] == i;
      in_memory &= operand.locate != nullptr;
      along_k &= operand.k_stride == 1;
      along_outer &= operand.locate ? operand.outer_stride == 1 : operand.k_stride != 1;
    }
  }
};

// What fixes the order of summation. It must not depend on the team.
struct Plan {
  const Gemm<T>& gemm;
  const Side &panels, &strands;
  bool transposed;  // the panels are the result's rows
  bool streamed;    // the panels are used too few times to be worth packing
  i64 dots_begin;   // from here on, the panels' last partial vector is done by dot products
  i64 depth_block, width_limit;

  Plan(const Gemm<T>& gemm, const Side& panels, const Side& strands, bool transposed)
      : gemm(gemm), panels(panels), strands(strands), transposed(transposed) {
    streamed = panels.in_memory && panels.along_outer && strands.extent <= 96;
    i64 rest = panels.extent % L, cached = cached_elements();
    bool dots_win = rest * (gemm.depth + 6 * L + gemm.depth % L * L) < gemm.depth * (L - L / 4);
    dots_begin = panels.extent - (dots_win ? rest : 0);
    i64 depth_limit = streamed ? lesser(round_up(2 * strands.extent, 16), 128)
                               : cached / (lesser(round_up(panels.extent, L), 8 * L) * panels.distinct);
    depth_block = even_block(gemm.depth, lesser(depth_limit, MAX_DEPTH) / 16 * 16, 16);
    if (streamed) cached /= 2;  // the next block arrives meanwhile
    width_limit = lesser(cached / (depth_block * panels.distinct), SUMS_SIZE / GROUP / gemm.product_count - 2 * L);
    width_limit = lesser(width_limit, (MAX_PANELS - L) * PANEL) / L * L;
  }

  // Roughly the cycles for each k of `width` of the panels by `height` strands.
  f32 cost(i64 width, i64 height) const {
    f32 vectors = width == panels.extent && dots_begin < width ? f32(width) / L : ceil_div(width, L);
    f32 products = vectors * height * gemm.product_count;
    f32 per_panel_vector = streamed ? 4 : panels.along_outer ? 10 : 12;
    f32 per_strand_vector = strands.in_memory && strands.along_k ? 3 : 14;
    f32 passes = width <= width_limit ? 1 : ceil_div(width, width_limit);
    return products * (0.5f + (transposed ? 4.f : 0.f) / greater(gemm.depth, 1)) +
           vectors * panels.distinct * per_panel_vector +
           passes * height / L * strands.distinct * per_strand_vector;
  }
  f32 cost() const { return cost(panels.extent, strands.extent); }
};

// Part `index` of `count` of an extent, cut between vectors.
FL_INLINE Range part(i64 extent, i64 index, i64 count) {
  if (count == 1) return {0, extent};
  i64 vectors = ceil_div(extent, L);
  return {vectors * index / count * L, lesser(vectors * (index + 1) / count * L, extent)};
}

// Each matrix of the batch is cut into this many tasks.
struct Grid { i64 panel_parts, strand_parts; };

inline Grid choose_grid(const Plan& plan, i64 threads) {
  Grid best{1, 1};
  if (threads == 1) return best;
  f32 best_cost = __builtin_inff();
  auto largest = [](i64 extent, i64 parts) { return lesser(round_up(ceil_div(extent, parts), L), extent); };
  auto consider = [&](i64 panel_parts, i64 strand_parts) {
    f32 cost = ceil_div(plan.gemm.batches * panel_parts * strand_parts, threads) *
               plan.cost(largest(plan.panels.extent, panel_parts), largest(plan.strands.extent, strand_parts));
    if (cost < best_cost) best_cost = cost, best = {panel_parts, strand_parts};
  };
  auto consider_factors = [&](u32 parts) {
    for (u32 factor = 1; factor * factor <= parts; ++factor)
      if (parts % factor == 0) consider(factor, parts / factor), consider(parts / factor, factor);
  };
  if (plan.gemm.batches > 1) consider_factors(greater(threads / plan.gemm.batches, 1));
  consider_factors(threads);
  return best;
}

}  // namespace fl::gemm
