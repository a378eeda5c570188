// The driver for the gradient of 3 by 3 filters. See winograd.h for its contract.
//
// A task has some sources and one panel of targets. It goes through all tiles, in blocks that the shape alone
// fixes: at each point it sums the image's transform times the gradient's, and transforms the sums to taps.

#include "winograd_tile.h"

namespace fl::winograd {
namespace {

using Taps = V[DEPTH * AREA][VECTORS];

struct Scratch {
  Patch patch;
  Taps taps, direct_taps;
  Panel<HEIGHT> sums[POINTS];
  Panel<MOST_TILES> gradients[POINTS];
  Images images[POINTS];
};
static_assert(sizeof(Scratch) <= SCRATCH_BYTES + STEP_BYTES);

struct Task : Tiling {
  const Gradient& problem;
  const Range sources, targets;

  Scratch& scratch = *(Scratch*)team.scratch;
  const i64 vectors = ceil_div(size(targets), L), tiles = count_tiles(shape);

  FL_INLINE i64 row_of(i64 source, int tap) const {
    return problem.by_tap ? tap * size(sources) + source : source * AREA + tap;
  }

  void transform_gradients(const Strip& strip, i64 first) const {
    read_patch(problem.gradient, 0, strip, targets);
    Scratch& own = scratch;
    for (i64 t = 0; t < strip.tiles; ++t)
      for (i64 v = 0; v < vectors; ++v)
        both_ways<TILE, SIDE, transform_gradient>(
            [&](int i, int j) FL_LAMBDA { return read<L>(&own.patch[i][t * TILE + j][v * L]); },
            [&](int i, int j, V e) FL_LAMBDA { own.gradients[i * SIDE + j].at[first + t][v] = e; });
  }

  void add_block(Range block) const {
    each_strip(block, [&](const Strip& strip, i64 first) {
      transform_images(problem.image, strip, sources, scratch.images, first);
      transform_gradients(strip, first);
    });
    Scratch& own = scratch;
    const i64 tap_rows = row_of(0, 1);
    for (i64 first = 0; first < size(sources); first += HEIGHT) {
      const i64 rows = lesser(HEIGHT, size(sources) - first);
      const auto run = kernel_for<1, DEPTH>(rows, vectors);
      for (int at = 0; at < POINTS; ++at)
        run(own.images[at].at[0] + first, own.gradients[at].at, own.sums[at].at, size(block), false);
      for (i64 row = 0; row < rows; ++row)
        for (i64 v = 0, corner = row_of(first + row, 0); v < vectors; ++v)
          both_ways<SIDE, TAPS, transform_to_taps>(
              [&](int i, int j) FL_LAMBDA { return own.sums[i * SIDE + j].at[row][v]; },
              [&](int i, int j, V g) FL_LAMBDA {
                V& tap = own.taps[corner + (i * TAPS + j) * tap_rows][v];
                tap = block.begin ? tap + g : g;
              });
    }
  }

  // The transforms turn an infinity into NaNs at all nine taps, and may overflow where the sum does not.
  void mend() const {
    __builtin_memset(scratch.direct_taps, 0, sizeof(Taps));
    each_strip({0, tiles}, [&](const Strip& strip, i64) {
      read_patch(problem.image, TAPS - 1, strip, sources);
      for (i64 i = 0; i < lesser(TILE, shape.height - strip.y); ++i)
        for (i64 j = 0; j < lesser(strip.tiles * TILE, shape.width - strip.x); ++j) {
          V gradient[VECTORS] = {};
          const i64 number = (strip.sample * shape.groups + group) * shape.height + strip.y + i;
          problem.gradient(args, team, {number, {strip.x + j, strip.x + j + 1}, targets}, (f32*)gradient, PANEL);
          for (i64 source = 0; source < size(sources); ++source)
            for (int tap = 0; tap < AREA; ++tap)
              for (int v = 0; v < VECTORS; ++v) {
                V& sum = scratch.direct_taps[row_of(source, tap)][v];
                sum = scaled_plus(patch[i + tap / TAPS][j + tap % TAPS][source], gradient[v], sum);
              }
        }
    });
    for (i64 row = 0; row < size(sources) * AREA; ++row)
      for (i64 v = 0; v < vectors; ++v)
        scratch.taps[row][v] = is_not_finite(scratch.taps[row][v]) ? scratch.direct_taps[row][v] : scratch.taps[row][v];
  }

  void run() const {
    const i64 blocks = ceil_div(tiles, MOST_TILES);
    for (i64 block = 0; block < blocks; ++block) add_block(part(tiles, block, blocks));
    Mask<L> spoilt{};
    for (i64 row = 0; row < size(sources) * AREA; ++row)
      for (i32 v = 0; v < vectors; ++v)
        spoilt |= is_not_finite(scratch.taps[row][v]) & (iota<i32, L>() < i32(size(targets)) - v * L);
    if (any(spoilt)) mend();
    if (!problem.by_tap)
      return problem.epilogue(args, team, {group, {sources.begin * AREA, sources.end * AREA}, targets}, (f32*)scratch.taps, PANEL);
    for (int tap = 0; tap < AREA; ++tap)
      problem.epilogue(args, team, {group * AREA + tap, sources, targets}, (f32*)scratch.taps[row_of(0, tap)], PANEL);
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Gradient& problem, const i64* args, const Team& team) {
  const i64 panels = ceil_div(problem.targets, PANEL);
  i64 step = DEPTH;
  while (step > BLOCK && problem.groups * panels * ceil_div(problem.sources, step) < team.count) step /= 2;
  const i64 steps = ceil_div(problem.sources, step);
  const Range tasks = share(team, problem.groups * panels * steps);
  for (i64 task = tasks.begin; task < tasks.end; ++task) {
    const Tiling tiling{problem, args, team, task / steps / panels, ((Scratch*)team.scratch)->patch};
    const Range sources = block_at(task % steps * step, step, problem.sources);
    Task{tiling, problem, sources, block_at(task / steps % panels * PANEL, PANEL, problem.targets)}.run();
  }
}

}  // namespace fl::winograd
