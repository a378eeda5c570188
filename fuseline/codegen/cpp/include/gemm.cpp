// The GEMM driver, built once for each element type (-DFL_ELEMENT=f32). See gemm.h for its contract.
//
// One operand is cut into *panels*, a few vectors wide, of which a block stays in L2. The other is read as
// *strands*, runs along k that are broadcast from where they lie while the next ones are prefetched.
#include "gemm_copy.h"
#include "gemm_plan.h"

namespace fl::gemm {
namespace {

FL_INLINE i64 size(Range range) { return range.end - range.begin; }
FL_INLINE Range block_at(i64 begin, i64 block, i64 end) { return {begin, lesser(begin + block, end)}; }

struct Panel {
  const T* at;
  i64 stride, offset;  // the offset is within the block
  const MicroKernels* kernels;
};

// One thread's work on one rectangle of one matrix of the batch.
class Task {
  const Plan& plan;
  const Gemm<T>& gemm = plan.gemm;
  const i64* args;
  const Team& team;
  i64 batch;
  T* const packed = (T*)team.scratch;
  T* const sums = packed + PANELS_SIZE;
  T* const staged = sums + SUMS_SIZE;
  T* const filled = staged + STAGE_SIZE;
  i64 pitch, sums_per_product;
  Panel panels[GEMM_MAX_PRODUCTS][MAX_PANELS];
  i64 panel_count, steps_per_tile;
  Lookahead lookahead{};

  // A block of an operand, indexed by (outer, k). A computed one lasts until the next is asked for.
  Matrix block_of(const Operand<T>& operand, Range outer, Range depth) const {
    if (operand.locate) {
      Matrix whole{operand.locate(args, batch), operand.outer_stride, operand.k_stride};
      return whole.from(outer.begin, depth.begin);
    }
    bool along_k = operand.k_stride == 1;
    i64 stride = along_k ? plan.depth_block + L : GROUP;
    if (size(depth)) operand.fill(args, {batch, outer, depth}, filled, stride);
    return along_k ? Matrix{filled, stride, 1} : Matrix{filled, 1, stride};
  }

  void prepare_panels(Range across, Range depth) {
    T* free = packed;
    for (int product = 0; product < gemm.product_count; ++product) {
      if (plan.panels.first_use[product] != product) continue;
      panel_count = steps_per_tile = 0;
      for (i64 at = across.begin; at < across.end;) {
        bool dots = at >= plan.dots_begin;
        i64 remaining = dots ? across.end - at : ceil_div(lesser(across.end, plan.dots_begin) - at, L);
        i64 width = remaining == 4 ? 2 : lesser(remaining, VECTORS);  // a panel of one is slow
        Range range = block_at(at, dots ? width : width * L, across.end);
        Matrix source = dots && at > plan.dots_begin && !plan.panels.operands[product]->locate
                            ? last_source.from(at - plan.dots_begin, 0)
                            : block_of(*plan.panels.operands[product], dots ? Range{at, across.end} : range, depth);
        if (at == plan.dots_begin) last_source = source;
        Panel& panel = panels[product][panel_count++];
        panel = {free, dots ? plan.depth_block : width * L, at - across.begin,
                 micro_kernels(dots, width, Count<VECTORS>{})};
        if (dots) copy(source, width, size(depth), free, panel.stride);
        else if (plan.streamed && size(range) % L == 0) panel.at = source.at, panel.stride = source.column_stride;
        else copy(source.transposed(), size(depth), size(range), free, panel.stride);
        free += (dots ? width : width * L) * plan.depth_block;
        steps_per_tile += dots ? size(depth) / L : size(depth) / UNROLL;
        at = range.end;
      }
    }
  }
  Matrix last_source;

  // Adds one block of depth to the sums of a group of strands. `next` is the first tile after `height`.
  void multiply(int product, Range group, Range depth, i64 height_end, const Block& next, T* group_sums) {
    const Operand<T>& operand = *plan.strands.operands[product];
    Matrix strands = block_of(operand, group, depth);
    bool in_place = operand.locate && operand.k_stride == 1;
    if (strands.column_stride != 1) {
      copy(strands, size(group), size(depth), staged, plan.depth_block + L);
      strands = {staged, plan.depth_block + L, 1};
    }
    const Panel* first_panel = panels[plan.panels.first_use[product]];
    for (i64 s = 0; s < size(group); s += STRANDS) {
      Tile tile{strands.from(s, 0).at, strands.row_stride, lesser(STRANDS, size(group) - s),
                size(depth),           pitch,              depth.begin > 0};
      if (in_place && !plan.streamed) {
        i64 later = height_end - group.begin - s - STRANDS;
        if (later > 0)
          lookahead.aim(strands.from(s + STRANDS, 0).at, lesser(later, STRANDS), size(depth), strands.row_stride,
                        steps_per_tile);
        else
          lookahead.aim(strands.from(next.outer.begin - group.begin, next.inner.begin - depth.begin).at,
                        size(next.outer), size(next.inner), strands.row_stride, steps_per_tile);
      }
      for (const Panel* panel = first_panel; panel < first_panel + panel_count; ++panel)
        panel->kernels->by_height[(tile.strand_count - 1) / 2](tile, panel->at, panel->stride,
                                                               group_sums + s * pitch + panel->offset, lookahead);
    }
  }

  void finish(Range across, Range group, const T* group_sums) {
    const T* tiles[GEMM_MAX_PRODUCTS];
    if (!plan.transposed) {
      for (int i = 0; i < gemm.product_count; ++i) tiles[i] = group_sums + i * sums_per_product;
      return gemm.epilogue(args, team, {batch, group, across}, tiles, pitch);
    }
    constexpr i64 ROWS = 32;
    for (i64 row = across.begin; row < across.end; row += ROWS) {
      Range rows = block_at(row, ROWS, across.end);
      for (int i = 0; i < gemm.product_count; ++i) {
        T* tile = staged + i * ROWS * GROUP;
        copy({group_sums + i * sums_per_product + row - across.begin, 1, pitch}, size(rows), size(group), tile, GROUP);
        tiles[i] = tile;
      }
      gemm.epilogue(args, team, {batch, rows, group}, tiles, GROUP);
    }
  }

 public:
  Task(const Plan& plan, const i64* args, const Team& team, i64 batch)
      : plan(plan), args(args), team(team), batch(batch) {}

  void run(Range width, Range height) {
    bool one_depth = gemm.depth <= plan.depth_block;
    i64 width_block = even_block(size(width), plan.width_limit, L);
    pitch = (width_block / L | 1) * L;  // an odd number of vectors spreads over the cache's sets
    i64 height_block = one_depth ? size(height) : even_block(size(height), SUMS_SIZE / (pitch * gemm.product_count) / GROUP * GROUP, GROUP);
    sums_per_product = (one_depth ? GROUP : height_block) * pitch;
    for (i64 p = width.begin; p < width.end; p += width_block)
      for (i64 s = height.begin; s < height.end; s += height_block)
        for (i64 k = 0; k < greater(gemm.depth, 1); k += plan.depth_block) {
          Range across = block_at(p, width_block, width.end), down = block_at(s, height_block, height.end);
          Range depth = block_at(k, plan.depth_block, gemm.depth);
          bool last = depth.end == gemm.depth;
          Range next_depth = block_at(last ? 0 : depth.end, plan.depth_block, gemm.depth);
          Range next_across = last && down.end == height.end ? block_at(across.end, width_block, width.end) : across;
          i64 next_strand = !last ? s : down.end < height.end ? down.end : size(next_across) ? height.begin : height.end;
          Block next{batch, block_at(next_strand, STRANDS, height.end), next_depth};
          prepare_panels(across, depth);
          if (plan.streamed) {
            Matrix ahead = block_of(*plan.panels.operands[0], next_across, next_depth);
            lookahead.aim(ahead.at, size(next_across) ? size(next_depth) : 0, size(next_across), ahead.column_stride,
                          steps_per_tile * ceil_div(size(down), STRANDS));
          }
          for (i64 g = down.begin; g < down.end; g += GROUP) {
            Range group = block_at(g, GROUP, down.end);
            T* group_sums = sums + (one_depth ? 0 : (g - down.begin) * pitch);
            for (int product = 0; product < gemm.product_count; ++product)
              multiply(product, group, depth, down.end, next, group_sums + product * sums_per_product);
            if (last) finish(across, group, group_sums);
          }
        }
  }
};

}  // namespace

FL_EXPORT void fuseline_gemm(const Gemm<T>& gemm, const i64* args, const Team& team) {
  if (gemm.batches <= 0 || gemm.rows <= 0 || gemm.columns <= 0) return;
  Side left(gemm, true), right(gemm, false);
  Plan by_rows(gemm, left, right, true), by_columns(gemm, right, left, false);
  const Plan& plan = by_rows.cost() < by_columns.cost() ? by_rows : by_columns;
  Grid grid = choose_grid(plan, team.count);
  i64 parts = grid.panel_parts * grid.strand_parts;
  Range tasks = share(team, gemm.batches * parts);
  for (i64 task = tasks.begin; task < tasks.end; ++task) {
    Range width = part(plan.panels.extent, task % parts / grid.strand_parts, grid.panel_parts);
    Range height = part(plan.strands.extent, task % grid.strand_parts, grid.strand_parts);
    if (size(width) > 0 && size(height) > 0) Task(plan, args, team, task / parts).run(width, height);
  }
}

}  // namespace fl::gemm
