// The numbers in which a chain is solved. Each routine is a template over one of them.
//
// A plain number is a `Real`. It is fast, and can underflow. A `Wide` one cannot, so its zeros are
// exact. Either holds one row, or one row in each lane.
#pragma once

#include "vectors/elementary.h"
#include "vectors/lanes.h"

namespace ctmc {

// mantissa · 2^exponent, where the exponent is a whole number. Sums keep the mantissa near ±1.
template <class Real>
struct Wide {
  static constexpr double kExponentOfZero = -1e100;

  Real mantissa{};
  Real exponent = constant<Real>(kExponentOfZero);
};

template <class Number>
struct RealOf {
  using Type = Number;
};
template <class R>
struct RealOf<Wide<R>> {
  using Type = R;
};
template <class Number>
using RealIn = typename RealOf<Number>::Type;
template <class Number>
using MaskIn = Mask<RealIn<Number>>;
template <class Number>
constexpr bool kPlain = std::is_same_v<Number, RealIn<Number>>;
template <class Number>
constexpr int kRows = kLanes<RealIn<Number>>;

// Beside a result this large, thousands of underflows together are still lost in rounding.
template <class Real>
constexpr Element<Real> kHeadroom = 8192 * Limits<Real>::min() / Limits<Real>::epsilon();

template <class Real>
CTMC_INLINE Wide<Real> widen(Real mantissa, Real exponent) {
  const Real shift = smaller(exponent_of<Real>(reinterpret<Bits<Real>>(mantissa)),
                             constant<Real>(kExponentBias<Real> - 1));
  return {mantissa * power_of_rounded(kRounder<Real> - shift),
          select(mantissa == Real{}, Wide<Real>{}.exponent, exponent + shift)};
}

template <class Real>
CTMC_INLINE Wide<Real> operator+(Wide<Real> a, Wide<Real> b) {
  const Real exponent = larger(a.exponent, b.exponent);
  const auto aligned = [&](Wide<Real> x) CTMC_LAMBDA {
    const Real gap = larger(x.exponent - exponent, constant<Real>(-kExponentBias<Real>));
    return x.mantissa * power_of_rounded(gap + kRounder<Real>);
  };
  return widen(aligned(a) + aligned(b), exponent);
}
template <class Real>
CTMC_INLINE Wide<Real> operator*(Wide<Real> a, Wide<Real> b) {
  return {a.mantissa * b.mantissa, a.exponent + b.exponent};
}
template <class Real>
CTMC_INLINE Wide<Real> operator-(Wide<Real> a) {
  return {-a.mantissa, a.exponent};
}
template <class Real>
CTMC_INLINE Wide<Real> operator-(Wide<Real> a, Wide<Real> b) {
  return a + -b;
}
template <class Real>
CTMC_INLINE void operator+=(Wide<Real>& a, Wide<Real> b) {
  a = a + b;
}
template <class Real>
CTMC_INLINE void operator-=(Wide<Real>& a, Wide<Real> b) {
  a = a - b;
}
template <class Real>
CTMC_INLINE void operator*=(Wide<Real>& a, Wide<Real> b) {
  a = a * b;
}
template <class Real>
CTMC_INLINE Wide<Real> select(Mask<Real> mask, Wide<Real> yes, Wide<Real> no) {
  return {select(mask, yes.mantissa, no.mantissa), select(mask, yes.exponent, no.exponent)};
}

// x where the mask holds, and 0 elsewhere.
template <class Number>
CTMC_INLINE Number where(MaskIn<Number> mask, Number x) {
  return select(mask, x, Number{});
}

// The same value as a plain or a wide number, like `Model`.
template <class Model, class Real>
CTMC_INLINE auto as(Real x) {
  if constexpr (kPlain<Model>) {
    return x;
  } else {
    return widen(x, Real{});
  }
}
template <class Number>
CTMC_INLINE Number one() {
  return as<Number>(constant<RealIn<Number>>(1));
}

// The nearest `Real`.
template <class Number>
CTMC_INLINE RealIn<Number> rounded(Number x) {
  if constexpr (kPlain<Number>) {
    return x;
  } else {
    x = widen(x.mantissa, x.exponent);
    return x.mantissa * power_of_two(x.exponent);
  }
}

// A `Real` with the same sign, which is finite if x is.
template <class Number>
CTMC_INLINE RealIn<Number> mantissa_of(Number x) {
  if constexpr (kPlain<Number>) {
    return x;
  } else {
    return x.mantissa;
  }
}

template <class Number>
CTMC_INLINE MaskIn<Number> is_zero(Number x) {
  return mantissa_of(x) == RealIn<Number>{};
}

// x, or 1 where x is 0: the unit in which a tangent of x is counted.
template <class Number>
CTMC_INLINE Number unit_of(Number x) {
  return select(is_zero(x), one<Number>(), x);
}

// ε is a wide number so small that no product of rates comes near it. See chain.h.
constexpr double kExponentOfEpsilon = -0x1p51;

template <class Real>
CTMC_INLINE Wide<Real> epsilon() {
  return {constant<Real>(1), constant<Real>(kExponentOfEpsilon)};
}

// Whether x is 0, or of the order of ε.
template <class Number>
CTMC_INLINE MaskIn<Number> vanishes(Number x) {
  if constexpr (kPlain<Number>) {
    return is_zero(x);
  } else {
    return x.exponent < kExponentOfEpsilon / 2;
  }
}

// x, or 0 where it is of the order of 1/ε, as a derivative is where the answer jumps.
template <class Number>
CTMC_INLINE Number unless_infinite(Number x) {
  if constexpr (kPlain<Number>) {
    return x;
  } else {
    return where(x.exponent < -kExponentOfEpsilon / 2, x);
  }
}

// A product of non-negative numbers that is 0 only if one of them is.
template <class Number>
CTMC_INLINE Number lasting_product(Number a, Number b) {
  if constexpr (kPlain<Number>) {
    return larger(a * b, where(!(is_zero(a) | is_zero(b)), Limits<Number>::min() - Number{}));
  } else {
    return a * b;
  }
}

// Whether x is positive, and not just because `Exponential` keeps it so.
template <class Number>
CTMC_INLINE MaskIn<Number> is_significant(Number x) {
  if constexpr (kPlain<Number>) {
    return x > 16 * Limits<Number>::min();
  } else {
    return x.mantissa > RealIn<Number>{};
  }
}

// 1 / x, or 0 where x is.
template <class Number>
CTMC_INLINE Number reciprocal(Number x) {
  if constexpr (kPlain<Number>) {
    return where(!is_zero(x), 1 / x);
  } else {
    return widen(reciprocal(x.mantissa), -x.exponent);
  }
}

template <class Real>
CTMC_INLINE Real logarithm(Wide<Real> x, bool precise) {
  return logarithm(x.mantissa, precise, x.exponent);
}

// A logarithm more than this far below the largest of its kind is a *mask*, and counts as −∞. Up to
// it, a sum of many exponents is still exact. Weights have the XLA executor's limit. See masks.py.
constexpr double kResolution = 0x1p33, kResolutionOfWeights = 0x1p14;

// x → c·e^x for x ≤ top, where the constant c brings the top to about 1. NaN stays NaN.
//
// A plain result is 0 only at −∞. Whatever else would underflow gives a number at the end of the
// range. A wide result is 0 at a mask too.
template <class Number>
class Exponential {
 public:
  CTMC_INLINE Exponential(Number top, bool precise, double /*resolution*/)
      // A subtraction would round small logarithms, so those are shifted by a power of two.
      : offset_(where(!(magnitude(top) < 64), top)),
        floor_(top - offset_ - constant<Number>((kExponentBias<Number> - 3) * kLn2)),
        rounder_(kRounder<Number> - (top - offset_) * constant<Number>(1 / kLn2)),
        precise_(precise) {}

  CTMC_INLINE Number operator()(Number x) const {
    const Number shifted = larger(x - offset_, floor_);
    const Number doublings = shifted * constant<Number>(1 / kLn2) + rounder_;
    const Number rest =
        exp_near_zero(minus_doublings(shifted, doublings - rounder_, precise_), precise_);
    return where(x != -infinity<Number>(), rest * power_of_rounded(doublings));
  }

 private:
  Number offset_, floor_, rounder_;
  bool precise_;
};

template <class Real>
class Exponential<Wide<Real>> {
 public:
  CTMC_INLINE Exponential(Real top, bool precise, double resolution)
      : top_(top), precise_(precise), resolution_(resolution) {}

  CTMC_INLINE Wide<Real> operator()(Real x) const {
    const Real shifted = clamp(x - top_, resolution_);
    const Real doublings = (shifted * (1 / kLn2) + kRounder<Real>)-kRounder<Real>;
    const Real rest = exp_near_zero(minus_doublings(shifted, doublings, true), precise_);
    const auto zero = (x == -infinity<Real>()) | (x - top_ < -resolution_);
    return where(!zero, Wide<Real>{rest, doublings});
  }

 private:
  Real top_;
  bool precise_;
  double resolution_;
};

}  // namespace ctmc
