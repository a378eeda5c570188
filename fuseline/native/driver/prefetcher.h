// Prefetches the memory that a driver needs next. The micro-kernels do that at an even pace between their
// FMAs, since a burst of misses would take all the fill buffers and starve the FMAs.
#pragma once
#include "driver/driver.h"

namespace fl {

// Hides a loop counter's value, or the compiler trades it for more counters than there are registers.
template <class Counter> FL_INLINE void pin(Counter& counter) { asm("" : "+r"(counter)); }

// Skylake decodes a loop anew in each turn if one of its branches touches a 32-byte boundary.
template <class Tested> FL_INLINE void align_branch_on(Tested& tested) {
#if defined(__x86_64__)
  asm volatile(".p2align 5,,10" : "+r"(tested));
#endif
}

constexpr int INTO_LEVEL2 = 2, INTO_LEVEL1 = 3;  // as __builtin_prefetch counts

// AMD's cores stream packed panels from memory faster if they prefetch every line, and all the way into L1.
#if defined(FL_AMD)
constexpr int STREAMING_LOCALITY = INTO_LEVEL1, LONGEST_PACKED_PACE = 32;
#else
constexpr int STREAMING_LOCALITY = INTO_LEVEL2, LONGEST_PACKED_PACE = 100;
#endif

// Rows of memory, in bytes.
struct Region {
  const char* row;
  i64 rows, row_bytes, stride;
};

// The memory of a block. It is empty unless the block is contiguous along one of its sides.
inline Region region_of(const Place& place, const i64* args, const Block& block) {
  if (!place.locate || size(block.outer) <= 0) return {};
  auto* origin = (const char*)place.locate(args, block.batch, block.outer);
  if (!origin) return {};
  i64 bytes = place.element_bytes, outer = place.outer_stride * bytes, inner = place.inner_stride * bytes;
  origin += block.outer.begin * outer + block.inner.begin * inner;
  if (inner == bytes) return {origin, size(block.outer), size(block.inner) * bytes, outer};
  return outer == bytes ? Region{origin, size(block.inner), size(block.outer) * bytes, inner} : Region{};
}

// A driver calls `clear`, `add` for each region, and then `start`. A micro-kernel copies `cursor` into a
// register, passes that to `prefetch` in each turn of its loop, and at last copies it back.
struct Prefetcher {
  static constexpr int MOST_REGIONS = 7;

  const char *cursor, *row_end;
  i64 pace, bytes;  // from one prefetch to the next, and in all regions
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

  // The pace that spreads the regions over so many prefetches, and finishes a little early.
  i64 pace_for(f32 prefetches) const { return f32(bytes) / (prefetches + 1) * 1.05f + 1; }

  void start(i64 wanted_pace) {
    pace = wanted_pace, current = regions;
    cursor = current == end ? rest() : begin_row();
  }

  template <int COUNT, int LOCALITY = INTO_LEVEL2> FL_INLINE void prefetch(const char*& ahead) {
    FL_UNROLL for (int i = 0; i < COUNT; ++i, pin(ahead += pace)) __builtin_prefetch(ahead, 0, LOCALITY);
    align_branch_on(ahead);
    if (__builtin_expect(ahead >= row_end, 0)) ahead = next_row();
  }

 private:
  FL_INLINE const char* next_row() {
    if (--current->rows > 0) current->row += current->stride;
    else if (++current == end) return rest();
    return begin_row();
  }

  FL_INLINE const char* begin_row() { return row_end = current->row + current->row_bytes, current->row; }

  // Once all is fetched, the cursor stays on a line that is in the cache anyway.
  FL_INLINE const char* rest() { return pace = 0, row_end = (const char*)this + 1, (const char*)this; }
};

}  // namespace fl
