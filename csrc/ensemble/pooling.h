// The rules that need no solve, for one block of rows. With s_k = w_k / Σw, or w_k / d_i in the
// rules named m-, class i has the score Σ_k s_k p_k(i) or Π_k p_k(i)^s_k. See pooling.py.
#pragma once

#include "ensemble/members.h"

namespace ctmc {

template <class Number>
class Pooling {
  using Real = RealIn<Number>;

 public:
  Pooling(const Job& job, Scratch& scratch)
      : job_(job),
        plan_(job.ensemble),
        classes_(plan_.classes()),
        members_(job, scratch, scratch.array<Number>(2 * plan_.cells()),
                 scratch.array<Mask<Real>>(plan_.positions)),
        rows_(members_.rows),
        by_atom_(scratch.array<Number>(plan_.positions)),
        logs_(scratch.array<Real>(plan_.multiplies() ? classes_ : 0)) {}

  // Returns which rows are done.
  Mask<Real> operator()(Block block) {
    const Real unit = members_.read(block);
    if (members_.has_start()) members_.read_start(by_atom_);
    if (rows_.hopeless()) return rows_.done();
    find_shares(unit);
    plan_.multiplies() ? multiply() : add(unit);
    if (job_.value[kRelevance]) {
      members_.by_atom(members_.probs, by_atom_);
      members_.write_relevance(by_atom_);
    }
    members_.write_prediction();
    return rows_.done();
  }

 private:
  Mask<Real> is_active(Index cell, Index k) const {
    return members_.softmax.covers[cell] & !members_.unused[plan_.classifier[k]];
  }

  // Puts s_k in each cell's gain.
  void find_shares(Real unit) {
    const bool by_degree = plan_.rule == Rule::kMMean || plan_.rule == Rule::kMProd;
    Number total{};  // Σw leaves out a classifier that covers nothing in this row.
    for (Index k = 0; k < plan_.classifiers(); k++) {
      total += where(!members_.unused[plan_.classifier[k]], members_.weights.values()[k]);
    }
    const Number per_total = reciprocal(total * members_.per_weight);
    members_.each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      const Number weight = members_.cell_weight[cell];
      if constexpr (kPlain<Number>) {
        rows_.good &= (weight > unit * kHeadroom<Real>) | !is_active(cell, k);
      }
      members_.gain[cell] = weight * (by_degree ? members_.per_degree[a] : per_total);
    });
  }

  Number normalise() {
    const Number per_total = reciprocal(sum<Number>(0, classes_, entries(members_.probs)));
    scale(members_.probs, classes_, per_total);
    return per_total;
  }

  void add(Real unit) {
    members_.each_cell([&](Index cell, Index k, Index /*atom*/)
                           CTMC_LAMBDA { members_.gain[cell] *= members_.softmax.per_total[k]; });
    members_.mix(unit);
    normalise();
    rows_.write_probs(members_.probs);
    rows_.write_status(Status::kOk, everywhere<Real>(false));
  }

  // A row in which every class is ruled out becomes uniform and `NOT_UNIQUE`.
  void multiply() {
    Real* const logs = logs_;
    const Real none = -infinity<Real>();
    const auto begin_with = [&](Mask<Real> rows) {
      for (Index i = 0; i < classes_; i++) {
        logs[i] = select(rows, where(members_.unused[plan_.class_atom[i]], none), logs[i]);
      }
    };
    fill(logs, classes_);
    begin_with(everywhere<Real>(true));
    for (Index k = 0; k < plan_.classifiers(); k++) add_logs(k);
    Real top = largest<Real>(0, classes_, entries(logs));
    const Mask<Real> undecided = top == none;
    if (any(undecided)) begin_with(undecided);
    top = where(!undecided, top);
    // The differences between large scores are lost to their rounding.
    if constexpr (kPlain<Number>) rows_.good &= top > constant<Real>(kSingle<Real> ? -64 : -1e8);

    assign(logs, 0, classes_, [=, by = packed(top)](auto at) CTMC_LAMBDA { return at(logs) - by; });
    const Exponential<Pack<Number>> exp(Pack<Real>{}, job_.precise, kResolution);
    assign(members_.probs, 0, classes_, [&](auto at) CTMC_LAMBDA {
      const Pack<Number> odds = exp(at(logs));
      return where(is_significant(odds), odds);
    });
    const auto shift = packed(logarithm(normalise(), job_.precise));
    rows_.write(kProbs, [&](auto at) CTMC_LAMBDA { return rounded(at(members_.probs)); });
    rows_.write(kLogProbs, [=, of_zero = packed(rows_.largest_mask)](auto at) CTMC_LAMBDA {
      return select(at(logs) == packed(none), of_zero, at(logs) + shift);
    });
    rows_.write_status(Status::kNotUnique, undecided);
  }

  // However light an active classifier is, its 0 rules a class out.
  void add_logs(Index k) {
    const Softmax<Number>& softmax = members_.softmax;
    rows_.good &= softmax.has_sound_logs(k) | members_.unused[plan_.classifier[k]];
    softmax.with_log_probs(k, [&](auto log_probs) CTMC_LAMBDA {
      softmax.each_run(k, [&](Index column, Index width, Index first, Index cell) CTMC_LAMBDA {
        const auto active = packed_mask<Real>(is_active(cell, k));
        const auto power =
            packed(larger(rounded(members_.gain[cell]), Limits<Real>::min() - Real{}));
        Real* own = logs_ + first;
        assign(own, 0, width, [&](auto at) CTMC_LAMBDA {
          const auto before = at(own);
          at.index += column;
          return select(active, before + power * log_probs(at), before);
        });
      });
    });
  }

  const Job& job_;
  const EnsemblePlan& plan_;
  const Index classes_;
  Members<Number> members_;
  Rows<Number>& rows_;
  Number* const by_atom_;
  Real* const logs_;  // of the scores
};

}  // namespace ctmc
