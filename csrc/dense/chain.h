// Where a chain settles, and the derivative of that in both modes.
//
// The occupancy x solves xQ = 0, and a unit of x_i stands for `time[i]`. Its tangent solves
// dx·Q = −div f, for the flows f_ij = x_i dq_ij. Transposed, with r = ∂L/∂x and Qh = −r,
//
//     ∂L/∂q_ij = x_i (h_j − h_i).
//
// In wide numbers the chain also restarts, through the sink, at the rate ε. That leaves one closed
// class as it is, and gives each of several the mass that reaches it from the start. So the same
// formulas give that limit and its derivatives, with the start as the rates out of the sink.
#pragma once

#include "dense/edges.h"
#include "dense/factors.h"

namespace ctmc {

template <class Number, class Elimination = Factors<Number>>
class Chain {
  using Real = RealIn<Number>;

 public:
  Chain(const Job& job, Scratch& scratch)
      : rates(scratch.array<Number>(job.chain.edges())),
        time(scratch.array<Number>(job.chain.positions())),
        start(scratch.array<Number>(job.chain.positions())),
        occupancy(scratch.array<Number>(job.chain.positions())),
        mass(job.forced() ? scratch.array<Number>(job.chain.positions()) : occupancy),
        unused(scratch.array<Mask<Real>>(job.chain.positions())),
        stuck(scratch.array<Mask<Real>>(job.chain.positions())),
        plan_(job.chain),
        size_(job.chain.positions()),
        factors_(job.chain, scratch),
        pairs_(scratch.array<Number>(job.mode == Mode::kValue ? 0 : plan_.slots())) {
    fill(time, size_, one<Number>());
    time[0] = Number{};
    std::fill_n(unused, size_, everywhere<Real>(false));
    std::fill_n(stuck, size_, everywhere<Real>(false));
  }

  Number* const rates;  // by edge, and 0 on loops
  Number* const time;   // by position, like the rest
  Number* const start;  // read only by wide numbers
  // Times `time`, it sums to 1. With several closed classes, that of the sink and of each transient
  // state is of the order of ε. With one, it is 0.
  Number* const occupancy;
  Number* const mass;        // what turns a tangent into a flow: the occupancy, or its unit
  Mask<Real>* const unused;  // known to have no start mass and no inflow from a state that has
  Mask<Real>* const stuck;   // unused, and with no outflow. It is no closed class.

  void solve() {
    place();
    factors_.eliminate();
    Real roots{};
    for (Index k = 0; k < size_; k++) {
      roots += where(factors_.root[k], constant<Real>(1));
      occupancy[k] =
          where(kPlain<Number> ? factors_.root[k] : everywhere<Real>(k == 0), one<Number>());
    }
    several_ = roots > 1;
    factors_.solve_triangular(occupancy);
    scale(occupancy, size_, reciprocal(dot(occupancy, time, size_)));
    if constexpr (!kPlain<Number>) {
      find_slowest();
      for (Index k = 0; k < size_; k++) {
        occupancy[k] = where(several_ | !vanishes(occupancy[k]), occupancy[k]);
      }
    }
  }

  // Whether there are several closed classes.
  Mask<Real> several() const { return several_; }

  // In wide numbers, a bound on the time that a new rate has in which to move a probability.
  Number slowest() const { return slowest_; }

  // Whether plain numbers were enough, if underflow has shifted no rate by more than `unit` times
  // the least float. That is harmless just if it is small beside every state's flow to the states
  // that outlast it, as no cut of the chain carries less.
  Mask<Real> is_sound(Real unit) const {
    const Real least = unit * kHeadroom<Real>;
    Mask<Real> sound = !several_;
    for (Index k = 1; k < size_; k++) {
      sound &= unused[k] | (occupancy[k] > least * factors_.holding[k]);
    }
    return sound;
  }

  // Call it before `jvp` or `vjp`. A derivative by a tiny rate itself needs a likely root. With a
  // rare one, the rewards of all the likely states cancel, and what rounding leaves is divided by
  // the flow to that root.
  void prepare_tangents(bool by_rates) {
    if (by_rates && !Elimination::any_root_serves(plan_, rates)) root_at_likeliest();
    for (Index k = 1; k < size_; k++) {
      factors_.holding[k] = where(several_ | !factors_.root[k], factors_.holding[k]);
      if (mass != occupancy) mass[k] = unit_of(occupancy[k]);
    }
    mass[0] = occupancy[0];
  }

  // From the tangents of the rates and of the start to that of x, up to a multiple of x.
  void jvp(const Number* d_rates, const Number* d_start, Number* d_occupancy) {
    fill(pairs_, plan_.slots());
    each_edge(plan_, [&](Index e, Index source, Index /*target*/, Index slot)
                         CTMC_LAMBDA { pairs_[slot] += mass[source] * d_rates[e]; });
    for (Index k = 1; !kPlain<Number> && k < size_; k++) {
      pairs_[factors_.from_sink(k)] = mass[0] * d_start[k];
    }
    factors_.reroute(pairs_, d_occupancy);
    factors_.solve_triangular(d_occupancy);
  }

  // The transpose. It leaves ∂L/∂start in `reward`.
  void vjp(Number* reward, Number* d_rates) {
    factors_.solve_transposed(reward);
    factors_.differences(reward, pairs_);
    each_edge(plan_, [&](Index e, Index source, Index /*target*/, Index slot)
                         CTMC_LAMBDA { d_rates[e] = mass[source] * pairs_[slot]; });
    for (Index k = 1; k < size_; k++) {
      reward[k] = kPlain<Number> ? Number{} : mass[0] * pairs_[factors_.from_sink(k)];
    }
  }

 private:
  void place() {
    place_rates(plan_, rates, factors_.slots);
    for (Index k = 1; k < size_; k++) {
      Number restart{};
      if constexpr (!kPlain<Number>) {
        restart = time[k] * epsilon<Real>();
        factors_.slots[factors_.from_sink(k)] = start[k];
      }
      factors_.slots[factors_.to_sink(k)] = select(stuck[k], one<Number>(), restart);
    }
  }

  // No cut carries less than a state's flow at its turn. A transient state has x / ε of time.
  void find_slowest() {
    slowest_ = Number{};
    for (Index k = 1; k < size_; k++) {
      const Number holding = factors_.holding[k], x = occupancy[k];
      const Number bound =
          select(vanishes(x), holding + x * reciprocal(epsilon<Real>()), holding * reciprocal(x));
      slowest_ += where(!(unused[k] | factors_.root[k]), bound);
    }
  }

  // Without its rates out, the likeliest state becomes the root.
  void root_at_likeliest() {
    Real top{}, likeliest{}, of_root{};
    for (Index k = 1; k < size_; k++) {
      const Real share = rounded(occupancy[k] * time[k]);
      likeliest = select(share > top, constant<Real>(static_cast<double>(k)), likeliest);
      top = larger(top, share);
      of_root += where(factors_.root[k], share);
    }
    const Mask<Real> moves = (!several_) & (8 * of_root < top);
    if (!any(moves)) return;
    place();
    likeliest = where(moves, likeliest);
    each_edge(plan_, [&](Index /*edge*/, Index source, Index /*target*/, Index slot) CTMC_LAMBDA {
      Number& rate = factors_.slots[slot];
      rate = where(likeliest != constant<Real>(static_cast<double>(source)), rate);
    });
    factors_.eliminate();
  }

  const ChainPlan& plan_;
  const Index size_;
  Elimination factors_;
  Number* const pairs_;  // by slot
  Mask<Real> several_{};
  Number slowest_{};
};

}  // namespace ctmc
