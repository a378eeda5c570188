// Copies and fills stretches of elements as they lie in memory. A count may be zero.
#pragma once
#include "simd/memory.h"

namespace fl {

constexpr i64 LONG_STRETCH = 6 * VECTOR_BYTES;

// Calls put(byte) for whole vectors that cover a stretch of at least one. Those at its ends may overlap the
// others, which in a long stretch are aligned.
template <class Put> FL_INLINE void cover(const void* to, i64 bytes, Put put) {
  const i64 last = bytes - VECTOR_BYTES;
  if (bytes < LONG_STRETCH) {
    FL_UNROLL for (i64 first = 0; first < LONG_STRETCH - VECTOR_BYTES; first += VECTOR_BYTES)
      if (first < last) put(first);
  } else {
    put(0);
    for (i64 first = VECTOR_BYTES - u64(to) % VECTOR_BYTES; first < last; first += VECTOR_BYTES) {
      asm("" : "+r"(first));  // or GCC makes `rep movs` of the loop, which is slower
      put(first);
    }
  }
  put(last);
}

FL_INLINE void copy_bytes(u8* to, const u8* from, i64 bytes) {
  cover(to, bytes, [&](i64 at) FL_LAMBDA { write(to + at, read<VECTOR_BYTES>(from + at)); });
}

// One loop for all of a row's long pieces streams faster than a loop for each.
static __attribute__((noinline)) void copy_many_bytes(u8* to, const u8* from, i64 bytes) {
  copy_bytes(to, from, bytes);
}

template <class T> FL_INLINE void copy_stretch(T* to, const T* from, i64 count) {
  const i64 bytes = count * sizeof(T);
  if (bytes < VECTOR_BYTES) __builtin_memcpy(to, from, bytes);
  else if (bytes < LONG_STRETCH) copy_bytes((u8*)to, (const u8*)from, bytes);
  else copy_many_bytes((u8*)to, (const u8*)from, bytes);
}

template <class T> FL_INLINE void copy_stretch(T* to, const T* from, i64 count, i64 step) {
  for (i64 at = 0; at < count; ++at) to[at] = from[at * step];
}

template <class T, class V> FL_INLINE void fill_stretch(T* to, V value, i64 count) {
  constexpr int L = VECTOR_BYTES / sizeof(T);
  T element;
  store(&element, value);
  if (count < L) return copy_stretch(to, &element, count, 0);
  const auto lanes = splat<L>(bit_cast<Raw<T>>(element));
  cover(to, count * sizeof(T), [&](i64 at) FL_LAMBDA { write((u8*)to + at, lanes); });
}

}  // namespace fl
