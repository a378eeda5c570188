// The numbers that the compiler and this library must agree on. constants.py reads them from this file, so
// each has a line of its own, and is a literal or a shifted literal.
#pragma once

namespace fl {

// The bits of a kernel's faults. Each `errors.Requirement` has one, from FIRST_REQUIREMENT upward.
constexpr int INDEX_OUT_OF_RANGE = 1;
constexpr int DIVISION_BY_ZERO = 2;
constexpr int FIRST_REQUIREMENT = 4;

constexpr int CACHE_LINE = 64;  // bytes

constexpr int ROW_TILE_STATE_BYTES = 8 << 10;  // of scratch, for the threads that share a row tile

constexpr int SORT_MARGIN = 64;  // keys of scratch at each end of a row

constexpr int GEMM_SCRATCH_BYTES = 2 << 20;  // for each thread
constexpr int GEMM_MAX_PRODUCTS = 4;         // in one kernel
constexpr int GEMM_MAX_TOUCHED = 3;          // buffers of an epilogue that are prefetched
constexpr int GEMM_MAX_DEPTH_UNIT = 1024;    // values of the depth that a fill computes together

constexpr int VNNI_WORD = 4;          // values of the depth in one 32-bit lane
constexpr int VNNI_ZERO_POINT = 128;  // what unsigned panels add to each element

// Weights in groups. Stored models rely on the first two, and on VNNI_WORD.
constexpr int GROUP_PANEL = 16;           // outputs whose words lie side by side
constexpr int GROUP_BLOCK = 32;           // inputs that are rounded together, unless groups are cut finer
constexpr int GROUP_MAX_DEPTH = 1 << 16;  // that the driver can stage

// Operands that are rounded to codes of 16 bits. A block of codes has an L2 norm of at most one of these, and
// so by Cauchy-Schwarz no sum over a block overflows 32 bits. Rounding may add up to 12 to each norm.
constexpr int ROUNDED_BLOCK = 128;           // values of the depth that share a step
constexpr int ROUNDED_NORM = 32700;          // in the driver; it bounds each code too
constexpr int ROUNDED_FROZEN_NORM = 65600;  // of weights that are rounded ahead of the call

constexpr int ATTENTION_MAX_DOTS = 2;      // products in one kernel's scores
constexpr int ATTENTION_MAX_SUMS = 2;      // weighted sums in one kernel
constexpr int ATTENTION_KEYS = 128;        // in a block
constexpr int ATTENTION_GROUP_ROWS = 288;  // that go through a block of keys together
constexpr int ATTENTION_TILE_SIZE = 8192;  // elements of scratch for one block of products or of weights
constexpr int ATTENTION_SPLIT_BYTES = 256 << 10;  // of scratch, for the partial sums of single rows
constexpr int ATTENTION_ROUNDED_BYTES = 336 << 10;  // of scratch, for codes of 16 bits
constexpr int ATTENTION_ROUNDED_LENGTH = 96;        // the fewest rows and keys that repay their rounding
constexpr int ATTENTION_ROUNDED_WIDTH = 32;         // and the narrowest head that does
// A score this far below its row's peak has no weight. Smaller weights would soon be denormal.
constexpr int NEGLIGIBLE_IN_FLOAT32 = 69;
constexpr int NEGLIGIBLE_IN_FLOAT64 = 600;

constexpr int WINOGRAD_TAPS = 3;                 // along each side of a filter; or one fewer
constexpr int WINOGRAD_TILE = 4;                 // results along each side of a tile
constexpr int WINOGRAD_BLOCK = 16;               // output channels whose filters lie together
constexpr int WINOGRAD_STEP = 32;                // input channels that a convolution sums in registers
constexpr int WINOGRAD_SCRATCH_BYTES = 1 << 20;  // for each thread
constexpr int WINOGRAD_STEP_BYTES = 132 << 10;   // further scratch for each step of a convolution

constexpr int ARENA_PATIENCE = 100;           // calls in a row that do not need an arena, after which it is freed
constexpr int ARENA_SPARE_BYTES = 16 << 20;  // so little is not worth giving back

// A call of a saved model fails with one of these, or else with the bit of a kernel's fault.
constexpr int SAVED_REFUSED = 1 << 29;
constexpr int SAVED_OUT_OF_MEMORY = 1 << 30;
constexpr int SAVED_ERROR_BYTES = 1024;
constexpr int SAVED_MOST_DIMENSIONS = 16;

}  // namespace fl
