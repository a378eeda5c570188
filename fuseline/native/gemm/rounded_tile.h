// The micro-kernels for codes of 16 bits. Each sums one block exactly, and then scales and adds it in float32.
#pragma once
#include "gemm/blocks.h"
#include "gemm/rounding.h"

namespace fl::gemm {

constexpr int WIDEST = VECTOR_BYTES == 64 ? 4 : 2;  // vectors

// Adds to each lane the two products of its codes.
template <Method METHOD> FL_INLINE V add_pairs(V sums, V a, V b) {
#if defined(__AVX2__) && !defined(FL_VECTOR_BYTES)
  // The tile fills the registers. Left to itself, GCC spills the products, or loads the panel again for each.
  if constexpr (V products; METHOD != DOT)
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  else if constexpr (VECTOR_BYTES == 64) asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  else asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#elif defined(__x86_64__) && !defined(FL_VECTOR_BYTES)
  sums += multiply_shorts(Shorts(a), Shorts(b));
  asm volatile("" : "+x"(sums));
#else
  sums += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  return sums;
}

// sums[row * pitch + column] becomes, or grows by, the product of one block of the rows and one of a panel.
struct BlockJob {
  const i32* rows;  // BLOCK_WORDS apart
  const f32* row_steps;
  i64 row_count, words;
  const i32* panel;  // its line of steps
  i64 panel_pitch;
  f32* sums;
  i64 pitch;
  bool accumulates;
};

constexpr int UNROLL = 2, PACE = VECTOR_BYTES == 64 ? 4 : 1;
constexpr int height_for(int vectors) { return vectors == WIDEST ? 6 : 8; }
constexpr int prefetches_for(int height) { return height > 4 ? PACE : 2 * WIDEST; }  // in a turn

// Moves the job on, and goes on while the rows that are left nearly fill a tile.
template <Method METHOD, int HEIGHT, int WIDTH> void multiply_tiles(BlockJob& job, Prefetcher& prefetcher) {
  // The panel's step comes first: the product is then as far from overflow and underflow as the panel is.
  auto finish = [&](auto& sums) FL_LAMBDA {
    Floats steps[WIDTH];
    FL_UNROLL for (int v = 0; v < WIDTH; ++v) steps[v] = read<L>((const f32*)job.panel + v * L);
    const f32* const row_steps = job.row_steps;
    const i64 pitch = job.pitch;
    f32* to = job.sums;
    auto store = [&](bool accumulates) FL_LAMBDA {
      FL_UNROLL for (int row = 0; row < HEIGHT; ++row, pin(to += pitch)) {
        const Floats step = splat<L>(row_steps[row]);
        FL_UNROLL for (int v = 0; v < WIDTH; ++v) {
          const Floats earlier = accumulates ? read<L>(to + v * L) : Floats{};
          write(to + v * L, fma(convert<f32>(sums[row][v]) * steps[v], step, earlier));
        }
      }
    };
    job.accumulates ? store(true) : store(false);
    job.sums = to;
  };
  do {
    StridedRows<i32, BLOCK_WORDS, Fixed<1>> rows(job.rows);
    WordPanel<add_pairs<METHOD>> panel{{job.panel + job.panel_pitch, job.panel_pitch}};
    multiply_tile<HEIGHT, WIDTH, UNROLL, prefetches_for(HEIGHT), STREAMING_LOCALITY>(job.words, rows, panel,
                                                                                     &prefetcher, finish);
    job.rows += HEIGHT * BLOCK_WORDS, job.row_steps += HEIGHT, job.row_count -= HEIGHT;
  } while (job.row_count >= HEIGHT - 1);
}

// Any rows, in the tallest tiles that they nearly fill. So it may compute one row too many.
template <Method METHOD, int WIDTH = WIDEST>
void multiply_block(BlockJob job, i64 vectors, Prefetcher& prefetcher) {
  if constexpr (WIDTH > 1)
    if (vectors < WIDTH) return multiply_block<METHOD, WIDTH - 1>(job, vectors, prefetcher);
  if (job.row_count >= height_for(WIDTH) - 1) multiply_tiles<METHOD, height_for(WIDTH), WIDTH>(job, prefetcher);
  if (job.row_count > 2) multiply_tiles<METHOD, 4, WIDTH>(job, prefetcher);
  if (job.row_count > 0) multiply_tiles<METHOD, 2, WIDTH>(job, prefetcher);
}

// The prefetches that it issues for each word.
inline f32 prefetches_of_block(i64 rows, i64 vectors) {
  const i64 height = height_for(vectors), tall = quotient(rows + 1, height);
  const i64 low = rows > tall * height ? ceil_div(rows - tall * height, 4) : 0;
  return f32(tall * prefetches_for(height) + low * prefetches_for(4)) / UNROLL;
}

}  // namespace fl::gemm
