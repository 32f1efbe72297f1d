// The product of matrices of wide numbers, in plain doubles.
//
// Each row of the left factor and each column of the right one is scaled by a power of two. If the
// range of the rows and that of the columns together fit in a double's, nothing underflows. If not,
// the inner axis is halved, since the entries of nearby states differ less.
#pragma once

#include <vector>

#include "vectors/product.h"

namespace ctmc {

class ScaledProduct {
  using Number = Wide<double>;

 public:
  // As `add_product`.
  static void add(Matrix<Number> c, Matrix<Number> a, Matrix<Number> b, Index rows, Index depth,
                  Index columns) {
    for (Index k = 0, deep = 0; k < depth; k += deep) {
      const Matrix<Number> left = a.from(0, k), right = b.from(k, 0);
      ScaledProduct product(rows, columns);
      deep = std::min(k == 0 ? depth : std::max(deep, 2 * kLeastDepth), depth - k);
      while (deep >= kLeastDepth && !product.fits(left, right, deep)) deep = (deep + 1) / 2;
      if (deep < kLeastDepth) {
        add_product(c, left, right, rows, deep, columns);
      } else {
        product.scale_right(right, deep);
        product.add_rows(c, left, deep);
      }
    }
  }

 private:
  static constexpr Index kLeastDepth = 3, kRowsAtOnce = 16;
  // In doublings: what a row's or a column's largest entry becomes, and how far down doubles go.
  static constexpr double kTop = 480, kBottom = -960;

  ScaledProduct(Index rows, Index columns)
      : rows_(rows), columns_(columns), row_shift_(rows), column_shift_(columns) {}

  // Finds the scales.
  bool fits(Matrix<Number> a, Matrix<Number> b, Index depth) {
    const auto lowest = [](Pack<Number> x) CTMC_LAMBDA {
      return select(is_zero(x), infinity<Pack<double>>(), x.exponent);
    };
    double left = 0;
    for (Index i = 0; i < rows_; i++) {
      const double top = largest<double>(0, depth, [&](auto at) { return at(a[i]).exponent; });
      left =
          larger(left, top - smallest<double>(0, depth, [&](auto at) { return lowest(at(a[i])); }));
      row_shift_[i] = top - kTop;
    }
    const double right = largest<double>(0, columns_, [&](auto at) {
      Pack<double> top = -infinity<Pack<double>>(), bottom = infinity<Pack<double>>();
      for (Index k = 0; k < depth; k++) {
        const Pack<Number> x = at(b[k]);
        top = larger(top, x.exponent);
        bottom = smaller(bottom, lowest(x));
      }
      at.store(column_shift_.data(), top - kTop);
      return larger(top - bottom, Pack<double>{});
    });
    return larger(left, right) < kTop - kBottom && left + right < 2 * kTop - kBottom;
  }

  CTMC_INLINE static Pack<double> plain(Pack<Number> x, Pack<double> shift) {
    return x.mantissa * power_of_two(smaller(x.exponent - shift, packed(kTop)));
  }

  void scale_right(Matrix<Number> b, Index depth) {
    right_.resize(depth * columns_);
    for (Index k = 0; k < depth; k++) {
      assign(&right_[k * columns_], 0, columns_,
             [&](auto at) CTMC_LAMBDA { return plain(at(b[k]), at(column_shift_.data())); });
    }
  }

  void add_rows(Matrix<Number> c, Matrix<Number> a, Index depth) {
    std::vector<double> memory(std::min(kRowsAtOnce, rows_) * (depth + columns_));
    const Matrix<double> left{memory.data(), depth + columns_}, sums = left.from(0, depth);
    for (Index top = 0; top < rows_; top += kRowsAtOnce) {
      const Index count = std::min(kRowsAtOnce, rows_ - top);
      for (Index r = 0; r < count; r++) {
        const Pack<double> shift = packed(row_shift_[top + r]);
        assign(left[r], 0, depth,
               [&](auto at) CTMC_LAMBDA { return plain(at(a[top + r]), shift); });
        fill(sums[r], columns_);
      }
      add_product(sums, left, {right_.data(), columns_}, count, depth, columns_);
      for (Index r = 0; r < count; r++) {
        const Pack<double> shift = packed(row_shift_[top + r]);
        assign(c[top + r], 0, columns_, [&](auto at) CTMC_LAMBDA {
          return at(c[top + r]) + widen(at(sums[r]), shift + at(column_shift_.data()));
        });
      }
    }
  }

  const Index rows_, columns_;
  std::vector<double> row_shift_, column_shift_, right_;
};

}  // namespace ctmc
