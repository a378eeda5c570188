// Transcendental functions of f32 and f64 registers, as inline polynomials.
// tests/native/test_transcendental.py holds the error bounds.
//
// They always run at the hardware's full width, where they cost no more than on one lane.
// So a scalar or a short tail gets the same bits as the body of its loop.
#pragma once
#include "simd/special.h"

namespace fl {
namespace detail {

// As many lanes as there are indices, going round and round those of x.
template <class V, int... I> FL_INLINE Vec<Element<V>, sizeof...(I)> cycle_lanes(V x, Sequence<I...>) {
  if constexpr (sizeof...(I) == LANES<V>) return x;
  else if constexpr (sizeof...(I) == 1) return x[0];
#if __has_builtin(__builtin_shufflevector)
  else return __builtin_shufflevector(x, x, (I % LANES<V>)...);
#else
  else return Vec<Element<V>, sizeof...(I)>{x[I % LANES<V>]...};
#endif
}
// Doubles step by step: GCC takes longer leaps through the stack.
template <class V> FL_INLINE auto to_full_width(V x) {
  if constexpr (sizeof(V) == VECTOR_BYTES) return x;
  else if constexpr (LANES<V> == 1) return splat<VECTOR_BYTES / sizeof(V)>(x);
  else return to_full_width(cycle_lanes(x, Count<2 * LANES<V>>{}));
}

}  // namespace detail

#define FL_FUNCTION(name)                                                                     \
  template <class V, class... More> FL_INLINE V name(V x, More... more) {                     \
    using namespace detail;                                                                   \
    return cycle_lanes(inline_##name(to_full_width(x), to_full_width(more)...), Count<LANES<V>>{}); \
  }

FL_FUNCTION(exp) FL_FUNCTION(exp2) FL_FUNCTION(expm1) FL_FUNCTION(pow)
FL_FUNCTION(log) FL_FUNCTION(log2) FL_FUNCTION(log10) FL_FUNCTION(log1p)
FL_FUNCTION(sinh) FL_FUNCTION(cosh) FL_FUNCTION(tanh) FL_FUNCTION(asinh) FL_FUNCTION(acosh) FL_FUNCTION(atanh)
FL_FUNCTION(sin) FL_FUNCTION(cos) FL_FUNCTION(tan) FL_FUNCTION(asin) FL_FUNCTION(acos) FL_FUNCTION(atan)
FL_FUNCTION(atan2) FL_FUNCTION(hypot) FL_FUNCTION(erf) FL_FUNCTION(erfc) FL_FUNCTION(lgamma)

#undef FL_FUNCTION

}  // namespace fl
