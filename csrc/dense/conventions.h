// Recognises a matrix that does not hold rates from row to column. legal.py states the rule.
#pragma once

#include "batch/scaled.h"

namespace ctmc {

template <class Number>
class Conventions {
  using Real = RealIn<Number>;

 public:
  Conventions(const Job& job, Scratch& scratch, const Scaled<Number>& rates)
      : plan_(job.chain),
        states_(job.chain.states()),
        factors_(job.value[kValues] ? rates.values() : nullptr),
        logs_(job.value[kLogs] ? rates.logs() : nullptr),
        sums_(scratch.array<Sums>(states_)) {}

  // Whether the rates are no leaking or transposed generator, and are not column-stochastic.
  // Call it after `rates.load()`, and before the loops are ignored.
  Mask<Real> hold() {
    if (!any(is_suspect())) return everywhere<Real>(true);
    add_up();
    return !(is_bad_generator() | is_column_stochastic());
  }

 private:
  static constexpr double kNoise = 1e-5, kLeastLeak = 1e-3, kNegligible = 1e-30;
  static constexpr double kPlaces[] = {1e-6, 1e-5, 1e-4, 1e-3};
  static constexpr double kPlacesInSum = 11, kUnseenTerms = 8;

  struct Sums {
    Real diagonal, row, column, terms;  // the last three leave out the diagonal
  };

  CTMC_INLINE Real entry(Index edge) const {
    const Real factor = factors_ ? rounded(factors_[edge]) : constant<Real>(1);
    if (!logs_) return factor;
    const Real unit = Exponential<Real>(Real{}, /*precise=*/false, kResolution)(logs_[edge]);
    return factor * select(logs_[edge] > constant<Real>(80), infinity<Real>(), unit);
  }

  // A quick test that nearly every chain in the right convention passes.
  Mask<Real> is_suspect() const {
    Mask<Real> negative = everywhere<Real>(false), positive = negative;
    const auto read_loop = [&](Index edge) CTMC_LAMBDA {
      if (factors_) {
        negative |= mantissa_of(factors_[edge]) < Real{};
        positive |= mantissa_of(factors_[edge]) > Real{};
      } else {
        positive |= logs_[edge] > -infinity<Real>();
      }
    };
    if (!plan_.dense) {
      for (Index edge = 0; edge < plan_.edges(); edge++) {
        if (plan_.edge_source[edge] == plan_.edge_target[edge]) read_loop(edge);
      }
      return negative | positive;
    }
    for (Index i = 0; i < states_; i++) read_loop(i * (states_ + 1));
    for (Index j = 0; j < states_ && any(positive); j++) {
      Real total{};
      for (Index i = 0; i < states_; i++) total += entry(i * states_ + j);
      positive &= magnitude(total - 1) < constant<Real>((kPlacesInSum + 1) * kPlaces[3]);
    }
    if (any(negative) && !logs_) negative &= has_unbalanced_row();
    return negative | positive;
  }

  Mask<Real> has_unbalanced_row() const {
    Mask<Real> found = everywhere<Real>(false);
    for (Index i = 0; i < states_; i++) {
      const Number* row = factors_ + i * states_;
      const Real total = rounded(sum<Number>(0, states_, entries(row)));
      found |= magnitude(total) > constant<Real>(2 * kNoise) * magnitude(rounded(row[i]));
    }
    return found;
  }

  void add_up() {
    std::fill_n(sums_, states_, Sums{});
    const auto add = [&](Index edge, Index source, Index target) CTMC_LAMBDA {
      const Real rate = entry(edge);
      if (source == target) {
        sums_[source].diagonal += rate;
      } else {
        sums_[source].row += rate;
        sums_[source].terms += where(rate > Real{}, constant<Real>(1));
        sums_[target].column += rate;
      }
    };
    if (plan_.dense) {
      for (Index i = 0; i < states_; i++) {
        for (Index j = 0; j < states_; j++) add(i * states_ + j, i, j);
      }
    } else {
      for (Index e = 0; e < plan_.edges(); e++) {
        add(e, plan_.edge_source[e] - 1, plan_.edge_target[e] - 1);
      }
    }
  }

  Mask<Real> is_bad_generator() const {
    Mask<Real> leaks = everywhere<Real>(false), rows_off = leaks, columns_fit = !leaks;
    for (Index i = 0; i < states_; i++) {
      const auto [diagonal, row, column, terms] = sums_[i];
      const Real size = magnitude(diagonal), floor = constant<Real>(kNegligible);
      const Real most = constant<Real>(static_cast<double>(states_));
      const Real rounding =
          last_place(size) * smaller(terms + constant<Real>(kUnseenTerms), most) / 2 + floor;
      const Real noise = constant<Real>(kNoise);
      leaks |= -(diagonal + row) > constant<Real>(kLeastLeak) * size + rounding;
      columns_fit &= magnitude(diagonal + column) < noise * (size + column) + floor;
      rows_off |= magnitude(diagonal + row) > 2 * noise * (size + row) + floor;
    }
    return leaks | (columns_fit & rows_off);
  }

  Mask<Real> is_column_stochastic() const {
    Mask<Real> stays = everywhere<Real>(false), columns_fit = !stays;
    Real worst{}, shortfall{};
    for (Index i = 0; i < states_; i++) {
      const auto [diagonal, row, column, terms] = sums_[i];
      const Real leaves = 1 - diagonal, error = magnitude(column - leaves);
      stays |= diagonal > constant<Real>(kNegligible);
      columns_fit &= error < constant<Real>(2 * kNoise) +
                                 constant<Real>(kPlacesInSum) * last_place(magnitude(diagonal));
      worst = larger(worst, error);
      shortfall = larger(shortfall, constant<Real>(0.99) * leaves - row);
    }
    return stays & columns_fit & (shortfall > 2 * worst + constant<Real>(kNoise / 10));
  }

  // The unit of the last decimal place of x ≥ 0, if it has 6 places or fewer. It is at most 0.001.
  static Real last_place(Real x) {
    Real found{};
    for (const double place : kPlaces) {
      const Real units = x * constant<Real>(1 / place);
      const Real fraction = units - ((units + kRounder<Real>)-kRounder<Real>);
      found =
          select(magnitude(fraction) <= constant<Real>(1e-6) * units, constant<Real>(place), found);
    }
    return found;
  }

  const ChainPlan& plan_;
  const Index states_;
  const Number* const factors_;
  const Real* const logs_;
  Sums* const sums_;  // by position, less 1
};

}  // namespace ctmc
