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
#include <optional>
#include <vector>

#include "batch/interrupts.h"
#include "batch/threads.h"
#include "sparse/fronts.h"
#include "sparse/sliced.h"

namespace ctmc {

// The nearest number, which as a double may be infinite.
template <class Number = double>
Number nearest(Exact x) {
  if constexpr (kPlain<Number>) {
    return x.exponent < kExponentBias<double> - 4 ? rounded(x) : x.mantissa * infinity<double>();
  } else {
    return x;
  }
}
template <class Number = double>
double nearest(double x) {
  return x;
}

inline Exact exact(double x) { return as<Exact>(x); }
inline Exact exact(Exact x) { return x; }

// A product whose mantissa stays in range.
inline double multiplied(double x, double factor) { return x * factor; }
inline Exact multiplied(Exact x, double factor) { return widen(x.mantissa * factor, x.exponent); }

template <class Number>
class Series {
 public:
  using Numbers = std::vector<Number>;

  Series(const ChainPlan& plan, Scratch& scratch, bool transposes)
      : plan_(plan),
        scratch_(scratch),
        size_(plan.positions()),
        transposes_(transposes),
        work_(size_) {}

  bool can_be_stiff() const { return plan_.fronts.parent.size > 0; }
  // About how many terms of uniformisation take as long as a stiff stage.
  double stiff_cost() const {
    return 2.0 * kStiffTerms * static_cast<double>(plan_.fronts.factors) /
           static_cast<double>(plan_.edges() + 2 * size_);
  }
  Index terms() const { return terms_; }
  void set_terms(Index terms) { terms_ = terms; }
  double pace() const { return pace_; }
  double tau(double time) const { return time / gamma_; }

  // Takes the rates by edge, for times up to `longest`.
  void set_rates(Numbers rates, double longest) {
    rates_ = std::move(rates);
    Vector outflows(size_);
    each_edge([&](Index e, Index source, Index /*to*/) { outflows[source] += nearest(rates_[e]); });
    pace_ = std::max(*std::max_element(outflows.begin(), outflows.end()), 1 / longest);
    forwards_ = generator(rates_, uniform_gamma(), 1, false);
    if (transposes_) backwards_ = generator(rates_, uniform_gamma(), 1, true);
  }

  // Takes the direction of `jvp`.
  void set_tangents(const Numbers& d_rates) { d_forwards_ = generator(d_rates, 1, 0, false); }

  void begin_stage(double length, bool stiff) {
    stiff_ = stiff;
    gamma_ = stiff ? length / kStiffSteps : uniform_gamma();
    // By Bernstein's inequality, the Poisson weights past these sum to less than 1e-290.
    const double mean = length / gamma_, tail = 668;
    terms_ = stiff ? kStiffTerms
                   : std::lround(mean + tail / 3 + std::sqrt(tail * (tail / 9 + 2 * mean)));
    if (!stiff) {
      const Numbers last = weights(length);
      while (terms_ > 3 && nearest(last[terms_ - 1]) < 1e-295) terms_--;
      return;
    }
    if (!fronts_) fronts_.emplace(plan_, scratch_, /*may_underflow=*/kPlain<Number>);
    Exact* slots = fronts_->slots;
    std::fill_n(slots, plan_.slots(), Exact{});
    for (Index e = 0; e < plan_.edges(); e++) {
      slots[plan_.edge_slot[e]] = exact(multiplied(rates_[e], gamma_));
    }
    std::fill_n(slots + fronts_->to_sink(1), size_ - 1, one<Exact>());
    fronts_->eliminate();
  }

  // c_k(t), or its derivative by t.
  Numbers weights(double time, bool tangent = false) const {
    if (stiff_) return converted(faded(tau(time), tangent, 1));
    const double mean = tau(time);
    const Index mode = std::min(static_cast<Index>(mean), terms_ - 1);
    Numbers c(terms_);
    c[mode] = one<Number>();
    for (Index k = mode; k > 0 && !is_zero(c[k]); k--) {
      c[k - 1] = multiplied(c[k], static_cast<double>(k) / mean);
    }
    for (Index k = mode + 1; k < terms_ && !is_zero(c[k - 1]); k++) {
      c[k] = multiplied(c[k - 1], mean / static_cast<double>(k));
    }
    double total = 0;
    for (const Number weight : c) total += nearest(weight);
    for (Index k = terms_ - 1; k >= 0; k--) {
      const Number change = tangent && k > 0 ? c[k - 1] - c[k] : -c[k];
      c[k] = tangent ? multiplied(change, 1 / total / gamma_) : multiplied(c[k], 1 / total);
    }
    return c;
  }

  // Rows of weights whose sums all vanish if a stiff stage is accurate.
  Numbers checks(double length) const {
    if (!stiff_) return {};
    Vector found;
    for (const double time : {length, length / 4, length / 16}) {
      const Vector whole = faded(tau(time), false, 1), sooner = faded(tau(time), false, 0.9);
      for (Index k = 0; k < terms_; k++) found.push_back(whole[k] - sooner[k]);
    }
    // Both fades would erase a quick oscillation alike. It shows in the last terms' differences.
    found.resize(found.size() + terms_);
    double* quick = &found.back() + 1 - terms_;
    found.back() = 1;
    for (int order = 0; order < 32; order++) {
      for (Index k = 0; k < terms_; k++)
        quick[k] = (quick[k] - (k + 1 < terms_ ? quick[k + 1] : 0)) / 2;
    }
    return converted(found);
  }

  // next = v M
  void step(const Number* v, Number* next) { apply(false, v, next); }

  // The tangent of `step`, given its two ends. In a stiff stage, dM = 2γ R dQ R.
  void jvp(const Number* v, const Number* next, Number* d_v, Number* d_next) {
    multiply(d_forwards_, midway(v, next), work_.data());
    if (stiff_) add(d_v, work_.data());
    step(d_v, d_next);
    add(d_next, work_.data());
  }

  // The transpose, which adds to `d_rates`.
  void vjp(const Number* v, const Number* next, const Number* d_next, Number* d_v,
           Number* d_rates) {
    apply(true, d_next, d_v);
    std::copy_n(d_next, size_, work_.begin());
    if (stiff_) add(work_.data(), d_v);
    each_edge([&, masses = midway(v, next)](Index e, Index source, Index target) {
      d_rates[e] += masses[source] * (work_[target] - work_[source]);
    });
  }

  // to += factor · from
  [[gnu::noinline]] void add(Number* to, const Number* from, double factor = 1) const {
    add_scaled(to, size_, as<Number>(factor), from);
  }

  // Calls `body(begin, end)` on any thread for strips of the positions, each of which costs `cost`.
  void in_strips(Index cost, const std::function<void(Index, Index)>& body) const {
    constexpr Index strip = 1024;
    const auto work = [&](Index begin, Index end) {
      for (; begin < end; begin += strip) body(begin, std::min(begin + strip, end));
    };
    if (size_ < 16 * strip) return work(0, size_);
    const bool done = share_rows(*plan_.fronts.threads, size_, strip, cost, [&](Chunks& chunks) {
      do {
        work(chunks.begin(), chunks.end());
      } while (chunks.next());
    });
    if (!done) throw std::bad_alloc();
  }

 private:
  // A stiff stage is this many times γ, and has this many terms.
  static constexpr double kStiffSteps = 40;
  static constexpr Index kStiffTerms = 128;

  // The margin keeps the diagonal of M clear of cancellation.
  double uniform_gamma() const { return 1 / (1.02 * pace_); }

  // The weights of a stiff stage, faded out within `share` of its terms.
  Vector faded(double tau, bool tangent, double share) const {
    Vector c(kStiffTerms), d(kStiffTerms);
    c[0] = std::exp(-tau / 2);  // Any multiple will do, and this keeps the rest in range.
    d[0] = -c[0];
    for (Index k = 1; k < kStiffTerms; k++) {
      const auto n = static_cast<double>(k);
      c[k] = (2 * (tau - n + 1) * c[k - 1] - (k > 1 ? (n - 2) * c[k - 2] : 0)) / n;
      d[k] = c[k - 1] - c[k] - d[k - 1];
    }
    double total = 0;
    for (Index k = 0; k < kStiffTerms; k++) {
      const double fade = std::erfc(12 * (static_cast<double>(k) / (share * kStiffTerms) - 0.6));
      total += fade * c[k];
      c[k] = fade * (tangent ? d[k] / gamma_ : c[k]);
    }
    for (double& weight : c) weight /= total;
    return c;
  }

  static Numbers converted(const Vector& from) {
    Numbers to(from.size());
    for (std::size_t i = 0; i < from.size(); i++) to[i] = as<Number>(from[i]);
    return to;
  }

  void apply(bool transposed, const Number* v, Number* next) {
    Interrupts::poll();
    if (stiff_ && fronts_) {
      std::fill_n(next, size_, Number{});
      add(next, v, 2);
      fronts_->sweep(transposed ? Sweep::kTransposed : Sweep::kPropagateTransposed, next);
      fronts_->sweep(transposed ? Sweep::kPropagate : Sweep::kTriangular, next);
      return add(next, v, -1);
    }
    multiply(transposed ? backwards_ : forwards_, v, next);
  }

  void multiply(const SlicedMatrix<Number>& matrix, const Number* v, Number* product) const {
    in_strips(plan_.edges() / size_ + 2,
              [&](Index begin, Index end) { matrix.multiply(v, product, begin, end); });
  }

  // shift · I + factor · Q for those rates, to multiply row vectors unless it is `transposed`.
  SlicedMatrix<Number> generator(const Numbers& rates, double factor, double shift,
                                 bool transposed) const {
    Numbers diagonal(size_);
    each_edge([&](Index e, Index source, Index /*target*/) { diagonal[source] -= rates[e]; });
    for (Number& entry : diagonal) entry = as<Number>(shift) + multiplied(entry, factor);
    return {std::move(diagonal), [&](auto add) {
              each_edge([&](Index e, Index source, Index target) {
                if (transposed) std::swap(source, target);
                add(target, source, multiplied(rates[e], factor));
              });
            }};
  }

  template <class Body>
  void each_edge(Body body) const {
    for (Index e = 0; e < plan_.edges(); e++) body(e, plan_.edge_source[e], plan_.edge_target[e]);
  }

  // γ v R, or γ v in uniformisation.
  const Number* midway(const Number* v, const Number* next) {
    masses_.assign(size_, Number{});
    add(masses_.data(), v, stiff_ ? gamma_ / 2 : gamma_);
    if (stiff_) add(masses_.data(), next, gamma_ / 2);
    return masses_.data();
  }

  const ChainPlan& plan_;
  Scratch& scratch_;
  const Index size_;
  const bool transposes_;
  std::optional<Fronts> fronts_;               // from the first stiff stage on
  SlicedMatrix<Number> forwards_, backwards_;  // Mᵀ and M of uniformisation
  SlicedMatrix<Number> d_forwards_;            // dQᵀ
  Numbers rates_, work_, masses_;
  double pace_ = 0, gamma_ = 0;
  Index terms_ = 0;
  bool stiff_ = false;
};

}  // namespace ctmc
