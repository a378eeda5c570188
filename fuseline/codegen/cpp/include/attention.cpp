// The attention driver, built once for each element type, FL_ELEMENT. See attention.h for its contract.
//
// Rows are cut into *panels*: a few vectors of them, or a single one. A thread takes a *group* of panels with
// the same keys through those keys block by block, so that each block is computed once for all of them.
// The shape alone decides what a panel computes; the thread count only decides who computes it.

#include "attention.h"

#include "attention_tile.h"

namespace fl::attention {
namespace {

// The scratch that these take is reckoned in codegen/cpp/attention.py.
constexpr i64 KEYS = 64, GROUP_ROWS = 192, MOST_PANELS = 16;
constexpr i64 LINE = 64 / sizeof(T);
static_assert(KEYS * PANEL + L <= DOT_SPACING);

FL_INLINE i64 size(Range range) { return range.end - range.begin; }
FL_INLINE i64 round_up(i64 count, i64 unit) { return (count + unit - 1) & -unit; }

FL_INLINE void clear(T* from, T* to) {
  for (; from < to; from += L) write(from, V{});
}

struct Panel {
  i64 batch;
  Range rows;
  i64 visible_end;  // of the keys in the current block
  bool has_sums;
  T peaks[PANEL], totals[PANEL];
};

// An operand's room in scratch: for a block of keys, and for each panel of the group.
struct Room {
  i64 width, pitch, panel_size;
  T *block, *panels;
};

class Worker {
 public:
  Worker(const Problem<T>& problem, const i64* args, const Team& team) : p(problem), args(args), team(team) {
    for (int d = 0; d < p.dot_count; ++d) dots[d] = room(p.dots[d].depth, L);
    values = room(p.columns, is_single ? ROW_VECTORS * L : greater(L, HEIGHT));
  }

  void run() {
    const i64 vectors = ceil_div(p.rows, L), count = is_single ? p.rows : ceil_div(vectors, VECTORS);
    const Range tasks = share(team, p.batches * count);
    i64 batch = tasks.begin / count, turn = tasks.begin % count;
    for (i64 task = tasks.begin; task < tasks.end;) {
      const i64 end = lesser(tasks.end, (batch / p.sharing + 1) * p.sharing * count);
      const i64 members = ceil_div(end - task, ceil_div(end - task, capacity));
      for (i64 m = 0; m < members; ++m, ++task) {
        // Early and late rows alternate, so that a causal mask leaves each thread as much to do.
        const i64 at = turn % 2 ? count - 1 - turn / 2 : turn / 2;
        group[m].batch = batch;
        group[m].rows = is_single ? Range{at, at + 1}
                                  : Range{at * vectors / count * L,
                                          lesser((at + 1) * vectors / count * L, p.rows)};
        if (++turn == count) turn = 0, ++batch;
      }
      run_group(members);
    }
  }

 private:
  const Problem<T>& p;
  const i64* const args;
  const Team& team;
  const bool is_single = p.by_single_rows;
  const i64 capacity = is_single ? MOST_PANELS : lesser(GROUP_ROWS / PANEL, MOST_PANELS);
  T* const tile = (T*)team.scratch;
  T* free = tile + p.dot_count * DOT_SPACING;
  Room dots[MOST_DOTS], values;
  Panel group[MOST_PANELS];

  Room room(i64 width, i64 unit) {
    const i64 padded = round_up(width, unit), pitch = round_up(padded, LINE) | LINE;  // spreads over cache sets
    const Room result{width, pitch, is_single ? pitch : padded * PANEL, free, free + KEYS * pitch};
    free = result.panels + round_up(capacity * result.panel_size, LINE);
    return result;
  }

  // Computes rows of an operand, and zeros around them as far as the arithmetic reads.
  void fill(Visitor<T> visitor, const Room& room, i64 batch, Range outer, i64 unit, T* to) const {
    const i64 padded = is_single ? room.pitch : round_up(room.width, greater(L, HEIGHT));
    for (i64 at = 0; room.width % (is_single ? ROW_VECTORS * L : greater(L, HEIGHT)) && at < size(outer); ++at)
      clear(to + at * room.pitch + (room.width & -L), to + at * room.pitch + padded);
    clear(to + size(outer) * room.pitch, to + round_up(size(outer), unit) * room.pitch);
    visitor(args, team, {batch, outer, {0, room.width}}, to, room.pitch);
  }

  void start(i64 member) {
    Panel& panel = group[member];
    panel.has_sums = false;
    for (int at = 0; at < PANEL; at += L)
      write(panel.peaks + at, splat<L>(p.weights == EXP ? T(0) : -INFINITE)), write(panel.totals + at, V{});
    for (int d = 0; d < p.dot_count; ++d) {
      const Room& room = dots[d];
      T* rows = room.panels + member * room.panel_size;
      fill(p.dots[d].rows, room, panel.batch, panel.rows, is_single ? 1 : L, is_single ? rows : room.block);
      if (!is_single) transpose_blocks(room.block, room.pitch, size(panel.rows), room.width, rows, PANEL);
    }
  }

  // Where the keys end that can still have weight for the panel.
  i64 visible_end(const Panel& panel, Range keys) const {
    if (!p.ceiling) return keys.end;
    const i64 count = size(keys), last = panel.rows.end - 1;
    p.ceiling(args, team, {panel.batch, {last, last + 1}, keys}, tile, KEYS);
    if (tile[count - 1] > panel.peaks[last - panel.rows.begin]) return keys.end;
    T lowest = INFINITE;
    for (i64 row = 0; row < size(panel.rows); ++row) lowest = -higher(-lowest, -panel.peaks[row]);
    const T floor = lowest - __builtin_fabs(lowest) / 1024 - NEGLIGIBLE;  // strictly lower, however large
    if (!(tile[count - 1] <= floor)) return keys.end;
    const i64 rows = p.ceiling_varies_by_row ? size(panel.rows) : 1;
    if (rows > 1) p.ceiling(args, team, {panel.batch, {panel.rows.begin, last}, keys}, tile + KEYS, KEYS);
    for (i64 first = (count - 1) & -L; first >= 0; first -= L) {
      auto is_hidden = read<L>(tile + first) <= floor;
      for (i64 row = 1; row < rows; ++row) is_hidden &= read<L>(tile + row * KEYS + first) <= floor;
      if (!any(~is_hidden)) continue;
      for (i64 at = lesser(L, count - first); at > 0; --at)
        if (!is_hidden[at - 1]) return keys.begin + first + at;
    }
    return keys.begin;
  }

  void advance(i64 member, Range keys) {
    Panel& panel = group[member];
    const Arithmetic& arithmetic = ARITHMETIC[is_single ? 0 : ceil_div(size(panel.rows), L)];
    for (int d = 0; d < p.dot_count; ++d)
      arithmetic.products(dots[d].block, dots[d].pitch, size(keys), dots[d].width,
                          dots[d].panels + member * dots[d].panel_size, tile + d * DOT_SPACING, nullptr);
    const Window window = is_single ? Window{panel.batch, panel.rows, keys} : Window{panel.batch, keys, panel.rows};
    T decay[PANEL];
    p.score(args, team, window, tile, PANEL);
    arithmetic.weigh(tile, size(keys), p.weights != EXP, panel.peaks, panel.totals, decay);
    if (p.factor) p.factor(args, team, window, tile, PANEL);
    arithmetic.sums(values.block, values.pitch, values.width, size(keys), tile,
                    values.panels + member * values.panel_size, panel.has_sums ? decay : nullptr);
    panel.has_sums = true;
  }

  void finish(i64 member) {
    Panel& panel = group[member];
    T* sums = values.panels + member * values.panel_size;
    if (!panel.has_sums) clear(sums, sums + values.panel_size);
    for (i64 row = 0; p.weights != EXP && row < size(panel.rows); row += L) {
      const V total = is_single ? splat<L>(*panel.totals) : read<L>(panel.totals + row);
      const V share = p.weights == SAFE_SOFTMAX ? (total == 0 ? V{} : 1 / total) : 1 / total;
      for (T *at = sums + row, *end = sums + p.columns * (is_single ? 1 : PANEL); at < end; at += is_single ? L : PANEL)
        write(at, read<L>(at) * share);
    }
    if (!is_single) transpose_blocks(sums, PANEL, p.columns, size(panel.rows), values.block, values.pitch);
    if (p.results)
      p.results(args, team, {panel.batch, panel.rows, {0, p.columns}}, is_single ? sums : values.block, values.pitch);
    if (!p.statistics) return;
    for (int at = 0; at < PANEL; at += L) write(panel.peaks + at, shift_of(read<L>(panel.peaks + at)));
    // A single row begins anywhere, so it is the window's outer side.
    const Range once{0, 1};
    p.statistics(args, team, {panel.batch, is_single ? panel.rows : once, is_single ? once : panel.rows}, panel.peaks, PANEL);
  }

  void run_group(i64 members) {
    for (i64 m = 0; m < members; ++m) start(m);
    for (i64 first = 0; first < p.keys; first += KEYS) {
      Range keys{first, first};
      for (i64 m = 0; m < members; ++m) {
        group[m].visible_end = visible_end(group[m], {first, lesser(first + KEYS, p.keys)});
        keys.end = greater(keys.end, group[m].visible_end);
      }
      if (!size(keys)) continue;
      for (int d = 0; d < p.dot_count; ++d)
        fill(p.dots[d].keys, dots[d], group->batch, keys, is_single ? L : HEIGHT, dots[d].block);
      fill(p.values, values, group->batch, keys, 1, values.block);
      for (i64 m = 0; m < members; ++m)
        if (group[m].visible_end > first) advance(m, {first, group[m].visible_end});
    }
    for (i64 m = 0; m < members; ++m) finish(m);
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Problem<T>& problem, const i64* args, const Team& team) {
  if (problem.batches > 0 && problem.rows > 0) Worker(problem, args, team).run();
}

}  // namespace fl::attention
