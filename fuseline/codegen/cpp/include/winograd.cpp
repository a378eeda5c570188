// The Winograd driver, built once for each type of filter, FL_ELEMENT. See winograd.h for its contract.
//
// A thread transforms a block of tiles of the image, multiplies it by one panel of targets after another, and
// transforms the sums back, all within its cache. Filters are transformed as they are used: stored, they
// would be four times as large, and memory is slower than the arithmetic.

// Transforming the sums back magnifies their rounding errors, so each is kept short.
#define FL_DEPTH 32
#include "winograd_filters.h"

namespace fl::winograd {
namespace {

// Up to so many tiles, transforming the filters again costs less than keeping them.
constexpr int FEW_TILES = 3 * LEADING;

struct Scratch {
  Patch patch;
  f32 result[TILE][STRIP * TILE][PANEL];
  f32 filters[ceil_div(PANEL, BLOCK)][DEPTH * AREA * BLOCK];
  Panel<DEPTH> panels[SIDE];
  Panel<MOST_TILES> sums[POINTS];
  Images images[][POINTS];  // for each step of the depth
};
static_assert(sizeof(Scratch) <= SCRATCH_BYTES && sizeof(Scratch::images[0]) <= STEP_BYTES);

// A block of tiles of one group.
struct TileBlock : Tiling {
  const Convolution& problem;
  const Range tiles;

  Scratch& scratch = *(Scratch*)team.scratch;
  const Filters& layout = problem.filters;
  const bool keeps = size(tiles) > FEW_TILES;
  const i64 rows = round_up(size(tiles), keeps ? 2 : LEADING);

  Range sources_at(i64 source) const { return block_at(source, DEPTH, shape.sources); }
  Range targets_at(i64 target) const { return block_at(target, PANEL, shape.targets); }

  const T* filter_at(i64 target, i64 source) const {
    return (const T*)layout.first + group * layout.group + target / BLOCK * layout.block +
           target % BLOCK * layout.target + source * layout.source;
  }

  const f32* filters_at(i64 target, Range sources) const {
    f32* spare = scratch.filters[target % PANEL / BLOCK] + target % BLOCK;
    return packed(layout, filter_at(target, sources.begin), size(sources), spare);
  }

  Lookahead step_after(Range panel, Range sources, i64 calls) const {
    if (sources.end == shape.sources) panel = targets_at(panel.end % shape.targets);
    sources = sources_at(sources.end % shape.sources);
    return Lookahead::over(layout, filter_at(panel.begin, sources.begin), size(panel), size(sources), calls);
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
    Lookahead next = step_after(panel, sources, depth * SIDE * VECTORS / SPAN * leads);
    for (int i = 0; i < SIDE; ++i) {
      const Images* images = scratch.images[sources.begin / DEPTH] + i * SIDE;
      Panel<MOST_TILES>* sums = scratch.sums + i * SIDE;
      const bool is_near = i == 0 || i == SIDE - 1;
      auto run = is_near ? lead<true, true> : lead<false, true>;
      if (LEADING && !keeps) run = is_near ? lead<true, false> : lead<false, false>;
      const i64 down = TAPS * BLOCK, near = i < SIDE / 2 ? -down : down;  // B and infinity reverse the taps
      for (int v = 0; v < VECTORS; v += SPAN) {
        const f32* middle = filters[v] + down;
        const FilterRow row{middle + near, middle, middle - near, f32(i % 2 ? A : -A), depth};
        for (i64 at = 0; at < leads; ++at)
          run(row, {images, scratch.panels, sums, at * LEADING, v, adds}, next);
      }
      for (int j = 0; keeps && j < SIDE; ++j)
        for (i64 t = LEADING; t < rows; t += height) {
          const auto kernel = kernel_for<DEPTH, 1>(lesser(height, rows - t));
          kernel(images[j].at[t], scratch.panels[j].at, sums[j].at + t, depth, adds);
        }
    }
  }

  // The transforms spread an infinity or a NaN over its whole tile, and may overflow where the sum does not.
  void convolve_directly(const Strip& strip, i64 t, i64 target) const {
    V sum[TILE][TILE] = {};
    for (i64 source = 0; source < shape.sources; source += DEPTH) {
      read_patch(problem.image, TAPS - 1, {strip.sample, strip.y, strip.x + t * TILE, 1}, sources_at(source));
      const f32* filter = filters_at(target, sources_at(source));
      for (i64 k = 0; k < size(sources_at(source)); ++k)
        for (int tap = 0; tap < AREA; ++tap, filter += BLOCK)
          FL_UNROLL for (int i = 0; i < TILE; ++i) FL_UNROLL for (int j = 0; j < TILE; ++j)
            sum[i][j] = scaled_plus(patch[i + tap / TAPS][j + tap % TAPS][k], read<L>(filter), sum[i][j]);
    }
    for (int i = 0; i < TILE; ++i)
      for (int j = 0; j < TILE; ++j) write(&scratch.result[i][t * TILE + j][target % PANEL], sum[i][j]);
  }

  void finish(const Strip& strip, i64 first, Range panel) const {
    Scratch& own = scratch;
    for (i64 t = 0; t < strip.tiles; ++t)
      for (i64 v = 0; v * L < size(panel); ++v) {
        V totals[TILE] = {};
        both_ways<SIDE, TILE, transform_sums>(
            [&](int i, int j) FL_LAMBDA { return own.sums[i * SIDE + j].at[first + t][v]; },
            [&](int i, int j, V y) FL_LAMBDA {
              write(&own.result[i][t * TILE + j][v * L], y);
              totals[j] += y;
            });
        if (any(is_not_finite((totals[0] + totals[1]) + (totals[2] + totals[3]))))
          convolve_directly(strip, t, panel.begin + v * L);
      }
    const Range pixels = block_at(strip.x, strip.tiles * TILE, shape.width);
    for (i64 i = 0; i < lesser(TILE, shape.height - strip.y); ++i)
      problem.epilogue(args, team, {row_number(strip, i), pixels, panel}, own.result[i][0], PANEL);
  }

  void transform() const {
    each_strip(tiles, [&](const Strip& strip, i64 first) {
      for (i64 source = 0; source < shape.sources; source += DEPTH)
        transform_images(problem.image, strip, sources_at(source), scratch.images[source / DEPTH], first);
    });
    for (i64 t = size(tiles); t < rows; ++t)
      for (i64 source = 0; source < shape.sources; source += DEPTH)
        for (Images& each : scratch.images[source / DEPTH]) clear(each.at[t]);
  }

  void convolve(i64 target) const {
    const Range panel = targets_at(target);
    for (i64 source = 0; source < shape.sources; source += DEPTH) multiply_step(panel, sources_at(source));
    each_strip(tiles, [&](const Strip& strip, i64 first) { finish(strip, first, panel); });
  }
};

}  // namespace

// A task is one panel of one block. Each block transforms the filters anew, so there are as few as can be.
FL_EXPORT void fuseline_driver(const Convolution& problem, const i64* args, const Team& team) {
  const i64 tiles = count_tiles(problem), panels = ceil_div(problem.targets, PANEL);
  const i64 for_threads = lesser(team.count / (problem.groups * panels), ceil_div(tiles, 4));
  const i64 blocks = greater(ceil_div(tiles, MOST_TILES), for_threads);
  Patch& patch = ((Scratch*)team.scratch)->patch;
  if (problem.sources % L) clear(patch);
  TaskQueue queue{team, problem.groups * blocks * panels};
  for (i64 task, transformed = -1; (task = queue.take()) >= 0; transformed = task / panels) {
    const i64 at = task / panels;
    const Tiling tiling{problem, args, team, at / blocks, patch};
    const TileBlock block{tiling, problem, part(tiles, at % blocks, blocks)};
    if (at != transformed) block.transform();
    block.convolve(task % panels * PANEL);
  }
}

}  // namespace fl::winograd
