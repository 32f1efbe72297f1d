// Vectors of floats as wide as the instruction set's, with the operations of a single float.
//
// A `Real` is a float, a double, or the lanes of either. The compiler's vector extensions give them
// the same arithmetic, and turn it into AVX-512, AVX2, SSE2 or NEON.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define CTMC_INLINE [[gnu::always_inline]] inline
#define CTMC_LAMBDA __attribute__((always_inline))
#define CTMC_UNROLL _Pragma("GCC unroll 32")
#if defined(__clang__)
#define CTMC_INTERLEAVE
#else
// On x86, g++ leaves independent chains of operations one after another unless it is asked.
#define CTMC_INTERLEAVE [[gnu::optimize("schedule-insns", "sched-pressure")]]
#endif

namespace ctmc {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

// Whether a·b + c is rounded only once. g++ does not fuse it at the sanitizers' -O1.
#if (defined(__FMA__) || defined(__aarch64__)) && !defined(__SANITIZE_ADDRESS__)
constexpr bool kFuses = true;
#else
constexpr bool kFuses = false;
#endif

template <class T, int Count>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(T) * Count)]] = T;
};
template <class T, int Count = kVectorBytes / sizeof(T)>
using Lanes = typename VectorOf<T, Count>::Type;

template <class Real, class = void>
struct ElementOf {
  using Type = Real;
};
template <class Real>
struct ElementOf<Real, std::void_t<decltype(Real{}[0])>> {
  using Type = std::decay_t<decltype(Real{}[0])>;
};
template <class Real>
using Element = typename ElementOf<Real>::Type;
template <class Real>
using Limits = std::numeric_limits<Element<Real>>;
template <class Real>
using Mask = decltype(Real{} < Real{});
template <class Real>
constexpr int kLanes = sizeof(Real) / sizeof(Element<Real>);
template <class Real>
constexpr bool kSingle = sizeof(Element<Real>) == sizeof(float);

template <class Real>
using Word = std::conditional_t<kSingle<Real>, std::uint32_t, std::uint64_t>;
template <class Real>
using Bits = std::conditional_t<kLanes<Real> == 1, Word<Real>, Lanes<Word<Real>>>;

template <class To, class From>
CTMC_INLINE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Real>
CTMC_INLINE Real constant(double value) {
  return static_cast<Element<Real>>(value) - Real{};
}
template <class Real>
CTMC_INLINE Real infinity() {
  return Limits<Real>::infinity() - Real{};
}
template <class Real>
CTMC_INLINE Mask<Real> everywhere(bool holds) {
  return constant<Real>(holds ? 1 : 0) > Real{};
}

template <class Real>
CTMC_INLINE Real select(Mask<Real> mask, Real yes, Real no) {
  return mask ? yes : no;
}
// Each keeps a NaN that is its first argument, and ignores one that is its second.
template <class Real>
CTMC_INLINE Real larger(Real a, Real b) {
  return b > a ? b : a;
}
template <class Real>
CTMC_INLINE Real smaller(Real a, Real b) {
  return b < a ? b : a;
}
template <class Real>
CTMC_INLINE Real clamp(Real x, double bound) {
  return smaller(larger(x, constant<Real>(-bound)), constant<Real>(bound));
}
template <class Real>
CTMC_INLINE Real magnitude(Real x) {
  return larger(x, -x);
}

template <class Real>
CTMC_INLINE Element<Real> lane(Real x, [[maybe_unused]] int index) {
  if constexpr (kLanes<Real> == 1) {
    return x;
  } else {
    return x[index];
  }
}

template <class AnyMask>
CTMC_INLINE bool any(AnyMask mask) {
#if defined(__AVX512F__)
  if constexpr (sizeof mask == kVectorBytes) {
    return _mm512_test_epi32_mask(reinterpret<__m512i>(mask), reinterpret<__m512i>(mask)) != 0;
  }
#elif defined(__AVX2__)
  if constexpr (sizeof mask == kVectorBytes)
    return _mm256_movemask_ps(reinterpret<__m256>(mask)) != 0;
#endif
  Element<AnyMask> found{};
  CTMC_UNROLL
  for (int i = 0; i < kLanes<AnyMask>; i++) found |= lane(mask, i);
  return found != 0;
}

// Combines the lanes pairwise.
template <class Real, class Combine>
CTMC_INLINE Element<Real> fold(Real x, Combine combine) {
  if constexpr (kLanes<Real> == 2) {
    return combine(x[0], x[1]);
  } else {
    using Half = Lanes<Element<Real>, kLanes<Real> / 2>;
    struct Halves {
      Half low, high;
    };
    const auto halves = reinterpret<Halves>(x);
    return fold(combine(halves.low, halves.high), combine);
  }
}

template <class Real, int... I>
CTMC_INLINE Real iota(std::integer_sequence<int, I...> /*lanes*/) {
  return Real{I...};
}
// 0, 1, 2, …
template <class Real>
CTMC_INLINE Real iota() {
  return iota<Real>(std::make_integer_sequence<int, kLanes<Real>>{});
}

// A vector's worth of any type, converted.
template <class Real, class T>
CTMC_INLINE Real load_lanes(const T* from) {
  Lanes<T, kLanes<Real>> raw;
  std::memcpy(&raw, from, sizeof raw);
  if constexpr (sizeof(T) == 1) {  // g++ converts bytes well only by doubling their width.
    const auto shorts = __builtin_convertvector(raw, Lanes<std::int16_t, kLanes<Real>>);
    const auto integers = __builtin_convertvector(shorts, Lanes<std::int32_t, kLanes<Real>>);
    return __builtin_convertvector(integers, Real);
  } else {
    return __builtin_convertvector(raw, Real);
  }
}
template <class Real, class T>
CTMC_INLINE void store_lanes(T* to, Real x) {
  const auto raw = __builtin_convertvector(x, Lanes<T, kLanes<Real>>);
  std::memcpy(to, &raw, sizeof raw);
}

// The first `count` lanes, with 0 in the others. No memory is touched past them.
template <class Real, class T>
CTMC_INLINE Real load_lanes(const T* from, int count) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, Element<Real>>) {
    const std::uint64_t bytes = (std::uint64_t{1} << (count * sizeof(T))) - 1;
    return reinterpret<Real>(_mm512_maskz_loadu_epi8(bytes, from));
  } else if constexpr (std::is_same_v<T, float>) {
    return reinterpret<Real>(_mm512_cvtps_pd(_mm256_maskz_loadu_ps((1U << count) - 1, from)));
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, Element<Real>>) {
    const auto mask = reinterpret<__m256i>(iota<Real>() < constant<Real>(count));
    return reinterpret<Real>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
  }
#endif
  Real x{};
  for (int i = 0; i < count; i++) x[i] = from[i];
  return x;
}
template <class Real, class T>
CTMC_INLINE void store_lanes(T* to, Real x, int count) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, Element<Real>>) {
    const std::uint64_t bytes = (std::uint64_t{1} << (count * sizeof(T))) - 1;
    _mm512_mask_storeu_epi8(to, bytes, reinterpret<__m512i>(x));
    return;
  }
#endif
  for (int i = 0; i < count; i++) to[i] = static_cast<T>(x[i]);
}

// x, in a register. The compiler would else load it again for each use, across two cache lines.
template <class Real>
CTMC_INLINE Real held(Real x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
  return x;
}

// The lanes `I` of `a` and then `b`.
template <int... I, class Real>
CTMC_INLINE Real shuffled(Real a, Real b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Mask<Real>{I...});
#endif
}

// Leaves the even lanes of both in `a`, and the odd ones in `b`, taking `Group` lanes as one.
template <int Group = 1, class Real, int... I>
CTMC_INLINE void unzip(Real& a, Real& b, std::integer_sequence<int, I...> /*lanes*/) {
  const Real even = shuffled<(I + I / Group * Group)...>(a, b);
  b = shuffled<(I + I / Group * Group + Group)...>(a, b);
  a = even;
}
// Undoes that for single lanes, within each `Span` of lanes.
template <int Span, class Real, int... I>
CTMC_INLINE void zip(Real& a, Real& b, std::integer_sequence<int, I...> /*lanes*/) {
  constexpr int n = kLanes<Real>;
  const Real low = shuffled<(I - I % Span + I % Span / 2 + I % 2 * n)...>(a, b);
  b = shuffled<(I - I % Span + (I % Span + Span) / 2 + I % 2 * n)...>(a, b);
  a = low;
}

// Transposes a square of as many vectors as each has lanes. It transposes the small squares of 16
// bytes a side and then moves them whole, since those are the shuffles that processors have.
template <class Real, int Stage = 1>
CTMC_INLINE void transpose(Real* square) {
  constexpr int n = kLanes<Real>, side = 16 / sizeof(Element<Real>);
  if constexpr (Stage < n) {
    constexpr int gap = Stage < side ? side / 2 / Stage : Stage;
    CTMC_UNROLL
    for (int pair = 0; pair < n / 2; pair++) {
      Real* first = square + pair + pair / gap * gap;
      if constexpr (Stage < side) {
        zip<side>(first[0], first[gap], std::make_integer_sequence<int, n>{});
      } else {
        unzip<side>(first[0], first[gap], std::make_integer_sequence<int, n>{});
      }
    }
    transpose<Real, 2 * Stage>(square);
  }
}

}  // namespace ctmc
