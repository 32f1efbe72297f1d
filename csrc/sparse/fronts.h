// The elimination of factors.h for one large sparse chain, a front at a time.
//
// A front gathers its pivots' rates and what its children have rerouted into a dense matrix,
// eliminates the pivots by matrix products, and leaves the rest to its parent. Each sum is taken in
// the plan's order, so no result depends on the threads. panels.h has the formulas.
#pragma once

#include "dense/factors.h"
#include "sparse/fronts_tree.h"

namespace ctmc {

// `add_product`. Wide numbers are scaled into doubles for it.
void add_large_product(Matrix<double> c, Matrix<double> a, Matrix<double> b, Index rows,
                       Index depth, Index columns);
void add_large_product(Matrix<Wide<double>> c, Matrix<Wide<double>> a, Matrix<Wide<double>> b,
                       Index rows, Index depth, Index columns);

// Compiled once, in fronts.cc, for double and for wide numbers.
template <class Number>
class Fronts {
 public:
  Fronts(const ChainPlan& plan, Scratch& scratch);

  Number* const slots;
  Number* const holding;
  bool* const root;

  Index to_sink(Index k) const {
    const Front& front = tree_.fronts[tree_.front_of[k]];
    return front.slot + (k - front.first) * front.size();
  }
  Index from_sink(Index k) const {
    const Front& front = tree_.fronts[tree_.front_of[k]];
    return front.slot + front.pivots * front.size() + (k - front.first);
  }

  // As in `Factors`.
  void eliminate();
  void solve_triangular(Number* x) const;
  void solve_transposed(Number* reward) const;
  void propagate(Number* h) const;
  void propagate_transposed(Number* mass) const;
  void differences(const Number* earned, Number* d) const;
  void reroute(Number* flows, Number* inflow) const;

  // A rare root spoils a derivative by a rate only as far as that rate is small. So if none is
  // tiny, doubles have the digits to spare, and a second elimination is saved.
  static bool any_root_serves(const ChainPlan& plan, const Number* rates);

 private:
  class Square;

  // The two parts of a front's slots in `store`.
  static Matrix<Number> rows(const Front& front, Number* store) {
    return {store + front.slot, front.size()};
  }
  static Matrix<Number> inward(const Front& front, Number* store) {
    return {store + front.slot + front.pivots * front.size(), front.pivots};
  }

  template <class Body>
  void climb(Number* store, Body body) const;
  static void keep(const Front& front, Matrix<Number> square, Number* store);
  void multiply(Matrix<Number> c, Matrix<Number> a, Matrix<Number> b, Index height, Index depth,
                Index width) const;
  Number* gather(const Front& front, const Number* x) const;

  const FrontTree tree_;
  Number* const local_;  // a vector's entries in one front
};

}  // namespace ctmc
