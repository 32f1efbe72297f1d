// Solves x = b + Mx by iteration, for a sparse M ≥ 0 whose powers vanish, and proves the answer.
//
// Each round corrects x by BiCGSTAB (van der Vorst, 1992), preconditioned by symmetric Gauss–Seidel
// in the form of Eisenstat (1981). It weighs each residual by the size of its own equation, so that
// a small entry counts as much as a large one.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "batch/interrupts.h"
#include "sparse/elimination.h"

namespace ctmc {

class FixedPoint {
 public:
  // `each_entry(add)` calls `add(row, column, value)` for M, which has no diagonal. Each value is
  // off by at most `roundings` of them. A row that is `pinned`, now or later, counts as empty.
  template <class EachEntry>
  FixedPoint(const ChainPlan& plan, const bool* pinned, Index roundings, EachEntry each_entry)
      : plan_(plan), size_(plan.positions()), pinned_(pinned), rounding_(size_) {
    for (Triangle* part : {&lower_, &upper_}) part->first.resize(size_ + 2);
    each_entry([&](Index row, Index column, double /*value*/) {
      (column < row ? lower_ : upper_).first[row + 2]++;
    });
    for (Index k = 0; k < size_; k++) {
      const Index terms = lower_.first[k + 2] + upper_.first[k + 2];
      rounding_[k] = static_cast<double>(terms + roundings) * Limits<double>::epsilon() / 2;
    }
    for (Triangle* part : {&lower_, &upper_}) {
      std::partial_sum(part->first.begin(), part->first.end(), part->first.begin());
      part->columns.resize(part->first.back());
      part->values.resize(part->first.back());
    }
    each_entry([&](Index row, Index column, double value) {
      Triangle& part = column < row ? lower_ : upper_;
      const Index place = part.first[row + 1]++;
      part.columns[place] = static_cast<std::int32_t>(column);
      part.values[place] = value;
    });
  }

  // One symmetric Gauss–Seidel sweep of x = Mx, with no row pinned.
  void smooth(Vector& x) const {
    const auto update = [&](Index k) { x[k] = lower_.times(k, x) + upper_.times(k, x); };
    for (Index k = 0; k < size_; k++) update(k);
    for (Index k = size_ - 1; k >= 0; k--) update(k);
  }

  // Improves x until only rounding is left in its residuals, and says whether it got there. For
  // b ≥ 0, it says instead whether each entry is proved to be within half the plan's tolerance.
  bool solve(const Vector& b, Vector& x) const {
    const bool settled = refine(b, x, 1, [](double /*b*/, double noise) { return noise; });
    const bool has_signs = std::any_of(b.begin(), b.end(), [](double v) { return !(v >= 0); });
    return has_signs ? settled : proves(b, x);
  }

 private:
  static constexpr Index kMostRounds = 200, kMostStepsInRound = 2000;
  // What a round takes off the residuals, and off the least size that an equation is taken to have.
  static constexpr double kGain = 1e-10, kDescent = 1e-8;
  // Above this share of the largest entry, whatever underflows is lost in rounding.
  static constexpr double kRange = 1e-270;

  struct Triangle {
    std::vector<Index> first;  // of each row
    std::vector<std::int32_t> columns;
    Vector values;

    template <class Term>
    CTMC_INLINE double total(Index row, Term term) const {
      double found = 0;
      for (Index i = first[row]; i < first[row + 1]; i++) found += term(values[i], columns[i]);
      return found;
    }
    CTMC_INLINE double times(Index row, const Vector& x) const {
      return total(row, [&](double value, Index column) { return value * x[column]; });
    }
  };

  template <class Term>
  double row_total(Index k, Term term) const {
    return pinned_[k] ? 0 : lower_.total(k, term) + upper_.total(k, term);
  }

  // An entry of b + Mx − x, and a bound on its rounding error.
  std::pair<double, double> residual(Index k, const Vector& b, const Vector& x) const {
    double size = std::abs(b[k]) + std::abs(x[k]);
    const double gained = row_total(k, [&](double value, Index column) {
      size += value * std::abs(x[column]);
      return value * x[column];
    });
    return {b[k] + gained - x[k], rounding_[k] * size};
  }

  // (I − M)⁻¹ is not negative, and maps the residual to the error. So any y that I − M maps to more
  // than the residual's size bounds the error. A rough y will do, because it is checked.
  bool proves(const Vector& b, const Vector& x) const {
    const double least = kRange * *std::max_element(x.begin(), x.end());
    const auto is_fed = [&](double /*value*/, Index column) { return x[column] != 0 ? 1.0 : 0.0; };
    Vector slack(size_), y(size_);
    for (Index k = 0; k < size_; k++) {
      if (!(x[k] > least || (x[k] == 0 && b[k] == 0 && row_total(k, is_fed) == 0))) return false;
      const auto [left, noise] = residual(k, b, x);
      slack[k] = 2 * (std::abs(left) + noise);
    }
    refine(slack, y, 0, [](double own, double /*noise*/) { return own / 4; });
    for (Index k = 0; k < size_; k++) {
      const auto [left, noise] = residual(k, slack, y);
      if (!(left + noise <= slack[k] / 2 && 2 * y[k] <= plan_.iteration.tolerance * x[k])) {
        return false;
      }
    }
    return true;
  }

  // Says whether it brought each residual within `allowed(b_k, its rounding error)`. The first
  // round asks no more of any equation than `floor` times what it allows the largest.
  template <class Allowed>
  bool refine(const Vector& b, Vector& x, double floor, Allowed allowed) const {
    Vector r(size_), weight(size_);
    const Index longest = std::min(4 * size_ + 100, kMostStepsInRound);
    for (Index steps = plan_.iteration.most_steps, round = 0;; round++, floor *= kDescent) {
      bool settled = true;
      double top = 0;
      for (Index k = 0; k < size_; k++) {
        const auto [left, noise] = residual(k, b, x);
        r[k] = left;
        weight[k] = allowed(b[k], noise);
        top = std::max(top, weight[k]);
        settled &= std::abs(left) <= weight[k] + Limits<double>::min();
      }
      if (settled || steps <= 0 || round == kMostRounds ||
          !std::isfinite(dot(r.data(), weight.data(), size_)))
        return settled;
      for (double& w : weight) w = 1 / (w + floor * top + Limits<double>::min());
      steps -= correct(r, weight, std::min(steps, longest));
      add_scaled(x.data(), size_, 1.0, r.data());
    }
  }

  // Turns a residual into the correction that removes it. Returns how many steps it took.
  Index correct(Vector& r, const Vector& weight, Index most_steps) const {
    const auto weighed = [&](const Vector& v) {
      return [v = v.data(), w = weight.data()](auto at) CTMC_LAMBDA { return at(v) * at(w); };
    };
    const auto inner = [&](const Vector& u, const Vector& v) {
      return sum<double>(0, size_, [a = weighed(u), b = weighed(v)](auto at) CTMC_LAMBDA {
        return a(at) * b(at);
      });
    };
    // Unlike the residual itself, a random vector is never at right angles to the later ones.
    Vector shadow(size_), z(size_), p(size_), v(size_), t(size_), work(size_);
    std::minstd_rand random(most_steps);
    for (Index k = 0; k < size_; k++) shadow[k] = 1e-9 * static_cast<double>(random()) / weight[k];
    solve_lower(r);
    Vector best = r;  // If nothing is better, this makes the round one sweep.
    double least = inner(r, r), rho = 1, alpha = 1, omega = 1;
    const double goal = std::max(kGain * kGain * least, 1.0 / 64);
    Index steps = 2;
    for (; steps < most_steps && least > goal; steps += 2) {
      Interrupts::poll();
      const double before = std::exchange(rho, inner(shadow, r));
      assign(p.data(), 0, size_, [&, beta = rho / before * alpha / omega](auto at) {
        return at(r.data()) + beta * (at(p.data()) - omega * at(v.data()));
      });
      apply(p, v, work);
      alpha = rho / inner(shadow, v);
      add_scaled(r.data(), size_, -alpha, v.data());
      apply(r, t, work);
      // A small ω would cost the next ρ its digits (Sleijpen and van der Vorst, 1995).
      const double along = inner(t, r), square = inner(t, t);
      const double kept = 0.7 * std::sqrt(square) * std::sqrt(inner(r, r));
      omega = square > 0 ? std::copysign(std::max(std::abs(along), kept), along) / square : 0;
      assign(z.data(), 0, size_,
             [&](auto at) { return at(z.data()) + alpha * at(p.data()) + omega * at(r.data()); });
      add_scaled(r.data(), size_, -omega, t.data());
      const double norm = inner(r, r);
      if (!std::isfinite(norm)) break;
      if (norm < least) {
        least = norm;
        best = z;
      }
    }
    r = std::move(best);
    solve_upper(r);
    return steps;
  }

  // With M = L + U, image = (I − L)⁻¹ (I − M) (I − U)⁻¹ v.
  void apply(const Vector& v, Vector& image, Vector& work) const {
    work = v;
    solve_upper(work);
    assign(image.data(), 0, size_, [&](auto at) { return at(v.data()) - at(work.data()); });
    solve_lower(image);
    add_scaled(image.data(), size_, 1.0, work.data());
  }

  void solve_lower(Vector& x) const {
    for (Index k = 0; k < size_; k++) x[k] += pinned_[k] ? 0 : lower_.times(k, x);
  }
  void solve_upper(Vector& x) const {
    for (Index k = size_ - 1; k >= 0; k--) x[k] += pinned_[k] ? 0 : upper_.times(k, x);
  }

  const ChainPlan& plan_;
  const Index size_;
  const bool* const pinned_;
  Vector rounding_;  // of each row, as a share of its terms
  Triangle lower_, upper_;
};

}  // namespace ctmc
