// The counter-based generator. `ir/scalar_ops.py` defines it, and says why it has this form.
#pragma once
#include "simd/vec.h"

namespace fl {

template <class U> FL_INLINE U scramble(U x, U key, u32 factor, int shift) {
  x = (x ^ key) * factor;
  return x ^ x >> shift;
}

template <class V> FL_INLINE V random_bits(V counter, V key0, V key1, V key2, V key3) {
  using U = Vec<u32, LANES<V>>;
  const U first = scramble(U(counter), U(key0), 0x9e3779b1u, 16);
  const U halfway = scramble(first, U(key1), 0x6a09e667u, 15);
  const U third = scramble(halfway, U(key2), 0xbb67ae85u, 13);
  return V(scramble(third, U(key3), 0x3c6ef373u, 16) + halfway);
}

}  // namespace fl
