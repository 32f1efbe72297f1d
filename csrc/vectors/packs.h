// Loops over arrays of numbers, which fill the vector registers in either of two ways.
//
// Small problems have a row in each lane, and then a *pack* is just one number. Large ones go a row
// at a time, and then a pack is a vector of consecutive entries. A loop written with `each` serves
// both.
#pragma once

#include "batch/job.h"
#include "vectors/numbers.h"

namespace ctmc {

template <class Number>
struct PackOf {
  using Type = std::conditional_t<kLanes<Number> == 1, Lanes<Element<Number>>, Number>;
};
template <class Real>
struct PackOf<Wide<Real>> {
  using Type = Wide<typename PackOf<Real>::Type>;
};
template <class Number>
using Pack = typename PackOf<Number>::Type;
// How many entries of an array a pack holds.
template <class Number>
constexpr int kPackSize = sizeof(Pack<Number>) / sizeof(Number);

// A pack with x in every entry.
template <class Number>
CTMC_INLINE Pack<Number> packed(Number x) {
  if constexpr (kPlain<Number>) {
    return x - Pack<Number>{};
  } else {
    return {packed(x.mantissa), packed(x.exponent)};
  }
}
template <class Real>
CTMC_INLINE Mask<Pack<Real>> packed_mask(Mask<Real> mask) {
  return packed(where(mask, constant<Real>(1))) > Pack<Real>{};
}

// The place of one pack in any array. The last may be `Partial`, with only `count` entries.
template <bool Partial>
struct At {
  Index index;
  int count = 0;

  template <class Number>
  CTMC_INLINE Pack<Number> operator()(const Number* array) const {
    if constexpr (kPackSize<Number> == 1) {
      return array[index];
    } else if constexpr (!kPlain<Number>) {
      using Real = RealIn<Pack<Number>>;
      const auto* parts = reinterpret_cast<const Element<Real>*>(array + index);
      Pack<Number> pack;
      each_half(pack, [&](Real& half, auto at) CTMC_LAMBDA { half = at(parts); });
      unzip(pack.mantissa, pack.exponent, std::make_integer_sequence<int, kLanes<Real>>{});
      return only(pack);
    } else if constexpr (Partial) {
      return load_lanes<Pack<Number>>(array + index, count);
    } else {
      return load_lanes<Pack<Number>>(array + index);
    }
  }

  template <class T, class AnyPack>
  CTMC_INLINE void store(T* array, AnyPack pack) const {
    if constexpr (std::is_same_v<T, AnyPack>) {
      array[index] = pack;
    } else if constexpr (!kPlain<T>) {
      using Real = RealIn<AnyPack>;
      auto* parts = reinterpret_cast<Element<Real>*>(array + index);
      zip<kLanes<Real>>(pack.mantissa, pack.exponent,
                        std::make_integer_sequence<int, kLanes<Real>>{});
      each_half(pack, [&](Real half, auto at) CTMC_LAMBDA { at.store(parts, half); });
    } else if constexpr (Partial) {
      store_lanes(array + index, pack, count);
    } else {
      store_lanes(array + index, pack);
    }
  }

  // Wide numbers fill two vectors with their parts. Calls `body(vector, its place)` for each.
  template <class Real, class Body>
  CTMC_INLINE void each_half(Wide<Real>& halves, Body body) const {
    constexpr int lanes = kLanes<Real>;
    if (Partial && 2 * count < lanes) return body(halves.mantissa, At{0, 2 * count});
    body(halves.mantissa, At<false>{0});
    body(halves.exponent, At{lanes, 2 * count - lanes});
  }

  // The pack, with `other` past the end of the array.
  template <class AnyPack>
  CTMC_INLINE AnyPack only(AnyPack pack, [[maybe_unused]] AnyPack other = AnyPack{}) const {
    if constexpr (Partial) {
      using Real = RealIn<AnyPack>;
      return select(iota<Real>() < constant<Real>(count), pack, other);
    } else {
      return pack;
    }
  }

  // The index of each entry.
  template <class Real>
  CTMC_INLINE Pack<Real> indices() const {
    const auto first = constant<Pack<Real>>(static_cast<double>(index));
    return kPackSize<Real> == 1 ? first : first + iota<Pack<Real>>();
  }
};

// Calls `body(at)` for each pack from `begin` to `end`.
template <class Number, class Body>
CTMC_INLINE void each(Index begin, Index end, Body body) {
  for (; begin + kPackSize<Number> <= end; begin += kPackSize<Number>) body(At<false>{begin});
  if constexpr (kPackSize<Number> != 1) {
    if (begin < end) body(At<true>{begin, static_cast<int>(end - begin)});
  }
}

// Calls `body(count)`, where the compiler knows a small count and so unrolls the loops over it.
// They would else spend more on counting than on arithmetic. Only the main path repays the code.
template <class Number, class Body>
CTMC_INLINE void with_known(Index count, Body body) {
  if constexpr (std::is_same_v<Number, Lanes<float>>) {
    switch (count) {
      case 1:
        return body(1);
      case 2:
        return body(2);
      case 3:
        return body(3);
      case 4:
        return body(4);
      case 5:
        return body(5);
      case 6:
        return body(6);
      case 7:
        return body(7);
      case 8:
        return body(8);
      default:
        break;
    }
  }
  body(count);
}

// Combines `term(at)` over the entries from `begin` to `end`.
template <class Number, class Term, class Combine>
CTMC_INLINE Number reduce(Index begin, Index end, Number neutral, Term term, Combine combine) {
  Pack<Number> found = packed(neutral);
  each<Number>(begin, end, [&](auto at) CTMC_LAMBDA {
    found = combine(found, at.only(term(at), packed(neutral)));
  });
  if constexpr (kPackSize<Number> == 1) {
    return found;
  } else if constexpr (kPlain<Number>) {
    return fold(found, combine);
  } else {
    for (int i = 0; i < kPackSize<Number>; i++) {
      neutral = combine(neutral, Number{found.mantissa[i], found.exponent[i]});
    }
    return neutral;
  }
}

template <class Number, class Term>
CTMC_INLINE Number sum(Index begin, Index end, Term term) {
  return reduce(begin, end, Number{}, term, [](auto a, auto b) CTMC_LAMBDA { return a + b; });
}
// These two ignore NaN.
template <class Real, class Term>
CTMC_INLINE Real largest(Index begin, Index end, Term term) {
  const auto combine = [](auto a, auto b) CTMC_LAMBDA { return larger(a, b); };
  Real found = -infinity<Real>();
  if constexpr (kPackSize<Real> ==
                1) {  // In threes, so that a comparison seldom waits for the last.
    for (; begin + 3 <= end; begin += 3) {
      const Real first =
          larger(larger(-infinity<Real>(), term(At<false>{begin})), term(At<false>{begin + 1}));
      found = larger(found, larger(first, term(At<false>{begin + 2})));
    }
  }
  return larger(found, reduce(begin, end, -infinity<Real>(), term, combine));
}
template <class Real, class Term>
CTMC_INLINE Real smallest(Index begin, Index end, Term term) {
  const auto combine = [](auto a, auto b) CTMC_LAMBDA { return smaller(a, b); };
  return reduce(begin, end, infinity<Real>(), term, combine);
}

// Whether `holds(at)` for any entry.
template <class Real, class Holds>
CTMC_INLINE Mask<Real> anywhere(Index begin, Index end, Holds holds) {
  const auto count = [&](auto at) CTMC_LAMBDA { return where(holds(at), constant<Pack<Real>>(1)); };
  return sum<Real>(begin, end, count) > Real{};
}

// The term that reads an array.
template <class Number>
CTMC_INLINE auto entries(const Number* array) {
  return [array](auto at) CTMC_LAMBDA { return at(array); };
}

// array[i] = term(i)
template <class Number, class Term>
CTMC_INLINE void assign(Number* array, Index begin, Index end, Term term) {
  each<Number>(begin, end, [&](auto at) CTMC_LAMBDA { at.store(array, term(at)); });
}
template <class Number>
CTMC_INLINE void fill(Number* array, Index size, Number value = Number{}) {
  assign(array, 0, size, [pack = packed(value)](auto /*at*/) CTMC_LAMBDA { return pack; });
}
template <class Number>
CTMC_INLINE void scale(Number* array, Index size, Number factor) {
  assign(array, 0, size, [=, by = packed(factor)](auto at) CTMC_LAMBDA { return at(array) * by; });
}
// to += factor · from
template <class Number>
CTMC_INLINE void add_scaled(Number* to, Index size, Number factor, const Number* from) {
  const auto by = packed(factor);
  assign(to, 0, size, [=](auto at) CTMC_LAMBDA { return at(to) + by * at(from); });
}
template <class Number>
CTMC_INLINE Number dot(const Number* a, const Number* b, Index size) {
  return sum<Number>(0, size, [=](auto at) CTMC_LAMBDA { return at(a) * at(b); });
}

}  // namespace ctmc
