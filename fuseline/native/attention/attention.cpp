// The attention driver, built once for each element type, FL_ELEMENT. Its contract is attention/attention.h.
// With FL_ROUNDS it may multiply in 16 bits.
//
// Rows are cut into *panels*: a few vectors of them, or a single one. A thread takes a *group* of panels with
// the same keys through those keys block by block, so that each block is computed once for all of them.
// When single rows are too few to share out, as in decoding, their keys are cut into *spans*, each a task.
// The shape alone decides what a panel computes; the thread count only decides who computes it.

#include "attention/attention.h"

#include "attention/tile.h"
#include "driver/transpose.h"
#if defined(FL_ROUNDS)
#include "attention/rounded.h"
#endif

namespace fl::attention {
namespace {

// The scratch that these take is reckoned in codegen/cpp/attention.py.
constexpr i64 KEYS = ATTENTION_KEYS, GROUP_ROWS = ATTENTION_GROUP_ROWS, TILE_SIZE = ATTENTION_TILE_SIZE;
constexpr i64 SINGLE_ROW_KEYS = 64;
constexpr i64 LEAST_SPAN = 2 * SINGLE_ROW_KEYS, MOST_SPANS = 16, MOST_SPLIT_ROWS = 128;
constexpr i64 MOST_REMEMBERED = 4096;  // blocks of keys that are known to be finite
constexpr i64 LINE = CACHE_LINE / sizeof(T);
static_assert(KEYS * PANEL + L <= TILE_SIZE);
static_assert(ATTENTION_MAX_SUMS * PANEL <= KEYS);  // a panel's results lie in the room of a block of keys
static_assert(2 * ATTENTION_MAX_DOTS + ATTENTION_MAX_SUMS + 1 <= Prefetcher::MOST_REGIONS);

FL_INLINE i64 align_up(i64 count, i64 power_of_two) { return (count + power_of_two - 1) & -power_of_two; }

FL_INLINE void clear(T* from, T* to) {
  for (; from < to; from += L) write(from, V{});
}

struct alignas(64) Panel {
  T peaks[PANEL], totals[PANEL];
  i64 batch;
  Range rows, reach;
  Range visible;  // of the keys in the current block
  bool has_sums;
};

// An operand's room in scratch: for a block of keys, and for each panel of the group.
struct Room {
  i64 width, padded_width, pitch, panel_size;
  T *block, *panels;
  const T* current;  // the block of keys, which may lie elsewhere
  i64 current_pitch;

  T* panel(i64 member) const { return panels + member * panel_size; }
  const T* key(i64 within_block) const { return current + within_block * current_pitch; }
};

// What the threads share when keys are split. The partial sums of each row and span follow it.
struct alignas(Counter) Split {
  i32 finished[MOST_SPLIT_ROWS];  // spans, for each group
};

struct Chosen {
  i64 members, next_batch;  // the batch is negative unless the group ends the one before
};

#if defined(FL_ROUNDS)
constexpr bool MAY_ROUND = true;
#else
constexpr bool MAY_ROUND = false;
struct Rounded;
#endif

// It is a template so that what concerns codes is only compiled where they exist.
template <class Codes> class Worker {
 public:
  Worker(const Problem<T>& problem, const i64* args, const Team& team) : p(problem), args(args), team(team) {
    for (int d = 0; d < p.dot_count; ++d) dots[d] = room(p.dots[d].depth, L);
    for (int s = 0; s < p.sum_count; ++s)
      sums[s] = room(p.columns, is_single ? L : greater(L, HEIGHT));
    if (MAY_ROUND && lesser(p.rows, p.keys) >= ATTENTION_ROUNDED_LENGTH) codes = (Codes*)free;
  }

  void run() {
    const i64 vectors = ceil_div(p.rows, L), count = is_single ? p.rows : ceil_div(vectors, VECTORS);
    const i64 narrow = is_single ? 0 : vectors / count, wide_count = vectors - narrow * count;
    auto first_row = [&](i64 at) { return is_single ? at : (at * narrow + lesser(at, wide_count)) * L; };
    // A family of panels has the same keys. Each of its groups fetches them again, so there are few.
    const i64 families = p.batches / p.sharing, panels = p.sharing * count;
    const i64 spans = is_single ? span_count() : 1;
    const i64 wanted = team.count > 1 ? ceil_div((is_single ? 1 : 2) * team.count, families * spans) : 1;
    const i64 groups = lesser(greater(ceil_div(panels, capacity), wanted), panels);
    const i64 small = panels / groups, large_count = panels % groups;
    auto choose_group = [&](i64 task) {
      const i64 part = task % groups, members = small + (part < large_count);
      const i64 first = task / groups * panels + part * small + lesser(part, large_count);
      i64 batch = first / count, turn = first % count;
      for (i64 m = 0; m < members; ++m) {
        // Early and late rows alternate, so that a causal mask leaves each group as much to do.
        const i64 at = turn % 2 ? count - 1 - turn / 2 : turn / 2;
        group[m].batch = batch, group[m].rows = {first_row(at), lesser(first_row(at + 1), p.rows)};
        if (++turn == count) turn = 0, ++batch;
      }
      return Chosen{members, turn ? -1 : batch};
    };
    if (spans > 1) return run_split(families * groups, spans, choose_group);
    TaskQueue queue{team, families * groups};
    for (i64 task; (task = queue.take()) >= 0;) {
      const auto [members, next_batch] = choose_group(task);
      run_group(members, {0, p.keys}, task + 1 < queue.owned.end ? next_batch : -1);
      for (i64 m = 0; m < members; ++m) finish(m);
    }
  }

 private:
  const Problem<T>& p;
  const i64* const args;
  const Team& team;
  const bool is_single = p.by_single_rows;
  const i64 capacity = is_single ? MOST_PANELS : lesser(GROUP_ROWS / PANEL, MOST_PANELS);
  const i64 block_keys = is_single ? SINGLE_ROW_KEYS : KEYS;
  T* const tile = (T*)team.scratch;
  T* free = tile + 3 * TILE_SIZE;
  Room dots[ATTENTION_MAX_DOTS], sums[ATTENTION_MAX_SUMS];
  Panel group[MOST_PANELS];
  Codes* codes = nullptr;
  Prefetcher prefetcher;
  i64 known_family = -1, known_count = 0;
  bool is_known_finite[MOST_REMEMBERED];  // the first `known_count` blocks of that family's keys

  Room room(i64 width, i64 unit) {
    const i64 padded = align_up(width, unit);
    const i64 pitch = align_up(padded, LINE) | LINE;  // odd lines spread over the cache's sets
    const Room result{width, padded, pitch, is_single ? pitch : padded * PANEL, free, free + KEYS * pitch};
    free = result.panels + align_up(capacity * result.panel_size, LINE);
    return result;
  }

  bool rounds(i64 width) const { return codes && width >= ATTENTION_ROUNDED_WIDTH && width <= ROUNDED_BLOCK; }

  // Computes rows of an operand, with zeros around them up to the padded width and a multiple of `unit`.
  void fill(const Operand<T>& operand, const Room& room, i64 batch, Range outer, i64 unit, T* to) const {
    for (i64 column = room.width & -L; column < room.padded_width; column += L)
      for (i64 at = 0; at < size(outer); ++at) write(to + at * room.pitch + column, V{});
    clear(to + size(outer) * room.pitch, to + align_up(size(outer), unit) * room.pitch);
    operand.visit(args, team, {batch, outer, {0, room.width}}, to, room.pitch);
  }

  // Single rows do too little with a block to make up for copying it, and its codes are a copy already.
  void fetch(const Operand<T>& operand, Room& room, Range keys, i64 unit) const {
    const bool is_rounded = rounds(room.width) && room.width == room.padded_width;
    if (operand.is_plain && (is_single ? !(size(keys) & (unit - 1)) : is_rounded)) {
      room.current_pitch = operand.place.outer_stride;
      room.current = (const T*)operand.place.locate(args, group->batch, keys);
      room.current += keys.begin * room.current_pitch;
    } else {
      fill(operand, room, group->batch, keys, unit, room.block);
      room.current = room.block, room.current_pitch = room.pitch;
    }
  }

  void look_ahead(const Operand<T>& operand, const Room& room, i64 batch, Range outer) {
    prefetcher.add(region_of(operand.place, args, {batch, outer, {0, room.width}}));
  }

  // Prefetches what follows a block of keys: the next block, or else the results and the next matrix.
  void aim(Range keys, i64 members, i64 next_batch) {
    prefetcher.clear();
    const bool is_last = keys.end == p.keys, is_short = p.rows <= GROUP_ROWS;
    const Range next = block_at(is_last ? 0 : keys.end, block_keys, p.keys);
    for (int d = 0; is_short && !keys.begin && next_batch >= 0 && d < p.dot_count; ++d)
      look_ahead(p.dots[d].rows, dots[d], next_batch, {0, p.rows});
    if (const i64 batch = is_last ? next_batch : group->batch; batch >= 0) {
      for (int d = 0; d < p.dot_count; ++d) look_ahead(p.dots[d].keys, dots[d], batch, next);
      for (int s = 0; s < p.sum_count; ++s) look_ahead(p.values[s], sums[s], batch, next);
    }
    if (is_short && is_last) look_ahead(p.results, *sums, group->batch, {0, p.rows});
    // Single rows wait for memory, so all of a group share in asking for it.
    const i64 shared_pace = LOADS_PER_PREFETCH * VECTOR_BYTES / members + 2;
    prefetcher.start(is_single ? lesser(shared_pace, CACHE_LINE) : CACHE_LINE);
  }

  void start(i64 member) {
    Panel& panel = group[member];
    panel.has_sums = false, panel.reach = p.reach(args, panel.batch, panel.rows);
    if (is_single) panel.reach = {panel.reach.begin & -L, align_up(panel.reach.end, L)};
    if (codes) panel.reach.begin &= -2;  // a word of values holds two keys
    for (int at = 0; at < PANEL; at += L)
      write(panel.peaks + at, splat<L>(p.weights == EXP ? T(0) : -INFINITE)), write(panel.totals + at, V{});
    for (int d = 0; d < p.dot_count; ++d) {
      const Room& room = dots[d];
      T* const rows = room.panel(member);
      fill(p.dots[d].rows, room, panel.batch, panel.rows, is_single ? 1 : L, is_single ? rows : room.block);
      if (is_single) continue;
      transpose_block<Ragged::NEITHER>(room.block, room.pitch, size(panel.rows), room.width, rows, PANEL);
      if constexpr (MAY_ROUND)
        if (rounds(room.width)) codes->dots[d].take_rows(member, rows, size(panel.rows), room.width);
    }
  }

  // The keys of a block that can still have weight for the panel. Lanes along them take whole vectors.
  Range visible_keys(const Panel& panel, Range block) const {
    Range keys{greater(block.begin, panel.reach.begin), lesser(block.end, panel.reach.end)};
    if (p.ceiling && size(keys) > 0) keys.end = lesser(keys.end, unmasked_end(panel, block));
    return keys;
  }

  i64 unmasked_end(const Panel& panel, Range keys) const {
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
        if (!is_hidden[at - 1]) return keys.begin + (is_single ? lesser(first + L, count) : first + at);
    }
    return keys.begin;
  }

  static bool is_finite(const T* from, i64 count, i64 pitch, i64 width) {
    auto is_bad = V{} != V{};
    for (i64 row = 0; row < count; ++row, from += pitch)
      vectors<L>(0, width, [&](i64 at, auto live) FL_LAMBDA { is_bad |= load<L>(from + at * L, live) * 0 != 0; });
    return !any(is_bad);
  }

  // Whether keys of the current block may be skipped: a weight of zero does not hide a NaN.
  bool may_skip(Range block) const {
    auto holds_numbers = [&](const Room& room) {
      return is_finite(room.current, size(block), room.current_pitch, room.width);
    };
    for (int d = 0; d < p.dot_count; ++d)
      if (!holds_numbers(dots[d])) return false;
    for (int s = 0; s < p.sum_count; ++s)
      if (!holds_numbers(sums[s])) return false;
    return true;
  }

  // A thread checks each block once for all groups of a family, or a window would cost the square of the length.
  bool* finite_flag(Range block) {
    const i64 family = group->batch / p.sharing, number = block.begin / block_keys;
    if (family != known_family) known_family = family, known_count = 0;
    if (number >= MOST_REMEMBERED) return nullptr;
    while (known_count <= number) is_known_finite[known_count++] = false;
    return is_known_finite + number;
  }

  void round_block(Range block) {
    if constexpr (MAY_ROUND) {
      for (int d = 0; d < p.dot_count; ++d)
        if (const Room& room = dots[d]; rounds(room.width))
          codes->dots[d].take_keys(room.current, room.current_pitch, size(block), room.width);
      for (int s = 0; s < p.sum_count; ++s)
        if (const Room& room = sums[s]; rounds(room.width))
          codes->sums[s].take_values(room.current, room.current_pitch, size(block), room.width);
    }
  }

  void advance(i64 member, Range block) {
    Panel& panel = group[member];
    const Range keys = panel.visible, within{keys.begin - block.begin, keys.end - block.begin};
    const i64 vectors = is_single ? 0 : ceil_div(size(panel.rows), L);
    const Arithmetic& arithmetic = ARITHMETIC[vectors];
    for (int d = 0; d < p.dot_count; ++d) {
      const Room& room = dots[d];
      T* const to = tile + (p.first_product + d) * TILE_SIZE;
      if constexpr (MAY_ROUND)
        if (rounds(room.width) &&
            codes->dots[d].multiply(member, vectors, within, room.width, p.dots[d].most_norms, to, prefetcher))
          continue;
      arithmetic.products(room.key(within.begin), room.current_pitch, size(keys), room.width, room.panel(member), to,
                          nullptr, prefetcher);
    }
    const Block scored{panel.batch, is_single ? panel.rows : keys, is_single ? keys : panel.rows};
    alignas(64) T shrinking[PANEL];
    p.score(args, team, scored, tile, PANEL, TILE_SIZE);
    arithmetic.weigh(tile, size(keys), p.weights != EXP, panel.peaks, panel.totals, shrinking);
    if (p.factor) p.factor(args, team, scored, tile, PANEL, TILE_SIZE);
    const T* const decay = panel.has_sums ? shrinking : nullptr;
    for (int s = 0; s < p.sum_count; ++s) {
      const Room& room = sums[s];
      T *const weights = tile + s * TILE_SIZE, *const to = room.panel(member);
      if constexpr (MAY_ROUND)
        if (rounds(room.width) && codes->sums[s].multiply(weights, vectors, within, p.columns, to, decay, prefetcher))
          continue;
      arithmetic.sums(room.key(within.begin), room.current_pitch, p.columns, size(keys), weights, to, decay,
                      prefetcher);
    }
    panel.has_sums = true;
  }

  void finish(i64 member) {
    Panel& panel = group[member];
    alignas(64) T shares[PANEL];
    for (i64 row = 0; row < size(panel.rows); row += L) {
      const V total = p.weights == EXP ? V{} + 1 : read<L>(panel.totals + row);
      write(shares + row, p.weights == SAFE_SOFTMAX ? (total == 0 ? V{} : 1 / total) : 1 / total);
      write(panel.peaks + row, shift_of(read<L>(panel.peaks + row)));
    }
    const auto normalized = [&](V vector, i64 row) FL_LAMBDA { return vector * read<L>(shares + row); };
    const i64 pitch = sums->pitch, spacing = PANEL * pitch;
    for (int s = 0; s < p.sum_count; ++s) {
      T *const from = sums[s].panel(member), *const to = sums->block + s * spacing;
      if (!panel.has_sums) clear(from, from + sums->panel_size);
      if (is_single)
        for (i64 at = 0; at < p.columns; at += L) write(to + at, read<L>(from + at) * *shares);
      else transpose_block<Ragged::NEITHER>(from, PANEL, p.columns, size(panel.rows), to, pitch, normalized);
    }
    const Range once{0, 1};
    const Block results{panel.batch, panel.rows, {0, p.columns}};
    const Block statistics{panel.batch, is_single ? panel.rows : once, is_single ? once : panel.rows};
    if (p.results.visit) p.results.visit(args, team, results, sums->block, pitch, spacing);
    if (p.statistics) p.statistics(args, team, statistics, panel.peaks, PANEL, PANEL);
  }

  void run_group(i64 members, Range keys, i64 next_batch) {
    for (i64 m = 0; m < members; ++m) start(m);
    for (i64 first = keys.begin; first < keys.end; first += block_keys) {
      const Range block = block_at(first, block_keys, keys.end);
      i64 fewest = size(block), most = 0;  // keys that a panel sees
      for (i64 m = 0; m < members; ++m) {
        const i64 count = size(group[m].visible = visible_keys(group[m], block));
        fewest = lesser(fewest, count), most = greater(most, count);
      }
      bool* const flag = fewest < size(block) ? finite_flag(block) : nullptr;
      const bool is_unchecked = fewest < size(block) && !(flag && *flag);
      if (!most && !is_unchecked) continue;
      for (int d = 0; d < p.dot_count; ++d) fetch(p.dots[d].keys, dots[d], block, is_single ? L : 1);
      for (int s = 0; s < p.sum_count; ++s) fetch(p.values[s], sums[s], block, 1);
      if (is_unchecked && !may_skip(block)) {
        for (i64 m = 0; m < members; ++m) group[m].visible = block;
        most = size(block);
      } else if (flag) {
        *flag = true;
      }
      if (most) round_block(block);
      aim(block, members, next_batch);
      for (i64 m = 0; m < members; ++m)
        if (size(group[m].visible) > 0) advance(m, block);
    }
  }

  // A row's partial sums over one span: a line with its peak and its total, and then each weighted sum.
  i64 partial_size() const { return LINE + p.sum_count * sums->padded_width; }

  i64 span_count() const {
    const i64 rows = p.batches * p.rows, room = (ATTENTION_SPLIT_BYTES - 2 * sizeof(Split)) / sizeof(T);
    if (rows > MOST_SPLIT_ROWS) return 1;
    return greater(lesser(lesser(p.keys / LEAST_SPAN, MOST_SPANS), room / (rows * partial_size())), i64(1));
  }

  // Whoever ends a group's last span adds them all up, in order, so no thread waits.
  template <class Choose> void run_split(i64 groups, i64 spans, Choose choose_group) {
    Split& split = shared_state<Split>(team, 0, (void*)align_up(i64(free), alignof(Split)));
    const i64 blocks = ceil_div(p.keys, SINGLE_ROW_KEYS);
    auto partial = [&](i64 member, i64 span) {
      const i64 row = group[member].batch * p.rows + group[member].rows.begin;
      return (T*)(&split + 1) + (row * spans + span) * partial_size();
    };
    const Range tasks = share(team, groups * spans);  // neighbours, so that each can prefetch for the next
    for (i64 task = tasks.begin; task < tasks.end; ++task) {
      const auto [members, next_batch] = choose_group(task / spans);
      const i64 span = task % spans;
      const Range own = part(blocks, span, spans);
      const Range keys{own.begin * SINGLE_ROW_KEYS, lesser(own.end * SINGLE_ROW_KEYS, p.keys)};
      run_group(members, keys, task + 1 < tasks.end ? next_batch : -1);
      for (i64 m = 0; m < members; ++m) save_partial(m, partial(m, span));
      if (__atomic_add_fetch(&split.finished[task / spans], 1, __ATOMIC_ACQ_REL) < spans) continue;
      for (i64 m = 0; m < members; ++m) add_partials(m, partial(m, 0), spans), finish(m);
    }
  }

  void save_partial(i64 member, T* to) const {
    const Panel& panel = group[member];
    to[0] = *panel.peaks, to[1] = *panel.totals, to += LINE;
    for (int s = 0; s < p.sum_count; ++s)
      for (i64 at = 0; at < sums->padded_width; at += L, to += L)
        write(to, panel.has_sums ? read<L>(sums[s].panel(member) + at) : V{});
  }

  void add_partials(i64 member, const T* from, i64 spans) {
    Panel& panel = group[member];
    for (i64 span = 0; span < spans; ++span) *panel.peaks = higher(*panel.peaks, from[span * partial_size()]);
    *panel.totals = 0, panel.has_sums = true;
    for (i64 span = 0; span < spans; ++span) {
      const V shrink = weight_of(splat<L>(from[0] - shift_of(*panel.peaks)));
      *panel.totals += from[1] * shrink[0], from += LINE;
      for (int s = 0; s < p.sum_count; ++s)
        for (T *to = sums[s].panel(member), *end = to + sums->padded_width; to < end; to += L, from += L)
          write(to, fma(read<L>(from), shrink, span ? read<L>(to) : V{}));
    }
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Problem<T>& problem, const i64* args, const Team& team) {
  if (problem.batches > 0 && problem.rows > 0) Worker<Rounded>(problem, args, team).run();
}

}  // namespace fl::attention
