// The driver for the gradient of 3 by 3 filters. See winograd.h for its contract.
//
// A task has some sources and some targets. It goes through all tiles, in blocks that the shape alone fixes:
// at each point it sums the image's transform times the gradient's, and then transforms the sums to taps.

#define FL_DEPTH 64
#include "winograd_tile.h"

namespace fl::winograd {
namespace {

constexpr int TARGETS = DEPTH, WIDTH = TARGETS / L;  // in a task
using Taps = V[DEPTH * AREA][WIDTH];

struct Scratch {
  Patch patch;
  Taps taps, direct_taps;
  Panel<HEIGHT> sums[POINTS];
  Panel<MOST_TILES> gradients[TARGETS / PANEL][POINTS];
  Images images[POINTS];
};
static_assert(sizeof(Scratch) <= SCRATCH_BYTES);

struct Task : Tiling {
  const Gradient& problem;
  const Range sources, targets;

  Scratch& scratch = *(Scratch*)team.scratch;
  const i64 panels = ceil_div(size(targets), PANEL), tiles = count_tiles(shape);

  FL_INLINE i64 row_of(i64 source, int tap) const {
    return problem.by_tap ? tap * DEPTH + source : source * AREA + tap;
  }

  void transform_gradients(const Strip& strip, i64 first) const {
    read_patch(problem.gradient, 0, strip, targets);
    Scratch& own = scratch;
    for (i64 t = 0; t < strip.tiles; ++t)
      for (i64 v = 0; v < panels * VECTORS; ++v) {
        Panel<MOST_TILES>* to = own.gradients[v / VECTORS];
        both_ways<TILE, SIDE, transform_gradient>(
            [&](int i, int j) FL_LAMBDA { return read<L>(&own.patch[i][t * TILE + j][v * L]); },
            [&](int i, int j, V e) FL_LAMBDA { to[i * SIDE + j].at[first + t][v % VECTORS] = e; });
      }
  }

  // Adds a block of tiles to the taps of some sources. Returns a sum of what it leaves there.
  V add_products(Range block, i64 panel, Range rows) const {
    Scratch& own = scratch;
    const auto kernel = kernel_for<1, DEPTH>(size(rows));
    for (int at = 0; at < POINTS; ++at) {
      const f32* images = own.images[at].at[0] + rows.begin;
      kernel(images, own.gradients[panel][at].at, own.sums[at].at, size(block), false);
    }
    const i64 tap_rows = row_of(0, 1);
    V totals[TAPS] = {};
    for (i64 row = 0; row < size(rows); ++row)
      for (i64 v = 0, corner = row_of(rows.begin + row, 0); v < VECTORS; ++v)
        both_ways<SIDE, TAPS, transform_to_taps>(
            [&](int i, int j) FL_LAMBDA { return own.sums[i * SIDE + j].at[row][v]; },
            [&](int i, int j, V g) FL_LAMBDA {
              V& tap = own.taps[corner + (i * TAPS + j) * tap_rows][panel * VECTORS + v];
              totals[j] += tap = block.begin ? tap + g : g;
            });
    return totals[0] + totals[1] + totals[2];
  }

  void add_directly(const Strip& strip, i64 i, i64 j) const {
    V gradient[WIDTH] = {};
    const Row pixel{row_number(strip, i), {strip.x + j, strip.x + j + 1}, targets};
    problem.gradient(args, team, pixel, (f32*)gradient, TARGETS);
    for (i64 source = 0; source < size(sources); ++source)
      for (int tap = 0; tap < AREA; ++tap)
        for (int v = 0; v < WIDTH; ++v) {
          V& sum = scratch.direct_taps[row_of(source, tap)][v];
          sum = scaled_plus(patch[i + tap / TAPS][j + tap % TAPS][source], gradient[v], sum);
        }
  }

  // The transforms turn an infinity into NaNs at all nine taps, and may overflow where the sum does not.
  void mend() const {
    clear(scratch.direct_taps);
    each_strip({0, tiles}, [&](const Strip& strip, i64) {
      read_patch(problem.image, TAPS - 1, strip, sources);
      for (i64 i = 0; i < lesser(TILE, shape.height - strip.y); ++i)
        for (i64 j = 0; j < lesser(strip.tiles * TILE, shape.width - strip.x); ++j) add_directly(strip, i, j);
    });
    for (i64 row = 0; row < DEPTH * AREA; ++row)
      for (i64 v = 0; v < WIDTH; ++v) {
        V& tap = scratch.taps[row][v];
        tap = is_not_finite(tap) ? scratch.direct_taps[row][v] : tap;
      }
  }

  void run() const {
    V total{};
    for (i64 at = 0, blocks = ceil_div(tiles, MOST_TILES); at < blocks; ++at) {
      const Range block = part(tiles, at, blocks);
      each_strip(block, [&](const Strip& strip, i64 first) {
        transform_images(problem.image, strip, sources, scratch.images, first);
        transform_gradients(strip, first);
      });
      for (i64 panel = 0; panel < panels; ++panel)
        for (i64 source = 0; source < size(sources); source += HEIGHT)
          total += add_products(block, panel, block_at(source, HEIGHT, size(sources)));
    }
    if (any(is_not_finite(total))) mend();
    const Range flat{sources.begin * AREA, sources.end * AREA};
    for (int tap = 0; tap < (problem.by_tap ? AREA : 1); ++tap) {
      const Row row = problem.by_tap ? Row{group * AREA + tap, sources, targets} : Row{group, flat, targets};
      problem.epilogue(args, team, row, (const f32*)scratch.taps[row_of(0, tap)], TARGETS);
    }
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Gradient& problem, const i64* args, const Team& team) {
  const i64 across = ceil_div(problem.targets, TARGETS);
  i64 step = DEPTH;
  while (step > BLOCK && problem.groups * across * ceil_div(problem.sources, step) < team.count) step /= 2;
  const i64 down = ceil_div(problem.sources, step);
  Patch& patch = ((Scratch*)team.scratch)->patch;
  clear(patch);
  TaskQueue queue{team, problem.groups * across * down};
  for (i64 task; (task = queue.take()) >= 0;) {
    const Range sources = block_at(task % down * step, step, problem.sources);
    const Range targets = block_at(task / down % across * TARGETS, TARGETS, problem.targets);
    Task{{problem, args, team, task / down / across, patch}, problem, sources, targets}.run();
  }
}

}  // namespace fl::winograd
