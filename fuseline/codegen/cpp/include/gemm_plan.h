// Decides how one GEMM runs: which operand becomes panels, the block sizes and the split between threads.
#pragma once
#include "gemm.h"
#include "gemm_tile.h"

extern "C" long sysconf(int name) noexcept;

namespace fl::gemm {

constexpr i64 GROUP = 48;  // strands for each call of the epilogue: whole tiles and whole vectors

// The parts of the scratch, in elements. A stage holds a group of strands or one panel.
constexpr i64 MAX_DEPTH = 4096 / sizeof(T), STAGE_WIDTH = greater(GROUP, PANEL);
constexpr i64 STAGE_SIZE = STAGE_WIDTH * (MAX_DEPTH + L), PANELS_SIZE = (1 << 20) / sizeof(T);
constexpr i64 SUMS_SIZE = GEMM_SCRATCH_BYTES / sizeof(T) - PANELS_SIZE - 2 * STAGE_SIZE;

// Older x86 divides 64 bits three times slower than 32, which tiny products would notice.
FL_INLINE i64 quotient(u64 a, u64 b) { return (a | b) >> 32 ? a / b : u32(a) / u32(b); }
FL_INLINE i64 quotient_up(i64 a, i64 b) { return quotient(a + b - 1, b); }
FL_INLINE i64 round_up(i64 a, i64 unit) { return ceil_div(a, unit) * unit; }

// The size of the fewest equal blocks, in multiples of `unit`, that cover `extent` within `limit`.
FL_INLINE i64 even_block(i64 extent, i64 limit, i64 unit) {
  limit = greater(limit / unit, 1) * unit;
  if (extent > limit) extent = quotient_up(extent, quotient_up(extent, limit));
  return round_up(greater(extent, 1), unit);
}

// Half of L2: the panels stay in it while strands and sums pass through the rest.
inline i64 cached_elements() {
  static i64 known;
  if (i64 elements = __atomic_load_n(&known, __ATOMIC_RELAXED)) return elements;
  constexpr int GLIBC_LEVEL2_CACHE_SIZE = 191;
  i64 reported = sysconf(GLIBC_LEVEL2_CACHE_SIZE);
  i64 bytes = reported > 0 ? lesser(greater(reported, 256 << 10), 1280 << 10) : 512 << 10;
  __atomic_store_n(&known, bytes / 2 / sizeof(T), __ATOMIC_RELAXED);
  return bytes / 2 / sizeof(T);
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

// Everything that fixes the order of summation. It must not depend on the team.
struct Plan {
  const Gemm<T>& gemm;
  const Side &panels, &strands;
  bool transposed;  // the panels are the result's rows
  bool streamed;    // each panel is used so briefly that panels are prefetched, not strands
  i64 depth_block, width_limit;

  Plan(const Gemm<T>& gemm, const Side& panels, const Side& strands, bool transposed)
      : gemm(gemm), panels(panels), strands(strands), transposed(transposed) {
    i64 cached = quotient(cached_elements(), panels.distinct), depth_limit;
    streamed = panels.in_memory && panels.along_outer && strands.extent <= 256 &&
               panels.extent * gemm.depth > cached / 4;
    if (streamed) {  // small, shallow blocks: long rows for memory, and room for the next block
      cached /= strands.extent <= 32 ? 4 : 8;
      depth_limit = lesser(round_up(strands.extent, 16), 64);
    } else {  // strands that have to be copied are spread over more panels
      i64 wanted_width = strands.in_memory && strands.along_k ? 128 : 512;
      depth_limit = lesser(quotient(cached, lesser(round_up(panels.extent, L), wanted_width)), MAX_DEPTH);
    }
    depth_block = even_block(gemm.depth, depth_limit, 16);
    i64 fitting = quotient(cached, depth_block);
    if (fitting < 2 * PANEL) fitting += PANEL / 2;  // a second panel is worth some crowding
    width_limit = lesser(fitting, quotient(SUMS_SIZE / GROUP, gemm.product_count) - L);
    width_limit = greater(width_limit / PANEL, 1) * PANEL;
  }

  // Roughly the cycles, for each k, of `width` of the panels by `height` strands.
  f32 cost(i64 width, i64 height) const {
    f32 vectors = width / PANEL * VECTORS, shuffles = transposed ? 4 * ceil_div(width, L) : 0;
    if (width % PANEL) {
      const MicroKernel& narrow = narrow_kernel(width % PANEL);
      vectors += f32(narrow.vectors) / narrow.fold, shuffles += narrow.fold > 1 ? 3 * VECTORS : 0;
    }
    f32 tile_ends = 6 * vectors / depth_block;  // sums go through memory after each block of depth
    f32 per_strand = vectors / 2 + tile_ends + shuffles / greater(gemm.depth, 1);
    f32 arithmetic = per_strand * round_up(height, 2) * gemm.product_count;
    f32 packing = vectors * panels.distinct * ((panels.along_outer ? 6 : 24) + (panels.in_memory ? 0 : 8));
    f32 passes = width > width_limit ? quotient_up(width, width_limit) : 1;
    f32 strand_reads = passes * height * strands.distinct;
    f32 staging = strand_reads / L * ((strands.along_k ? 1 : 24) + (strands.in_memory ? 0 : 8));
    f32 memory = strands.extent * gemm.depth > cached_elements() / 2 ? strand_reads * sizeof(T) / 2 : 0;
    return arithmetic + packing + staging + (memory > arithmetic ? (memory - arithmetic) / 4 : 0);
  }
  f32 cost() const { return cost(panels.extent, strands.extent); }
};

// Part `index` of `count` of an extent, cut at multiples of `unit`.
FL_INLINE Range part(i64 extent, i64 unit, i64 index, i64 count) {
  if (count == 1) return {0, extent};
  i64 units = ceil_div(extent, unit);
  return {quotient(units * index, count) * unit, lesser(quotient(units * (index + 1), count) * unit, extent)};
}

// How each matrix of the batch is cut into tasks. Panels are never cut, so the narrow one keeps its kernel.
struct Grid { i64 panel_parts, strand_parts; };

inline Grid choose_grid(const Plan& plan, i64 threads) {
  Grid best{1, 1};
  if (threads == 1) return best;
  f32 best_cost = __builtin_inff();
  auto consider = [&](i64 panel_parts, i64 strand_parts) {
    i64 width = lesser(round_up(quotient_up(plan.panels.extent, panel_parts), PANEL), plan.panels.extent);
    i64 height = lesser(round_up(quotient_up(plan.strands.extent, strand_parts), L), plan.strands.extent);
    i64 tasks_each = quotient_up(plan.gemm.batches * panel_parts * strand_parts, threads);
    f32 cost = tasks_each * plan.cost(width, height);
    if (cost < best_cost) best_cost = cost, best = {panel_parts, strand_parts};
  };
  auto consider_factors = [&](u32 parts) {
    for (u32 factor = 1; factor * factor <= parts; ++factor)
      if (parts % factor == 0) consider(factor, parts / factor), consider(parts / factor, factor);
  };
  if (plan.gemm.batches > 1) consider_factors(greater(quotient(threads, plan.gemm.batches), 1));
  consider_factors(threads);
  return best;
}

}  // namespace fl::gemm
