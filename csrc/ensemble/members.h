// What every rule needs of an ensemble's members: their outputs and weights, which rows are legal,
// sums between columns, classes, atoms and classifiers, and the fields of the result.
#pragma once

#include "batch/scaled.h"
#include "ensemble/softmax.h"

namespace ctmc {

template <class Number>
class Members {
  using Real = RealIn<Number>;

  const Job& job_;
  const EnsemblePlan& plan_;
  const Index classes_, classifiers_, cells_, positions_;
  const bool weighted_;

 public:
  // `by_cell` gets each cell's weight, and then each cell's mass. `unused` is by position.
  Members(const Job& job, Scratch& scratch, Number* by_cell, Mask<Real>* unused)
      : job_(job),
        plan_(job.ensemble),
        classes_(plan_.classes()),
        classifiers_(plan_.classifiers()),
        cells_(plan_.cells()),
        positions_(plan_.positions),
        weighted_(job.value[kWeights] || job.value[kLogWeights]),
        rows(job, scratch, std::max(plan_.columns(), 1 + classes_ + classifiers_)),
        softmax(rows, scratch, by_cell + cells_),
        weights(rows, scratch, kWeights, kLogWeights, kWeightForcing,
                scratch.array<Number>(classifiers_), classifiers_),
        initial(rows, scratch, kInitial, kLogInitial, kStartForcing,
                scratch.array<Number>(classes_), classes_),
        cell_weight(by_cell),
        unused(unused),
        per_degree(scratch.array<Number>(positions_)),
        gain(scratch.array<Number>(cells_)),
        state(scratch.array<Number>(1 + classes_ + classifiers_)),
        probs(state + 1),
        by_class_(scratch.array<Number>(classes_)),
        by_classifier_(scratch.array<Number>(classifiers_)),
        by_cell_(scratch.array<Number>(cells_)) {
    if (!weighted_) read_weights();  // With no mask either, they serve every row.
  }

  // Calls `body(cell, classifier, its atom's position)`.
  template <class Body>
  CTMC_INLINE void each_cell(Body body) const {
    const Table first = plan_.first_cell, atom = plan_.cell_atom;
    for (Index k = 0, count = classifiers_; k < count; k++) {
      for (Index cell = first[k], end = first[k + 1]; cell < end; cell++) body(cell, k, atom[cell]);
    }
  }

  // The sum of `term(cell, its atom's position)` over a classifier's cells.
  template <class Term>
  CTMC_INLINE Number sum_cells(Index k, Term term) const {
    Number total{};
    for (Index cell = plan_.first_cell[k], end = plan_.first_cell[k + 1]; cell < end; cell++) {
      total += term(cell, plan_.cell_atom[cell]);
    }
    return total;
  }

  // Returns how far normalising may have magnified an underflow. A row needs an active classifier,
  // and legal outputs from each that is.
  Real read(Block block) {
    rows.begin(block);
    Real unit = softmax.read();
    if (weighted_ || job_.value[kCovered]) unit *= read_weights();
    Mask<Real> active = everywhere<Real>(false);
    for (Index k = 0; k < classifiers_; k++) {
      const Mask<Real> off = unused[plan_.classifier[k]];
      rows.good &= off | softmax.usable[k];
      active |= !off;
    }
    rows.good &= active;
    return unit;
  }

  bool has_start() const { return job_.value[kInitial] || job_.value[kLogInitial]; }

  void read_start(Number* start) {
    initial.load();
    initial.finish();
    by_atom(initial.values(), start);
    rows.good &= !is_zero(sum<Number>(0, positions_, entries(start)));
  }

  // Sums over the classes of each atom that is covered.
  void by_atom(const Number* by_class, Number* totals) const {
    fill(totals, positions_);
    for (Index i = 0; i < classes_; i++) {
      totals[plan_.class_atom[i]] += where(!unused[plan_.class_atom[i]], by_class[i]);
    }
  }

  // Sums over the atoms of each classifier.
  void by_domain(const Number* by_position, Number* totals) const {
    for (Index k = 0; k < classifiers_; k++) {
      totals[k] = sum_cells(k, [&](Index cell, Index a) CTMC_LAMBDA {
        return where(softmax.covers[cell], by_position[a]);
      });
    }
  }

  // Calls `body(first column, width, first class, cell, classifier)` for every run.
  template <class Body>
  CTMC_INLINE void each_run(Body body) const {
    for (Index k = 0; k < classifiers_; k++) {
      softmax.each_run(k, [&](Index column, Index width, Index first, Index cell)
                              CTMC_LAMBDA { body(column, width, first, cell, k); });
    }
  }

  // totals[class] += factors[cell] · terms[column]
  void add_by_class(Number* totals, const Number* factors, const Number* terms) const {
    each_run([&](Index column, Index width, Index first, Index cell, Index /*k*/)
                 CTMC_LAMBDA { add_scaled(totals + first, width, factors[cell], terms + column); });
  }

  // probs[class] = Σ gain[cell] · odds[column]
  void mix(Real unit) {
    fill(probs, classes_);
    add_by_class(probs, gain, softmax.odds);
    if constexpr (kPlain<Number>) {
      const Real least = unit * kHeadroom<Real>;
      if (plan_.hard || !any(rows.good & (smallest<Real>(0, classes_, entries(probs)) < least))) {
        return;
      }
      // A class may be as low as 0 if no active classifier gives it anything.
      Real* possible = by_class_;
      each_cell([&](Index cell, Index k, Index /*atom*/) {
        by_cell_[cell] = where(!unused[plan_.classifier[k]], one<Number>());
      });
      fill(possible, classes_);
      add_by_class(possible, by_cell_, softmax.odds);
      rows.good &= !anywhere<Real>(0, classes_, [&](auto at) CTMC_LAMBDA {
        return (at(probs) < packed(least)) & !is_zero(at(possible));
      });
    }
  }

  // From each atom's probability.
  void write_relevance(const Number* by_position) {
    by_domain(by_position, by_classifier_);
    rows.write(kRelevance, [&](auto at) { return rounded(at(by_classifier_)); });
  }

  // The first class that is top to within rounding.
  void write_prediction() {
    if (!job_.value[kPrediction]) return;
    const auto shown = [&](auto at) CTMC_LAMBDA { return rounded(at(probs)); };
    const double slack = 4 * (job_.precise ? Limits<double>::epsilon() : Limits<float>::epsilon());
    const auto least = packed(largest<Real>(0, classes_, shown) * constant<Real>(1 - slack));
    const Real top = smallest<Real>(0, classes_, [&](auto at) CTMC_LAMBDA {
      return select(shown(at) >= least, at.template indices<Real>(), infinity<Pack<Real>>());
    });
    rows.write_one(kPrediction, smaller(constant<Real>(static_cast<double>(classes_)), top), -1);
  }

  Rows<Number> rows;
  Softmax<Number> softmax;
  Scaled<Number> weights, initial;
  Number per_weight{};        // 1 / Σw
  Number* const cell_weight;  // w_k / Σw, or 0 where the cell is not covered
  Mask<Real>* const unused;   // a classifier that is off, or an atom that no other covers
  Number* const per_degree;   // 1 / d by position, with weights that sum to 1
  Number* const gain;         // by cell: what its odds are multiplied by on their way to π
  Number* const state;        // the sink's occupancy, each class's, and each classifier's
  Number* const probs;        // within that

 private:
  // Returns how far normalising the weights may have magnified an underflow.
  Real read_weights() {
    weights.load();
    const Real unit = weights.finish();
    const Number* given = weights.values();
    per_weight = reciprocal(sum<Number>(0, classifiers_, entries(given)));
    fill(per_degree, positions_);
    std::fill_n(unused, positions_, everywhere<Real>(true));
    each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      cell_weight[cell] = where(softmax.covers[cell], given[k] * per_weight);
      per_degree[a] += cell_weight[cell];
      const Mask<Real> off = (!softmax.covers[cell]) | is_zero(given[k]);
      unused[a] &= off;
      unused[plan_.classifier[k]] &= off;
    });
    assign(per_degree, 0, positions_, [&](auto at) { return reciprocal(at(per_degree)); });
    return weighted_ ? larger(rounded(per_weight) * unit, constant<Real>(1)) : constant<Real>(1);
  }

  Number *const by_class_, *const by_classifier_, *const by_cell_;
};

}  // namespace ctmc
