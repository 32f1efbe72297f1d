// `hitting_times` and `absorption_probabilities` for one block of rows.
//
// With its rates out removed, each target is a root, and the answer h is what the chain earns until
// it stops. Differentiating Σ_j q_ij (h_j − h_i) = −r_i shows that dh is what it earns at the rates
// Σ_j dq_ij (h_j − h_i). So if a is the time spent in each state from a start of ∂L/∂h,
//
//     ∂L/∂q_ij = a_i (h_j − h_i).
//
// The state is h_j − h_i, by set and edge. It and the forcing, by set and state, are counted in
// units of Σ_j q_ij |h_j − h_i|.
#pragma once

#include "dense/factors.h"
#include "dense/rates.h"

namespace ctmc {

template <class Number, class Elimination = Factors<Number>>
class Hitting {
  using Real = RealIn<Number>;

 public:
  Hitting(const Job& job, Scratch& scratch)
      : job_(job),
        plan_(job.chain),
        size_(plan_.positions()),
        edges_(plan_.edges()),
        sets_(job.answers),
        width_(sets_ * plan_.states()),
        by_edge_(job.mode != Mode::kValue || job.has(kState)),
        rows_(job, scratch, std::max(job.has(kState) ? sets_ * edges_ : edges_, width_)),
        values_(scratch.array<Number>(edges_)),
        rates_(rows_, scratch, values_),
        factors_(plan_, scratch),
        masks_(scratch.array<Real>(width_)),
        target_(scratch.array<Mask<Real>>(size_)),
        trapped_(scratch.array<Number>(size_)),
        work_(scratch.array<Number>(size_)),
        unit_(scratch.array<Number>(size_)),
        per_unit_(scratch.array<Number>(size_)),
        earned_(scratch.array<Number>(sets_ * size_)),
        answers_(scratch.array<Number>(width_)),
        tangents_(scratch.array<Number>(job.mode == Mode::kValue ? 0 : width_)),
        forcing_(scratch.array<Number>(job.forced() ? width_ : 0)),
        pairs_(scratch.array<Number>(by_edge_ ? plan_.slots() : 0)),
        flows_(
            scratch.array<Number>(job.mode == Mode::kVjp && job.has(kState) ? plan_.slots() : 0)),
        d_rates_(scratch.array<Number>(job.mode == Mode::kValue ? 0 : edges_)),
        state_(scratch.array<Number>(job.has(kState) ? sets_ * edges_ : 0)) {}

  // Returns which rows are done.
  Mask<Real> operator()(Block block) {
    rows_.begin(block);
    const Real unit = rates_.read();
    read_targets();
    solve(unit);
    if (rows_.hopeless()) return rows_.done();
    if (by_edge_) prepare_tangents();
    if (job_.mode == Mode::kValue) write();
    if (job_.mode == Mode::kJvp) jvp();
    if (job_.mode == Mode::kVjp) vjp();
    return rows_.done();
  }

  // As `Rows::good`, for the last block.
  Mask<Real> good() const { return rows_.good; }

 private:
  // A NaN among the masks makes a row invalid.
  void read_targets() {
    read(job_.value[kTargets], rows_.block, masks_, width_);
    rows_.good &= sum<Real>(0, width_, entries(masks_)) >= Real{};
    std::fill_n(target_, size_, everywhere<Real>(false));
    for (Index set = 0; set < sets_; set++) {
      each_state(set, [&](Index k, Index own, Index /*entry*/) { target_[k] |= masks_[own] > 0; });
    }
    each_edge(plan_, [&](Index e, Index source, Index /*target*/, Index /*slot*/)
                         CTMC_LAMBDA { values_[e] = where(!target_[source], values_[e]); });
  }

  void solve(Real unit) {
    place_rates(plan_, values_, factors_.slots);
    for (Index k = 1; k < size_; k++) {
      factors_.slots[factors_.to_sink(k)] = factors_.slots[factors_.from_sink(k)] = Number{};
    }
    factors_.eliminate();

    // The times come first, since underflow shifts a rate for as long as the chain runs.
    for (Index k = 0; k < size_; k++) earned_[k] = where(!target_[k], one<Number>());
    earn(earned_, work_);
    slowest_ = sum<Number>(0, size_, entries(work_));
    if constexpr (kPlain<Number>) {
      least_ = kHeadroom<Real> * unit * (1 + slowest_);
      rows_.good &= (least_ < 1) & (magnitude(rates_.top()) < 64);
    }
    find_traps();
    for (Index set = 0; set < sets_; set++) {
      if (!job_.timed) {
        Number* reward = earned_ + set * size_;
        each_state(set, [&](Index k, Index own, Index /*entry*/) {
          reward[k] = where(masks_[own] > 0, one<Number>());
        });
        earn(reward, work_);
      }
      check(work_);
      each_state(set, [&](Index k, Index /*own*/, Index entry) { answers_[entry] = work_[k]; });
    }
  }

  // Turns rates of reward into what each state earns at its turn, and puts the totals in h.
  void earn(Number* reward, Number* h) const {
    reward[0] = Number{};
    factors_.solve_transposed(reward);
    assign(h, 0, size_, entries(reward));
    factors_.propagate(h);
  }

  // For times, finds the chance of ending in a closed class that has no target.
  void find_traps() {
    has_traps_ = everywhere<Real>(false);
    for (Index k = 0; k < size_; k++) {
      trapped_[k] = where(factors_.root[k] & !target_[k], one<Number>());
      has_traps_ |= !is_zero(trapped_[k]);
    }
    if (!any(has_traps_)) return;
    if constexpr (kPlain<Number>) {  // An outflow may be 0 only by underflow.
      each_edge(plan_, [&](Index e, Index source, Index /*target*/, Index /*slot*/) {
        rows_.good &= (!factors_.root[source]) | is_zero(values_[e]);
      });
    }
    if (job_.timed) {
      earn(trapped_, trapped_);
      check(trapped_);
    } else {
      fill(trapped_, size_);
    }
  }

  // Plain numbers must be far from underflow, or be zeros that no rate leads out of.
  void check(const Number* h) {
    if constexpr (kPlain<Number>) {
      Mask<Real> zeros = everywhere<Real>(false);
      for (Index k = 1; k < size_; k++) {
        rows_.good &= is_zero(h[k]) | (h[k] > least_);
        zeros |= is_zero(h[k]) & !target_[k];
      }
      if (!any(zeros)) return;
      each_edge(plan_, [&](Index e, Index source, Index target, Index /*slot*/) CTMC_LAMBDA {
        rows_.good &= (!is_zero(h[source])) | is_zero(h[target]) | is_zero(values_[e]);
      });
    }
  }

  // What turns an answer into the unit of time of the given rates.
  Number rescaling() const {
    if (!job_.timed) return one<Number>();
    const Exponential<Number> exp(Real{}, job_.precise, kResolution);
    return rates_.top_value() * exp(-rates_.top());
  }

  void write() {
    if (job_.has(kState)) {
      for (Index set = 0; set < sets_; set++) {
        find_differences(set);
        find_state(set);
      }
      rows_.write_tangent(job_.value[kState], entries(state_));
    }
    rows_.write_status(Status::kNotUnique, rows_.masks_matter(slowest_));
    if (!job_.timed) return rows_.write_probs(answers_);

    Number* trapped = work_;
    by_state(plan_, trapped_, trapped);
    const auto endless = infinity<Pack<Real>>();
    const auto logs = [&, by = packed(rates_.top_value()), top = packed(rates_.top())](auto at) {
      return select(is_zero(at(trapped)), logarithm(at(answers_) * by, job_.precise) - top,
                    endless);
    };
    rows_.write(kLogProbs, logs);
    rows_.write(kProbs, [&, by = packed(rescaling())](auto at) {
      const auto finite = kPlain<Number>
                              ? is_zero(at(trapped))
                              : logs(at) < constant<Pack<Real>>(kExponentBias<Real> * kLn2);
      return select(finite, rounded(at(answers_) * by), endless);
    });
  }

  // A root earns nothing more for a change of rates.
  void prepare_tangents() {
    for (Index k = 1; k < size_; k++) {
      factors_.holding[k] = where(!factors_.root[k], factors_.holding[k]);
    }
  }

  // A rate of 0 into a trap would make the time jump to ∞, so it has no derivative.
  void leave_out_traps(Number* by_slot) const {
    if (!any(has_traps_)) return;
    each_edge(plan_, [&](Index /*edge*/, Index /*source*/, Index target, Index slot) {
      by_slot[slot] = where(is_zero(trapped_[target]), by_slot[slot]);
    });
  }

  void differences(const Number* earned) {
    factors_.differences(earned, pairs_);
    leave_out_traps(pairs_);
  }

  // Puts a set's h_j − h_i in `pairs_`, and finds its units if they are needed.
  void find_differences(Index set) {
    differences(earned_ + set * size_);
    if (!job_.forced() && !job_.has(kState)) return;
    fill(unit_, size_);
    each_edge(plan_, [&](Index e, Index source, Index /*target*/, Index slot) CTMC_LAMBDA {
      const Number term = values_[e] * pairs_[slot];
      unit_[source] += select(mantissa_of(term) < Real{}, -term, term);
    });
    for (Index k = 1; k < size_; k++) {
      unit_[k] = unit_of(unit_[k]);
      per_unit_[k] = where((!factors_.root[k]) & is_zero(trapped_[k]), reciprocal(unit_[k]));
    }
  }

  void by_coefficients(Number* by_edge) const {
    assign(by_edge, 0, edges_, [&](auto at) { return rates_.by_coefficient(at, at(by_edge)); });
  }

  // From the differences in `pairs_`.
  void find_state(Index set) {
    Number* state = state_ + set * edges_;
    each_edge(plan_, [&](Index e, Index source, Index /*target*/, Index slot)
                         CTMC_LAMBDA { state[e] = pairs_[slot] * per_unit_[source]; });
    by_coefficients(state);
  }

  void jvp() {
    job_.forced() ? rows_.read(job_.tangent[kForcing], forcing_, width_) : rates_.jvp(d_rates_);
    for (Index set = 0; set < sets_; set++) {
      find_differences(set);
      fill(work_, size_);
      if (job_.forced()) {
        each_state(
            set, [&](Index k, Index own, Index /*entry*/) { work_[k] = forcing_[own] * unit_[k]; });
      } else {
        each_edge(plan_, [&](Index e, Index source, Index /*target*/, Index slot)
                             CTMC_LAMBDA { work_[source] += d_rates_[e] * pairs_[slot]; });
      }
      factors_.solve_transposed(work_);
      if (job_.has(kState)) {
        differences(work_);
        find_state(set);
      }
      factors_.propagate(work_);
      each_state(set, [&](Index k, Index /*own*/, Index entry) {
        tangents_[entry] = where(is_zero(trapped_[k]), work_[k]);
      });
    }
    rows_.write_tangent(kProbs,
                        [&, by = packed(rescaling())](auto at) { return at(tangents_) * by; });
    rows_.write_tangent(kLogProbs,
                        [&](auto at) { return at(tangents_) * reciprocal(at(answers_)); });
    rows_.write_tangent(kState, entries(state_));
  }

  void vjp() {
    rows_.read(job_.tangent[kProbs], tangents_, width_);
    scale(tangents_, width_, rescaling());
    rows_.add_by_logs(answers_, tangents_, width_);
    if (job_.has(kState)) rows_.read(job_.tangent[kState], state_, sets_ * edges_);
    fill(d_rates_, edges_);
    for (Index set = 0; set < sets_; set++) {
      each_state(set, [&](Index k, Index /*own*/, Index entry) {
        work_[k] = where(is_zero(trapped_[k]), tangents_[entry]);
      });
      work_[0] = Number{};
      factors_.propagate_transposed(work_);
      find_differences(set);
      if (job_.has(kState)) add_by_state(set);
      factors_.solve_triangular(work_);
      if (job_.forced()) {
        each_state(
            set, [&](Index k, Index own, Index /*entry*/) { forcing_[own] = work_[k] * unit_[k]; });
      } else {
        each_edge(plan_, [&](Index e, Index source, Index /*target*/, Index slot)
                             CTMC_LAMBDA { d_rates_[e] += work_[source] * pairs_[slot]; });
      }
    }
    job_.forced() ? rows_.write_tangent(kForcing, entries(forcing_)) : rates_.vjp(d_rates_);
  }

  // The transpose of `find_state`. It adds to `work_`.
  void add_by_state(Index set) {
    Number *state = state_ + set * edges_, *inflow = per_unit_;
    by_coefficients(state);
    fill(flows_, plan_.slots());
    each_edge(plan_, [&](Index e, Index source, Index /*target*/, Index slot)
                         CTMC_LAMBDA { flows_[slot] += state[e] * per_unit_[source]; });
    leave_out_traps(flows_);
    factors_.reroute(flows_, inflow);
    add_scaled(work_, size_, one<Number>(), inflow);
  }

  // Calls `body(position, index by set and state, index by state and set)`.
  template <class Body>
  CTMC_INLINE void each_state(Index set, Body body) const {
    for (Index i = 0, n = plan_.states(); i < n; i++) {
      body(plan_.position[i], set * n + i, i * sets_ + set);
    }
  }

  const Job& job_;
  const ChainPlan& plan_;
  const Index size_, edges_, sets_, width_;
  const bool by_edge_;  // whether any differences are needed
  Rows<Number> rows_;
  Number* const values_;
  Rates<Number> rates_;
  Elimination factors_;
  Real* const masks_;
  Mask<Real>* const target_;  // by position, like the next four
  Number *const trapped_, *const work_, *const unit_, *const per_unit_;
  Number* const earned_;  // by set and position
  Number *const answers_, *const tangents_, *const forcing_;
  Number *const pairs_, *const flows_, *const d_rates_, *const state_;
  Number slowest_{};
  Real least_{};
  Mask<Real> has_traps_{};
};

}  // namespace ctmc
