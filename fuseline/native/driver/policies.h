// How the register tile loads floating-point operands, and how it stores its sums.
// See driver/register_tile.h for what a policy must have.
#pragma once
#include "driver/register_tile.h"
#include "simd/elements.h"

namespace fl {

template <class T> using Full = Vec<T, VECTOR_BYTES / sizeof(T)>;  // a whole register

// A stride is either an i64 or this, which then costs no register.
template <i64 ELEMENTS> struct Fixed {
  constexpr operator i64() const { return ELEMENTS; }
};

// A pointer that takes one stride in each step. Fixed strides become offsets within a turn of the loop.
template <class T, class Stride> struct Stepper {
  const T* at;
  Stride stride;

  FL_INLINE void advance() {
    at += stride;
    if constexpr (same<Stride, i64>) pin(at);
  }
  FL_INLINE void hold() {
    if constexpr (!same<Stride, i64>) pin(at);
  }
};

// ---- Rows ----

// rows(row, k) is at[row * DOWN + k * stride]. All HEIGHT rows must exist.
template <class T, i64 DOWN, class Stride> struct StridedRows : Stepper<T, Stride> {
  static constexpr int STEP = 1;

  FL_INLINE StridedRows(const T* first, Stride stride = {}) : Stepper<T, Stride>{first, stride} {}
  FL_INLINE Full<T> load(int row, i64) const { return splat<LANES<Full<T>>>(this->at[row * DOWN]); }
};

// FOLD consecutive elements, repeated across a vector by a single load.
template <int FOLD, class T> FL_INLINE Full<T> repeat(const T* from) {
  constexpr int L = LANES<Full<T>>, BYTES = FOLD * sizeof(T);
  if constexpr (FOLD == L) return read<L>(from);
  else if constexpr (FOLD == 1) return splat<L>(*from);
  else if constexpr (BYTES == 8) return bit_cast<Full<T>>(splat<L / 2>(read<1>((const i64*)from)));
#if defined(__AVX2__)
  else {  // GCC does not find these instructions by itself
    Full<T> result;
    auto& source = *(const T(*)[FOLD])from;
    if constexpr (BYTES == 32) asm("vbroadcastf32x8 %1, %0" : "=v"(result) : "m"(source));
    else if constexpr (VECTOR_BYTES == 64) asm("vbroadcastf32x4 %1, %0" : "=v"(result) : "m"(source));
    else asm("vbroadcastf128 %1, %0" : "=x"(result) : "m"(source));
    return result;
  }
#else
  else {
    Full<T> result;
    FL_UNROLL for (int at = 0; at < L; ++at) result[at] = from[at % FOLD];
    return result;
  }
#endif
}

// `count` rows that are contiguous along k. If they are fewer than HEIGHT, the last stands in for the rest.
// Each step takes FOLD values of k, for a panel that holds as many in neighbouring lanes.
template <class T, int HEIGHT, int FOLD> struct ClampedRows {
  static constexpr int STEP = FOLD;
  const T* ends[HEIGHT];

  FL_INLINE ClampedRows(const T* first, i64 stride, i64 count, i64 depth) {
    const T *end = first - (-depth & -FOLD), *const last = end + (count - 1) * stride;
    FL_UNROLL for (int row = 0; row < HEIGHT; ++row, end += stride) pin(ends[row] = end < last ? end : last);
  }
  FL_INLINE Full<T> load(int row, i64 k) const { return repeat<FOLD>(ends[row] + k); }
  FL_INLINE void advance() {}
  FL_INLINE void hold() {}
};

// ---- Panels ----

// The vectors of a step lie side by side, in the type Stored, and widen to T as they load.
// PINS_FMAS holds each FMA in its place and its factors in registers. Without that, GCC adds copies to an
// unrolled loop that fills the registers. With it, no FMA can broadcast from memory by itself.
template <class T, class Stored, class Stride, bool PINS_FMAS> struct FloatPanel : Stepper<Stored, Stride> {
  using Factor = Full<T>;
  using Sum = Full<T>;
  static constexpr int L = LANES<Factor>;

  FL_INLINE FloatPanel(const Stored* first, Stride stride = {}) : Stepper<Stored, Stride>{first, stride} {}
  FL_INLINE Factor load(int vector) const { return unpack<L>(this->at + vector * L); }
  template <int WIDTH> FL_INLINE void advance(const Factor (&)[WIDTH]) { Stepper<Stored, Stride>::advance(); }

  static FL_INLINE void add_product(Sum& sum, Factor a, Factor b) {
#if defined(__AVX2__) && !defined(__clang__)
    if constexpr (!PINS_FMAS) sum = fma(a, b, sum);
    else if constexpr (same<T, f32>) asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    else asm volatile("vfmadd231pd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    sum = fma(a, b, sum);
#endif
  }
};

// Each lane of a factor holds two bfloat16 numbers, and both products are added.
struct PairPanel : FloatPanel<f32, f32, i64, true> {
  using FloatPanel::FloatPanel;

  static FL_INLINE void add_product(Sum& sum, Factor a, Factor b) {
#if defined(__AVX512F__)
    asm volatile("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#else  // only tests choose pairs for such a CPU
    const auto x = bit_cast<Mask<L>>(a), y = bit_cast<Mask<L>>(b);
    sum = fma(bit_cast<Sum>(x & -0x10000), bit_cast<Sum>(y & -0x10000), sum);
    sum = fma(bit_cast<Sum>(x << 16), bit_cast<Sum>(y << 16), sum);
#endif
  }
};

// Any panel, which also leaves what it loads packed at `copy`, for the tiles that follow.
template <class Panel> struct CopiedPanel : Panel {
  typename Panel::Factor* copy;

  template <int WIDTH> FL_INLINE void advance(const typename Panel::Factor (&loaded)[WIDTH]) {
    FL_UNROLL for (int v = 0; v < WIDTH; ++v) write(copy++, loaded[v]);
    Panel::advance(loaded);
  }
};

// ---- Finishing ----

// Adds each FOLD neighbouring lanes, and leaves the totals in order at the front of the array.
template <int FOLD, int COUNT, class V> FL_INLINE void unfold(V* vectors) {
  if constexpr (FOLD > 1) {
    FL_UNROLL for (int i = 0; i < COUNT; i += 2) {
      V a = vectors[i], b = vectors[lesser(i + 1, COUNT - 1)];
      vectors[i / 2] = shuffle<EveryOther<0>>(a, b) + shuffle<EveryOther<1>>(a, b);
    }
    unfold<FOLD / 2, (COUNT + 1) / 2>(vectors);
  }
}

// The sums become rows of `to`, or are added to them. Returns where the next row would be.
template <int FOLD = 1, class T, class Pitch, class V, int HEIGHT, int WIDTH>
FL_INLINE T* store_sums(V (&sums)[HEIGHT][WIDTH], T* to, Pitch pitch, bool accumulates) {
  constexpr int L = LANES<V>, RESULTS = (WIDTH + FOLD - 1) / FOLD;
  FL_UNROLL for (int row = 0; row < HEIGHT; ++row) unfold<FOLD, WIDTH>(sums[row]);
  if (Stepper<T, Pitch> earlier{to, pitch}; accumulates)
    FL_UNROLL for (int row = 0; row < HEIGHT; ++row, earlier.advance())
      FL_UNROLL for (int v = 0; v < RESULTS; ++v) sums[row][v] += read<L>(earlier.at + v * L);
  Stepper<T, Pitch> target{to, pitch};
  FL_UNROLL for (int row = 0; row < HEIGHT; ++row, target.advance())
    FL_UNROLL for (int v = 0; v < RESULTS; ++v) write((T*)target.at + v * L, sums[row][v]);
  return (T*)target.at;
}

// The sums are added to rows of `to`, whose columns are first multiplied by `decay`.
template <class T, class V, int HEIGHT, int WIDTH>
FL_INLINE void add_to_decayed(V (&sums)[HEIGHT][WIDTH], T* to, i64 pitch, const T* decay) {
  constexpr int L = LANES<V>;
  FL_UNROLL for (int v = 0; v < WIDTH; ++v) {
    const V factor = read<L>(decay + v * L);
    FL_UNROLL for (int row = 0; row < HEIGHT; ++row) {
      T* const place = to + row * pitch + v * L;
      write(place, fma(read<L>(place), factor, sums[row][v]));
    }
  }
}

}  // namespace fl
