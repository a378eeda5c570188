// Tries every pattern of shuffles that generated code can ask for, and prints those that move a lane wrongly.
#include "kernel.h"

extern "C" int printf(const char*, ...);

template <class T, int L, int N> __attribute__((noinline)) void interleave(const T* from, T* to, T* back) {
  InterleavedTile<T, L, N> tile;
  FL_UNROLL for (int at = 0; at < N; ++at) tile.vectors[at] = load<L>(from + at * L);
  tile.store(to, N, N, All{});
  asm volatile("" ::: "memory");
  tile.load(to, N, N, All{});
  FL_UNROLL for (int at = 0; at < N; ++at) store(back + at * L, tile.vectors[at]);
}

template <class T, int L, int N, class Live>
__attribute__((noinline)) void stride(const T* from, T* to, Live live) {
  store(to, load_stepping<L, N>(from, live), live);
}

template <class T, int L, int N> __attribute__((noinline)) void in_part(const T* from, T* to, Mask<L> live) {
  InterleavedTile<T, L, N> tile;
  tile.load(from, N, N, live);
  tile.store(to, N, N, live);
}

template <class T, int L, int N = 2> void try_from() {
  T from[L * N], to[L * N], back[L * N];
  bool is_right = true;
  for (int at = 0; at < L * N; ++at) from[at] = at + 1;
  interleave<T, L, N>(from, to, back);
  for (int at = 0; at < L * N; ++at) is_right &= to[at] == from[at % N * L + at / N] && back[at] == from[at];
  stride<T, L, N>(from, to, All{});
  for (int at = 0; at < L; ++at) is_right &= to[at] == from[at * N];
  for (int lanes = 1; lanes < L; ++lanes) {
    for (T& element : to) element = 0;
    in_part<T, L, N>(from, to, iota<i32, L>() < lanes);
    for (int at = 0; at < L * N; ++at) is_right &= to[at] == (at < lanes * N ? from[at] : 0);
    stride<T, L, N>(from, to, iota<i32, L>() < lanes);
    for (int at = 0; at < lanes; ++at) is_right &= to[at] == from[at * N];
  }
  if (!is_right) printf("%d of %d lanes of %d bytes\n", N, L, int(sizeof(T)));
  if constexpr (N < L && N < MOST_INTERLEAVED) try_from<T, L, N + 1>();
}

int main() {
  constexpr int WIDE = VECTOR_BYTES / 8;
  try_from<f64, WIDE>(), try_from<i64, WIDE>();
  try_from<f32, WIDE>(), try_from<i32, WIDE>();
  try_from<f32, 2 * WIDE>(), try_from<i32, 2 * WIDE>();
}
