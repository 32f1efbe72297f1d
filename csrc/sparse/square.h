// A front's dense matrix, in scaled doubles or in wide numbers, and the moves between the two.
#pragma once

#include <cmath>
#include <memory>

#include "sparse/elimination.h"
#include "sparse/fronts_tree.h"
#include "vectors/product.h"

namespace ctmc {

using Memory = std::shared_ptr<void>;

inline Memory allocate(std::size_t bytes) {
  return {::operator new(bytes), [](void* memory) { ::operator delete(memory); }};
}

// The exponents of some wide numbers, and the power of two that centres them in a double's range.
class Range {
 public:
  // Numbers fit if they are at most this many doublings from the centre.
  static constexpr double kReach = 900;

  void add(Exact x) {
    if (is_zero(x)) return;
    low_ = std::min(low_, x.exponent);
    high_ = std::max(high_, x.exponent);
  }
  bool is_empty() const { return low_ > high_; }
  bool fits() const { return high_ - low_ <= 2 * kReach; }
  double centre() const { return is_empty() ? 0 : std::floor((low_ + high_) / 2); }

 private:
  double low_ = infinity<double>(), high_ = -infinity<double>();
};

// x / 2^shift, which must fit. A wide number is never shifted.
template <class Number>
Number lowered(Exact x, [[maybe_unused]] double shift) {
  if constexpr (kPlain<Number>) {
    return x.mantissa * power_of_two(x.exponent - shift);
  } else {
    return x;
  }
}
// The inverse, for a number or a pack.
template <class Number>
CTMC_INLINE auto raised(Number x, [[maybe_unused]] double shift) {
  if constexpr (kPlain<Number>) {
    return widen(x, constant<Number>(shift));
  } else {
    return x;
  }
}

// It lasts while a copy does. Its rows start on cache lines.
class Square {
 public:
  Square() = default;

  // Doubles stand for themselves times the `unit`, which is a power of two, or 0 if they all are.
  template <class Number>
  static Square of(Index size, const Range& range) {
    constexpr Index line = 64 / sizeof(Number);
    Square square;
    square.is_plain = kPlain<Number>;
    if (!range.is_empty()) square.unit = {1, range.centre()};
    square.stride_ = line * ((size + line - 1) / line | 1);
    std::size_t room = (size * square.stride_ + line) * sizeof(Number);
    square.memory_ = allocate(room);
    square.data_ = square.memory_.get();
    std::align(64, 1, square.data_, room);
    return square;
  }

  bool is_plain = true;
  Exact unit;

  double shift() const { return is_zero(unit) ? 0 : unit.exponent; }
  template <class Number>
  Matrix<Number> matrix() const {
    return {static_cast<Number*>(data_), stride_};
  }

  // Adds what a child has left on its border. This can be plain only if that is.
  void add(const Front& child, const Square& left) const {
    if (!is_plain)
      return left.is_plain ? widen_in<double>(child, left) : widen_in<Exact>(child, left);
    const double factor = lowered<double>(left.unit, shift());
    for (Index i = 0; i < child.border; i++) {
      double* to = matrix<double>()[child.place[i]];
      const double* from = left.matrix<double>()[i];
      for (Index j = 0; j < child.border; j++) to[child.place[j]] += factor * from[j];
    }
  }

  // That of the entries on a child's border, which are antisymmetric.
  Range range_of(const Front& child) const {
    Range range;
    if (is_plain) range.add(unit);
    for (Index i = 0; i < child.border && !is_plain; i++) {
      for (Index j = 0; j < i; j++) range.add(at(child.place[i], child.place[j]));
    }
    return range;
  }

  // Copies a front's border from its parent's matrix. A front with no parent has only the sink.
  template <class Number>
  void take(const Front& front, const Square& above) const {
    const double factor = lowered<double>(above.unit, shift());
    const std::int32_t* place = front.place;
    for (Index i = 0; i < front.border; i++) {
      Number* to = matrix<Number>()[i];
      if (front.parent < 0) {
        std::fill_n(to, front.border, Number{});
      } else if (kPlain<Number> && above.is_plain) {
        const double* from = above.matrix<double>()[place[i]];
        for (Index j = 0; j < front.border; j++) to[j] = as<Number>(factor * from[place[j]]);
      } else {
        for (Index j = 0; j < front.border; j++) {
          to[j] = lowered<Number>(above.at(place[i], place[j]), shift());
        }
      }
    }
  }

  // An entry, whichever kind it is.
  Exact at(Index row, Index column) const {
    return is_plain ? raised(matrix<double>()[row][column], shift()) : matrix<Exact>()[row][column];
  }

 private:
  // A wide sum is slow by itself, so a row's entries are gathered into packs.
  template <class Number>
  void widen_in(const Front& child, const Square& left) const {
    std::vector<Exact> gathered(child.border);
    Exact* sums = gathered.data();
    for (Index i = 0; i < child.border; i++) {
      Exact* to = matrix<Exact>()[child.place[i]];
      for (Index j = 0; j < child.border; j++) sums[j] = to[child.place[j]];
      assign(sums, 0, child.border,
             [=, from = left.matrix<Number>()[i], shift = left.shift()](auto at)
                 CTMC_LAMBDA { return at(sums) + raised(at(from), shift); });
      for (Index j = 0; j < child.border; j++) to[child.place[j]] = sums[j];
    }
  }

  Memory memory_;
  void* data_ = nullptr;
  Index stride_ = 0;
};

}  // namespace ctmc
