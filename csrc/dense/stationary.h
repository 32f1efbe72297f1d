// `stationary` for one block of rows. Its state is the sink's occupancy, and then each state's.
#pragma once

#include "dense/chain.h"
#include "dense/rates.h"

namespace ctmc {

template <class Number, class Elimination = Factors<Number>>
class Stationary {
  using Real = RealIn<Number>;

 public:
  Stationary(const Job& job, Scratch& scratch)
      : job_(job),
        plan_(job.chain),
        states_(plan_.states()),
        rows_(job, scratch, std::max(plan_.edges(), states_ + 1)),
        chain_(job, scratch),
        state_(scratch.array<Number>(states_ + 1)),
        d_state_(scratch.array<Number>(states_ + 1)),
        probs_(state_ + 1),
        d_probs_(d_state_ + 1),
        in_(scratch.array<Number>(states_ + 1)),
        out_(scratch.array<Number>(states_ + 1)),
        d_rates_(scratch.array<Number>(job.mode == Mode::kValue ? 0 : plan_.edges())),
        rates_(rows_, scratch, chain_.rates),
        initial_(rows_, scratch, kInitial, kLogInitial, kStartForcing,
                 scratch.array<Number>(states_), states_) {}

  // Returns which rows are done.
  Mask<Real> operator()(Block block) {
    rows_.begin(block);
    const Real unit = rates_.read();
    if (!kPlain<Number> || job_.value[kInitial] || job_.value[kLogInitial]) read_start();

    chain_.solve();
    if constexpr (kPlain<Number>) rows_.good &= chain_.is_sound(unit);
    if (rows_.hopeless()) return rows_.done();
    state_[0] = chain_.occupancy[0];
    by_state(plan_, chain_.occupancy, probs_);
    if (job_.mode == Mode::kValue) {
      write();
    } else {
      chain_.prepare_tangents(job_.by_values());
      job_.mode == Mode::kJvp ? jvp() : vjp();
    }
    return rows_.done();
  }

  // As `Rows::good`, for the last block.
  Mask<Real> good() const { return rows_.good; }

 private:
  void read_start() {
    initial_.load();
    initial_.finish();
    rows_.good &= !is_zero(sum<Number>(0, states_, entries(initial_.values())));
    by_position(plan_, initial_.values(), chain_.start);
  }

  void write() {
    rows_.write_probs(probs_);
    rows_.write_state(state_);
    rows_.write_status(Status::kNotUnique, chain_.several() | rows_.masks_matter(chain_.slowest()));
    if (job_.value[kResidual]) rows_.write_one(kResidual, residual(), Limits<double>::quiet_NaN());
  }

  void jvp() {
    rates_.jvp(d_rates_);
    initial_.jvp(d_probs_);
    by_position(plan_, d_probs_, in_);
    chain_.jvp(d_rates_, in_, out_);
    d_state_[0] = Number{};
    by_state(plan_, out_, d_probs_);
    const Number d_total = sum<Number>(0, states_, entries(d_probs_));
    rows_.jvp_distribution(probs_, d_probs_, d_total);
    rows_.jvp_state(state_, d_state_, d_total);
  }

  void vjp() {
    d_state_[0] = Number{};
    rows_.vjp_distribution(probs_, d_probs_, states_);
    rows_.vjp_state(state_, d_state_, states_ + 1);
    const auto mean = packed(dot(state_, d_state_, states_ + 1));
    assign(d_probs_, 0, states_, [&](auto at) CTMC_LAMBDA { return at(d_probs_) - mean; });
    by_position(plan_, d_probs_, in_);
    chain_.vjp(in_, d_rates_);
    rates_.vjp(d_rates_);
    by_state(plan_, in_, d_probs_);
    initial_.vjp(d_probs_);
  }

  // ‖πQ‖₁ over the total flow.
  Real residual() {
    const Number *mass = chain_.occupancy, *rates = chain_.rates;
    fill(in_, plan_.positions());
    fill(out_, plan_.positions());
    if (plan_.dense) {
      for (Index i = 1; i <= states_; i++, rates += states_) {
        const Number own = where(!vanishes(mass[i]), mass[i]);
        add_scaled(in_ + 1, states_, own, rates);
        out_[i] = own * sum<Number>(0, states_, entries(rates));
      }
    } else {
      each_edge(plan_, [&](Index edge, Index source, Index target, Index /*slot*/) {
        const Number flow = where(!vanishes(mass[source]), mass[source]) * rates[edge];
        in_[target] += flow;
        out_[source] += flow;
      });
    }
    const auto share = packed(reciprocal(sum<Number>(0, plan_.positions(), entries(out_))));
    return sum<Real>(0, plan_.positions(), [&](auto at) CTMC_LAMBDA {
      return magnitude(rounded((at(in_) - at(out_)) * share));
    });
  }

  const Job& job_;
  const ChainPlan& plan_;
  const Index states_;
  Rows<Number> rows_;
  Chain<Number, Elimination> chain_;
  Number *const state_, *const d_state_;
  Number *const probs_, *const d_probs_;  // within those two
  Number *const in_, *const out_;         // by position
  Number* const d_rates_;
  Rates<Number> rates_;
  Scaled<Number> initial_;
};

}  // namespace ctmc
