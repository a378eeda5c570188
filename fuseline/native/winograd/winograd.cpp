// The Winograd driver, built once for each type of filter, FL_ELEMENT, and for each size, FL_TAPS.
// Its contract is winograd/winograd.h.
//
// A thread transforms a block of tiles of the image, multiplies it by one panel of targets after another, and
// transforms the sums back, all within its cache. Filters are transformed as they are used: stored, they
// would be four times as large, and memory is slower than the arithmetic.
//
// A tile is computed again directly if its image is uneven, its filters are nearly empty, or a result is not
// finite or may be mere rounding error. See winograd/checks.h.

// Transforming the sums back magnifies their rounding errors, so each is kept short.
#define FL_DEPTH WINOGRAD_STEP
#include "winograd/filters.h"

namespace fl::winograd {
namespace {

// Up to so many tiles, transforming the filters again costs less than keeping them.
constexpr int FEW_TILES = 3 * LEADING;
// A result below this share of the largest sum may be a sum of zeros. Chance puts one in 10,000 there.
constexpr f32 DOUBTFUL = 0x1p-19f;

using ResultRow = f32[STRIP * TILE][PANEL];
using Results = ResultRow*;  // from the corner of one tile, and from one target, on

struct Scratch {
  Patch patch;
  ResultRow result[TILE];
  f32 filters[ceil_div(PANEL, BLOCK)][DEPTH * AREA * BLOCK];
  Panel<DEPTH> panels[SIDE];
  Panel<MOST_TILES> sums[POINTS];
  Mask<L> is_nearly_empty[VECTORS];  // by the first step of the depth
  bool is_uneven[MOST_TILES];
  alignas(CACHE_LINE) Images images[][POINTS];  // for each step of the depth
};
static_assert(sizeof(Scratch) <= WINOGRAD_SCRATCH_BYTES);
static_assert(sizeof(Scratch::images[0]) <= WINOGRAD_STEP_BYTES);

// A block of tiles of one group.
struct TileBlock : Tiling {
  const Convolution& problem;
  const Range tiles;
  const i64 panel_width;  // PANEL, or one vector

  Scratch& scratch = *(Scratch*)team.scratch;
  const Filters& layout = problem.filters;
  const bool keeps = size(tiles) > FEW_TILES;
  const i64 rows = round_up(size(tiles), keeps ? 2 : LEADING);

  Range sources_at(i64 source) const { return block_at(source, DEPTH, shape.sources); }
  Range targets_at(i64 target) const { return block_at(target, panel_width, shape.targets); }
  i64 in_panel(i64 target) const { return target & (panel_width - 1); }

  const T* filter_at(i64 target, i64 source) const {
    return (const T*)layout.first + group * layout.group + target / BLOCK * layout.block +
           target % BLOCK * layout.target + source * layout.source;
  }

  const f32* filters_at(i64 target, Range sources) const {
    f32* spare = scratch.filters[target % PANEL / BLOCK] + target % BLOCK;
    return packed(layout, filter_at(target, sources.begin), size(sources), spare);
  }

  // Spreads the filters of the next step over so many turns of `lead`.
  void aim(Prefetcher& prefetcher, Range panel, Range sources, i64 turns) const {
    if (sources.end == shape.sources) panel = targets_at(panel.end % shape.targets);
    sources = sources_at(sources.end % shape.sources);
    prefetcher.clear();
    prefetcher.add(region_of(layout, filter_at(panel.begin, sources.begin), size(panel), size(sources)));
    prefetcher.start(lesser(prefetcher.pace_for(PREFETCHES * turns), CACHE_LINE));
  }

  // Adds one step of the depth to the sums of all tiles, at all points.
  void multiply_step(Range panel, Range sources) const {
    const i64 depth = size(sources), leads = keeps ? 1 : rows / greater(LEADING, 1);
    const i64 kernels = ceil_div(rows - LEADING, HEIGHT);
    const i64 height = keeps ? round_up(ceil_div(rows - LEADING, kernels), 2) : 0;
    const bool adds = sources.begin > 0;
    const f32* filters[VECTORS];
    for (i64 v = 0; v < VECTORS; ++v)
      filters[v] = v * L < round_up(size(panel), BLOCK) ? filters_at(panel.begin + v * L, sources) : *filters;
    for (i64 v = 0; v < VECTORS && !adds; ++v) scratch.is_nearly_empty[v] = nearly_empty(filters[v], depth);
    Prefetcher prefetcher;
    aim(prefetcher, panel, sources, depth * SIDE * (panel_width / L) / SPAN * leads);
    for (int i = 0; i < SIDE; ++i) {
      const Images* images = scratch.images[sources.begin / DEPTH] + i * SIDE;
      Panel<MOST_TILES>* sums = scratch.sums + i * SIDE;
      const bool is_near = i == 0 || (HAS_INFINITY && i == SIDE - 1), is_reversed = i >= 3;  // at B and infinity
      auto run = is_near ? lead<true, true> : lead<false, true>;
      if (LEADING && !keeps) run = is_near ? lead<true, false> : lead<false, false>;
      const i64 down = TAPS * BLOCK, near = is_reversed && TAPS == 3 ? down : -down;
      const f32 point = i % 2 ? A : -A, scale = is_reversed ? A * A : 1;
      for (int v = 0; v * L < panel_width; v += SPAN) {
        const f32* middle = filters[v] + down;
        const FilterRow row{middle + near, middle, middle - near, point, scale, depth};
        for (i64 at = 0; at < leads; ++at)
          run(row, {images, scratch.panels, sums, at * LEADING, v, adds}, prefetcher);
      }
      for (int j = 0; keeps && j < SIDE; ++j)
        for (i64 t = LEADING; t < rows; t += height) {
          const auto kernel = kernel_for<DEPTH, 1>(lesser(height, rows - t));
          kernel(images[j].at[t], scratch.panels[j].at, sums[j].at + t, depth, adds);
        }
    }
  }

  void convolve_directly(const Strip& tile, i64 target, Results results) const {
    constexpr int ROWS = VECTOR_REGISTERS / 2 / TILE;  // of results, in registers
    for (i64 source = 0; source < shape.sources; source += DEPTH) {
      const Range sources = sources_at(source);
      read_patch(problem.image, TAPS - 1, tile, sources);
      const f32* filters = filters_at(target, sources);
      for (i64 top = 0; top < height_of(tile); top += ROWS) {
        V sum[ROWS][TILE] = {};
        for (i64 down = 0; down < TAPS; ++down)
          for (i64 across = 0; across < TAPS; ++across)
            for (i64 k = 0; k < size(sources); ++k) {
              const V filter = read<L>(filters + (k * AREA + down * TAPS + across) * BLOCK);
              const auto corner = (const PatchRow*)&patch[top + down][across][k];
              FL_UNROLL for (int i = 0; i < ROWS; ++i) FL_UNROLL for (int j = 0; j < TILE; ++j)
                sum[i][j] = scaled_plus(corner[i][j][0], filter, sum[i][j]);
            }
        FL_UNROLL for (int i = 0; i < ROWS; ++i) FL_UNROLL for (int j = 0; j < TILE; ++j) {
          f32* result = results[top + i][j];
          write(result, source ? read<L>(result) + sum[i][j] : sum[i][j]);
        }
      }
    }
  }

  // Whether the magnitudes of one result's terms add up to so much. The first few usually do.
  bool terms_reach(f32 wanted, const Strip& tile, i64 i, i64 j, i64 target) const {
    const Range pixels{tile.x + j, tile.x + j + TAPS};
    for (i64 source = 0; source < shape.sources; source += DEPTH)
      for (i64 down = 0; down < TAPS; ++down) {
        const Range sources = sources_at(source);
        const Block row{row_number(tile, i + down, TAPS - 1), pixels, sources};
        problem.image(args, team, row, patch[0][0], DEPTH);
        for (i64 k = 0; k < size(sources); ++k) {
          const T* filter = filter_at(target, source + k) + down * TAPS * layout.tap;
          FL_UNROLL for (int across = 0; across < TAPS; ++across)
            wanted -= __builtin_fabsf(patch[0][across][k] * load<1>(filter + across * layout.tap));
          if (wanted <= 0) return true;
        }
      }
    return false;
  }

  // Whether only one result is doubtful, and it is small because large terms of its own cancel.
  bool is_small_by_chance(const Strip& tile, i64 target, Results results, V peak) const {
    i64 count = 0, row = 0, column = 0, lane = 0;
    for (i64 i = 0; i < height_of(tile); ++i)
      for (i64 j = 0; j < width_of(tile); ++j)
        if (const auto is_small = magnitude(read<L>(results[i][j])) < peak * DOUBTFUL; any(is_small))
          for (int at = 0; at < L; ++at)
            if (is_small[at]) ++count, row = i, column = j, lane = at;
    return count == 1 && terms_reach(peak[lane] * ENOUGH, tile, row, column, target + lane);
  }

  // Turns a tile's sums into the results for a vector of targets. Returns whether those are accurate.
  FL_INLINE bool transform_back(const Strip& tile, i64 number, i64 target, Results results) const {
    const i64 v = in_panel(target) / L, height = height_of(tile), width = width_of(tile);
    const Panel<MOST_TILES>* sums = scratch.sums;
    const V peak = largest_point([&](int point) FL_LAMBDA { return sums[point].at[number][v]; });
    V totals[TILE] = {}, least[2] = {peak, peak};
    both_ways<SIDE, TILE, transform_sums>(
        [&](int i, int j) FL_LAMBDA { return sums[i * SIDE + j].at[number][v]; },
        [&](int i, int j, V y) FL_LAMBDA {
          write(results[i][j], y);
          totals[j] += y;
          if (i < height && j < width) least[j % 2] = smaller(least[j % 2], y);
        });
    const V total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    if (any(is_not_finite(total) | (scratch.is_nearly_empty[v] & (peak != 0)))) return false;
    const bool has_doubts = any(smaller(least[0], least[1]) < peak * DOUBTFUL);
    return !has_doubts || is_small_by_chance(tile, target, results, peak);
  }

  void finish(const Strip& strip, i64 first, Range panel) const {
    for (i64 t = 0; t < strip.tiles; ++t)
      for (i64 target = panel.begin; target < panel.end; target += L) {
        const auto results = (Results)&scratch.result[0][t * TILE][in_panel(target)];
        if (scratch.is_uneven[first + t] || !transform_back(strip.tile(t), first + t, target, results))
          convolve_directly(strip.tile(t), target, results);
      }
    const Range pixels{strip.x, strip.x + width_of(strip)};
    for (i64 i = 0; i < height_of(strip); ++i)
      problem.epilogue(args, team, {row_number(strip, i), pixels, panel}, scratch.result[i][0], PANEL);
  }

  void transform() const {
    for_each_strip(tiles, [&](const Strip& strip, i64 first) {
      TilePeaks peaks[STRIP];
      for (i64 source = 0; source < shape.sources; source += DEPTH) {
        const Range sources = sources_at(source);
        transform_images(problem.image, strip, sources, scratch.images[source / DEPTH], first);
        for (i64 t = 0; t < strip.tiles; ++t) {
          TilePeaks own = source ? peaks[t] : TilePeaks{};
          for (i64 k = 0; k < size(sources); k += L)
            own.take([&](int i, int j) FL_LAMBDA { return read<L>(&patch[i][t * TILE + j][k]); });
          peaks[t] = own;
        }
      }
      for (i64 t = 0; t < strip.tiles; ++t)
        scratch.is_uneven[first + t] = peaks[t].is_uneven(height_of(strip), width_of(strip.tile(t)));
    });
    for (i64 t = size(tiles); t < rows; ++t)
      for (i64 source = 0; source < shape.sources; source += DEPTH)
        for (Images& point : scratch.images[source / DEPTH]) clear(point.at[t]);
  }

  void convolve(i64 target) const {
    const Range panel = targets_at(target);
    for (i64 source = 0; source < shape.sources; source += DEPTH) multiply_step(panel, sources_at(source));
    for_each_strip(tiles, [&](const Strip& strip, i64 first) { finish(strip, first, panel); });
  }
};

}  // namespace

// A task is one panel of one block. Each block transforms the filters anew, so there are as few as can be.
FL_EXPORT void fuseline_driver(const Convolution& problem, const i64* args, const Team& team) {
  const Shape& shape = problem.shape;
  const i64 tiles = count_tiles(shape), whole_panels = shape.groups * ceil_div(shape.targets, PANEL);
  const i64 for_threads = lesser(team.count / whole_panels, ceil_div(tiles, 4));
  const i64 blocks = greater(ceil_div(tiles, MOST_TILES), for_threads);
  // If threads are still idle, each block is one of leading tiles, which take a panel vector by vector.
  const i64 panel_width = LEADING && VECTORS * blocks * whole_panels <= team.count ? L : PANEL;
  const i64 panels = ceil_div(shape.targets, panel_width);
  Patch& patch = ((Scratch*)team.scratch)->patch;
  if (shape.sources % L) clear(patch);
  TaskQueue queue{team, shape.groups * blocks * panels};
  for (i64 task, transformed = -1; (task = queue.take()) >= 0; transformed = task / panels) {
    const i64 at = task / panels;
    const Tiling tiling{shape, args, team, at / blocks, patch};
    const TileBlock block{tiling, problem, part(tiles, at % blocks, blocks), panel_width};
    if (at != transformed) block.transform();
    block.convolve(task % panels * panel_width);
  }
}

}  // namespace fl::winograd
