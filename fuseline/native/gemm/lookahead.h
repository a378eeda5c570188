// The memory that a GEMM needs next. The micro-kernels prefetch it at an even pace, since a burst of misses
// would take all the fill buffers and starve the FMAs.
#pragma once
#include "simd/vec.h"

namespace fl::gemm {

// Hides a loop counter's value, or the compiler trades it for more counters than there are registers.
template <class Counter> FL_INLINE void pin(Counter& counter) { asm("" : "+r"(counter)); }

// Skylake decodes a loop anew in each turn if one of its branches touches a 32-byte boundary.
template <class Tested> FL_INLINE void align_branch_on(Tested& tested) {
#if defined(__x86_64__)
  asm volatile(".p2align 5,,10" : "+r"(tested));
#endif
}

// AMD's cores stream packed panels from memory faster if they prefetch every line, and all the way into L1.
#if defined(FL_AMD)
constexpr int STREAMING_LOCALITY = 3, LONGEST_PACKED_PACE = 32;
#else
constexpr int STREAMING_LOCALITY = 2, LONGEST_PACKED_PACE = 100;
#endif

// Rows of memory, in bytes.
struct Region {
  const char* row;
  i64 rows, row_bytes, stride;
};

struct Lookahead {
  static constexpr int MOST_REGIONS = 6;

  const char *at, *row_end;
  i64 pace, bytes;
  Region *current, *end, regions[MOST_REGIONS];

  void clear() { end = regions, bytes = 0; }

  void add(Region region) {
    if (!region.row || region.rows <= 0) return;
    if (region.stride <= region.row_bytes && region.stride >= 0)
      region.row_bytes += (region.rows - 1) * region.stride, region.rows = 1;
    i64 misalignment = u64(region.row) % CACHE_LINE;
    region.row -= misalignment;
    region.row_bytes = (region.row_bytes + misalignment + CACHE_LINE - 1) & -CACHE_LINE;
    bytes += region.rows * region.row_bytes;
    *end++ = region;
  }

  // Spreads the regions over so many prefetches, finishing a little early.
  void start(f32 prefetches) {
    pace = f32(bytes) / (prefetches + 1) * 1.05f + 1;
    current = regions;
    at = current == end ? rest() : begin_row();
  }

  FL_INLINE const char* next_row() {
    if (--current->rows > 0) current->row += current->stride;
    else if (++current == end) return rest();
    return begin_row();
  }

  FL_INLINE const char* begin_row() { return row_end = current->row + current->row_bytes, current->row; }
  FL_INLINE const char* rest() { return pace = 0, row_end = (const char*)this + 1, (const char*)this; }
};

}  // namespace fl::gemm
