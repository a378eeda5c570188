// The driver for the gradient of 3 by 3 filters. See winograd/winograd.h for its contract.
//
// A task has some sources and some targets. It goes through all tiles, in blocks that the shape alone fixes:
// at each point it sums the image's transform times the gradient's, and then transforms the sums to taps.
// Taps that are not finite, or that may be mostly rounding error, are summed again directly.

#define FL_DEPTH 64
#include "winograd/tile.h"

namespace fl::winograd {
namespace {

// The filter's gradient runs the transforms of the filters and of the sums backwards.
FL_INLINE void transform_gradient(const V (&y)[TILE], V (&e)[SIDE]) {
  const V even_a = scaled_plus(A * A, y[2], y[0]), odd_a = scaled_plus(A * A, y[3], y[1]);
  const V even_b = scaled_plus(B * B, y[2], y[0]), odd_b = scaled_plus(B * B, y[3], y[1]);
  e[0] = y[0], e[5] = y[3];
  e[1] = scaled_plus(A, odd_a, even_a), e[2] = minus_scaled(even_a, A, odd_a);
  e[3] = scaled_plus(B, odd_b, even_b), e[4] = minus_scaled(even_b, B, odd_b);
}

FL_INLINE void transform_to_taps(const V (&m)[SIDE], V (&g)[TAPS]) {
  const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  g[0] = scaled_plus(AT_A, even_a, scaled_plus(AT_B * A * A, even_b, m[0]));
  g[1] = scaled_plus(AT_A * A, odd_a, f32(AT_B * A) * odd_b);
  g[2] = scaled_plus(AT_A * A * A, even_a, scaled_plus(AT_B, even_b, m[5]));
}

constexpr int TARGETS = DEPTH, WIDTH = TARGETS / L;  // in a task

// Shares of the largest sum, for one block of tiles. A tap below the first may be a sum of zeros, and has its
// terms measured. So has any tap that is not large ENOUGH by itself, if one of its channels is uneven.
// Below the second a tap is within its rounding error of zero. Between even channels, one of them sparse, it
// is made zero unmeasured: behind a ReLU such sums of zeros are too many to go through.
constexpr f32 DOUBTFUL = 0x1p-18f, NOISE = 0x1p-21f;

// One tap of one source, for a vector of targets.
struct Doubt {
  u8 source, tap, vector;
  bool is_finite;  // or else its terms count even where the image is zero
};
// A doubtful tap's direct sum so far, and for each lane, how much the magnitudes of its terms must still
// add up to before the tap counts as accurate.
struct Recount {
  V sum, lacking;
  FL_INLINE Mask<L> is_short() const { return ~(lacking <= 0); }
};

// The thresholds for the taps of one source and one vector of targets.
struct Limits {
  V noise, doubtful, enough;
  Mask<L> exists;

  // No terms make up for a sum that is not finite.
  FL_INLINE Recount recount(V sum) const {
    const Mask<L> is_small = (magnitude(sum) >= noise) & (magnitude(sum) < doubtful);
    return {V{}, exists ? (is_small ? enough : V{}) + (sum - sum) : V{}};
  }
};

// What is known of a vector of sources, or of targets.
struct Channels {
  Spread spread;
  V share;  // of the largest sum, below which a tap is doubtful
  Mask<L> is_sparse;
};

struct Scratch {
  Patch patch;
  V taps[DEPTH * AREA][WIDTH], peaks[DEPTH][WIDTH];
  Channels sources[WIDTH], targets[WIDTH];
  Doubt doubts[DEPTH * AREA * WIDTH + 1];
  union {
    struct {
      Panel<HEIGHT> sums[POINTS];
      Panel<MOST_TILES> gradients[TARGETS / PANEL][POINTS];
      Images images[POINTS];
    };
    struct {
      Patch gradient_patch;
      Recount recounts[DEPTH][AREA][WIDTH];
    };
  };
};
static_assert(sizeof(Scratch) <= WINOGRAD_SCRATCH_BYTES);

FL_INLINE void include(Range& channels, i64 vector) {
  channels = {lesser(channels.begin, vector * L), greater(channels.end, (vector + 1) * L)};
}
FL_INLINE Range within(Range whole, Range part) {
  return block_at(whole.begin + part.begin, size(part), whole.end);
}

struct Task : Tiling {
  const Gradient& problem;
  const Range sources, targets;

  Scratch& scratch = *(Scratch*)team.scratch;
  const i64 panels = ceil_div(size(targets), PANEL), tiles = count_tiles(shape);
  const i64 blocks = ceil_div(tiles, MOST_TILES);
  const f32 growth = __builtin_sqrtf(blocks);  // of rounding errors
  i64 doubts = 0;

  FL_INLINE i64 row_of(i64 source, int tap) const {
    return problem.by_tap ? tap * DEPTH + source : source * AREA + tap;
  }

  void transform_operands(const Strip& strip, i64 first) const {
    Scratch& own = scratch;
    transform_images(problem.image, strip, sources, own.images, first);
    for (i64 t = first; t < first + strip.tiles; ++t)
      for (i64 v = 0; v * L < size(sources); ++v)
        own.sources[v].spread.take(
            [&](int point) FL_LAMBDA { return read<L>(&own.images[point].at[t][v * L]); });
    read_patch(problem.gradient, 0, strip, targets);
    for (i64 t = 0; t < strip.tiles; ++t)
      for (i64 v = 0; v < panels * VECTORS; ++v) {
        Panel<MOST_TILES>* to = own.gradients[v / VECTORS];
        const auto at = [&](int point) FL_LAMBDA -> V& { return to[point].at[first + t][v % VECTORS]; };
        both_ways<TILE, SIDE, transform_gradient>(
            [&](int i, int j) FL_LAMBDA { return read<L>(&own.patch[i][t * TILE + j][v * L]); },
            [&](int i, int j, V e) FL_LAMBDA { at(i * SIDE + j) = e; });
        own.targets[v].spread.take(at);
      }
  }

  void judge(Channels* channels, Range range) const {
    for (i64 v = 0; v < WIDTH; ++v) {
      Channels& own = channels[v];
      own.share = own.spread.is_uneven() ? splat<L>(ENOUGH) : splat<L>(DOUBTFUL * growth);
      own.is_sparse = own.spread.is_sparse(tiles, first_lanes(size(range) - v * L));
    }
  }

  FL_INLINE V share_of(i64 source, i64 v) const {
    return larger(scratch.targets[v].share, splat<L>(scratch.sources[source / L].share[source % L]));
  }

  // Where products cancel at every point, the sums are themselves rounding errors, and tell no scale.
  FL_INLINE V least_peak(i64 source, i64 v) const {
    return scratch.targets[v].spread.peak * (scratch.sources[source / L].spread.peak[source % L] / 32);
  }

  FL_INLINE Limits limits_of(i64 source, i64 v) const {
    const V peak = scratch.peaks[source][v], share = share_of(source, v);
    const i32 has_sparse_source = scratch.sources[source / L].is_sparse[source % L];
    const Mask<L> is_sparse = scratch.targets[v].is_sparse | has_sparse_source;
    const V noise = is_sparse & (share != ENOUGH) & ~is_not_finite(peak) ? peak * (NOISE * growth) : V{};
    return {noise, peak * share, peak * ENOUGH, first_lanes(size(targets) - v * L)};
  }

  // Clears the taps that are only noise, and lists those that stay doubtful.
  __attribute__((noinline)) void examine(i64 source, i64 v) {
    const Limits limits = limits_of(source, v);
    i64 count = doubts;
    FL_UNROLL for (int tap = 0; tap < AREA; ++tap) {
      V& sum = scratch.taps[row_of(source, tap)][v];
      sum = magnitude(sum) < limits.noise ? V{} : sum;
      scratch.doubts[count] = {u8(source), u8(tap), u8(v)};
      count += any(limits.recount(sum).is_short());
    }
    doubts = count;
  }

  // Adds a block of tiles to the taps of some sources.
  template <bool IS_LAST> void add_products(Range block, i64 panel, Range rows) {
    Scratch& own = scratch;
    const auto kernel = kernel_for<1, DEPTH>(size(rows));
    for (int at = 0; at < POINTS; ++at) {
      const f32* images = own.images[at].at[0] + rows.begin;
      kernel(images, own.gradients[panel][at].at, own.sums[at].at, size(block), false);
    }
    const i64 tap_rows = row_of(0, 1);
    for (i64 source = rows.begin; source < rows.end; ++source)
      for (i64 v = panel * VECTORS, corner = row_of(source, 0); v < (panel + 1) * VECTORS; ++v) {
        const i64 row = source - rows.begin;
        const auto sum_at = [&](int point) FL_LAMBDA { return own.sums[point].at[row][v % VECTORS]; };
        V peak = larger(largest_point(sum_at), block.begin ? own.peaks[source][v] : V{});
        V least = splat<L>(__builtin_inff()), total{};
        both_ways<SIDE, TAPS, transform_to_taps>(
            [&](int i, int j) FL_LAMBDA { return sum_at(i * SIDE + j); },
            [&](int i, int j, V g) FL_LAMBDA {
              V& tap = own.taps[corner + (i * TAPS + j) * tap_rows][v];
              tap = g = block.begin ? tap + g : g;
              least = smaller(least, g), total += magnitude(g);
            });
        if (IS_LAST) peak = larger(peak, total != 0 ? least_peak(source, v) : V{});
        own.peaks[source][v] = peak;
        if (IS_LAST && any((least < peak * share_of(source, v)) | is_not_finite(total)))
          examine(source, v);
      }
  }

  // For each tap and source, the largest magnitude that it meets in the patch.
  void find_peaks_met(Range read_sources, i64 width, f32 (&met)[AREA][DEPTH]) const {
    for (i64 k = 0; k < size(read_sources); k += L) {
      V rows[SIDE][TAPS];
      FL_UNROLL for (int i = 0; i < SIDE; ++i) {
        const auto pixel = [&](i64 j) FL_LAMBDA { return read<L>(&patch[i][j][k]); };
        V inner{};
        for (i64 j = 2; j < width; ++j) inner = larger(inner, pixel(j));
        const V left = larger(inner, pixel(1)), right = larger(inner, pixel(width));
        rows[i][0] = larger(left, pixel(0)), rows[i][1] = larger(left, right);
        rows[i][2] = larger(right, pixel(width + 1));
      }
      FL_UNROLL for (int tap = 0; tap < AREA; ++tap) {
        const int i = tap / TAPS, j = tap % TAPS;
        const V upper = larger(rows[i][j], rows[i + 1][j]), lower = larger(rows[i + 2][j], rows[i + 3][j]);
        write(&met[tap][read_sources.begin + k], larger(upper, lower));
      }
    }
  }

  // Adds a strip's terms, from patches that begin at these channels. Returns whether the doubt remains.
  FL_INLINE bool add_terms(Doubt doubt, const Strip& strip, i64 source, i64 target) const {
    const i64 height = height_of(strip), width = width_of(strip);
    const auto image = (const PatchRow*)&patch[doubt.tap / TAPS][doubt.tap % TAPS][doubt.source - source];
    const auto gradient = (const PatchRow*)&scratch.gradient_patch[0][0][doubt.vector * L - target];
    V sums[TILE] = {}, sizes[TILE] = {};
    for (i64 j = 0; j < width; ++j)
      FL_UNROLL for (int i = 0; i < TILE; ++i)
        if (i < height) {
          const V term = image[i][j][0] * read<L>(gradient[i][j]);
          sums[i] += term, sizes[i] += magnitude(term);
        }
    Recount& recount = scratch.recounts[doubt.source][doubt.tap][doubt.vector];
    recount.sum += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    recount.lacking -= (sizes[0] + sizes[1]) + (sizes[2] + sizes[3]);
    return any(recount.is_short());
  }

  // Takes the first doubts through a strip, and reads only their channels. Returns how many remain.
  // Those that last mostly belong to sparse sources, so zeros of the image are skipped.
  i64 recount_strip(const Strip& strip, i64 count) const {
    Doubt* listed = scratch.doubts;
    Range of_image{DEPTH, 0}, of_gradient{TARGETS, 0};
    for (i64 at = 0; at < count; ++at) include(of_image, listed[at].source / L);
    read_patch(problem.image, TAPS - 1, strip, within(sources, of_image));
    f32 met[AREA][DEPTH];
    find_peaks_met(of_image, width_of(strip), met);
    const auto adds = [&](Doubt doubt) { return !doubt.is_finite || met[doubt.tap][doubt.source] != 0; };
    for (i64 at = 0; at < count; ++at)
      if (adds(listed[at])) include(of_gradient, listed[at].vector);
    if (!of_gradient.end) return count;
    const Tiling gradients{shape, args, team, group, scratch.gradient_patch};
    gradients.read_patch(problem.gradient, 0, strip, within(targets, of_gradient));
    i64 kept = 0;
    for (i64 at = 0; at < count; ++at) {
      const Doubt doubt = listed[kept] = listed[at];
      kept += !adds(doubt) || add_terms(doubt, strip, of_image.begin, of_gradient.begin);
    }
    return kept;
  }

  // Sums the doubtful taps directly, each until its terms prove large enough. One strip usually does that.
  void mend() const {
    Scratch& own = scratch;
    i64 count = doubts;
    for (i64 at = 0; at < count; ++at) {
      Doubt& doubt = own.doubts[at];
      const V sum = own.taps[row_of(doubt.source, doubt.tap)][doubt.vector];
      const Recount recount = limits_of(doubt.source, doubt.vector).recount(sum);
      own.recounts[doubt.source][doubt.tap][doubt.vector] = recount;
      doubt.is_finite = !any(is_not_finite(recount.lacking));
    }
    if (size(targets) % L) clear(own.gradient_patch);
    for_each_strip({0, tiles}, [&](const Strip& strip, i64) {
      if (count) count = recount_strip(strip, count);
    });
    for (i64 at = 0; at < count; ++at) {
      const Doubt doubt = own.doubts[at];
      const Recount& recount = own.recounts[doubt.source][doubt.tap][doubt.vector];
      V& sum = own.taps[row_of(doubt.source, doubt.tap)][doubt.vector];
      sum = recount.is_short() ? recount.sum : sum;
    }
  }

  void run() {
    clear(scratch.sources), clear(scratch.targets);
    for (i64 at = 0; at < blocks; ++at) {
      const Range block = part(tiles, at, blocks);
      for_each_strip(block, [&](const Strip& strip, i64 first) { transform_operands(strip, first); });
      if (block.end == tiles) judge(scratch.sources, sources), judge(scratch.targets, targets);
      for (i64 panel = 0; panel < panels; ++panel)
        for (i64 source = 0; source < size(sources); source += HEIGHT) {
          const Range rows = block_at(source, HEIGHT, size(sources));
          if (block.end < tiles) add_products<false>(block, panel, rows);
          else add_products<true>(block, panel, rows);
        }
    }
    if (doubts) mend();
    const Range flat{sources.begin * AREA, sources.end * AREA};
    for (int tap = 0; tap < (problem.by_tap ? AREA : 1); ++tap) {
      const i64 batch = problem.by_tap ? group * AREA + tap : group;
      const Block block{batch, problem.by_tap ? sources : flat, targets};
      problem.epilogue(args, team, block, (f32*)scratch.taps[row_of(0, tap)], TARGETS);
    }
  }
};

}  // namespace

FL_EXPORT void fuseline_driver(const Gradient& problem, const i64* args, const Team& team) {
  const Shape& shape = problem.shape;
  const i64 across = ceil_div(shape.targets, TARGETS);
  i64 step = DEPTH;
  while (step > BLOCK && shape.groups * across * ceil_div(shape.sources, step) < team.count) step /= 2;
  const i64 down = ceil_div(shape.sources, step);
  Patch& patch = ((Scratch*)team.scratch)->patch;
  clear(patch);
  TaskQueue queue{team, shape.groups * across * down};
  for (i64 task; (task = queue.take()) >= 0;) {
    const Range sources = block_at(task % down * step, step, shape.sources);
    const Range targets = block_at(task / down % across * TARGETS, TARGETS, shape.targets);
    Task{{shape, args, team, task / down / across, patch}, problem, sources, targets}.run();
  }
}

}  // namespace fl::winograd
