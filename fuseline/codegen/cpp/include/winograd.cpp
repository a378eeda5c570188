// The Winograd driver, built once for each type of filter, FL_ELEMENT. See winograd.h for its contract.
//
// A thread transforms a block of tiles of the image, multiplies it by one panel of targets after another, and
// transforms the sums back, all within its cache. Filters are transformed as they are used: stored, they would
// be four times as large, and memory is slower than the arithmetic.

#include "winograd_filters.h"

namespace fl::winograd {
namespace {

struct Scratch {
  Patch patch;
  f32 result[TILE][STRIP * TILE][PANEL];
  f32 filters[ceil_div(PANEL, BLOCK)][DEPTH][AREA][BLOCK];
  Panel<DEPTH> panels[SIDE];
  Panel<TILE_ROWS> sums[POINTS];
  Images images[][POINTS];  // for each step of the depth
};
static_assert(sizeof(Scratch) <= SCRATCH_BYTES && sizeof(Scratch::images[0]) <= STEP_BYTES);

// Moves from[lane * stride + i] to to[i * pitch + lane].
void transpose_filters(const T* from, i64 stride, i64 count, f32* to, i64 pitch) {
  vectors<L>(0, count, [&](i64 at, auto live) FL_LAMBDA {
    V rows[L];
    FL_UNROLL for (int lane = 0; lane < L; ++lane) rows[lane] = load<L>(from + lane * stride + at * L, live);
    transpose(rows);
    FL_UNROLL for (int i = 0; i < L; ++i)
      if (same<decltype(live), All> || at * L + i < count) write(to + (at * L + i) * pitch, rows[i]);
  });
}

// One thread's work on some tiles and some targets of one group.
struct Task : Tiling {
  const Convolution& conv;
  const Range targets;

  Scratch& scratch = *(Scratch*)team.scratch;
  const Filters& layout = conv.filters;
  const bool is_packed = same<T, f32> && layout.target == 1 && layout.tap == BLOCK && layout.source == AREA * BLOCK;

  const T* filter_at(i64 target, i64 source) const {
    return (const T*)layout.first + group * layout.group + target / BLOCK * layout.block +
           target % BLOCK * layout.target + source * layout.source;
  }

  // A vector of targets by source and tap, in whole blocks: where it lies, or else in the scratch.
  const f32* packed(i64 target, Range sources) const {
    const T* from = filter_at(target, sources.begin);
    if (is_packed) return (const f32*)from;
    f32* to = scratch.filters[target % PANEL / BLOCK][0][0] + target % BLOCK;
    const i64 depth = size(sources), step = layout.tap, lowest = step < 0 ? AREA - 1 : 0;
    if (layout.target == 1) {
      for (i64 k = 0; k < depth; ++k)
        for (i64 tap = 0; tap < AREA; ++tap)
          write(to + (k * AREA + tap) * BLOCK, load<L>(from + k * layout.source + tap * step));
    } else if (step == 1 && layout.source == AREA) {
      transpose_filters(from, layout.target, depth * AREA, to, BLOCK);
    } else if (step == 1 || step == -1) {
      for (i64 k = 0; k < depth; ++k)
        transpose_filters(from + k * layout.source - lowest, layout.target, AREA, to + (k * AREA + lowest) * BLOCK, step * BLOCK);
    } else {
      for (i64 tap = 0; tap < AREA; ++tap)
        transpose_filters(from + tap * step, layout.target, depth, to + tap * BLOCK, AREA * BLOCK);
    }
    return to;
  }

  // For the step after this one.
  Lookahead lookahead(Range panel, Range sources) const {
    if (sources.end == conv.sources) panel = block_at(panel.end < targets.end ? panel.end : targets.begin, PANEL, targets.end);
    sources = block_at(sources.end % conv.sources, DEPTH, conv.sources);
    const i64 blocks = ceil_div(size(panel), BLOCK);
    i64 runs = size(panel), stride = layout.target, length = size(sources) * layout.source;
    if (layout.source > layout.block) runs = size(sources), stride = layout.source, length = blocks * layout.block;
    else if (layout.target == 1) runs = blocks, stride = layout.block;
    const char* first = (const char*)filter_at(panel.begin, sources.begin);
    const i64 bytes = length * sizeof(T) + CACHE_LINE / 2;
    return {first, first + bytes, runs, bytes, stride * i64(sizeof(T)), ceil_div(AREA * L * sizeof(T), 2 * SIDE) + 2};
  }

  void multiply_step(i64 tiles, Range panel, Range sources) const {
    const i64 vectors = ceil_div(size(panel), L), depth = size(sources);
    const bool accumulates = sources.begin > 0;
    const f32* filters[VECTORS];
    for (i64 v = 0; v < vectors; ++v) filters[v] = packed(panel.begin + v * L, sources);
    Lookahead next = lookahead(panel, sources);
    for (int i = 0; i < SIDE; ++i) {
      const Images* images = scratch.images[sources.begin / DEPTH] + i * SIDE;
      auto* sums = scratch.sums + i * SIDE;
      const bool is_near = i == 0 || i == SIDE - 1;
      const auto run = tiles > LEADING ? (is_near ? lead<true, true> : lead<false, true>)
                                       : (is_near ? lead<true, false> : lead<false, false>);
      const i64 down = TAPS * BLOCK, toward = i < SIDE / 2 ? -down : down;  // B and infinity reverse the taps
      for (int v = 0; v < vectors; ++v) {
        const f32* middle = filters[v] + down;
        const FilterRow row{middle + toward, middle, middle - toward, f32(i % 2 ? A : -A), depth, accumulates};
        run(row, images, scratch.panels, sums, v, next);
      }
      for (int j = 0; j < SIDE; ++j)
        for (i64 t = LEADING; t < tiles; t += HEIGHT)
          kernel_for<DEPTH, 1>(tiles - t, vectors)(images[j].at[t], scratch.panels[j].at, sums[j].at + t, depth, accumulates);
    }
  }

  // The transforms would spread an infinity or a NaN over the whole tile, or overflow where the sum does not.
  void convolve_directly(const Strip& strip, i64 t, i64 target) const {
    V sum[TILE][TILE] = {};
    for (i64 source = 0; source < conv.sources; source += DEPTH) {
      const Range sources = block_at(source, DEPTH, conv.sources);
      read_patch(conv.image, TAPS - 1, {strip.sample, strip.y, strip.x + t * TILE, 1}, sources);
      const f32* filter = packed(target, sources);
      for (i64 k = 0; k < size(sources); ++k)
        for (int tap = 0; tap < AREA; ++tap, filter += BLOCK)
          FL_UNROLL for (int i = 0; i < TILE; ++i) FL_UNROLL for (int j = 0; j < TILE; ++j)
            sum[i][j] = scaled_plus(scratch.patch[i + tap / TAPS][j + tap % TAPS][k], read<L>(filter), sum[i][j]);
    }
    for (int i = 0; i < TILE; ++i)
      for (int j = 0; j < TILE; ++j) write(&scratch.result[i][t * TILE + j][target % PANEL], sum[i][j]);
  }

  void finish(const Strip& strip, i64 first, Range panel) const {
    for (i64 t = 0; t < strip.tiles; ++t)
      for (i64 v = 0; v * L < size(panel); ++v) {
        V totals[TILE] = {};
        both_ways<SIDE, TILE, transform_sums>(
            [&](int i, int j) FL_LAMBDA { return scratch.sums[i * SIDE + j].at[first + t][v]; },
            [&](int i, int j, V y) FL_LAMBDA { write(&scratch.result[i][t * TILE + j][v * L], y), totals[j] += y; });
        if (any(is_not_finite((totals[0] + totals[1]) + (totals[2] + totals[3]))))
          convolve_directly(strip, t, panel.begin + v * L);
      }
    const Range pixels = block_at(strip.x, strip.tiles * TILE, conv.width);
    for (i64 y = strip.y; y < lesser(strip.y + TILE, conv.height); ++y) {
      const i64 number = (strip.sample * conv.groups + group) * conv.height + y;
      conv.epilogue(args, team, {number, pixels, panel}, scratch.result[y - strip.y][0], PANEL);
    }
  }

  void run(Range tiles) const {
    each_strip(tiles, [&](const Strip& strip, i64 first) {
      for (i64 source = 0; source < conv.sources; source += DEPTH)
        transform_images(conv.image, strip, block_at(source, DEPTH, conv.sources), scratch.images[source / DEPTH], first);
    });
    for (i64 target = targets.begin; target < targets.end; target += PANEL) {
      const Range panel = block_at(target, PANEL, targets.end);
      for (i64 source = 0; source < conv.sources; source += DEPTH)
        multiply_step(size(tiles), panel, block_at(source, DEPTH, conv.sources));
      each_strip(tiles, [&](const Strip& strip, i64 first) { finish(strip, first, panel); });
    }
  }
};

// Threads that share tiles each transform them, and threads that share targets each transform their filters.
struct Grid { i64 blocks, parts; };  // of the tiles, and of the panels

Grid choose_grid(i64 groups, i64 tiles, i64 panels, i64 threads) {
  constexpr i64 FILTER_COST = 6, IMAGE_COST = 10;  // in products of one tile with one target
  Grid best{};
  i64 least = 0;
  for (i64 parts = 1; parts <= lesser(panels, threads); ++parts) {
    const i64 rounds = ceil_div(ceil_div(tiles, MOST_TILES) * groups * parts, threads);
    const i64 blocks = lesser(rounds * threads / (groups * parts), tiles), each = ceil_div(tiles, blocks);
    const i64 cost = rounds * (ceil_div(panels, parts) * PANEL * (each + FILTER_COST) + each * IMAGE_COST);
    if (parts == 1 || cost < least) best = {blocks, parts}, least = cost;
  }
  return best;
}

}  // namespace

FL_EXPORT void fuseline_driver(const Convolution& conv, const i64* args, const Team& team) {
  const i64 tiles = count_tiles(conv);
  if (tiles <= 0) return;
  const i64 panels = ceil_div(conv.targets, PANEL);
  const auto [blocks, parts] = choose_grid(conv.groups, tiles, panels, team.count);
  const Range tasks = share(team, conv.groups * blocks * parts);
  for (i64 task = tasks.begin; task < tasks.end; ++task) {
    const Range own = part(panels, task % parts, parts);
    const Range targets{own.begin * PANEL, lesser(own.end * PANEL, conv.targets)};
    const Tiling tiling{conv, args, team, task / parts / blocks, ((Scratch*)team.scratch)->patch};
    Task{tiling, conv, targets}.run(part(tiles, task / parts % blocks, blocks));
  }
}

}  // namespace fl::winograd
