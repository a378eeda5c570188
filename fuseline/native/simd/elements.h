// Element types in memory, and their conversions to and from the types of registers.
#pragma once
#include "simd/vec.h"

namespace fl {

// A register holds a half-precision number as the f32 of equal value, and a small integer as an i32.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct b8 { u8 bits; };

template <class T> struct Format { using Raw = T; using Register = T; };
template <> struct Format<f16> { using Raw = u16; using Register = f32; };
template <> struct Format<bf16> { using Raw = u16; using Register = f32; };
template <> struct Format<b8> { using Raw = u8; using Register = i32; };
template <> struct Format<u8> { using Raw = u8; using Register = i32; };
template <> struct Format<i8> { using Raw = i8; using Register = i32; };
template <> struct Format<i16> { using Raw = i16; using Register = i32; };
template <class T> using Raw = typename Format<T>::Raw;
template <class T, int L> using Register = Vec<typename Format<T>::Register, L>;

template <class C> FL_INLINE auto to_mask(C comparison) {
  if constexpr (same<C, bool>) return -i32(comparison);
  else return convert<i32>(comparison);
}

// The bits of the nearest float16, ties to even.
template <class V> FL_INLINE Like<i32, V> float16_bits(V x) {
  using I = Like<i32, V>;
  const I bits = bit_cast<I>(x), size = bits & 0x7fffffff;
  const I subnormal = bit_cast<I>(bit_cast<V>(size) + 0.5f) - 0x3f000000;
  const I normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const I special = size > 0x7f800000 ? I{} + 0x7e00 : I{} + 0x7c00;
  return (size >= 0x47800000 ? special : size < 0x38800000 ? subnormal : normal) | (bits >> 16 & 0x8000);
}

template <class I> FL_INLINE Like<f32, I> float16_value(I bits) {
  using V = Like<f32, I>;
  const I size = (bits & 0x7fff) << 13;
  const I finite = bit_cast<I>(bit_cast<V>(size) * 0x1p112f);
  return bit_cast<V>((size >= 0x7c00 << 13 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

template <class V> FL_INLINE V round_to_float16(V x) {
#if defined(__F16C__)
  if constexpr (sizeof(V) == 64) asm("vcvtps2ph $0, %0, %t0\n\tvcvtph2ps %t0, %0" : "+v"(x));
  else if constexpr (sizeof(V) >= 16) asm("vcvtps2ph $0, %0, %x0\n\tvcvtph2ps %x0, %0" : "+x"(x));
  else
#endif
    x = float16_value(float16_bits(x));
  return x;
}

template <class V> FL_INLINE V round_to_bfloat16(V x) {
  using I = Like<i32, V>;
  const I bits = bit_cast<I>(x);
  return bit_cast<V>(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) & -0x10000 : I{} + 0x7fc00000);
}

// PyTorch's conversion to T, from any register but a truth value.
template <class T, class V> FL_INLINE Register<T, LANES<V>> cast(V x) {
  if constexpr (same<T, b8>) return to_mask(x != 0);
  else if constexpr (same<T, f16>) return round_to_float16(convert<f32>(x));
  else if constexpr (same<T, bf16>) return round_to_bfloat16(convert<f32>(x));
  else if constexpr (same<T, u8>) return convert<i32>(x) & 0xff;
  else if constexpr (sizeof(T) < 4) return convert<i32>(x) << (32 - 8 * sizeof(T)) >> (32 - 8 * sizeof(T));
  else return convert<T>(x);
}

// Loads L small integers into 32-bit lanes. GCC would do it one lane at a time.
template <int L, class T> FL_INLINE Vec<i32, L> read_extended(const T* from) {
#if defined(__AVX2__)
  if constexpr (L >= 4) {
    struct Bytes { T lanes[L]; };
    const Bytes& source = *(const Bytes*)from;
    Vec<i32, L> v;
    if constexpr (same<T, u8>) asm("vpmovzxbd %1, %0" : "=v"(v) : "m"(source));
    else if constexpr (same<T, i8>) asm("vpmovsxbd %1, %0" : "=v"(v) : "m"(source));
    else if constexpr (same<T, u16>) asm("vpmovzxwd %1, %0" : "=v"(v) : "m"(source));
    else asm("vpmovsxwd %1, %0" : "=v"(v) : "m"(source));
    return v;
  } else
#endif
  if constexpr (L == 1) return *from;
  else return __builtin_convertvector(read<L>(from), Vec<i32, L>);
}

template <int L, class T> FL_INLINE Register<T, L> unpack(const T* from) {
  if constexpr (sizeof(T) >= 4) return read<L>(from);
#if defined(__F16C__)
  else if constexpr (same<T, f16> && L >= 4) {
    struct Bytes { T lanes[L]; };
    Vec<f32, L> v;
    asm("vcvtph2ps %1, %0" : "=v"(v) : "m"(*(const Bytes*)from));
    return v;
  }
#endif
  else {
    const Vec<i32, L> bits = read_extended<L>((const Raw<T>*)from);
    if constexpr (same<T, f16>) return float16_value(bits);
    else if constexpr (same<T, bf16>) return bit_cast<Vec<f32, L>>(bits << 16);
    else if constexpr (same<T, b8>) return to_mask(bits != 0);
    else return bits;
  }
}

// The same for elements that lie in the low bits of 32-bit lanes.
template <class T, class I> FL_INLINE Register<T, LANES<I>> unpack_bits(I words) {
  const auto narrow = convert<Raw<T>>(words);
  if constexpr (same<T, bf16>) return bit_cast<Like<f32, I>>(words << 16);
  else return unpack<LANES<I>>((const T*)&narrow);
}

// The register must hold a value of T, as `cast<T>` leaves it.
template <class T, class V> FL_INLINE void pack(T* to, V x) {
  constexpr int L = LANES<V>;
  if constexpr (sizeof(T) >= 4) write(to, x);
#if defined(__F16C__)
  else if constexpr (same<T, f16> && L >= 4) {
    struct Bytes { T lanes[L]; };
    asm("vcvtps2ph $0, %1, %0" : "=m"(*(Bytes*)to) : "v"(x));
  }
#endif
  else {
    Vec<i32, L> bits;
    if constexpr (same<T, f16>) bits = float16_bits(x);
    else if constexpr (same<T, bf16>) bits = bit_cast<Vec<i32, L>>(x) >> 16;
    else if constexpr (same<T, b8>) bits = x & 1;
    else bits = x;
    if constexpr (L == 1) write(to, Raw<T>(bits));
#if defined(__AVX512F__)
    else if constexpr (sizeof(T) == 1 && L == 16) write(to, __builtin_convertvector(bits, Vec<u8, L>));
#endif
#if defined(__AVX2__)
    else if constexpr (sizeof(T) == 1 && L == 8) {
      using Bytes = Vec<char, 32>;
      const auto words = Vec<i32, L>(__builtin_ia32_pshufb256(Bytes(bits), Bytes(splat<L>(0x0c080400))));
      write(to, Vec<i64, 4>(__builtin_ia32_permvarsi256(words, Vec<i32, L>{0, 4}))[0]);
    }
#endif
    else {
      const auto halves = __builtin_convertvector(bits, Vec<u16, L>);  // GCC narrows well only by steps
      write(to, __builtin_convertvector(halves, Vec<Raw<T>, L>));
    }
  }
}

}  // namespace fl
