// The matrix product, a tile of registers at a time.
#pragma once

#include <algorithm>

#include "batch/interrupts.h"
#include "vectors/packs.h"

namespace ctmc {

// A window on a row-major matrix.
template <class Number>
struct Matrix {
  Number* data;
  Index stride;

  Number* operator[](Index row) const { return data + row * stride; }
  Matrix from(Index row, Index column) const { return {data + row * stride + column, stride}; }
};

// c += a·b for `Rows` rows and `Packs` packs of columns, the last of which is at `last`.
template <int Rows, int Packs, class Number, class Last>
CTMC_INLINE void add_tile(Matrix<Number> c, Matrix<Number> a, Matrix<Number> b, Index depth,
                          Last last) {
  const auto load = [&](const Number* row, Index j) CTMC_LAMBDA {
    return j + 1 < Packs ? At<false>{j * kPackSize<Number>}(row) : last(row);
  };
  Pack<Number> sums[Rows][Packs];
  CTMC_UNROLL
  for (int i = 0; i < Rows * Packs; i++) sums[i / Packs][i % Packs] = load(c[i / Packs], i % Packs);
  for (Index k = 0; k < depth; k++) {
    Pack<Number> right[Packs];
    CTMC_UNROLL
    for (int j = 0; j < Packs; j++) right[j] = load(b[k], j);
    CTMC_UNROLL
    for (int i = 0; i < Rows; i++) {
      const Pack<Number> left = packed(a[i][k]);
      CTMC_UNROLL
      for (int j = 0; j < Packs; j++) sums[i][j] += left * right[j];
    }
  }
  CTMC_UNROLL
  for (int i = 0; i < Rows; i++) {
    CTMC_UNROLL
    for (Index j = 0; j + 1 < Packs; j++) At<false>{j * kPackSize<Number>}.store(c[i], sums[i][j]);
    last.store(c[i], sums[i][Packs - 1]);
  }
}

// The same for any number of rows.
template <int Packs, class Number, class Last>
CTMC_INLINE void add_strip(Matrix<Number> c, Matrix<Number> a, Matrix<Number> b, Index rows,
                           Index depth, Last last) {
  Index i = 0;
  if constexpr (kPlain<Number>) {
    for (; i + 4 <= rows; i += 4) add_tile<4, Packs>(c.from(i, 0), a.from(i, 0), b, depth, last);
  }
  for (; i < rows; i++) add_tile<1, Packs>(c.from(i, 0), a.from(i, 0), b, depth, last);
}

// c += a·b, where a is `rows` × `depth`, and b is `depth` × `columns`.
template <class Number>
void add_product(Matrix<Number> c, Matrix<Number> a, Matrix<Number> b, Index rows, Index depth,
                 Index columns) {
  // So deep a strip of b stays in the first cache while every row of a passes it.
  constexpr Index size = kPackSize<Number>, most = 64;
  constexpr int packs = !kPlain<Number> ? 1 : kRegisters / 8;
  for (Index k = 0; k < depth; k += most) {
    if (size > 1 && rows * columns > most * most) Interrupts::poll();
    const Index deep = std::min(most, depth - k);
    Index j = 0;
    for (; j + packs * size <= columns; j += packs * size) {
      const At<false> last{(packs - 1) * size};
      add_strip<packs>(c.from(0, j), a.from(0, k), b.from(k, j), rows, deep, last);
    }
    each<Number>(j, columns, [&](auto at) CTMC_LAMBDA {
      const Index column = std::exchange(at.index, 0);
      add_strip<1>(c.from(0, column), a.from(0, k), b.from(k, column), rows, deep, at);
    });
  }
}

}  // namespace ctmc
