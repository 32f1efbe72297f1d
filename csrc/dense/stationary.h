// `stationary` for one block of rows.
#pragma once

#include "batch/scaled.h"
#include "dense/chain.h"
#include "dense/conventions.h"

namespace ctmc {

template <class Number, class Elimination = Factors<Number>>
class Stationary {
  using Real = RealIn<Number>;

 public:
  Stationary(const Job& job, Scratch& scratch)
      : job_(job),
        plan_(job.chain),
        states_(plan_.states()),
        rows_(job, scratch, std::max(plan_.edges(), states_)),
        chain_(job, scratch),
        probs_(scratch.array<Number>(states_)),
        by_state_(scratch.array<Number>(states_)),
        in_(scratch.array<Number>(plan_.positions())),
        out_(scratch.array<Number>(plan_.positions())),
        d_rates_(scratch.array<Number>(job.mode == Mode::kValue ? 0 : plan_.edges())),
        rates_(rows_, scratch, kValues, kLogs, chain_.rates, plan_.edges()),
        initial_(rows_, scratch, kInitial, kLogInitial, scratch.array<Number>(states_), states_),
        conventions_(job, scratch, rates_) {}

  // Returns which rows are done.
  Mask<Real> operator()(Block block) {
    rows_.begin(block);
    rates_.load();
    rows_.good &= conventions_.hold();
    each_loop([&](Index edge) { rates_.ignore(edge); });
    const Real unit = rates_.finish();
    if (!kPlain<Number> || job_.value[kInitial] || job_.value[kLogInitial]) read_start();

    chain_.solve();
    if constexpr (kPlain<Number>) rows_.good &= chain_.is_sound(unit);
    if (rows_.hopeless()) return rows_.done();
    by_state(chain_.occupancy, probs_);
    if (job_.tangent[kValues]) chain_.root_at_likeliest();
    if (job_.mode == Mode::kJvp) jvp();
    if (job_.mode == Mode::kVjp) vjp();
    rows_.write_distribution(probs_, chain_.several() | chain_.is_moved_by(rows_.largest_mask));
    if (job_.value[kResidual]) rows_.write_one(kResidual, residual(), Limits<double>::quiet_NaN());
    return rows_.done();
  }

 private:
  void read_start() {
    initial_.load();
    initial_.finish();
    rows_.good &= !is_zero(sum<Number>(0, states_, entries(initial_.values())));
    by_position(initial_.values(), chain_.start);
  }

  void jvp() {
    rates_.jvp(d_rates_);
    initial_.jvp(by_state_);
    by_position(by_state_, in_);
    chain_.jvp(d_rates_, in_, out_);
    by_state(out_, by_state_);
    rows_.jvp_distribution(probs_, by_state_, sum<Number>(0, states_, entries(by_state_)));
    rows_.write_tangent(kResidual, [](auto /*at*/) { return Pack<Number>{}; });
  }

  void vjp() {
    rows_.vjp_distribution(probs_, by_state_, states_);
    const auto mean = packed(dot(probs_, by_state_, states_));
    assign(by_state_, 0, states_, [&](auto at) CTMC_LAMBDA { return at(by_state_) - mean; });
    by_position(by_state_, in_);
    chain_.vjp(in_, d_rates_);
    rates_.vjp(d_rates_);
    by_state(in_, by_state_);
    initial_.vjp(by_state_);
  }

  // ‖πQ‖₁ over the total flow.
  Real residual() {
    const Number *mass = chain_.occupancy, *rates = chain_.rates;
    fill(in_, plan_.positions());
    fill(out_, plan_.positions());
    if (plan_.dense) {
      for (Index i = 1; i <= states_; i++, rates += states_) {
        add_scaled(in_ + 1, states_, mass[i], rates);
        out_[i] = mass[i] * sum<Number>(0, states_, entries(rates));
      }
    } else {
      chain_.each_edge([&](Index edge, Index source, Index target, Index /*slot*/) {
        in_[target] += mass[source] * rates[edge];
        out_[source] += mass[source] * rates[edge];
      });
    }
    const auto share = packed(reciprocal(sum<Number>(0, plan_.positions(), entries(out_))));
    return sum<Real>(0, plan_.positions(), [&](auto at) CTMC_LAMBDA {
      return magnitude(rounded((at(in_) - at(out_)) * share));
    });
  }

  template <class Body>
  void each_loop(Body body) const {
    for (Index edge = 0; edge < plan_.edges(); edge += plan_.dense ? states_ + 1 : 1) {
      if (plan_.dense || plan_.edge_slot[edge] == 0) body(edge);
    }
  }

  void by_state(const Number* from, Number* to) const {
    for (Index i = 0; i < states_; i++) to[i] = from[plan_.position[i]];
  }

  void by_position(const Number* from, Number* to) const {
    to[0] = Number{};
    for (Index i = 0; i < states_; i++) to[plan_.position[i]] = from[i];
  }

  const Job& job_;
  const ChainPlan& plan_;
  const Index states_;
  Rows<Number> rows_;
  Chain<Number, Elimination> chain_;
  Number *const probs_, *const by_state_;
  Number *const in_, *const out_;  // by position
  Number* const d_rates_;
  Scaled<Number> rates_, initial_;
  Conventions<Number> conventions_;
};

}  // namespace ctmc
