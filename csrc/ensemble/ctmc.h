// The `ctmc` rule for one block of rows: the chain of layout.py, and then
//
//     π_i = Σ_k F_k p_k(i) / d_i,
//
// where F_k is classifier k's occupancy, and d_i is the weight that covers class i.
//
// Its state and its forcing are those of the full chain, on the classes and the classifiers. Each
// column is an edge from its classifier, at the rate of its odds, and an edge back at the rate w_k.
#pragma once

#include "dense/chain.h"
#include "ensemble/members.h"

namespace ctmc {

template <class Number>
class Ctmc {
  using Real = RealIn<Number>;

 public:
  Ctmc(const Job& job, Scratch& scratch)
      : job_(job),
        chain_(job, scratch),
        members_(job, scratch, chain_.rates, chain_.unused),
        rows_(members_.rows),
        softmax_(members_.softmax),
        classes_(job.ensemble.classes()),
        classifiers_(job.ensemble.classifiers()),
        cells_(job.ensemble.cells()),
        positions_(job.ensemble.positions),
        by_weights_(job.tangent[kWeights] || job.tangent[kLogWeights] ||
                    job.tangent[kWeightForcing]),
        d_state_(scratch.array<Number>(1 + classes_ + classifiers_)),
        d_probs_(d_state_ + 1),
        d_classifiers_(d_probs_ + classes_),
        d_rates_(scratch.array<Number>(2 * cells_)),
        d_occupancy_(scratch.array<Number>(positions_)),
        by_class_(scratch.array<Number>(classes_)),
        by_classifier_(scratch.array<Number>(classifiers_)),
        by_cell_(scratch.array<Number>(cells_)),
        by_position_(scratch.array<Number>(positions_)),
        by_column_(
            scratch.array<Number>(job.tangent[kWeightForcing] ? job.ensemble.columns() : 0)) {
    for (Index k = 0; k < classifiers_; k++) chain_.time[classifier(k)] = Number{};
  }

  // Returns which rows are done.
  Mask<Real> operator()(Block block) {
    const Real unit = members_.read(block);
    check_classifiers();
    if (!kPlain<Number> || members_.has_start()) members_.read_start(chain_.start);
    if (rows_.hopeless()) return rows_.done();

    chain_.solve();
    if constexpr (kPlain<Number>) rows_.good &= chain_.is_sound(unit);
    if (rows_.hopeless()) return rows_.done();
    find_gains(chain_.occupancy);
    if (job_.mode != Mode::kVjp || job_.tangent[kLogProbs] || job_.has(kState) || by_weights_) {
      find_probs(unit);
      if (rows_.hopeless()) return rows_.done();
    }
    if (job_.mode == Mode::kValue) {
      write();
    } else {
      chain_.prepare_tangents(job_.by_values() || job_.by_weights());
      if (job_.forced()) find_gains(chain_.mass);
      job_.mode == Mode::kJvp ? jvp() : vjp();
    }
    return rows_.done();
  }

 private:
  Index classifier(Index k) const { return job_.ensemble.classifier[k]; }
  Index atom_of(Index i) const { return job_.ensemble.class_atom[i]; }
  Mask<Real> counted(Index cell, Index k) const {
    return softmax_.covers[cell] & softmax_.usable[k];
  }

  void check_classifiers() {
    std::copy_n(chain_.unused, positions_, chain_.stuck);
    for (Index k = 0; k < classifiers_; k++) {
      chain_.stuck[classifier(k)] = !softmax_.usable[k];
      // The tangent by a light weight is a sum of terms as large as its reciprocal.
      if (kSingle<Real> && job_.by_weights()) {
        const Real share = rounded(members_.weights.values()[k] * members_.per_weight);
        rows_.good &= chain_.unused[classifier(k)] |
                      (16 * share > constant<Real>(1.0 / static_cast<double>(classifiers_)));
      }
    }
  }

  void find_gains(const Number* mass) {
    members_.each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      members_.gain[cell] = mass[classifier(k)] * members_.per_degree[a] * softmax_.per_total[k];
    });
  }

  void find_probs(Real unit) {
    members_.mix(unit);
    members_.state[0] = chain_.occupancy[0];
    add_restarts(members_.probs, members_.initial.values());
    for (Index k = 0; k < classifiers_; k++) {
      members_.probs[classes_ + k] = chain_.occupancy[classifier(k)];
    }
  }

  // What restarts add is of the order of ε, and so is all that a transient class has.
  void add_restarts(Number* probs, const Number* start) const {
    for (Index i = 0; !kPlain<Number> && i < classes_; i++) {
      probs[i] += chain_.occupancy[0] * start[i] * members_.per_degree[atom_of(i)];
    }
  }

  void write() {
    rows_.write_probs(members_.probs);
    rows_.write_state(members_.state);
    rows_.write_status(Status::kNotUnique, chain_.several() | rows_.masks_matter(chain_.slowest()));
    if (job_.value[kRelevance]) members_.write_relevance(chain_.occupancy);
    members_.write_prediction();
  }

  void jvp() {
    Number *d_mass = d_rates_ + cells_, *d_log_total = by_classifier_;
    const Number* per_degree = members_.per_degree;
    fill(d_probs_, classes_);
    fill(d_rates_, 2 * cells_);
    if (by_weights_) job_.forced() ? jvp_weight_forcing() : jvp_weights();
    softmax_.jvp();
    fill(d_log_total, classifiers_);
    members_.each_run(
        [&](Index column, Index width, Index /*first*/, Index cell, Index k) CTMC_LAMBDA {
          const Number d_odds = sum<Number>(0, width, entries(softmax_.tangents + column));
          d_mass[cell] += d_odds * softmax_.per_total[k];
          d_log_total[k] += d_odds * softmax_.per_total[k];
        });
    members_.each_cell([&](Index cell, Index k, Index /*atom*/)
                           CTMC_LAMBDA { d_mass[cell] -= softmax_.mass[cell] * d_log_total[k]; });
    if constexpr (!kPlain<Number>) {
      members_.initial.jvp(by_class_);
      members_.by_atom(by_class_, by_position_);
      add_restarts(d_probs_, by_class_);
    }
    chain_.jvp(d_rates_, by_position_, d_occupancy_);

    for (Index k = 0; k < classifiers_; k++) {
      d_classifiers_[k] = d_occupancy_[classifier(k)] - chain_.mass[classifier(k)] * d_log_total[k];
    }
    members_.each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      by_cell_[cell] = d_classifiers_[k] * per_degree[a] * softmax_.per_total[k];
    });
    members_.each_run([&](Index column, Index width, Index first, Index cell,
                          Index /*k*/) CTMC_LAMBDA {
      const auto d_gain = packed(by_cell_[cell]), gain = packed(members_.gain[cell]);
      const Number *odds = softmax_.odds + column, *d_odds = softmax_.tangents + column;
      Number* own = d_probs_ + first;
      assign(own, 0, width,
             [=](auto at) CTMC_LAMBDA { return at(own) + d_gain * at(odds) + gain * at(d_odds); });
    });
    const Number d_total = dot(d_occupancy_, chain_.time, positions_);
    d_state_[0] = Number{};
    rows_.jvp_distribution(members_.probs, d_probs_, d_total);
    rows_.jvp_state(members_.state, d_state_, d_total);
    if (!job_.tangent[kRelevance]) return;
    add_scaled(d_occupancy_, positions_, -d_total, chain_.occupancy);
    members_.by_domain(d_occupancy_, by_classifier_);
    rows_.write_tangent(kRelevance, entries(by_classifier_));
  }

  // Both find the tangents of the rates out of the atoms, and what those drain from each class.
  void jvp_weights() {
    Number* d_degree = by_position_;
    members_.weights.jvp(by_classifier_);
    fill(d_degree, positions_);
    members_.each_cell([&](Index cell, Index k, Index a) {
      d_rates_[cell] = where(counted(cell, k), by_classifier_[k] * members_.per_weight);
      d_degree[a] += d_rates_[cell];
    });
    for (Index i = 0; i < classes_; i++) {
      d_probs_[i] = -members_.probs[i] * d_degree[atom_of(i)] * members_.per_degree[atom_of(i)];
    }
  }

  void jvp_weight_forcing() {
    rows_.read(job_.tangent[kWeightForcing], by_column_, job_.ensemble.columns());
    each_edge_to_classifier([&](Index column, Index i, Index cell, Number unit, Number per_mass) {
      const Number flow = where(!is_zero(unit), by_column_[column] * unit);
      d_rates_[cell] += flow * per_mass;
      d_probs_[i] -= flow * members_.per_degree[atom_of(i)];
    });
  }

  // Calls `body(column, class, cell, the flow of a unit of forcing, 1 / its atom's mass)`.
  template <class Body>
  void each_edge_to_classifier(Body body) {
    Number* units = by_classifier_;
    assign(units, 0, classifiers_, [&](auto at) {
      return members_.weights.by_coefficient(at, packed(members_.per_weight));
    });
    members_.each_run([&](Index column, Index width, Index first, Index cell, Index k) {
      const Number unit = where(counted(cell, k), units[k]);
      const Number per_mass = reciprocal(chain_.mass[atom_of(first)]);
      for (Index j = 0; j < width; j++) {
        body(column + j, first + j, cell, unit_of(members_.probs[first + j]) * unit, per_mass);
      }
    });
  }

  void vjp() {
    // `worth` is Σ p_k(i) ∂L/∂π_i over a cell, and `offset` is the part of ∂L/∂π that an atom's
    // classes share: from the relevances, and from normalising.
    Number *worth = by_cell_, *offset = by_position_, *reward = d_occupancy_;
    const Number *mass = softmax_.mass, *occupancy = chain_.occupancy;
    const Number* per_degree = members_.per_degree;
    d_state_[0] = Number{};
    fill(d_classifiers_, classifiers_);
    rows_.vjp_distribution(members_.probs, d_probs_, classes_);
    rows_.vjp_state(members_.state, d_state_, 1 + classes_ + classifiers_);
    fill(worth, cells_);
    members_.each_run([&](Index column, Index width, Index first, Index cell, Index k) CTMC_LAMBDA {
      worth[cell] += dot(softmax_.odds + column, d_probs_ + first, width) * softmax_.per_total[k];
    });
    fill(offset, positions_);
    if (job_.tangent[kRelevance]) {
      rows_.read(job_.tangent[kRelevance], by_classifier_, classifiers_);
      members_.each_cell([&](Index cell, Index k, Index a) {
        offset[a] += where(softmax_.covers[cell], by_classifier_[k]);
      });
    }
    Number mean = dot(occupancy, offset, positions_), *direct = by_classifier_;
    for (Index k = 0; k < classifiers_; k++) {
      direct[k] = members_.sum_cells(
          k, [=](Index cell, Index a) CTMC_LAMBDA { return worth[cell] * per_degree[a]; });
      if (!job_.has(kState)) mean += occupancy[classifier(k)] * direct[k];
    }
    if (job_.has(kState)) mean += dot(members_.state, d_state_, 1 + classes_ + classifiers_);
    for (Index a = 0; a < positions_; a++) offset[a] -= mean;
    fill(reward, positions_);
    for (Index k = 0; k < classifiers_; k++) {
      d_classifiers_[k] += direct[k] + members_.sum_cells(k, [=](Index cell, Index a) CTMC_LAMBDA {
        return mass[cell] * offset[a] * per_degree[a];
      });
      reward[classifier(k)] = d_classifiers_[k];
    }
    chain_.vjp(reward, d_rates_);

    // ∂L/∂π_i in full, over d_i: the worth of a flow into the class.
    const auto of_inflow = [&](Index i) {
      return (d_probs_[i] + offset[atom_of(i)]) * per_degree[atom_of(i)];
    };
    if (job_.tangent[kInitial] || job_.tangent[kLogInitial] || job_.tangent[kStartForcing]) {
      for (Index i = 0; i < classes_; i++) {
        const Index a = atom_of(i);
        by_class_[i] = where(!chain_.unused[a], reward[a] + occupancy[0] * of_inflow(i));
      }
      members_.initial.vjp(by_class_);
    }
    if (by_weights_) job_.forced() ? vjp_weight_forcing(of_inflow) : vjp_weights(of_inflow);
    if (!softmax_.moves()) return;

    Number *shift = d_rates_ + cells_, *mean_cotangent = by_classifier_;
    for (Index k = 0; k < classifiers_; k++) {
      mean_cotangent[k] = chain_.mass[classifier(k)] * d_classifiers_[k] +
                          members_.sum_cells(k, [=](Index cell, Index /*atom*/) CTMC_LAMBDA {
                            return mass[cell] * shift[cell];
                          });
    }
    members_.each_cell([&](Index cell, Index k, Index a) CTMC_LAMBDA {
      shift[cell] = (shift[cell] - mean_cotangent[k]) * softmax_.per_total[k] +
                    members_.gain[cell] * offset[a];
    });
    softmax_.vjp(members_.gain, shift, d_probs_);
  }

  template <class OfInflow>
  void vjp_weights(OfInflow of_inflow) {
    Number* d_degree = d_occupancy_;
    fill(d_degree, positions_);
    for (Index i = 0; i < classes_; i++) d_degree[atom_of(i)] -= members_.probs[i] * of_inflow(i);
    fill(by_classifier_, classifiers_);
    members_.each_cell([&](Index cell, Index k, Index a) {
      const Number by_rate = d_rates_[cell] + d_degree[a];
      by_classifier_[k] += where(counted(cell, k), by_rate * members_.per_weight);
    });
    members_.weights.vjp(by_classifier_);
  }

  template <class OfInflow>
  void vjp_weight_forcing(OfInflow of_inflow) {
    each_edge_to_classifier([&](Index column, Index i, Index cell, Number unit, Number per_mass) {
      by_column_[column] = unit * (d_rates_[cell] * per_mass - of_inflow(i));
    });
    rows_.write_tangent(kWeightForcing, entries(by_column_));
  }

  const Job& job_;
  Chain<Number> chain_;
  Members<Number> members_;
  Rows<Number>& rows_;
  Softmax<Number>& softmax_;
  const Index classes_, classifiers_, cells_, positions_;
  const bool by_weights_;
  Number *const d_state_, *const d_probs_, *const d_classifiers_;  // the last two within the first
  Number *const d_rates_, *const d_occupancy_;
  Number *const by_class_, *const by_classifier_, *const by_cell_, *const by_position_;
  Number* const by_column_;
};

}  // namespace ctmc
