// One stage of a transient, as a series in the powers of a matrix M: e^(Qt) = Σ_k c_k(t) M^k.
//
// Uniformisation has M = I + γQ, where 1/γ is at least every outflow, and Poisson weights with the
// mean τ = t/γ. Nothing is negative, but it takes over τ terms.
//
// A *stiff* stage has M = 2R − I, where R = (I − γQ)⁻¹ is applied by eliminating the chain with a
// rate of 1/γ from each state to the sink. Then γQ = (M − I)/(M + I), so the weights are the Taylor
// coefficients of exp(τ (w − 1)/(w + 1)), as in Weeks's method (1966). Faded out smoothly, a fixed
// number of them suffices however large the rates are, once the quick changes have died away.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "sparse/fronts.h"

namespace ctmc {

using Vector = std::vector<double>;

class Series {
 public:
  // The most that uniformisation takes in one stage, as the largest outflow times the time.
  static constexpr double kMostJumps = 1000;

  Series(const ChainPlan& plan, Scratch& scratch)
      : plan_(plan),
        size_(plan.positions()),
        fronts_(plan, scratch),
        first_inflow_(size_ + 1),
        inflows_(plan.edges()),
        outflow_(size_),
        work_(size_) {
    each_edge([&](Index /*e*/, Index /*source*/, Index target) { first_inflow_[target + 1]++; });
    std::partial_sum(first_inflow_.begin(), first_inflow_.end(), first_inflow_.begin());
  }

  bool can_be_stiff() const { return plan_.fronts.parent.size > 0; }
  Index terms() const { return terms_; }
  double pace() const { return pace_; }

  // Takes the rates by edge, for times up to `longest`.
  void set_rates(Vector rates, double longest) {
    rates_ = std::move(rates);
    std::fill(outflow_.begin(), outflow_.end(), 0);
    std::vector<Index> next = first_inflow_;
    each_edge([&](Index e, Index source, Index target) {
      outflow_[source] += rates_[e];
      inflows_[next[target]++] = {source, rates_[e]};
    });
    pace_ = std::max(*std::max_element(outflow_.begin(), outflow_.end()), 1 / longest);
  }

  void begin_stage(double length, bool stiff) {
    stiff_ = stiff;
    // The margin keeps the diagonal of M clear of cancellation.
    gamma_ = stiff ? length / kStiffSteps : 1 / (1.02 * pace_);
    // By Bernstein's inequality, the Poisson weights past these sum to less than 1e-290.
    const double mean = length / gamma_, tail = 668;
    terms_ = stiff ? kStiffTerms
                   : std::lround(mean + tail / 3 + std::sqrt(tail * (tail / 9 + 2 * mean)));
    if (!stiff) {
      const Vector last = weights(length);
      while (terms_ > 3 && last[terms_ - 1] < 1e-295) terms_--;
      return;
    }
    fill(fronts_.slots, plan_.slots());
    for (Index e = 0; e < plan_.edges(); e++)
      fronts_.slots[plan_.edge_slot[e]] += gamma_ * rates_[e];
    for (Index k = 1; k < size_; k++) fronts_.slots[fronts_.to_sink(k)] = 1;
    fronts_.eliminate();
  }

  // c_k(t), or its derivative by t. A stiff series fades out within `share` of its terms.
  Vector weights(double time, bool tangent = false, double share = 1) const {
    const double tau = time / gamma_;
    Vector c(terms_), d(terms_);
    c[0] = std::exp(-tau / 2);  // Any multiple will do, and this one keeps the rest in range.
    d[0] = -c[0];
    for (Index k = 1; k < terms_; k++) {
      const auto n = static_cast<double>(k);
      c[k] = stiff_ ? (2 * (tau - n + 1) * c[k - 1] - (k > 1 ? (n - 2) * c[k - 2] : 0)) / n
                    : c[k - 1] * (tau / n);
      d[k] = c[k - 1] - c[k] - (stiff_ ? d[k - 1] : 0);
    }
    for (Index k = 0; stiff_ && k < terms_; k++) {
      const double fade = std::erfc(12 * (static_cast<double>(k) / (share * kStiffTerms) - 0.6));
      c[k] *= fade;
      d[k] *= fade;
    }
    const double total = std::accumulate(c.begin(), c.end(), 0.0);
    for (Index k = 0; k < terms_; k++) c[k] = tangent ? d[k] / total / gamma_ : c[k] / total;
    return c;
  }

  // Weights whose sums all vanish if a stiff stage is accurate.
  std::vector<Vector> checks(double length) const {
    if (!stiff_) return {};
    std::vector<Vector> found;
    for (const double time : {length, length / 4, length / 16}) {
      Vector& gap = found.emplace_back(weights(time));
      add_scaled(gap.data(), terms_, -1.0, weights(time, false, 0.9).data());
    }
    // Both fades would erase a quick oscillation alike. It shows in the last terms' differences.
    Vector& quick = found.emplace_back(terms_);
    quick.back() = 1;
    for (int order = 0; order < 32; order++) {
      for (Index k = 0; k < terms_; k++)
        quick[k] = (quick[k] - (k + 1 < terms_ ? quick[k + 1] : 0)) / 2;
    }
    return found;
  }

  // next = v M
  void step(const double* v, double* next) const { apply<false>(v, next); }

  // The tangent of `step`, given its two ends. In a stiff stage, dM = 2γ R dQ R.
  void jvp(const double* v, const double* next, const double* d_rates, double* d_v,
           double* d_next) {
    std::fill(work_.begin(), work_.end(), 0);
    each_edge([&](Index e, Index source, Index target) {
      const double flow = gamma_ * midway(v, next, source) * d_rates[e];
      work_[source] -= flow;
      work_[target] += flow;
    });
    if (stiff_) add_scaled(d_v, size_, 1.0, work_.data());
    step(d_v, d_next);
    add_scaled(d_next, size_, 1.0, work_.data());
  }

  // The transpose, which adds to `d_rates`.
  void vjp(const double* v, const double* next, const double* d_next, double* d_v,
           double* d_rates) {
    apply<true>(d_next, d_v);
    for (Index k = 0; k < size_; k++) work_[k] = gamma_ * (d_next[k] + (stiff_ ? d_v[k] : 0));
    each_edge([&](Index e, Index source, Index target) {
      d_rates[e] += midway(v, next, source) * (work_[target] - work_[source]);
    });
  }

 private:
  // A stiff stage is this many times γ, and has this many terms.
  static constexpr double kStiffSteps = 40;
  static constexpr Index kStiffTerms = 128;

  struct Inflow {
    Index source;
    double rate;
  };

  // An entry of v R, or of v itself in uniformisation.
  double midway(const double* v, const double* next, Index k) const {
    return stiff_ ? (v[k] + next[k]) / 2 : v[k];
  }

  template <bool Transposed>
  void apply(const double* v, double* next) const {
    if (stiff_) {
      std::copy_n(v, size_, next);
      Transposed ? fronts_.solve_transposed(next) : fronts_.propagate_transposed(next);
      Transposed ? fronts_.propagate(next) : fronts_.solve_triangular(next);
      assign(next, 0, size_, [&](auto at) { return 2 * at(next) - at(v); });
      return;
    }
    const double* outflow = outflow_.data();
    assign(next, 0, size_, [&](auto at) { return (1 - gamma_ * at(outflow)) * at(v); });
    for (Index k = 0; k < size_; k++) {
      double gained = 0;
      for (Index i = first_inflow_[k]; i < first_inflow_[k + 1]; i++) {
        const auto [source, rate] = inflows_[i];
        (Transposed ? next[source] : gained) += gamma_ * rate * v[Transposed ? k : source];
      }
      next[k] += gained;
    }
  }

  template <class Body>
  void each_edge(Body body) const {
    for (Index e = 0; e < plan_.edges(); e++) body(e, plan_.edge_source[e], plan_.edge_target[e]);
  }

  const ChainPlan& plan_;
  const Index size_;
  Fronts<double> fronts_;
  std::vector<Index> first_inflow_;  // of each position, and then how many there are
  std::vector<Inflow> inflows_;
  Vector rates_, outflow_, work_;
  double pace_ = 0, gamma_ = 0;
  Index terms_ = 0;
  bool stiff_ = false;
};

}  // namespace ctmc
