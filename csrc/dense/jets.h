// Matrices of multi-dual numbers, whose arithmetic carries mixed derivatives of any order.
//
// A *jet* of order k is Σ x_S ε^S over the subsets S of k directions, where each ε_j² = 0. Its
// *part* x_S is the derivative along the directions in S, whose bits are the part's index.
#pragma once

#include "batch/scratch.h"
#include "vectors/product.h"

namespace ctmc {

template <class Number>
struct Jet {
  Number* data;
  Index parts, rows, columns;

  static Jet of(Scratch& scratch, Index parts, Index rows, Index columns) {
    return {scratch.array<Number>(parts * rows * columns), parts, rows, columns};
  }

  Index size() const { return rows * columns; }
  Number* operator[](Index part) const { return data + part * size(); }
  Number* row(Index part, Index i) const { return (*this)[part] + i * columns; }
  Matrix<Number> matrix(Index part) const { return {(*this)[part], columns}; }

  // x = lower + ε·upper, for the last direction's ε.
  Jet lower() const { return {data, parts / 2, rows, columns}; }
  Jet upper() const { return {(*this)[parts / 2], parts / 2, rows, columns}; }

  void clear() const { fill(data, parts * size()); }
  void add(Number factor, Jet other) const { add_scaled(data, parts * size(), factor, other.data); }
  void add_identity(Number factor) const {
    for (Index i = 0; i < rows; i++) row(0, i)[i] += factor;
  }
};

// Calls `body(subset)` for each subset of a part's directions, ending with the empty one.
template <class Body>
CTMC_INLINE void each_subset(Index part, Body body) {
  Index subset = part;
  do {
    body(subset);
    subset = (subset - 1) & part;
  } while (subset != part);
}

// c += a·b
template <class Number>
void add_product(Jet<Number> c, Jet<Number> a, Jet<Number> b) {
  for (Index s = 0; s < c.parts; s++) {
    each_subset(s, [&](Index t) {
      add_product(c.matrix(s), a.matrix(t), b.matrix(s ^ t), c.rows, a.columns, c.columns);
    });
  }
}

// One part of the product of two jets' entries.
template <class Number, class Place>
CTMC_INLINE Pack<Number> product_at(Place at, Index part, Jet<Number> a, Jet<Number> b) {
  Pack<Number> found{};
  each_subset(part, [&](Index t) CTMC_LAMBDA { found += at(a[t]) * at(b[part ^ t]); });
  return found;
}

// Writes the transpose to the memory of `room`.
template <class Number>
Jet<Number> transposed(Jet<Number> x, Jet<Number> room) {
  const Jet<Number> to{room.data, x.parts, x.columns, x.rows};
  for (Index s = 0; s < x.parts; s++) {
    for (Index i = 0; i < x.rows; i++) {
      for (Index j = 0; j < x.columns; j++) to.row(s, j)[i] = x.row(s, i)[j];
    }
  }
  return to;
}

// Divides entry by entry. It gives 0 where the divisor vanishes, as its exponent is then inexact,
// except in the rows of the batch where `any_size` holds.
template <class Number>
void divide(Jet<Number> x, Jet<Number> by, MaskIn<Number> any_size) {
  const auto kept = packed_mask<RealIn<Number>>(any_size);
  for (Index s = 0; s < x.parts; s++) {
    assign(x[s], 0, x.size(), [&](auto at) CTMC_LAMBDA {
      auto rest = at(x[s]);
      for (Index t = s; t != 0; t = (t - 1) & s) rest -= at(by[t]) * at(x[s ^ t]);
      return where(kept | !vanishes(at(by[0])), rest * reciprocal(at(by[0])));
    });
  }
}

// Divides each row by its entry of a column.
template <class Number>
void divide_rows(Jet<Number> x, Jet<Number> by) {
  for (Index i = 0; i < x.rows; i++) {
    const Number inverse = reciprocal(by[0][i]);
    for (Index s = 0; s < x.parts; s++) {
      for (Index t = s; t != 0; t = (t - 1) & s) {
        add_scaled(x.row(s, i), x.columns, -by[t][i], x.row(s ^ t, i));
      }
      scale(x.row(s, i), x.columns, inverse);
    }
  }
}

// Scales each row to sum to 1, and leaves what it summed to in a column.
template <class Number>
void normalise(Jet<Number> x, Jet<Number> sums) {
  for (Index s = 0; s < x.parts; s++) {
    for (Index i = 0; i < x.rows; i++) sums[s][i] = sum<Number>(0, x.columns, entries(x.row(s, i)));
  }
  divide_rows(x, sums);
}

// Takes from each row its mean under that row of `weights`: the transpose of `normalise`, but for
// the division.
template <class Number>
void centre(Jet<Number> x, Jet<Number> weights) {
  for (Index s = x.parts - 1; s >= 0; s--) {
    for (Index i = 0; i < x.rows; i++) {
      Number* row = x.row(s, i);
      Number mean{};
      each_subset(s, [&](Index t) { mean += dot(x.row(t, i), weights.row(s ^ t, i), x.columns); });
      assign(row, 0, x.columns, [=](auto at) CTMC_LAMBDA { return at(row) - packed(mean); });
    }
  }
}

// Takes the rows of the batch in which the mask holds from `other`.
template <class Number>
void replace(Jet<Number> x, MaskIn<Number> mask, Jet<Number> other) {
  if (!any(mask)) return;
  for (Index i = 0; i < x.parts * x.size(); i++) x.data[i] = select(mask, other.data[i], x.data[i]);
}

}  // namespace ctmc
