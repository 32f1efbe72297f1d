// The `ctmc` rule for one block of rows: the chain of layout.py, and then
//
//     π_i = Σ_k F_k p_k(i) / d_i,
//
// where F_k is classifier k's occupancy, and d_i is the weight that covers class i.
#pragma once

#include "batch/scaled.h"
#include "dense/chain.h"
#include "ensemble/softmax.h"

namespace ctmc {

template <class Number>
class Ensemble {
  using Real = RealIn<Number>;

 public:
  Ensemble(const Job& job, Scratch& scratch)
      : job_(job),
        plan_(job.ensemble),
        classes_(plan_.classes()),
        classifiers_(plan_.classifiers()),
        cells_(plan_.cells()),
        positions_(job.chain.positions()),
        weighted_(job.value[kWeights] || job.value[kLogWeights]),
        rows_(job, scratch, std::max({plan_.columns(), classes_, classifiers_})),
        chain_(job, scratch),
        softmax_(rows_, scratch, chain_.rates + cells_),
        weights_(rows_, scratch, kWeights, kLogWeights, scratch.array<Number>(classifiers_),
                 classifiers_),
        initial_(rows_, scratch, kInitial, kLogInitial, scratch.array<Number>(classes_), classes_),
        per_degree_(scratch.array<Number>(positions_)),
        gain_(scratch.array<Number>(cells_)),
        probs_(scratch.array<Number>(classes_)),
        by_class_(scratch.array<Number>(classes_)),
        by_classifier_(scratch.array<Number>(classifiers_)),
        by_cell_(scratch.array<Number>(cells_)),
        d_rates_(scratch.array<Number>(2 * cells_)),
        by_position_(scratch.array<Number>(positions_)),
        d_occupancy_(scratch.array<Number>(positions_)) {
    for (Index k = 0; k < classifiers_; k++) chain_.time[classifier(k)] = Number{};
    if (!weighted_) read_weights();  // With no mask either, they serve every row.
  }

  // Returns which rows are done.
  Mask<Real> operator()(Block block) {
    rows_.begin(block);
    Real unit = softmax_.read();
    if (weighted_ || job_.value[kCovered]) unit *= read_weights();
    check_classifiers();
    if (!kPlain<Number> || job_.value[kInitial] || job_.value[kLogInitial]) read_start();
    if (rows_.hopeless()) return rows_.done();

    chain_.solve();
    if constexpr (kPlain<Number>) rows_.good &= chain_.is_sound(unit);
    if (rows_.hopeless()) return rows_.done();
    each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      gain_[cell] = chain_.occupancy[classifier(k)] * per_degree_[a] * softmax_.per_total[k];
    });
    if (job_.mode != Mode::kVjp || job_.tangent[kLogProbs]) mix(unit);
    if (rows_.hopeless()) return rows_.done();

    if (job_.tangent[kValues] || job_.tangent[kWeights]) chain_.root_at_likeliest();
    if (job_.mode == Mode::kValue) write();
    if (job_.mode == Mode::kJvp) jvp();
    if (job_.mode == Mode::kVjp) vjp();
    return rows_.done();
  }

 private:
  // The positions of a classifier and of a class's atom.
  Index classifier(Index k) const { return job_.chain.position[positions_ - 1 - classifiers_ + k]; }
  Index atom_of(Index i) const { return job_.chain.position[plan_.class_atom[i]]; }

  // Calls `body(cell, classifier, its atom's position)`.
  template <class Body>
  CTMC_INLINE void each_cell(Body body) const {
    const Table first = plan_.first_cell, atom = job_.chain.edge_source;
    for (Index k = 0, count = classifiers_; k < count; k++) {
      for (Index cell = first[k], end = first[k + 1]; cell < end; cell++) body(cell, k, atom[cell]);
    }
  }

  // Sets the rates from the atoms to the classifiers. Returns how far normalising the weights may
  // have magnified an underflow.
  Real read_weights() {
    weights_.load();
    const Real unit = weights_.finish();
    const Number* weights = weights_.values();
    per_weight_ = reciprocal(sum<Number>(0, classifiers_, entries(weights)));
    fill(per_degree_, positions_);
    std::fill_n(chain_.unused, positions_, everywhere<Real>(true));
    each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      chain_.rates[cell] = where(softmax_.covers[cell], weights[k] * per_weight_);
      per_degree_[a] += chain_.rates[cell];
      const Mask<Real> off = (!softmax_.covers[cell]) | is_zero(weights[k]);
      chain_.unused[a] &= off;
      chain_.unused[classifier(k)] &= off;
    });
    assign(per_degree_, 0, positions_, [&](auto at) { return reciprocal(at(per_degree_)); });
    std::copy_n(chain_.unused, positions_, chain_.stuck);
    return weighted_ ? larger(rounded(per_weight_) * unit, constant<Real>(1)) : constant<Real>(1);
  }

  // A row needs an active classifier, and legal outputs from each that is.
  void check_classifiers() {
    Mask<Real> active = everywhere<Real>(false);
    for (Index k = 0; k < classifiers_; k++) {
      const Mask<Real> off = chain_.unused[classifier(k)];
      chain_.stuck[classifier(k)] = !softmax_.usable[k];
      rows_.good &= off | softmax_.usable[k];
      active |= !off;
      // The tangent by a light weight is a sum of terms as large as its reciprocal.
      if (kSingle<Real> && job_.tangent[kWeights]) {
        const Real mean = constant<Real>(1.0 / static_cast<double>(classifiers_));
        rows_.good &= off | (16 * rounded(weights_.values()[k] * per_weight_) > mean);
      }
    }
    rows_.good &= active;
  }

  void read_start() {
    initial_.load();
    initial_.finish();
    by_atom(initial_.values(), chain_.start);
    rows_.good &= !is_zero(sum<Number>(0, positions_, entries(chain_.start)));
  }

  // Sums over the classes of each atom that is covered.
  void by_atom(const Number* by_class, Number* totals) const {
    fill(totals, positions_);
    for (Index i = 0; i < classes_; i++) {
      totals[atom_of(i)] += where(!chain_.unused[atom_of(i)], by_class[i]);
    }
  }

  // Sums over the atoms of each classifier.
  void by_domain(const Number* by_position) {
    fill(by_classifier_, classifiers_);
    each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      by_classifier_[k] += where(softmax_.covers[cell], by_position[a]);
    });
  }

  // totals[class] += factors[cell] · terms[column]
  void add_by_class(Number* totals, const Number* factors, const Number* terms) const {
    for (Index k = 0; k < classifiers_; k++) {
      softmax_.each_run(k, [&](Index column, Index width, Index first, Index cell) CTMC_LAMBDA {
        add_scaled(totals + first, width, factors[cell], terms + column);
      });
    }
  }

  void mix(Real unit) {
    fill(probs_, classes_);
    add_by_class(probs_, gain_, softmax_.odds);
    if constexpr (kPlain<Number>) {
      const Real least = unit * kHeadroom<Real>;
      if (!any(rows_.good & (smallest<Real>(0, classes_, entries(probs_)) < least))) return;
      // A class may be as low as 0 if no active classifier gives it anything.
      Real* possible = by_class_;
      each_cell([&](Index cell, Index k, Index /*atom*/) {
        by_cell_[cell] = where(!chain_.unused[classifier(k)], one<Number>());
      });
      fill(possible, classes_);
      add_by_class(possible, by_cell_, softmax_.odds);
      rows_.good &= !anywhere<Real>(0, classes_, [&](auto at) CTMC_LAMBDA {
        return (at(probs_) < packed(least)) & !is_zero(at(possible));
      });
    }
  }

  void write() {
    rows_.write_distribution(probs_, chain_.several() | chain_.is_moved_by(rows_.largest_mask));
    if (job_.value[kRelevance]) {
      by_domain(chain_.occupancy);
      rows_.write(kRelevance, [&](auto at) { return rounded(at(by_classifier_)); });
    }
    if (job_.value[kPrediction]) {  // the first class that is top to within rounding
      const auto probs = [&](auto at) CTMC_LAMBDA { return rounded(at(probs_)); };
      const double slack =
          4 * (job_.precise ? Limits<double>::epsilon() : Limits<float>::epsilon());
      const auto least = packed(largest<Real>(0, classes_, probs) * constant<Real>(1 - slack));
      const Real top = smallest<Real>(0, classes_, [&](auto at) CTMC_LAMBDA {
        return select(probs(at) >= least, at.template indices<Real>(), infinity<Pack<Real>>());
      });
      rows_.write_one(kPrediction, smaller(constant<Real>(static_cast<double>(classes_)), top), -1);
    }
  }

  void jvp() {
    Number *d_mass = d_rates_ + cells_, *d_degree = by_position_, *d_log_total = by_classifier_;
    weights_.jvp(by_classifier_);
    each_cell([&](Index cell, Index k, Index /*atom*/) {
      const Mask<Real> counted = softmax_.covers[cell] & softmax_.usable[k];
      d_rates_[cell] = where(counted, by_classifier_[k] * per_weight_);
    });
    softmax_.jvp();
    fill(d_mass, cells_);
    for (Index k = 0; k < classifiers_; k++) {
      d_log_total[k] = Number{};
      softmax_.each_run(k, [&](Index column, Index width, Index /*first*/, Index cell) CTMC_LAMBDA {
        const Number d_odds = sum<Number>(column, column + width, entries(softmax_.tangents));
        d_mass[cell] += d_odds * softmax_.per_total[k];
        d_log_total[k] += d_odds * softmax_.per_total[k];
      });
    }
    each_cell([&](Index cell, Index k, Index /*atom*/) {
      d_mass[cell] -= softmax_.mass[cell] * d_log_total[k];
    });
    if constexpr (!kPlain<Number>) {
      initial_.jvp(by_class_);
      by_atom(by_class_, by_position_);
    }
    chain_.jvp(d_rates_, by_position_, d_occupancy_);

    fill(d_degree, positions_);
    each_cell([&](Index cell, Index /*k*/, Index a) { d_degree[a] += d_rates_[cell]; });
    each_cell([&](Index cell, Index k, Index a) {
      const Number d_gain = d_occupancy_[classifier(k)] * per_degree_[a] * softmax_.per_total[k];
      by_cell_[cell] = d_gain - gain_[cell] * (d_log_total[k] + d_degree[a] * per_degree_[a]);
    });
    fill(by_class_, classes_);
    add_by_class(by_class_, by_cell_, softmax_.odds);
    add_by_class(by_class_, gain_, softmax_.tangents);
    const Number d_total = dot(d_occupancy_, chain_.time, positions_);
    rows_.jvp_distribution(probs_, by_class_, d_total);
    add_scaled(d_occupancy_, positions_, -d_total, chain_.occupancy);
    by_domain(d_occupancy_);
    rows_.write_tangent(kRelevance, entries(by_classifier_));
  }

  void vjp() {
    // `worth` is Σ p_k(i) ∂L/∂π_i over a cell, and `offset` is the part of ∂L/∂π that an atom's
    // classes share: from the relevances, and from normalising.
    Number *worth = by_cell_, *offset = by_position_, *reward = d_occupancy_;
    const Number *mass = softmax_.mass, *occupancy = chain_.occupancy;
    rows_.vjp_distribution(probs_, by_class_, classes_);
    fill(worth, cells_);
    for (Index k = 0; k < classifiers_; k++) {
      const Number per_total = softmax_.per_total[k];
      softmax_.each_run(k, [&](Index column, Index width, Index first, Index cell) CTMC_LAMBDA {
        worth[cell] += dot(softmax_.odds + column, by_class_ + first, width) * per_total;
      });
    }
    fill(offset, positions_);
    if (job_.tangent[kRelevance]) {
      rows_.read(job_.tangent[kRelevance], by_classifier_, classifiers_);
      each_cell([&](Index cell, Index k, Index a) {
        offset[a] += where(softmax_.covers[cell], by_classifier_[k]);
      });
    }
    Number mean = dot(occupancy, offset, positions_);
    each_cell([&](Index cell, Index k, Index a)
                  CTMC_LAMBDA { mean += occupancy[classifier(k)] * per_degree_[a] * worth[cell]; });
    for (Index a = 0; a < positions_; a++) offset[a] -= mean;
    fill(reward, positions_);
    each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      worth[cell] = (worth[cell] + mass[cell] * offset[a]) * per_degree_[a];
      reward[classifier(k)] += worth[cell];
    });
    chain_.vjp(reward, d_rates_);

    if (job_.tangent[kInitial] || job_.tangent[kLogInitial]) vjp_start(reward);
    if (job_.tangent[kWeights] || job_.tangent[kLogWeights]) vjp_weights(worth, reward);
    if (!job_.tangent[kValues] && !job_.tangent[kLogs] && !job_.tangent[kTemperature] &&
        !job_.tangent[kBias]) {
      return;
    }
    Number *shift = d_rates_ + cells_, *mean_cotangent = by_classifier_;
    fill(mean_cotangent, classifiers_);
    each_cell([&](Index cell, Index k, Index /*atom*/) CTMC_LAMBDA {
      mean_cotangent[k] += occupancy[classifier(k)] * worth[cell] + mass[cell] * shift[cell];
    });
    each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      shift[cell] =
          (shift[cell] - mean_cotangent[k]) * softmax_.per_total[k] + gain_[cell] * offset[a];
    });
    softmax_.vjp(gain_, shift, by_class_);
  }

  void vjp_start(const Number* d_start) {
    for (Index i = 0; i < classes_; i++) {
      probs_[i] = where(!chain_.unused[atom_of(i)], d_start[atom_of(i)]);
    }
    initial_.vjp(probs_);
  }

  void vjp_weights(const Number* worth, Number* d_degree) {
    fill(d_degree, positions_);
    each_cell([&](Index cell, Index k, Index a) {
      d_degree[a] -= chain_.occupancy[classifier(k)] * worth[cell] * per_degree_[a];
    });
    fill(by_classifier_, classifiers_);
    each_cell([&](Index cell, Index k, Index a) {
      const Mask<Real> counted = softmax_.covers[cell] & softmax_.usable[k];
      by_classifier_[k] += where(counted, (d_rates_[cell] + d_degree[a]) * per_weight_);
    });
    weights_.vjp(by_classifier_);
  }

  const Job& job_;
  const EnsemblePlan& plan_;
  const Index classes_, classifiers_, cells_, positions_;
  const bool weighted_;
  Rows<Number> rows_;
  Chain<Number> chain_;
  Softmax<Number> softmax_;
  Scaled<Number> weights_, initial_;
  Number per_weight_{};       // 1 / Σw
  Number* const per_degree_;  // 1 / d by position, with weights that sum to 1
  Number* const gain_;        // by cell: what its odds are multiplied by on their way to π
  Number* const probs_;
  // Working space.
  Number *const by_class_, *const by_classifier_, *const by_cell_;
  Number *const d_rates_, *const by_position_, *const d_occupancy_;
};

}  // namespace ctmc
