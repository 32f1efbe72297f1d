// Where a chain settles, and the derivative of that in both modes.
//
// The occupancy y solves yQ = 0, and a unit of y_i stands for `time[i]`. For a function L of y
// that ignores its scale, let r = ∂L/∂y, and let h solve Qh = −r. Differentiating yQ = 0 gives
// dy·Q = −y·dQ, so
//
//     dL = dy·r = −dy·Qh = y·dQ·h,    that is,    ∂L/∂q_ij = y_i (h_j − h_i).
//
// With several closed classes, let v_i be the mean reward for a unit of time in the long run from
// state i, and a_i the time spent in i on the way to a closed class. Then r − v·time replaces r,
// ∂L/∂q_ij gains a_i (v_j − v_i), and ∂L/∂start_i = v_i. `jvp` is `vjp` transposed line by line.
#pragma once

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
        unused(scratch.array<Mask<Real>>(job.chain.positions())),
        stuck(scratch.array<Mask<Real>>(job.chain.positions())),
        plan_(job.chain),
        size_(job.chain.positions()),
        factors_(job.chain, scratch),
        passage_(scratch.array<Number>(kPlain<Number> ? 0 : size_)),
        per_time_(scratch.array<Number>(kPlain<Number> ? 0 : size_)),
        work_(scratch.array<Number>(kPlain<Number> ? 0 : size_)),
        pairs_(scratch.array<Number>(job.mode == Mode::kValue ? 0 : plan_.slots())) {
    fill(time, size_, one<Number>());
    time[0] = Number{};
    std::fill_n(unused, size_, everywhere<Real>(false));
    std::fill_n(stuck, size_, everywhere<Real>(false));
  }

  Number* const rates;       // by edge, and 0 on loops
  Number* const time;        // by position, like the rest
  Number* const start;       // read only by wide numbers
  Number* const occupancy;   // times `time`, it sums to 1
  Mask<Real>* const unused;  // known to have no start mass and no inflow from a state that has
  Mask<Real>* const stuck;   // unused, and with no outflow. It is no closed class.

  // Calls `body(edge, source, target, slot)`.
  template <class Body>
  CTMC_INLINE void each_edge(Body body) const {
    const ChainPlan plan = plan_;
    if (!plan.dense) {
      for (Index e = 0; e < plan.edges(); e++) {
        body(e, plan.edge_source[e], plan.edge_target[e], plan.edge_slot[e]);
      }
      return;
    }
    for (Index i = 1, n = plan.states(); i <= n; i++) {
      for (Index j = 1; j <= n; j++) body((i - 1) * n + j - 1, i, j, i * plan.stride + j);
    }
  }

  void solve() {
    place();
    factors_.eliminate();
    Real roots{};
    for (Index k = 0; k < size_; k++) {
      roots += where(factors_.root[k], constant<Real>(1));
      occupancy[k] = where(factors_.root[k], one<Number>());
    }
    several_ = roots > 1;
    if constexpr (!kPlain<Number>) {
      if (any(several_)) share_out();
    }
    factors_.solve_triangular(occupancy);
    per_total_ = reciprocal(dot(occupancy, time, size_));
    scale(occupancy, size_, per_total_);
  }

  // Whether there are several closed classes.
  Mask<Real> several() const { return several_; }

  // Whether rates of e^log_rate, which were taken for 0, could have moved the answer. They act for
  // as long as the chain takes to reach a root.
  Mask<Real> is_moved_by(Real log_rate) {
    if constexpr (!kPlain<Number>) {
      if (any(log_rate > -infinity<Real>())) {
        for (Index k = 0; k < size_; k++) work_[k] = where(!unused[k], time[k]);
        factors_.solve_transposed(work_);
        return logarithm(sum<Number>(1, size_, entries(work_)), false) + log_rate > -kLogMargin;
      }
    }
    return everywhere<Real>(false);
  }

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

  // Makes the likeliest state the root, which a derivative by a tiny rate itself needs. With a rare
  // root, the rewards of all the likely states cancel, and what rounding leaves is divided by the
  // flow to that root.
  void root_at_likeliest() {
    if constexpr (!std::is_same_v<Elimination, Factors<Number>>) {
      if (Elimination::any_root_serves(plan_, rates)) return;
    }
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
    each_edge([&](Index /*edge*/, Index source, Index /*target*/, Index slot) CTMC_LAMBDA {
      Number& rate = factors_.slots[slot];
      rate = where(likeliest != constant<Real>(static_cast<double>(source)), rate);
    });
    factors_.eliminate();
  }

  // From `reward`, which is ∂L/∂y, to ∂L/∂rates. It leaves ∂L/∂start in `reward`.
  void vjp(Number* reward, Number* d_rates) {
    bool shared = false;
    if constexpr (!kPlain<Number>) shared = any(several_);
    if (shared) {
      std::copy_n(reward, size_, work_);
      factors_.solve_transposed(work_);
      for (Index k = 0; k < size_; k++) work_[k] *= per_time_[k];
      factors_.solve_transposed(work_);
      factors_.differences(work_, pairs_);
      each_edge([&](Index e, Index source, Index /*target*/, Index slot)
                    CTMC_LAMBDA { d_rates[e] = passage_[source] * per_total_ * pairs_[slot]; });
      for (Index k = 1; k < size_; k++) {
        work_[k] = pairs_[factors_.from_sink(k)];
        reward[k] -= work_[k] * time[k];
      }
    }
    factors_.solve_transposed(reward, Roots::kFixed);
    factors_.differences(reward, pairs_);
    each_edge([&](Index e, Index source, Index /*target*/, Index slot) CTMC_LAMBDA {
      const Number tangent = occupancy[source] * pairs_[slot];
      d_rates[e] = shared ? d_rates[e] + tangent : tangent;
    });
    for (Index k = 1; k < size_; k++) reward[k] = shared ? work_[k] * per_total_ : Number{};
  }

  // From the tangents of the rates and of the start to that of y, up to a multiple of y.
  void jvp(const Number* d_rates, const Number* d_start, Number* d_occupancy) {
    place_flows(occupancy, one<Number>(), d_rates);
    factors_.reroute(pairs_, d_occupancy);
    factors_.solve_triangular(d_occupancy, Roots::kFixed);
    if constexpr (!kPlain<Number>) {
      if (!any(several_)) return;
      place_flows(passage_, per_total_, d_rates);
      for (Index k = 1; k < size_; k++) {
        pairs_[factors_.from_sink(k)] = d_start[k] * per_total_ - d_occupancy[k] * time[k];
      }
      factors_.reroute(pairs_, work_);
      factors_.solve_triangular(work_);
      for (Index k = 0; k < size_; k++) work_[k] *= per_time_[k];
      factors_.solve_triangular(work_);
      add_scaled(d_occupancy, size_, one<Number>(), work_);
    }
  }

 private:
  static constexpr double kLogMargin = 64;

  void place() {
    Number* slots = factors_.slots;
    if (plan_.dense) {
      const Index n = plan_.states();
      for (Index i = 0; i < n; i++)
        std::copy_n(rates + i * n, n, slots + (i + 1) * plan_.stride + 1);
    } else {
      fill(slots, plan_.slots());
      for (Index e = 0; e < plan_.edges(); e++) slots[plan_.edge_slot[e]] += rates[e];
    }
    for (Index k = 1; k < size_; k++) {
      slots[factors_.to_sink(k)] = where(stuck[k], one<Number>());
      if constexpr (!kPlain<Number>) slots[factors_.from_sink(k)] = start[k];
    }
  }

  // Gives each root the mass that reaches it from the start, over the time that it stands for.
  void share_out() {
    fill(passage_, size_);
    passage_[0] = where(several_, one<Number>());
    factors_.solve_triangular(passage_);
    std::copy_n(time, size_, per_time_);
    factors_.solve_transposed(per_time_);
    for (Index k = 0; k < size_; k++) {
      per_time_[k] = where(several_ & factors_.root[k], reciprocal(per_time_[k]));
      occupancy[k] = select(several_, passage_[k] * per_time_[k], occupancy[k]);
    }
  }

  void place_flows(const Number* mass, Number factor, const Number* d_rates) {
    fill(pairs_, plan_.slots());
    each_edge([&](Index e, Index source, Index /*target*/, Index slot)
                  CTMC_LAMBDA { pairs_[slot] += mass[source] * factor * d_rates[e]; });
  }

  const ChainPlan& plan_;
  const Index size_;
  Elimination factors_;
  Number* const passage_;   // a, where there are several closed classes, and else 0
  Number* const per_time_;  // at such a root, its occupancy over the time spent in its class
  Number* const work_;
  Number* const pairs_;  // by slot
  Mask<Real> several_{};
  Number per_total_{};
};

}  // namespace ctmc
