// The interface of factors.h for one large sparse chain, whichever method is behind it.
//
// Its numbers are wide, so the routines that use it are compiled once and never run twice. Each
// method does its heavy work in doubles.
#pragma once

#include "batch/scratch.h"
#include "vectors/packs.h"

namespace ctmc {

using Exact = Wide<double>;
using Vector = std::vector<double>;

class Elimination {
 public:
  Elimination(const ChainPlan& plan, Scratch& scratch)
      : slots(scratch.array<Exact>(plan.slots())),
        holding(scratch.array<Exact>(plan.positions())),
        root(scratch.array<bool>(plan.positions())),
        plan_(plan),
        size_(plan.positions()) {}
  Elimination(const Elimination&) = delete;
  Elimination& operator=(const Elimination&) = delete;
  virtual ~Elimination() = default;

  Exact* const slots;  // the rates, which `eliminate` leaves as they are
  Exact* const holding;
  bool* const root;

  Index to_sink(Index k) const { return plan_.slots() - 2 * size_ + k; }
  Index from_sink(Index k) const { return plan_.slots() - size_ + k; }

  virtual void eliminate() = 0;
  // With mass in the sink, this one finds the stationary occupancy.
  virtual void solve_triangular(Exact* x) = 0;
  virtual void solve_transposed(Exact* reward) = 0;
  virtual void propagate(Exact* h) = 0;
  virtual void propagate_transposed(Exact* mass) = 0;
  virtual void differences(const Exact* earned, Exact* d) = 0;
  virtual void reroute(const Exact* flows, Exact* inflow) = 0;

 protected:
  const ChainPlan& plan_;
  const Index size_;
};

}  // namespace ctmc
