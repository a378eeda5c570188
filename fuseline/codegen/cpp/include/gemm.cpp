// The GEMM driver, built once for each element type, FL_ELEMENT. See gemm.h for its contract.
//
// One operand is cut into *panels*, a few vectors wide, of which a block stays in L2. The other is read as
// *strands*, runs along k that are broadcast from where they lie while the next ones are prefetched.

#include "gemm_copy.h"
#include "gemm_plan.h"

namespace fl::gemm {
namespace {

FL_INLINE i64 size(Range range) { return range.end - range.begin; }
FL_INLINE Range block_at(i64 begin, i64 block, i64 end) { return {begin, lesser(begin + block, end)}; }

// One product's panels in the current step. The narrow one, if any, follows the full ones.
struct Panels {
  T *full, *narrow;
  Matrix unpacked;  // by (k, p), if the first tile is to pack the full ones as it reads them
};

// What one pass over the packed panels covers.
struct Step { Range across, down, depth; };

// One thread's work on one rectangle of one matrix of the batch.
struct Task {
  const Plan& plan;
  const i64* args;
  const Team& team;
  const i64 batch;
  const Range width, height;  // of the panels' side and of the strands'

  const Gemm<T>& gemm = plan.gemm;
  const bool deep = gemm.depth > plan.depth_block;  // sums must outlive a step
  const i64 width_block = even_block(size(width), plan.width_limit, PANEL);
  const i64 pitch = lesser(width_block, round_up(size(width), L)) | L;  // odd vectors spread over cache sets
  const i64 height_block =
      deep ? even_block(size(height), quotient(SUMS_SIZE, pitch * gemm.product_count), GROUP) : size(height);
  const i64 sums_per_product = (deep ? height_block : GROUP) * pitch;
  const i64 stage_pitch = plan.depth_block | L;
  T *const packed = (T*)team.scratch, *const sums = packed + PANELS_SIZE;
  T *const staged = sums + SUMS_SIZE, *const filled = staged + STAGE_SIZE;

  Step now = step_at(width.begin, height.begin, 0), next;
  Panels panels[GEMM_MAX_PRODUCTS];
  const MicroKernel* narrow;
  Lookahead lookaheads[GEMM_MAX_PRODUCTS];

  Step step_at(i64 p, i64 s, i64 k) const {
    return {block_at(p, width_block, width.end), block_at(s, height_block, height.end),
            block_at(k, plan.depth_block, gemm.depth)};
  }
  Step following() const {
    if (now.depth.end < gemm.depth) return step_at(now.across.begin, now.down.begin, now.depth.end);
    if (now.down.end < height.end) return step_at(now.across.begin, now.down.end, 0);
    return step_at(now.across.end, height.begin, 0);
  }

  // A block of an operand, indexed by (outer, k). A computed one lasts until the next is asked for.
  Matrix block_of(const Operand<T>& operand, Range outer, Range depth) const {
    if (operand.locate) {
      Matrix whole{operand.locate(args, batch), operand.outer_stride, operand.k_stride};
      return whole.from(outer.begin, depth.begin);
    }
    bool along_k = operand.k_stride == 1;
    i64 stride = along_k ? stage_pitch : STAGE_WIDTH;
    if (size(depth)) operand.fill(args, {batch, outer, depth}, filled, stride);
    return along_k ? Matrix{filled, stride, 1} : Matrix{filled, 1, stride};
  }

  // The same, contiguous along k and padded with zeros to a multiple of `unit`.
  Matrix rows_of(const Operand<T>& operand, Range outer, i64 unit) const {
    Matrix block = block_of(operand, outer, now.depth);
    if (block.column_stride == 1 && (size(now.depth) & (unit - 1)) == 0) return block;
    copy(block, size(outer), size(now.depth), staged, stage_pitch);
    return {staged, stage_pitch, 1};
  }

  Panels pack(const Operand<T>& operand, T*& free) const {
    i64 count = size(now.across) / PANEL, depth = size(now.depth), spacing = PANEL * plan.depth_block;
    Panels result{free, free + count * spacing, {}};
    if (operand.locate && operand.outer_stride == 1) {
      result.unpacked = block_of(operand, now.across, now.depth).transposed();
    } else {
      for (i64 i = 0; i < count; ++i) {
        Range range = block_at(now.across.begin + i * PANEL, PANEL, now.across.end);
        copy(block_of(operand, range, now.depth).transposed(), depth, PANEL, free + i * spacing, PANEL);
      }
    }
    free += count * spacing;
    if (narrow) {
      Range range{now.across.begin + count * PANEL, now.across.end};
      i64 stride = narrow->vectors * L;
      if (narrow->fold == 1) {
        copy(block_of(operand, range, now.depth).transposed(), depth, size(range), free, stride);
      } else {
        Matrix rows = rows_of(operand, range, L);
        transpose_block(narrow->fold, rows.at, rows.row_stride, size(range), depth, free, stride);
      }
      free += stride * (plan.depth_block >> __builtin_ctz(narrow->fold));
    }
    return result;
  }

  // How many prefetches one tile of strands makes, over all panels.
  f32 prefetches(i64 strands) const {
    f32 per_k = size(now.across) / PANEL * full_kernel(strands).prefetches_per_k;
    return (per_k + (narrow ? narrow->prefetches_per_k : 0)) * size(now.depth);
  }

  void start_step() {
    narrow = size(now.across) % PANEL ? &narrow_kernel(size(now.across) % PANEL) : nullptr;
    T* free = packed;
    for (int i = 0; i < gemm.product_count; ++i) {
      const Operand<T>& operand = *plan.panels.operands[i];
      panels[i] = plan.panels.first_use[i] < i ? panels[plan.panels.first_use[i]] : pack(operand, free);
      // A single tile reads each row once, in order, which the hardware prefetches better than we do.
      if (!plan.streamed || !size(next.across) || size(now.down) <= STRANDS) continue;
      i64 tiles = (size(now.down) - 1) / STRANDS;
      lookaheads[i].aim(block_of(operand, next.across, next.depth).transposed(), size(next.depth),
                        size(next.across),
                        tiles * prefetches(STRANDS) + prefetches(size(now.down) - tiles * STRANDS));
    }
  }

  // Aims at the tile of strands that begins at `strand`, or past the last one, at the next step's first.
  void prefetch_strands(Lookahead& lookahead, Matrix whole, i64 strand) const {
    const Step& step = strand < now.down.end ? now : next;
    Range tile = block_at(strand < now.down.end ? strand : next.down.begin, STRANDS, step.down.end);
    if (!size(step.across)) return;
    Matrix block = whole.from(tile.begin, step.depth.begin);
    lookahead.aim(block, size(tile), size(step.depth), prefetches(STRANDS));
  }

  // Adds this step's depth to one product's sums for a group of strands.
  void multiply(int product, Range group, T* tile_sums) {
    const Operand<T>& operand = *plan.strands.operands[product];
    const Panels& block = panels[product];
    Lookahead& lookahead = lookaheads[product];
    Matrix strands = rows_of(operand, group, narrow ? narrow->fold : 1), whole{};
    bool large = gemm.batches * plan.strands.extent * gemm.depth > 4096;
    if (large && !plan.streamed && operand.locate && operand.k_stride == 1) whole = block_of(operand, {}, {});
    bool worth_packing = size(now.down) > 3 * STRANDS;
    i64 count = size(now.across) / PANEL;
    for (i64 s = group.begin; s < group.end; s += STRANDS, tile_sums += STRANDS * pitch) {
      Tile tile{strands.from(s - group.begin, 0).at, strands.row_stride, lesser(STRANDS, group.end - s),
                size(now.depth), pitch, now.depth.begin > 0, block.full};
      if (whole.at) prefetch_strands(lookahead, whole, s + STRANDS);
      bool unpacked = block.unpacked.at && (s == now.down.begin || !worth_packing);
      auto run = full_kernel(tile.strand_count, unpacked && worth_packing).run;
      for (i64 p = 0; p < count * PANEL; p += PANEL, tile.keep += PANEL * plan.depth_block) {
        if (unpacked) run(tile, block.unpacked.at + p, block.unpacked.row_stride, tile_sums + p, lookahead);
        else run(tile, tile.keep, PANEL, tile_sums + p, lookahead);
      }
      if (narrow) narrow->run(tile, block.narrow, narrow->vectors * L, tile_sums + count * PANEL, lookahead);
    }
  }

  void finish(Range group, const T* group_sums) const {
    const T* tiles[GEMM_MAX_PRODUCTS];
    if (!plan.transposed) {
      for (int i = 0; i < gemm.product_count; ++i) tiles[i] = group_sums + i * sums_per_product;
      return gemm.epilogue(args, team, {batch, group, now.across}, tiles, pitch);
    }
    constexpr i64 ROWS = 32;
    for (i64 row = 0; row < size(now.across); row += ROWS) {
      Range rows = block_at(now.across.begin + row, ROWS, now.across.end);
      for (int i = 0; i < gemm.product_count; ++i) {
        T* tile = staged + i * ROWS * GROUP;
        const T* product_sums = group_sums + i * sums_per_product;
        transpose_block(1, product_sums + row, pitch, size(group), size(rows), tile, GROUP);
        tiles[i] = tile;
      }
      gemm.epilogue(args, team, {batch, rows, group}, tiles, GROUP);
    }
  }

  void run() {
    for (; size(now.across); now = next) {
      next = following();
      start_step();
      for (i64 s = now.down.begin; s < now.down.end; s += GROUP) {
        Range group = block_at(s, GROUP, now.down.end);
        T* group_sums = sums + (deep ? (s - now.down.begin) * pitch : 0);
        for (int i = 0; i < gemm.product_count; ++i)
          multiply(i, group, group_sums + i * sums_per_product);
        if (now.depth.end == gemm.depth) finish(group, group_sums);
      }
    }
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Gemm<T>& gemm, const i64* args, const Team& team) {
  if (gemm.batches <= 0 || gemm.rows <= 0 || gemm.columns <= 0) return;
  Side left(gemm, true), right(gemm, false);
  Plan by_rows(gemm, left, right, true), by_columns(gemm, right, left, false);
  const Plan& plan = by_rows.cost() < by_columns.cost() ? by_rows : by_columns;
  Grid grid = choose_grid(plan, team.count);
  i64 parts = grid.panel_parts * grid.strand_parts;
  Range tasks = part(gemm.batches * parts, 1, team.index, team.count);
  for (i64 task = tasks.begin; task < tasks.end; ++task) {
    i64 batch = quotient(task, parts), cell = task - batch * parts;
    i64 column = quotient(cell, grid.strand_parts);
    Range width = part(plan.panels.extent, PANEL, column, grid.panel_parts);
    Range height = part(plan.strands.extent, L, cell - column * grid.strand_parts, grid.strand_parts);
    if (size(width) > 0 && size(height) > 0) Task{plan, args, team, batch, width, height}.run();
  }
}

}  // namespace fl::gemm
