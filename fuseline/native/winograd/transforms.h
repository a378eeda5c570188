// Winograd's F(4, 3) along one dimension: 4 outputs of a 3-tap filter from 6 products.
//
// The filter is a polynomial, taken at the points 0, A, -A, B, -B and infinity. With A = 3/2 and B = 1/A the
// rounding error is under half of that with 1 and 2, and the filter's transform needs only A and its square.
// F(4, 2) is the same without the point at infinity, where a filter of two taps is zero.
#pragma once
#include "simd/vec.h"

namespace fl::winograd {

constexpr int L = VECTOR_BYTES / sizeof(f32);
using V = Vec<f32, L>;

#if !defined(FL_TAPS)
#define FL_TAPS WINOGRAD_TAPS
#endif
constexpr int TILE = WINOGRAD_TILE, TAPS = FL_TAPS;
constexpr bool HAS_INFINITY = TAPS == 3;
constexpr int SIDE = TILE + TAPS - 1, AREA = TAPS * TAPS, POINTS = SIDE * SIDE;
constexpr f64 A = 1.5, B = 1 / A;

FL_INLINE V scaled_plus(f32 factor, V x, V addend) { return fma(splat<L>(factor), x, addend); }
FL_INLINE V minus_scaled(V minuend, f32 factor, V x) { return scaled_plus(-factor, x, minuend); }

// At B and -B this is A * A times the polynomial.
FL_INLINE void transform_filter(const V (&g)[TAPS], V (&u)[SIDE]) {
  V even_a = g[0], even_b = f32(A * A) * g[0];
  u[0] = g[0];
  if constexpr (HAS_INFINITY) {
    const V last = u[SIDE - 1] = g[TAPS - 1];
    even_a = scaled_plus(A * A, last, g[0]), even_b = scaled_plus(A * A, g[0], last);
  }
  u[1] = scaled_plus(A, g[1], even_a), u[2] = minus_scaled(even_a, A, g[1]);
  u[3] = scaled_plus(A, g[1], even_b), u[4] = minus_scaled(even_b, A, g[1]);
}

FL_INLINE void transform_image(const V (&d)[SIDE], V (&v)[SIDE]) {
  const V even_a = minus_scaled(d[4], B * B, d[2]), odd_a = minus_scaled(d[3], B * B, d[1]);
  const V even_b = minus_scaled(d[4], A * A, d[2]), odd_b = minus_scaled(d[3], A * A, d[1]);
  v[0] = minus_scaled(d[0] + d[4], A * A + B * B, d[2]);
  if constexpr (HAS_INFINITY) v[SIDE - 1] = minus_scaled(d[1] + d[SIDE - 1], A * A + B * B, d[3]);
  v[1] = scaled_plus(A, odd_a, even_a), v[2] = minus_scaled(even_a, A, odd_a);
  v[3] = scaled_plus(B, odd_b, even_b), v[4] = minus_scaled(even_b, B, odd_b);
}

// The weights of interpolation, which the two transforms above leave out.
constexpr f64 AT_A = 1 / (2 * A * A * (A * A - B * B)), AT_B = 1 / (2 * (B * B - A * A));

FL_INLINE void transform_sums(const V (&m)[SIDE], V (&y)[TILE]) {
  const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = scaled_plus(AT_A, even_a, scaled_plus(AT_B, even_b, m[0]));
  y[1] = scaled_plus(AT_A * A, odd_a, f32(AT_B * B) * odd_b);
  y[2] = scaled_plus(AT_A * A * A, even_a, f32(AT_B * B * B) * even_b);
  const V rest = scaled_plus(AT_B * B * B * B, odd_b, HAS_INFINITY ? m[SIDE - 1] : V{});
  y[3] = scaled_plus(AT_A * A * A * A, odd_a, rest);
}

// A transform down the columns and then along the rows, from get(i, j) to put(i, j, vector).
template <int FROM, int TO, void (*TRANSFORM)(const V (&)[FROM], V (&)[TO]), class Get, class Put>
FL_INLINE void both_ways(Get get, Put put) {
  V half[TO][FROM], line[FROM], result[TO];
  FL_UNROLL for (int j = 0; j < FROM; ++j) {
    FL_UNROLL for (int i = 0; i < FROM; ++i) line[i] = get(i, j);
    TRANSFORM(line, result);
    FL_UNROLL for (int i = 0; i < TO; ++i) half[i][j] = result[i];
  }
  FL_UNROLL for (int i = 0; i < TO; ++i) {
    TRANSFORM(half[i], result);
    FL_UNROLL for (int j = 0; j < TO; ++j) put(i, j, result[j]);
  }
}

}  // namespace fl::winograd
