// `hitting_times` and `absorption_probabilities` for one large chain.
//
// With its rates out removed, each target is a root, and the answer h is what the chain earns until
// it stops. Differentiating Σ_j q_ij (h_j − h_i) = −r_i shows that dh is what it earns at the rates
// Σ_j dq_ij (h_j − h_i). So if a is the time spent in each state from a start of ∂L/∂h,
//
//     ∂L/∂q_ij = a_i (h_j − h_i).
#pragma once

#include "sparse/fronts.h"
#include "sparse/fronts_rates.h"

namespace ctmc {

template <class Number>
class Hitting {
 public:
  Hitting(const Job& job, Scratch& scratch)
      : job_(job),
        plan_(job.chain),
        size_(plan_.positions()),
        sets_(job.value[kTargets].parts[0].width / plan_.states()),
        width_(sets_ * plan_.states()),
        rows_(job, scratch, std::max(plan_.edges(), width_)),
        rates_(rows_, scratch),
        fronts_(plan_, scratch),
        masks_(scratch.array<double>(width_)),
        target_(scratch.array<bool>(size_)),
        time_(scratch.array<Number>(size_)),
        work_(scratch.array<Number>(size_)),
        pairs_(scratch.array<Number>(job.mode == Mode::kValue ? 0 : plan_.slots())),
        answers_(scratch.array<Exact>(width_)),
        tangents_(scratch.array<Exact>(job.mode == Mode::kValue ? 0 : width_)),
        finite_(scratch.array<double>(width_)) {}

  // Returns whether the row is done.
  bool operator()(Block block) {
    rows_.begin(block);
    rates_.read();
    read(job_.value[kTargets], block, masks_, width_);
    rows_.good &= std::all_of(masks_, masks_ + width_, [](double x) { return x >= 0; });
    if (rows_.good) {
      sound_ = true;
      solve();
      if (sound_ && job_.mode == Mode::kJvp) jvp();
      if (sound_ && job_.mode == Mode::kVjp) vjp();
      if (!sound_) return false;
    }
    write();
    return true;
  }

 private:
  void solve() {
    std::fill_n(target_, size_, false);
    for (Index set = 0; set < sets_; set++) {
      each_state(set, [&](Index k, Index /*entry*/, bool member) { target_[k] |= member; });
    }
    fill(fronts_.slots, plan_.slots());
    Number total = one<Number>();
    each_edge([&](Index e, Index /*source*/, Index /*target*/) {
      const Number rate = from_exact<Number>(rates_.values[e]);
      fronts_.slots[plan_.edge_slot[e]] += rate;
      total += rate;
      vouch(is_zero(rate) == is_zero(rates_.values[e]));
    });
    fronts_.eliminate();
    for (Index k = 0; k < size_; k++) time_[k] = where(!target_[k], one<Number>());
    fronts_.earn(time_);
    if constexpr (kPlain<Number>) {
      // Underflow shifts a rate by a tiny amount, which acts for as long as the chain runs.
      least_ = kHeadroom<double> * total * (1 + sum<double>(0, size_, entries(time_)));
      vouch(least_ < 1);
      each_edge([&](Index e, Index source, Index /*target*/) {
        vouch(!fronts_.root[source] || is_zero(rates_.values[e]));
      });
    }
    for (Index set = 0; set < sets_; set++) {
      // For times, this finds the chance of ending in a closed class that has no target.
      for (Index k = 0; k < size_; k++)
        work_[k] = where(fronts_.root[k] && !target_[k], one<Number>());
      if (!job_.timed) put_rewards(set);
      fronts_.earn(work_);
      check(work_);
      each_state(set, [&](Index k, Index entry, bool /*member*/) {
        answers_[entry] = to_exact(job_.timed ? time_[k] : work_[k]);
        finite_[entry] = !job_.timed || is_zero(work_[k]) ? 1 : 0;
      });
    }
    if (job_.timed) check(time_);
  }

  // Plain numbers must be far from underflow, or be zeros that no rate leads out of.
  void check(const Number* h) {
    if constexpr (kPlain<Number>) {
      for (Index k = 1; k < size_; k++) vouch(h[k] == 0 || h[k] > least_);
      each_edge([&](Index e, Index source, Index target) {
        vouch(h[source] != 0 || h[target] == 0 || is_zero(rates_.values[e]));
      });
    }
  }

  void jvp() {
    const Exact* d_rates = rates_.jvp();
    for (Index set = 0; set < sets_; set++) {
      find_differences(set);
      fill(work_, size_);
      each_edge([&](Index e, Index source, Index /*target*/) {
        if (fronts_.root[source]) return;
        work_[source] += from_exact<Number>(d_rates[e]) * pairs_[plan_.edge_slot[e]];
      });
      fronts_.earn(work_);
      each_state(set, [&](Index k, Index entry, bool /*member*/) {
        tangents_[entry] = if_finite(work_[k]);
      });
    }
  }

  void vjp() {
    rows_.vjp_distribution(answers_, tangents_, width_);
    fill(rates_.tangents, plan_.edges());
    for (Index set = 0; set < sets_; set++) {
      find_differences(set);
      each_state(set, [&](Index k, Index entry, bool /*member*/) {
        work_[k] = where(finite_[entry] != 0, from_exact<Number>(tangents_[entry]));
      });
      fronts_.occupy(work_);
      each_edge([&](Index e, Index source, Index /*target*/) {
        if (fronts_.root[source]) return;
        rates_.tangents[e] += if_finite(work_[source] * pairs_[plan_.edge_slot[e]]);
      });
    }
  }

  void write() {
    if (job_.mode == Mode::kVjp) rates_.vjp();
    if (job_.mode == Mode::kJvp) {
      for (Index i = 0; i < width_; i++) tangents_[i] = where(finite_[i] != 0, tangents_[i]);
      rows_.jvp_distribution(answers_, tangents_, Exact{});
    }
    const auto endless = infinity<Pack<double>>();
    const auto logs = [&](auto at) {
      return select(at(finite_) != 0, logarithm(at(answers_), job_.precise), endless);
    };
    rows_.write(kLogProbs, logs);
    rows_.write(kProbs, [&](auto at) {
      return select(logs(at) < kExponentBias<double> * kLn2, rounded(at(answers_)), endless);
    });
    rows_.write_one(kStatus, 0, static_cast<int>(Status::kInvalidInput));
  }

  void put_rewards(Index set) {
    work_[0] = Number{};
    each_state(set, [&](Index k, Index /*entry*/, bool member) {
      work_[k] = where(member != job_.timed, one<Number>());
    });
  }

  void find_differences(Index set) {
    put_rewards(set);
    fronts_.solve_transposed(work_);
    fronts_.differences(work_, pairs_);
  }

  // Calls `body(position, entry of the answer, whether the state is in the set)`.
  template <class Body>
  void each_state(Index set, Body body) const {
    for (Index i = 0, n = plan_.states(); i < n; i++) {
      body(plan_.position[i], i * sets_ + set, masks_[set * n + i] > 0);
    }
  }

  // Calls `body(edge, source, target)` for the edges that do not leave a target.
  template <class Body>
  void each_edge(Body body) const {
    for (Index e = 0; e < plan_.edges(); e++) {
      if (!target_[plan_.edge_source[e]]) body(e, plan_.edge_source[e], plan_.edge_target[e]);
    }
  }

  void vouch(bool holds) { sound_ &= holds || !kPlain<Number>; }

  Exact if_finite(Number tangent) {
    vouch(magnitude(mantissa_of(tangent)) < infinity<double>());
    return to_exact(tangent);
  }

  const Job& job_;
  const ChainPlan& plan_;
  const Index size_, sets_, width_;
  Rows<Exact> rows_;
  Rates rates_;
  Fronts<Number> fronts_;
  double* const masks_;
  bool* const target_;  // by position, like the next two
  Number *const time_, *const work_;
  Number* const pairs_;                     // by slot
  Exact *const answers_, *const tangents_;  // for each state and each set
  double* const finite_;  // likewise, and 0 where the targets may never be reached
  double least_ = 0;
  bool sound_ = true;
};

}  // namespace ctmc
