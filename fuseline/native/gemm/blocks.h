// Cuts a product into blocks, for the drivers of any element type.
#pragma once
#include "driver/prefetcher.h"
#include "gemm/gemm.h"

namespace fl::gemm {

// Older x86 divides 64 bits three times slower than 32, which tiny products would notice.
FL_INLINE i64 quotient(u64 a, u64 b) { return (a | b) >> 32 ? a / b : u32(a) / u32(b); }
FL_INLINE i64 quotient_up(i64 a, i64 b) { return quotient(a + b - 1, b); }

// Data that is used again may take half of L2, while everything else passes through the other half.
// The upper limit keeps the blocks within the scratch.
#if !defined(FL_LEVEL2_BYTES)  // the toolchain takes it from the target
#define FL_LEVEL2_BYTES (512 << 10)
#endif
constexpr i64 CACHED_BYTES = lesser(greater(FL_LEVEL2_BYTES, 256 << 10), 1280 << 10) / 2;

// An extent in parts of nearly equal length, cut at multiples of a unit.
struct Partition {
  i64 extent, unit, units, parts;

  Partition(i64 extent, i64 unit, i64 longest) : extent(extent), unit(unit) {
    units = quotient_up(extent, unit), parts = quotient_up(units, greater(quotient(longest, unit), 1));
  }
  bool can_be_cut() const { return parts < units; }
  f32 largest_share() const { return f32(quotient_up(units, parts)) / units; }
  i64 longest() const { return quotient_up(units, parts) * unit; }
  Range operator[](i64 index) const {
    if (parts == 1) return {0, extent};
    i64 begin = quotient(units * index, parts), end = quotient(units * (index + 1), parts);
    return {begin * unit, lesser(end * unit, extent)};
  }
};

}  // namespace fl::gemm
