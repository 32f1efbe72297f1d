// Each classifier's probabilities, from its logits or from what it gave, and their tangents.
//
// A column's *odds* are its probability up to a factor for each classifier: probs · e^bias, or
// e^(logits / temperature + bias). They are 0 where it is not covered.
#pragma once

#include "batch/rows.h"

namespace ctmc {

template <class Number>
class Softmax {
  using Real = RealIn<Number>;

 public:
  Softmax(Rows<Number>& rows, Scratch& scratch, Number* mass)
      : rows_(rows),
        job_(rows.job),
        plan_(job_.ensemble),
        columns_(plan_.columns()),
        of_probs_(job_.value[kValues]),
        given_(scratch.array<Real>(columns_)),
        bias_(scratch.array<Real>(job_.value[kBias] ? columns_ : 0)),
        covered_(scratch.array<Real>(job_.value[kCovered] ? columns_ : 0)),
        inverse_temperature_(scratch.array<Real>(plan_.classifiers())),
        d_temperature_(scratch.array<Number>(plan_.classifiers())),
        units_(scratch.array<Number>(of_probs_ && job_.value[kBias] ? columns_ : 0)),
        log_shift_(scratch.array<Shift>(plan_.multiplies() ? plan_.classifiers() : 0)),
        odds(reuse(given_, !job_.tangent[kTemperature] && !plan_.multiplies(), scratch)),
        tangents(reuse(odds, job_.mode != Mode::kJvp && !of_probs_, scratch)),
        mass(mass),
        per_total(scratch.array<Number>(plan_.classifiers())),
        usable(scratch.array<Mask<Real>>(plan_.classifiers())),
        covers(scratch.array<Mask<Real>>(plan_.cells())) {
    std::fill_n(covers, plan_.cells(), everywhere<Real>(true));
  }

  // Calls `body(first column, width, first class, cell)` for each of a classifier's runs.
  template <class Body>
  CTMC_INLINE void each_run(Index k, Body body) const {
    const Table column = plan_.run_column, first_class = plan_.run_class, cell = plan_.run_cell;
    const Index end = plan_.first_run[k + 1];
    Index r = plan_.first_run[k];
    while (r < end) {
      with_known<Number>(column[r + 1] - column[r], [&](Index width) CTMC_LAMBDA {
        Index first = column[r];
        do {
          body(first, width, first_class[r], cell[r]);
          first += width;
          r++;
        } while (r < end && column[r + 1] == first + width);
      });
    }
  }

  // Returns how far normalising may have magnified an underflow.
  Real read() {
    const Field& outputs = job_.value[of_probs_ ? kValues : kLogs];
    if (job_.value[kTemperature]) read_temperature();
    Lookahead ahead = rows_.lookahead(outputs);
    Real unit = constant<Real>(1);
    for (Index k = 0, loaded = 0; k < plan_.classifiers(); k++) {
      // A little at a time, so that it is still in the first cache when its turn comes.
      if (const Index wanted = plan_.first_column(k + 1); wanted > loaded) {
        const Index end = std::min(columns_, loaded + (wanted - loaded + 63) / 64 * 64);
        load(outputs, std::exchange(loaded, end), end);
      }
      if (job_.value[kTemperature]) temper(k);
      usable[k] = of_probs_ ? read_probs(k, ahead) : read_logits(k, ahead);
      const Index first = plan_.first_cell[k], cells = plan_.first_cell[k + 1] - first;
      Number total = add_cells(k);
      usable[k] &= mantissa_of(total) > Real{};
      if (any(!usable[k]) || (plan_.hard && any(rounded(total) > 1))) total = overrule(k);
      per_total[k] = reciprocal(total);
      scale(mass + first, cells, per_total[k]);
      unit = larger(unit, rounded(per_total[k]));
    }
    for (Index r = 0; job_.value[kCovered] && r < plan_.run_cell.size; r++) {
      covers[plan_.run_cell[r]] = !is_zero(covered_[plan_.run_column[r]]);
    }
    return unit;
  }

  // Calls `body(log_probs)`, where `log_probs(at)` gives the logarithms of k's probabilities.
  template <class Body>
  CTMC_INLINE void with_log_probs(Index k, Body body) const {
    if constexpr (kPlain<Number>) {
      if (!of_probs_) {
        const Real* logits = job_.value[kBias] ? bias_ : given_;
        const auto top = packed(log_shift_[k].top);
        const auto of_top = packed(logarithm(log_shift_[k].odds * per_total[k], job_.precise));
        return body([=](auto at) CTMC_LAMBDA { return (at(logits) - top) + of_top; });
      }
    }
    body([this, by = packed(per_total[k]), precise = job_.precise](auto at)
             CTMC_LAMBDA { return logarithm(at(odds) * by, precise); });
  }

  // Whether no underflow or overflow has spoilt those logarithms.
  Mask<Real> has_sound_logs(Index k) const {
    if constexpr (kPlain<Number>) {
      if (!of_probs_) return magnitude(log_shift_[k].top) < constant<Real>(1e30);
      return !anywhere<Real>(plan_.first_column(k), plan_.first_column(k + 1), [&](auto at) {
        return (at(odds) < kHeadroom<Real>)&!is_zero(at(odds));
      });
    }
    return everywhere<Real>(true);
  }

  // Whether the odds have tangents.
  bool moves() const {
    return job_.tangent[main()] || job_.tangent[kTemperature] || job_.tangent[kBias];
  }

  // Reads the inputs' tangents, and gives the odds' in `tangents`.
  void jvp() {
    rows_.read(job_.tangent[main()], tangents, columns_);
    if (!moves()) return;
    rows_.read(job_.tangent[kTemperature], d_temperature_, plan_.classifiers());
    const Real* d_bias = job_.tangent[kBias] ? rows_.read(job_.tangent[kBias], columns_) : nullptr;
    for (Index k = 0; k < plan_.classifiers(); k++) {
      const auto inverse = packed(as<Number>(tempers() ? inverse_temperature_[k] : Real{} + 1));
      const auto d_temperature = packed(d_temperature_[k]);
      const auto counted = packed_mask<Real>(usable[k]);
      assign(tangents, plan_.first_column(k), plan_.first_column(k + 1), [&](auto at) CTMC_LAMBDA {
        Pack<Number> by_log = of_probs_ ? Pack<Number>{} : at(tangents);
        if (job_.tangent[kTemperature]) by_log -= tempered(at) * d_temperature;
        by_log *= inverse;
        if (d_bias != nullptr) by_log += as<Number>(at(d_bias));
        const Pack<Number> direct = of_probs_ ? by_probs(at, at(tangents)) : Pack<Number>{};
        return where(counted, direct + where(!is_zero(at(odds)), at(odds) * by_log));
      });
    }
  }

  // Writes the inputs' tangents, where ∂L/∂odds = gain[cell] · by_class[class] + shift[cell].
  void vjp(const Number* gain, const Number* shift, const Number* by_class) {
    for (Index k = 0; k < plan_.classifiers(); k++) {
      Number by_temperature{};
      each_run(k, [&](Index column, Index width, Index first_class, Index cell) CTMC_LAMBDA {
        const auto a = packed(gain[cell]), b = packed(shift[cell]);
        const Number *own = by_class + first_class, *own_odds = odds + column;
        const auto by_odds = [=](auto at) CTMC_LAMBDA { return a * at(own) + b; };
        const auto by_log = [=](auto at) CTMC_LAMBDA { return by_odds(at) * at(own_odds); };
        if (job_.tangent[kTemperature]) {
          by_temperature -= sum<Number>(0, width, [&](auto at) CTMC_LAMBDA {
            const auto tangent = by_log(at);
            at.index += column;
            return tangent * tempered(at);
          });
        }
        if (of_probs_) {
          assign(tangents + column, 0, width, by_odds);
        } else {
          assign(tangents + column, 0, width, by_log);
        }
      });
      if (job_.tangent[kTemperature])
        d_temperature_[k] = by_temperature * as<Number>(inverse_temperature_[k]);
    }
    rows_.write_tangent(kTemperature, entries(d_temperature_));
    if (of_probs_) {
      rows_.write_tangent(kBias, [&](auto at) { return at(tangents) * at(odds); });
      rows_.write_tangent(main(), [&](auto at) { return by_probs(at, at(tangents)); });
      return;
    }
    rows_.write_tangent(kBias, entries(tangents));
    for (Index k = 0; tempers() && k < plan_.classifiers(); k++) {
      const Index first = plan_.first_column(k);
      scale(tangents + first, plan_.first_column(k + 1) - first,
            as<Number>(inverse_temperature_[k]));
    }
    rows_.write_tangent(main(), entries(tangents));
  }

 private:
  // Within 2% of 1, with a little to spare for the rounding of the sum.
  static constexpr double kSumTolerance = 0.02001;

  struct Shift {
    Real top;     // the largest logit
    Number odds;  // of that logit
  };

  // The field whose tangent is by column. A forcing acts after the temperature.
  Name main() const { return job_.forced() ? kForcing : of_probs_ ? kValues : kLogs; }
  bool tempers() const { return job_.value[kTemperature] && !job_.forced(); }

  // An array of the columns. It is one that exists, if that will be `free`, to stay in the cache.
  template <class T>
  Number* reuse(T* existing, bool free, Scratch& scratch) const {
    if constexpr (std::is_same_v<T, Number>) {
      if (free) return existing;
    }
    return scratch.array<Number>(columns_);
  }

  void load(const Field& outputs, Index begin, Index end) {
    ctmc::read(outputs, rows_.block, given_, end, begin);
    if (job_.value[kBias]) ctmc::read(job_.value[kBias], rows_.block, bias_, end, begin);
    if (job_.value[kBias] && !of_probs_) {  // A class that is ruled out must not set the shift.
      assign(given_, begin, end, [&](auto at) CTMC_LAMBDA {
        return at(given_) + where(at(bias_) == -infinity<Pack<Real>>(), at(bias_));
      });
    }
    if (!job_.value[kCovered]) return;
    ctmc::read(job_.value[kCovered], rows_.block, covered_, end, begin);
    const auto blank = [&](Real* array, Real nothing) {
      assign(array, begin, end, [&](auto at) CTMC_LAMBDA {
        return select(is_zero(at(covered_)), packed(nothing), at(array));
      });
    };
    blank(given_, of_probs_ ? Real{} : -infinity<Real>());
    if (job_.value[kBias]) blank(bias_, -infinity<Real>());
  }

  void read_temperature() {
    const Real* temperature = rows_.read(job_.value[kTemperature], plan_.classifiers());
    for (Index k = 0; k < plan_.classifiers(); k++) {
      rows_.good &= (temperature[k] > Real{}) & (temperature[k] < infinity<Real>());
      inverse_temperature_[k] = 1 / temperature[k];
      if constexpr (kPlain<Number>) rows_.good &= inverse_temperature_[k] > Real{};
    }
  }

  // Makes a classifier's `given_` its logits less their largest, over the temperature.
  void temper(Index k) {
    const Index begin = plan_.first_column(k), end = plan_.first_column(k + 1);
    const Real* logits = given_;
    const auto top = packed(largest<Real>(begin, end, entries(logits)));
    const auto inverse = packed(inverse_temperature_[k]),
               lowest = packed(Limits<Real>::lowest() - Real{});
    assign(given_, begin, end, [=](auto at) CTMC_LAMBDA {
      return select(at(logits) < lowest, at(logits), larger((at(logits) - top) * inverse, lowest));
    });
  }

  // Adds up the odds of each of a classifier's cells, and returns their total.
  CTMC_INLINE Number add_cells(Index k) {
    const Number* from = odds;
    Number *totals = mass, total{};
    const Index first = plan_.first_cell[k], cells = plan_.first_cell[k + 1] - first;
    const bool one_run_each = cells == plan_.first_run[k + 1] - plan_.first_run[k];
    if (!one_run_each) fill(totals + first, cells);
    each_run(k, [&](Index column, Index width, Index /*first_class*/, Index cell) CTMC_LAMBDA {
      const Number part = sum<Number>(0, width, entries(from + column));
      totals[cell] = one_run_each ? part : totals[cell] + part;
      total += part;
    });
    return total;
  }

  // Odds of 1 for the largest scores and 0 for the rest. A NaN stays.
  Mask<Real> mark_top(Index begin, Index end, const Real* scores, Lookahead& ahead) {
    const Real top = largest<Real>(begin, end, entries(scores));
    assign(odds, begin, end, [&, best = packed(top)](auto at) CTMC_LAMBDA {
      ahead.advance();
      const auto score = at(scores);
      return as<Number>(where(!(score < best), (score - best) + 1));
    });
    return magnitude(top) < infinity<Real>();
  }

  // The logits plus the bias, less about their largest. The rounding error of each sum is added
  // back after the shift (Knuth's two-sum), since a mask in either would swamp the other.
  const Real* add_bias(Index begin, Index end) {
    const auto half = [&](auto at) CTMC_LAMBDA { return at(given_) * 0.5F + at(bias_) * 0.5F; };
    const auto top = packed(largest<Real>(begin, end, half));
    const auto lowest = packed(Limits<Real>::lowest() - Real{});
    assign(bias_, begin, end, [&](auto at) CTMC_LAMBDA {
      const auto a = at(given_) * 0.5F, b = at(bias_) * 0.5F, sum = a + b, b_part = sum - a;
      const auto error = (a - (sum - b_part)) + (b - b_part);
      return select(sum < lowest, sum, larger(2 * ((sum - top) + error), lowest));
    });
    return bias_;
  }

  // An illegal logit shows as NaN in the odds.
  CTMC_INTERLEAVE Mask<Real> read_logits(Index k, Lookahead& ahead) {
    const Index begin = plan_.first_column(k), end = plan_.first_column(k + 1);
    const Real* logits = given_;
    if (job_.value[kBias]) logits = add_bias(begin, end);
    if (plan_.hard) return mark_top(begin, end, logits, ahead);
    const Real top = largest<Real>(begin, end, entries(logits));
    const auto exp = rows_.exponential(logits, begin, end, top);
    if (plan_.multiplies()) log_shift_[k] = {top, Exponential<Number>(top, job_.precise, 1)(top)};
    Lookahead next = ahead;
    assign_in_fours(odds, begin, end, next, [=](auto at) CTMC_LAMBDA { return exp(at(logits)); });
    ahead = next;
    return everywhere<Real>(true);
  }

  Mask<Real> read_probs(Index k, Lookahead& ahead) {
    const Index begin = plan_.first_column(k), end = plan_.first_column(k + 1);
    const Real* probs = given_;
    const Real excess = magnitude(sum<Real>(begin, end, entries(probs)) - 1);
    const Mask<Real> legal = (excess <= constant<Real>(kSumTolerance)) &
                             (smallest<Real>(begin, end, entries(probs)) >= Real{});
    if (plan_.hard) {
      if (!job_.value[kBias]) return legal & mark_top(begin, end, probs, ahead);
      assign(bias_, begin, end, [&](auto at) { return at(bias_) + logarithm(at(probs), true); });
      return legal & mark_top(begin, end, bias_, ahead);
    }
    if (!job_.value[kBias]) {
      assign(odds, begin, end, [&](auto at) CTMC_LAMBDA {
        ahead.advance();
        return as<Number>(at(probs));
      });
      return legal;
    }
    const Real top = largest<Real>(begin, end, [&](auto at) CTMC_LAMBDA {
      return kPlain<Number> ? at(bias_) : select(at(probs) > 0, at(bias_), -infinity<Pack<Real>>());
    });
    const auto exp = rows_.exponential(bias_, begin, end, top);
    assign(units_, begin, end, [&](auto at) CTMC_LAMBDA { return exp(at(bias_)); });
    assign(odds, begin, end,
           [&](auto at) CTMC_LAMBDA { return lasting_product(as<Number>(at(probs)), at(units_)); });
    return legal;
  }

  // Of a hard classifier's top columns, the one with the smallest class.
  Real top_column(Index k) const {
    Real top_class = infinity<Real>(), found{};
    each_run(k, [&](Index column, Index width, Index first_class, Index /*cell*/) {
      for (Index j = column; j < column + width; j++) {
        const Real own_class = constant<Real>(static_cast<double>(first_class + j - column));
        const Mask<Real> wins = (!is_zero(odds[j])) & (own_class < top_class);
        top_class = select(wins, own_class, top_class);
        found = select(wins, constant<Real>(static_cast<double>(j)), found);
      }
    });
    return found;
  }

  // Clears a classifier's odds where it is not usable, and breaks a hard one's ties.
  Number overrule(Index k) {
    const auto top = packed(plan_.hard ? top_column(k) : Real{});
    const auto kept = packed_mask<Real>(usable[k]);
    const Index begin = plan_.first_column(k), end = plan_.first_column(k + 1);
    if (of_probs_ && job_.value[kBias]) {
      assign(units_, begin, end, [&](auto at) { return where(kept, at(units_)); });
    }
    assign(odds, begin, end, [&](auto at) CTMC_LAMBDA {
      return where(plan_.hard ? kept & (at.template indices<Real>() == top) : kept, at(odds));
    });
    return add_cells(k);
  }

  // A tempered logit, or 0 if it is so low that it cannot matter.
  template <class Place>
  CTMC_INLINE Pack<Number> tempered(Place at) const {
    return where(is_significant(at(odds)), as<Number>(at(given_)));
  }

  // x times ∂odds/∂probs.
  template <class Place>
  CTMC_INLINE Pack<Number> by_probs(Place at, Pack<Number> x) const {
    if (job_.value[kCovered]) x = where(!is_zero(at(covered_)), x);
    return job_.value[kBias] ? x * at(units_) : x;
  }

  Rows<Number>& rows_;
  const Job& job_;
  const EnsemblePlan& plan_;
  const Index columns_;
  const bool of_probs_;
  Real *const given_, *const bias_, *const covered_;  // by column
  Real* const inverse_temperature_;                   // 1 / temperature
  Number* const d_temperature_;
  Number* const units_;  // e^bias
  Shift* const log_shift_;

 public:
  Number *const odds, *const tangents;  // by column
  Number* const mass;                   // by cell: the probability that its classifier gives it
  Number* const per_total;              // by classifier: probability over odds, or 0 if not usable
  Mask<Real>* const usable;             // by classifier: whether its outputs are legal
  Mask<Real>* const covers;             // by cell
};

}  // namespace ctmc
