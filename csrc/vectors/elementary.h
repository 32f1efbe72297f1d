// exp and log for any `Real`, from the bits of its exponent and a short polynomial.
#pragma once

#include <array>

#include "vectors/lanes.h"

namespace ctmc {

constexpr double kLn2 = 0.6931471805599453;

template <class Real>
constexpr int kFractionBits = Limits<Real>::digits - 1;
template <class Real>
constexpr int kExponentBias = Limits<Real>::max_exponent - 1;
// Adding this rounds a number to a whole one, and leaves that, biased, in the sum's lowest bits.
template <class Real>
constexpr Element<Real> kRounder =
    (Word<Real>{3} << (kFractionBits<Real> - 1)) + kExponentBias<Real>;

// 2^n, given n + kRounder. It is 0 at n = −kExponentBias.
template <class Real>
CTMC_INLINE Real power_of_rounded(Real rounded) {
  return reinterpret<Real>(reinterpret<Bits<Real>>(rounded) << kFractionBits<Real>);
}

// 2^n for a whole n, which is 0 far below the range and saturates above it.
template <class Real>
CTMC_INLINE Real power_of_two(Real n) {
  return power_of_rounded(clamp(n, kExponentBias<Real>) + kRounder<Real>);
}

// ⌊log₂ |x|⌋, given the bits of x.
template <class Real>
CTMC_INLINE Real exponent_of(Bits<Real> bits) {
  constexpr Element<Real> whole = Word<Real>{1} << kFractionBits<Real>;
  const auto biased = (bits << 1) >> (kFractionBits<Real> + 1);
  return reinterpret<Real>(biased | reinterpret<Word<Real>>(whole)) - (whole + kExponentBias<Real>);
}

// Σ term(i)·x^i, up to that degree.
template <int Degree, class Real, class Term>
CTMC_INLINE Real series(Real x, Term term) {
  Real total = constant<Real>(term(Degree));
  CTMC_UNROLL
  for (int i = Degree - 1; i >= 0; i--) total = total * x + static_cast<Element<Real>>(term(i));
  return total;
}

// x − n·ln 2. The logarithm is in two parts, the first so short that its multiples are exact. One
// part will do where the product is fused, since ln 2 as a float is within 3e-9 of itself.
template <class Real>
CTMC_INLINE Real minus_doublings(Real x, Real n, bool precise) {
  if (kSingle<Real> ? kFuses : !precise) return x - n * constant<Real>(kLn2);
  const Real head = constant<Real>(kSingle<Real> ? 0.693359375 : 0.6931471803691238);
  const Real tail = constant<Real>(kSingle<Real> ? -2.1219444005469058e-4 : 1.9082149292705877e-10);
  return (x - n * head) - n * tail;
}

// e^x for |x| ≤ ln 2 / 2, to the accuracy of float32 unless it is to be `precise`.
template <class Real>
CTMC_INLINE Real exp_near_zero(Real x, bool precise) {
  constexpr std::array<double, 14> factorial = {
      1, 1, 2, 6, 24, 120, 720, 5040, 40320, 362880, 3628800, 39916800, 479001600, 6227020800};
  if (!kSingle<Real> && precise) return series<13>(x, [&](int i) { return 1 / factorial[i]; });
  constexpr std::array quintic = {1.0,         0.999999707,  0.499991483,
                                  0.166676376, 0.0418980973, 0.00829028483};
  return series<5>(x, [&](int i) { return quintic[i]; });  // the least relative error, 1e-7
}

// log(x·2^doublings), for x ≥ 0 that is finite and not subnormal.
template <class Real>
CTMC_INLINE Real logarithm(Real x, bool precise, Real doublings = Real{}) {
  // x = 2^n·m, with m between √½ and √2. Then log m = 2 atanh s, where s = (m − 1) / (m + 1).
  const auto one = reinterpret<Word<Real>>(Element<Real>{1});
  const auto root = reinterpret<Word<Real>>(static_cast<Element<Real>>(0.7071067811865476));
  const auto bits = reinterpret<Bits<Real>>(x) + (one - root);
  const Real m = reinterpret<Real>((bits & ((Word<Real>{1} << kFractionBits<Real>)-1)) + root);
  const Real s = (m - 1) / (m + 1);
  const auto term = [](int i) { return 2.0 / (2 * i + 1); };
  const Real near =
      s * (!kSingle<Real> && precise ? series<10>(s * s, term) : series<3>(s * s, term));
  const Real found = near + (exponent_of<Real>(bits) + doublings) * constant<Real>(kLn2);
  return select(x == Real{}, -infinity<Real>(), found);
}

}  // namespace ctmc
