// The GEMM driver, built once for each floating-point type, FL_ELEMENT. See gemm/gemm.h for its contract.
//
// One operand is cut into *panels*, a few vectors wide. The other is the *broadcast* operand: the elements
// of its rows are broadcast from where they lie. A task goes through the depth in steps, each of which
// prefetches for the next.

#include "gemm/copy.h"
#include "gemm/plan.h"
#include "gemm/resident.h"
#include "gemm/tiny.h"

namespace fl::gemm {
namespace {

// One block of depth of one product of a task.
struct Step {
  i64 batch;  // negative past the last task
  Range across, down, depth;
  int product;
  bool has_panels;  // held from an earlier task of this thread
};

// One thread's work on the GEMM.
struct Worker {
  const Plan& plan;
  const i64* args;
  const Team& team;

  const Gemm<T>& gemm = plan.gemm;
  const i64 pitch = plan.across.longest() | L;  // of the sums; odd vectors spread over cache sets
  const i64 sums_per_product = (plan.down.longest() + TALLEST) * pitch;
  const i64 stage_pitch = (round_up(plan.depth_block, L) + L) | L;
  const i64 group_rows = plan.group();
  T *const sums = (T*)team.scratch, *const packed = sums + SUMS_SIZE;
  T *const staged = packed + PANELS_SIZE, *const spare = staged + STAGE_SIZE;

  TaskQueue queue{team, plan.tasks()};
  Step now{-1}, next;
  u64 held = 0;  // a bit for each part of the panels that this thread has had, in this matrix of the batch
  Matrix broadcast;
  Prefetcher prefetcher;

  Worker(const Plan& plan, const i64* args, const Team& team) : plan(plan), args(args), team(team) {}

  Step next_task() {
    const i64 task = queue.take();
    if (task < 0) return {-1};
    const i64 row = quotient(task, plan.across.parts), batch = quotient(row, plan.down.parts);
    Step step{batch, plan.across[task - row * plan.across.parts], plan.down[row - batch * plan.down.parts],
              block_at(0, plan.depth_block, gemm.depth)};
    if (plan.holds_panels) {
      u64 bit = u64(1) << quotient(step.across.begin, plan.panel_width);
      if (batch != now.batch) held = 0;
      step.has_panels = held & bit, held |= bit;
    }
    return step;
  }

  bool ends_task() const { return now.product + 1 == gemm.product_count && now.depth.end == gemm.depth; }

  Step following() {
    if (ends_task()) return next_task();
    Step step = now;
    if (++step.product == gemm.product_count)
      step.product = 0, step.depth = block_at(now.depth.end, plan.depth_block, gemm.depth);
    return step;
  }

  bool needs_rows(const Step& step) const {
    return step.product == 0 || plan.broadcast.slot[step.product] != plan.broadcast.slot[step.product - 1];
  }

  bool needs_panels(const Step& step) const {
    return !plan.holds_panels || (!step.has_panels && plan.panels.first_use[step.product] == step.product);
  }

  Region panels_of(const Step& step) const {
    const Place& place = plan.panels.operands[step.product]->place;
    if (!plan.panels.packed) return region_of(place, args, {step.batch, step.across, step.depth});
    i64 row_bytes = place.inner_stride * place.element_bytes;
    return {packed_panel(step, step.across.begin), quotient_up(size(step.across), place.inner_stride),
            size(step.depth) * row_bytes, place.outer_stride * row_bytes};
  }

  void look_ahead() {
    prefetcher.clear();
    auto add_rows = [&](const Step& step, Range down) {
      const Place& place = plan.broadcast.operands[step.product]->place;
      if (plan.prefetches_rows && needs_rows(step))
        prefetcher.add(region_of(place, args, {step.batch, down, step.depth}));
    };
    // Long broadcast rows are too many to fetch a whole step ahead.
    const i64 lead = plan.lead();
    if (plan.long_rows) add_rows(now, {now.down.begin + lead, now.down.end});
    if (next.batch >= 0) {
      if (needs_panels(next)) prefetcher.add(panels_of(next));
      add_rows(next, plan.long_rows ? block_at(next.down.begin, lead, next.down.end) : next.down);
    }
    if (now.product || !plan.prefetches_result) return;
    const Range rows = plan.transposed ? now.across : now.down;
    auto row_at = [&](i64 k) { return rows.begin + quotient(size(rows) * k, plan.depth); };
    const Range share{row_at(now.depth.begin), row_at(now.depth.end)};
    const Block result{now.batch, share, plan.transposed ? now.down : now.across};
    for (const Place& place : gemm.touched) prefetcher.add(region_of(place, args, result));
  }

  // This step's depth of an operand by (outer, k), if it can be read where it lies.
  Matrix in_place(const Operand<T>& operand, Range outer) const {
    const Place& place = operand.place;
    if (operand.access != Access::STRIDED) return {};
    auto* origin = (const T*)place.locate(args, now.batch, outer);
    if (!origin) return {};
    return Matrix{origin, place.outer_stride, place.inner_stride}.from(outer.begin, now.depth.begin);
  }

  void fill(const Operand<T>& operand, Range outer, T* to, i64 stride) const {
    const Range k = now.depth;
    const Block block = operand.fills_along_k ? Block{now.batch, outer, k} : Block{now.batch, k, outer};
    if (size(k)) operand.fill(args, team, block, to, stride);
  }

  // This step's depth of an operand by (outer, k), computed into `room` if need be.
  Matrix block_of(const Operand<T>& operand, Range outer, T* room) const {
    if (Matrix block = in_place(operand, outer); block.at) return block;
    i64 stride = operand.fills_along_k ? stage_pitch : round_up(size(outer), L) | L;
    fill(operand, outer, room, stride);
    return operand.fills_along_k ? Matrix{room, stride, 1} : Matrix{room, 1, stride};
  }

  // As `block_of`, but contiguous along k and padded with zeros to a multiple of `fold`.
  Matrix rows_of(const Operand<T>& operand, Range outer, i64 fold, T* room) const {
    bool is_whole = (size(now.depth) & (fold - 1)) == 0;
    Matrix block = block_of(operand, outer, is_whole && operand.fills_along_k ? room : spare);
    if (block.column_stride == 1 && block.row_stride >= 0 && is_whole) return block;
    copy(block, size(outer), size(now.depth), room, stage_pitch);
    return {room, stage_pitch, 1};
  }

  const char* packed_panel(const Step& step, i64 first) const {
    const Place& place = plan.panels.operands[step.product]->place;
    i64 inside = place.inner_stride > plan.across.unit ? first % place.inner_stride : 0;
    i64 at = (first - inside) * place.outer_stride + step.depth.begin * place.inner_stride + inside;
    return (const char*)place.locate(args, step.batch, step.across) + at * place.element_bytes;
  }

  // Points the tile at a panel. Gives the micro-kernel that must be the first to read it, if there is one.
  const MicroKernel* prepare(Range panel, const Family& family, bool is_packed, TileJob& tile) const {
    const Operand<T>& operand = *plan.panels.operands[now.product];
    const i64 width = family.vectors * L;
    tile.keep = packed;
    if (plan.panels.packed) {
      tile.panel = packed_panel(now, panel.begin), tile.panel_stride = operand.place.inner_stride;
      if (operand.access == Access::PANELS) return nullptr;
      return &family.widening[operand.access == Access::F16_PANELS].for_rows(size(now.down));
    }
    if (plan.holds_panels) {
      i64 before = plan.panels.slot[now.product] * plan.vectors * L + panel.begin;
      tile.keep += before * round_up(plan.depth, L) + (now.depth.begin >> __builtin_ctz(family.fold)) * width;
    } else if (plan.long_rows) {
      tile.keep += (panel.begin - now.across.begin) * round_up(plan.depth_block, L);
    }
    tile.panel = tile.keep, tile.panel_stride = width;
    if (is_packed) return nullptr;

    const i64 depth = size(now.depth);
    if (family.fold > 1) {
      Matrix rows = rows_of(operand, panel, L, spare + STAGE_SIZE / 2);
      transpose_folded(family.fold, rows.at, rows.row_stride, size(panel), depth, tile.keep, width);
    } else if (operand.access == Access::COMPUTED && !operand.fills_along_k && size(panel) == width) {
      fill(operand, panel, tile.keep, width);
    } else if (Matrix block = block_of(operand, panel, spare);
               block.row_stride == 1 && size(panel) == width && family.keeping.run) {
      tile.panel = block.at, tile.panel_stride = block.column_stride;
      if (plan.holds_panels || size(now.down) > family.tall.height) return &family.keeping;
    } else {
      copy(block.transposed(), depth, size(panel), tile.keep, width);
    }
    return nullptr;
  }

  // Half-precision panels are widened whole, padding and all.
  const Family& family_of(i64 width) const {
    if (plan.has_low_tiles) return family_for<true>(width, plan.may_fold);
    bool is_half = plan.panels.operands[0]->access > Access::PANELS;
    return family_for(is_half ? plan.panel_width : width, plan.may_fold);
  }

  // Spreads the prefetches over this step. Says whether that takes the prefetch-heavy micro-kernel.
  bool start_prefetcher(const Family& family, i64 panel_count) {
    const i64 tall_tiles = quotient(size(now.down) + 1, family.tall.height);
    const i64 rest = size(now.down) - tall_tiles * family.tall.height;
    const f32 for_rest = rest > 0 ? family.for_rows(rest, false).prefetches_per_k : 0;
    auto prefetches = [&](const MicroKernel& tall) {
      return (tall_tiles * tall.prefetches_per_k + for_rest) * panel_count * size(now.depth);
    };
    // The hardware fills the gaps only in long rows.
    const i64 longest_pace = plan.panels.packed ? LONGEST_PACKED_PACE : 56;
    const bool is_heavy = prefetcher.bytes > longest_pace * prefetches(family.tall);
    prefetcher.start(prefetcher.pace_for(prefetches(is_heavy ? family.prefetch_heavy : family.tall)));
    return is_heavy;
  }

  void multiply() {
    const i64 panel_count = quotient_up(size(now.across), plan.panel_width);
    const Family& last = family_of(size(now.across) - (panel_count - 1) * plan.panel_width);
    const Family& full = panel_count > 1 ? family_of(plan.panel_width) : last;

    const bool is_heavy = start_prefetcher(full, panel_count);

    TileJob tile;
    tile.depth = size(now.depth), tile.pitch = pitch, tile.accumulate = now.depth.begin > 0;
    bool is_packed = !needs_panels(now);
    for (i64 s = now.down.begin; s < now.down.end; s += group_rows, is_packed = true) {
      const Range group = block_at(s, group_rows, now.down.end);
      if (plan.long_rows || needs_rows(now))
        broadcast = rows_of(*plan.broadcast.operands[now.product], group, last.fold, staged);
      T* group_sums = sums + now.product * sums_per_product + (s - now.down.begin) * pitch;
      for (i64 p = now.across.begin; p < now.across.end; p += plan.panel_width) {
        const Range panel = block_at(p, plan.panel_width, now.across.end);
        const Family& family = panel.end == now.across.end ? last : full;
        const MicroKernel* first = prepare(panel, family, is_packed, tile);
        tile.rows = broadcast.at, tile.row_stride = broadcast.row_stride, tile.row_count = size(group);
        tile.sums = group_sums + (p - now.across.begin);
        if (first) {
          first->run(tile, prefetcher);
          tile.panel = tile.keep, tile.panel_stride = family.vectors * L;
        }
        while (tile.row_count > 0) family.for_rows(tile.row_count, is_heavy).run(tile, prefetcher);
      }
    }
  }

  void multiply_streaming() const {
    const Matrix rows = block_of(*plan.broadcast.operands[now.product], now.down, staged);
    const Matrix wide = in_place(*plan.panels.operands[now.product], now.across).transposed();
    stream(size(now.down), rows, wide, size(now.depth), size(now.across), sums + now.product * sums_per_product,
           pitch, now.depth.begin > 0);
  }

  void finish() const {
    if (!plan.transposed)
      return gemm.epilogue(args, team, {now.batch, now.down, now.across}, sums, pitch, sums_per_product);
    constexpr i64 ROWS = 32;
    const i64 columns = round_up(size(now.down), L) | L;
    for (i64 row = 0; row < size(now.across); row += ROWS) {
      Range rows = block_at(now.across.begin + row, ROWS, now.across.end);
      for (int i = 0; i < gemm.product_count; ++i)
        transpose_block<Ragged::ROWS>(sums + i * sums_per_product + row, pitch, size(now.down), size(rows),
                                      spare + i * ROWS * columns, columns);
      gemm.epilogue(args, team, {now.batch, rows, now.down}, spare, columns, ROWS * columns);
    }
  }

  void run() {
    for (now = next_task(); now.batch >= 0; now = next) {
      next = following();
      if (plan.streams) multiply_streaming();
      else look_ahead(), multiply();
      if (ends_task()) finish();
    }
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Gemm<T>& gemm, const i64* args, const Team& team) {
  if (gemm.batches <= 0 || gemm.rows <= 0 || gemm.columns <= 0) return;
  if (is_tiny(gemm)) return multiply_tiny(gemm, args, team);
  if (is_resident(gemm)) return multiply_resident(gemm, args, team);
  Side left(gemm, true), right(gemm, false);
  Plan by_rows{gemm, left, right, true}, by_columns{gemm, right, left, false};
  auto cost = [](const Plan& plan) { return plan.cost().total(plan); };
  bool transposed = left.packed || (!right.packed && cost(by_rows) < cost(by_columns));
  Plan& plan = transposed ? by_rows : by_columns;
  plan.share_among(team.count);
  Worker(plan, args, team).run();
}

}  // namespace fl::gemm
