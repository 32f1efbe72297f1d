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

#include "batch/interrupts.h"
#include "batch/threads.h"
#include "sparse/fronts.h"
#include "sparse/sliced.h"

namespace ctmc {

class Series {
 public:
  Series(const ChainPlan& plan, Scratch& scratch, bool transposes)
      : plan_(plan),
        size_(plan.positions()),
        transposes_(transposes),
        fronts_(plan, scratch),
        work_(size_) {}

  bool can_be_stiff() const { return plan_.fronts.parent.size > 0; }
  // About how many terms of uniformisation take as long as a stiff stage.
  double stiff_cost() const {
    return 2.0 * kStiffTerms * static_cast<double>(plan_.slots()) /
           static_cast<double>(plan_.edges() + 2 * size_);
  }
  Index terms() const { return terms_; }
  double pace() const { return pace_; }

  // Takes the rates by edge, for times up to `longest`.
  void set_rates(Vector rates, double longest) {
    rates_ = std::move(rates);
    Vector stays(size_);
    each_edge([&](Index e, Index source, Index /*target*/) { stays[source] += rates_[e]; });
    pace_ = std::max(*std::max_element(stays.begin(), stays.end()), 1 / longest);
    const double gamma = uniform_gamma();
    for (double& outflow : stays) outflow = 1 - gamma * outflow;
    const auto matrix = [&](bool transposed) {
      return SlicedMatrix(stays, [&](auto add) {
        each_edge([&](Index e, Index source, Index target) {
          add(transposed ? source : target, transposed ? target : source, gamma * rates_[e]);
        });
      });
    };
    forwards_ = matrix(false);
    if (transposes_) backwards_ = matrix(true);
  }

  void begin_stage(double length, bool stiff) {
    stiff_ = stiff;
    gamma_ = stiff ? length / kStiffSteps : uniform_gamma();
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
    // Any multiple will do, and these keep the rest in range.
    const Index mode = stiff_ ? 0 : std::min(static_cast<Index>(tau), terms_ - 1);
    c[mode] = stiff_ ? std::exp(-tau / 2) : 1;
    for (Index k = mode; k > 0 && c[k] > 0; k--) c[k - 1] = c[k] * (static_cast<double>(k) / tau);
    for (Index k = mode + 1; k < terms_ && (stiff_ || c[k - 1] > 0); k++) {
      const auto n = static_cast<double>(k);
      c[k] = stiff_ ? (2 * (tau - n + 1) * c[k - 1] - (k > 1 ? (n - 2) * c[k - 2] : 0)) / n
                    : c[k - 1] * (tau / n);
    }
    d[0] = -c[0];
    for (Index k = 1; k < terms_; k++) d[k] = c[k - 1] - c[k] - (stiff_ ? d[k - 1] : 0);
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

  // Calls `body(begin, end)` on any thread for strips of the positions, each of which costs `cost`.
  template <class Body>
  void in_strips(Index cost, Body body) const {
    constexpr Index strip = 1024;
    if (size_ < 16 * strip) return body(0, size_);
    share_rows(*plan_.fronts.threads, size_, strip, cost, [&](Chunks& chunks) {
      do {
        body(chunks.begin(), chunks.end());
      } while (chunks.next());
    });
  }

 private:
  // A stiff stage is this many times γ, and has this many terms.
  static constexpr double kStiffSteps = 40;
  static constexpr Index kStiffTerms = 128;

  // The margin keeps the diagonal of M clear of cancellation.
  double uniform_gamma() const { return 1 / (1.02 * pace_); }

  // An entry of v R, or of v itself in uniformisation.
  double midway(const double* v, const double* next, Index k) const {
    return stiff_ ? (v[k] + next[k]) / 2 : v[k];
  }

  template <bool Transposed>
  void apply(const double* v, double* next) const {
    plan_.fronts.interrupts->poll();
    if (stiff_) {
      std::copy_n(v, size_, next);
      Transposed ? fronts_.solve_transposed(next) : fronts_.propagate_transposed(next);
      Transposed ? fronts_.propagate(next) : fronts_.solve_triangular(next);
      assign(next, 0, size_, [&](auto at) { return 2 * at(next) - at(v); });
      return;
    }
    in_strips(plan_.edges() / size_ + 2, [&](Index begin, Index end) {
      (Transposed ? backwards_ : forwards_).multiply(v, next, begin, end);
    });
  }

  template <class Body>
  void each_edge(Body body) const {
    for (Index e = 0; e < plan_.edges(); e++) body(e, plan_.edge_source[e], plan_.edge_target[e]);
  }

  const ChainPlan& plan_;
  const Index size_;
  const bool transposes_;
  Fronts<double> fronts_;
  SlicedMatrix forwards_, backwards_;  // Mᵀ and M of uniformisation
  Vector rates_, work_;
  double pace_ = 0, gamma_ = 0;
  Index terms_ = 0;
  bool stiff_ = false;
};

}  // namespace ctmc
