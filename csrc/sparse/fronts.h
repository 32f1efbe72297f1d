// An `Elimination` a front at a time.
//
// A front gathers its pivots' rates and what its children have rerouted into a dense matrix,
// eliminates the pivots by matrix products, and leaves the rest to its parent. Each sum is taken in
// the plan's order, so no result depends on the threads. panels.h has the formulas.
//
// Even where a chain's probabilities span thousands of orders of magnitude, those of a small front
// span few. So each front does each job in doubles, scaled by a power of two of its own, and again
// in wide numbers only if a result has left their range.
#pragma once

#include "sparse/elimination.h"
#include "sparse/fronts_tree.h"
#include "sparse/square.h"

namespace ctmc {

// `add_product`. Wide numbers are scaled into doubles for it.
void add_large_product(Matrix<double> c, Matrix<double> a, Matrix<double> b, Index rows,
                       Index depth, Index columns);
void add_large_product(Matrix<Exact> c, Matrix<Exact> a, Matrix<Exact> b, Index rows, Index depth,
                       Index columns);

// The four solves for a vector in factors.h.
enum class Sweep : std::uint8_t { kTriangular, kTransposed, kPropagate, kPropagateTransposed };

class Fronts final : public Elimination {
 public:
  // If it `may_underflow`, the factors are all doubles.
  Fronts(const ChainPlan& plan, Scratch& scratch, bool may_underflow = false);

  void eliminate() override;
  void solve_triangular(Exact* x) override;
  void solve_transposed(Exact* reward) override { sweep(Sweep::kTransposed, reward); }
  void propagate(Exact* h) override { sweep(Sweep::kPropagate, h); }
  void propagate_transposed(Exact* mass) override { sweep(Sweep::kPropagateTransposed, mass); }
  void differences(const Exact* earned, Exact* d) override;
  void reroute(const Exact* flows, Exact* inflow) override;

  void sweep(Sweep sweep, Exact* x);
  // For factors that are all doubles.
  void sweep(Sweep sweep, double* x);

 private:
  // Whether the chain restarts at the rate ε. See chain.h.
  bool has_restarts() const;
  void eliminate(bool with_restarts);
  bool sweep_in_doubles(Sweep sweep, const Front& front);
  Square extended(const Front& front, const Square& above, const Exact* earned) const;

  template <class Body>
  void each_entry(const Front& front, const Exact* values, bool with_restarts, Body body) const;
  template <class Body>
  void climb(const Exact* values, bool with_restarts, bool are_rates, Body body) const;
  template <class Body>
  void in_sweep_order(Sweep sweep, Body body) const;
  template <class Number>
  void multiply(Matrix<Number> c, Matrix<Number> a, Matrix<Number> b, Index height, Index depth,
                Index width) const;

  bool is_plain(const Front& front) const { return !wide_[front.index]; }
  // A front's factors. Doubles are widened into the `room`, if need be.
  template <class Number>
  Number* factors(const Front& front, Memory& room) const;

  const FrontTree tree_;
  const bool may_underflow_;
  double *const plain_, *const plain_holding_, *const plain_local_;
  Exact* const local_;        // a vector's entries in one front
  std::vector<Memory> wide_;  // the factors of each front that doubles cannot hold
  bool with_restarts_ = false;
};

}  // namespace ctmc
