// `transient` for one block of rows: the distributions from some starts, after one time.
//
// It is the series and squaring of xla/transient.py, which has the error bound, over jets. `kValue`
// gives the top part of the outputs, and `kVjp` that of the gradient. See jets.py.
#pragma once

#include <cmath>
#include <vector>

#include "dense/conventions.h"
#include "dense/edges.h"
#include "dense/jet_input.h"

namespace ctmc {

template <class Number>
class DenseTransient {
  using Real = RealIn<Number>;
  using Jets = Jet<Number>;

 public:
  DenseTransient(const Job& job, Scratch& scratch)
      : job_(job),
        plan_(job.chain),
        scratch_(scratch),
        n_(plan_.states()),
        starts_(job.answers),
        parts_(Index{1} << job.directions()),
        reverse_(job.mode == Mode::kVjp),
        rows_(job, scratch, std::max({plan_.edges(), starts_ * n_, Index{1}})),
        given_(rows_, scratch, kValues, kLogs, kForcing, scratch.array<Number>(plan_.edges()),
               plan_.edges()),
        conventions_(job, scratch, given_),
        rates_(rows_, scratch, kValues, kLogs, job.directions(), plan_.edges()),
        time_(rows_, scratch, kTimes, kNames, job.directions(), 1),
        initial_(rows_, scratch, kInitial, kLogInitial, job.directions(), starts_ * n_),
        by_edge_(jet(1, plan_.edges())),
        jumps_(jet(n_, n_)),
        sums_(jet(n_, 1)),
        masses_(jet(starts_, 1)),
        d_time_(jet(1, 1)),
        by_start_{jet(starts_, n_), jet(starts_, n_), jet(starts_, n_)} {
    for (Jets& x : work_) x = Jets::of(scratch, reverse_ ? 2 * parts_ : parts_, n_, n_);
    while (walked_ < kMostWalked && (4 * starts_ << walked_) <= n_ && starts_ > 0) walked_++;
    path_.push_back({initial_.values.data, parts_, starts_, n_});
    for (Index i = 0; i < Index{1} << walked_; i++) path_.push_back(jet(starts_, n_));
    const double eps = job.precise ? Limits<double>::epsilon() : Limits<float>::epsilon();
    const double per_step = std::pow(8 * eps * kFactorial / static_cast<double>(n_), 1.0 / kDegree);
    least_halvings_ = -std::log2(std::min(per_step, 1.0));
  }

  // Returns which rows are done.
  Mask<Real> operator()(Block block) {
    rows_.begin(block);
    const Real growth = read_inputs();
    count_halvings();
    if (rows_.hopeless()) return rows_.done();
    short_step();
    for (Index i = 0; i < most_; i++) square(i);
    for (std::size_t i = 1; i < path_.size(); i++) multiply(path_[i], path_[i - 1], power(most_));
    normalise(path_.back(), masses_);
    if constexpr (kPlain<Number>) rows_.good &= is_sound(growth);
    if (rows_.hopeless()) return rows_.done();
    reverse_ ? vjp() : write();
    return rows_.done();
  }

 private:
  static constexpr double kDegree = 8, kFactorial = 362880, kMostSquarings = 100;
  // So many of the last doublings may be cheaper as single steps of the start distributions.
  static constexpr Index kMostWalked = 5;

  Jets jet(Index rows, Index columns) { return Jets::of(scratch_, parts_, rows, columns); }
  Jets work(Index i) const { return {work_[i].data, parts_, n_, n_}; }
  static Number number(double x) { return as<Number>(constant<Real>(x)); }

  static void multiply(Jets c, Jets a, Jets b) {
    c.clear();
    add_product(c, a, b);
  }

  // The matrix after so many squarings. Only the reverse sweep keeps them all.
  Jets power(Index squarings) {
    const auto place = static_cast<std::size_t>(reverse_ ? squarings : squarings % 2);
    if (place == powers_.size()) powers_.push_back(jet(n_, n_));
    return powers_[place];
  }

  // Calls `body(edge, source, target)`, with states.
  template <class Body>
  void each_rate(Body body) const {
    each_edge(plan_, [&](Index edge, Index source, Index target, Index /*slot*/)
                         CTMC_LAMBDA { body(edge, source - 1, target - 1); });
  }

  // Finds the rates times the time. Returns how far an underflow in an input may have grown.
  Real read_inputs() {
    given_.load();
    rows_.good &= conventions_.hold();
    rates_.load();
    each_loop(plan_, [&](Index edge) { rates_.ignore(edge); });
    time_.load();
    initial_.load();
    const Real growth = rates_.finish() * time_.finish();
    const Real of_start = initial_.finish();
    const Jets products = plan_.dense ? jumps_ : by_edge_;
    products.clear();
    assign(products[0], 0, plan_.edges(), [&, time = packed(time_.values[0][0])](auto at) {
      return lasting_product(at(rates_.values[0]), time);
    });
    for (Index s = 1; s < parts_; s++) {
      each_subset(s, [&](Index t) {
        add_scaled(products[s], plan_.edges(), time_.values[t][0], rates_.values[s ^ t]);
      });
    }
    if (!plan_.dense) jumps_.clear();
    for (Index s = 0; s < parts_ && !plan_.dense; s++) {
      each_rate([&](Index edge, Index i, Index j) { jumps_.row(s, i)[j] += by_edge_[s][edge]; });
    }
    return growth + of_start;
  }

  void count_halvings() {
    Real top{};
    for (Index i = 0; i < n_; i++) {
      const auto outflow = sum<Number>(0, n_, entries(jumps_.row(0, i)));
      top = larger(top, logarithm(outflow + number(static_cast<double>(n_)), false));
    }
    halvings_ = top * constant<Real>(1 / kLn2) + constant<Real>(least_halvings_ + 0.5);
    halvings_ = (halvings_ + kRounder<Real>)-kRounder<Real>;
    early_ = halvings_ > constant<Real>(kMostSquarings);
    if constexpr (kPlain<Number>) {
      rows_.good &= !early_;
      step_ = power_of_two(-halvings_);
    } else {
      step_ = {constant<Real>(1), -halvings_};
    }
    squarings_ = smaller(halvings_, constant<Real>(kMostSquarings));
    squarings_ = where(rows_.good, squarings_ - constant<Real>(static_cast<double>(walked_)));
    most_ = 0;
    while (any(!is_done(most_))) most_++;
  }

  Mask<Real> is_done(Index squarings) const {
    return squarings_ <= constant<Real>(static_cast<double>(squarings));
  }

  // Writes the generator times the short step, shifted so that no entry is negative.
  void shifted(Jets x) {
    x.clear();
    x.add(step_, jumps_);
    Real shift{};
    for (Index s = 0; s < parts_; s++) {
      for (Index i = 0; i < n_; i++) {
        const auto outflow = sum<Number>(0, n_, entries(x.row(s, i)));
        x.row(s, i)[i] = -outflow;
        if (s == 0) shift = larger(shift, rounded(outflow));
      }
    }
    x.add_identity(as<Number>(shift));
  }

  // Taylor's polynomial in three products (Bader, Blanes and Casas, 2019). It overwrites `x`.
  void series(Jets sum, Jets x) {
    constexpr double r = 13.30413469565007;  // √177
    const auto like = [&](Index i) { return Jets{work_[i].data, x.parts, n_, n_}; };
    const Jets second = like(1), fourth = like(2);
    multiply(second, x, x);
    sum.clear();
    sum.add(number((1 + r) / 132), x);
    sum.add(number((1 + r) / 528), second);
    multiply(fourth, second, sum);
    sum.clear();
    sum.add_identity(one<Number>());
    sum.add(one<Number>(), x);
    sum.add(number((857 - 58 * r) / 630), second);
    scale(x.data, x.parts * x.size(), number(11 * (r - 1) / 840));
    x.add_identity(number((29 * r - 271) / 210));
    x.add(number(11 * (r - 9) / 3360), second);
    x.add(number((89 - r) / 2240), fourth);
    fourth.add(number(2.0 / 3), second);
    add_product(sum, fourth, x);
  }

  void short_step() {
    shifted(work(0));
    series(power(0), work(0));
    normalise(power(0), sums_);
    per_series_ = reciprocal(sums_[0][0]);
  }

  void square(Index i) {
    const Jets matrix = power(i), next = power(i + 1);
    multiply(next, matrix, matrix);
    normalise(next, sums_);
    replace(next, is_done(i), matrix);
  }

  // Whether each probability is too large for an underflow to matter, or else is exactly 0: no mass
  // starts in it, and no state with mass has a rate to it.
  Mask<Real> is_sound(Real growth) {
    const Real* probs = path_.back()[0];
    Real *held = by_start_[0][0], *fed = by_start_[1][0];
    const Index count = starts_ * n_;
    const Real mass = smallest<Real>(0, starts_, entries(masses_[0]));
    const Real least = kHeadroom<Real> * static_cast<Element<Real>>(n_) * growth * (1 + 1 / mass);
    const auto is_small = [=, bound = packed(least * power_of_two(halvings_))](auto at)
                              CTMC_LAMBDA { return !(at(probs) >= bound); };
    if (!any(anywhere<Real>(0, count, is_small))) return everywhere<Real>(true);
    assign(held, 0, count,
           [=](auto at) { return where(!is_zero(at(probs)), constant<Pack<Real>>(1)); });
    assign(fed, 0, count, entries(path_[0][0]));
    add_product<Real>({fed, n_}, {held, n_}, jumps_.matrix(0), starts_, n_, n_);
    return !anywhere<Real>(0, count, [=](auto at) { return is_small(at) & !is_zero(at(fed)); });
  }

  void write() {
    const Jets probs = path_.back();
    rows_.write_status(Status::kNotConverged, early_);
    if (parts_ == 1) {
      rows_.write(kProbs, [=](auto at) CTMC_LAMBDA { return rounded(at(probs[0])); });
      rows_.write(kLogProbs,
                  [&](auto at) CTMC_LAMBDA { return logarithm(at(probs[0]), job_.precise); });
      return;
    }
    write_tangent(job_.value[kProbs], probs[parts_ - 1]);
    divide(probs.upper(), probs.lower(), early_);
    write_tangent(job_.value[kLogProbs], probs[parts_ - 1]);
  }

  // A row that stopped early has no derivative.
  void write_tangent(const Field& field, const Number* tangent) {
    const auto early = packed_mask<Real>(early_);
    const auto none = packed(Limits<Real>::quiet_NaN() - Real{});
    rows_.write_tangent(field, [&](auto at) CTMC_LAMBDA {
      const auto x = at(tangent);
      return kPlain<Number> ? x : select(early & !is_zero(x), as<Number>(none), x);
    });
  }

  void vjp() {
    const auto write = [&](const Field& field, const Number* x) { write_tangent(field, x); };
    Jets d = work(1), before = work(2);
    initial_.vjp(vjp_path(d), write);
    centre(d, power(most_));
    for (Index i = most_ - 1; i >= 0; i--) {
      const Jets matrix = transposed(power(i), work(0));
      multiply(before, d, matrix);
      add_product(before, matrix, d);
      centre(before, power(i));
      replace(before, is_done(i), d);
      std::swap(d, before);
    }
    vjp_short_step(d);
    vjp_jumps(write);
  }

  // Returns the cotangent of the start, and writes that of the last matrix.
  Jets vjp_path(Jets d_matrix) {
    auto [d, before, room] = by_start_;
    d.clear();
    rows_.read(job_.tangent[kLogProbs], d[0], d.size());
    divide(d, path_.back(), early_);
    rows_.read(job_.tangent[kProbs], room[0], d.size());
    add_scaled(d[0], d.size(), one<Number>(), room[0]);
    centre(d, path_.back());
    divide_rows(d, masses_);
    d_matrix.clear();
    const Jets matrix = transposed(power(most_), work(0));
    for (std::size_t i = path_.size() - 1; i > 0; i--) {
      add_product(d_matrix, transposed(path_[i - 1], room), d);
      multiply(before, d, matrix);
      std::swap(d, before);
    }
    return d;
  }

  // The transpose of a polynomial's derivative is its derivative at the transposed matrix. It
  // leaves the cotangent of the jumps in `by_edge_`.
  void vjp_short_step(Jets d) {
    const Jets x = work_[0], sum = work_[3];
    x.upper().clear();
    x.upper().add(per_series_, d);
    shifted(d);
    transposed(d, x.lower());
    series(sum, x);
    for (Index s = 0; s < parts_; s++) {
      each_rate([&](Index edge, Index i, Index j) {
        const Number* row = sum.upper().row(s, i);
        by_edge_[s][edge] = (row[j] - row[i]) * step_;
      });
    }
  }

  // From the cotangent of the jumps to those of the time and the rates.
  template <class Write>
  void vjp_jumps(Write write) {
    const Index edges = plan_.edges();
    for (Index s = parts_ - 1; s >= 0; s--) {
      Number by_time{};
      each_subset(s, [&](Index t) { by_time += dot(by_edge_[t], rates_.values[s ^ t], edges); });
      d_time_[s][0] = by_time;
      scale(by_edge_[s], edges, time_.values[0][0]);
      for (Index t = s; t != 0; t = (t - 1) & s) {
        add_scaled(by_edge_[s], edges, time_.values[t][0], by_edge_[s ^ t]);
      }
    }
    time_.vjp(d_time_, write);
    rates_.vjp(by_edge_, write);
  }

  const Job& job_;
  const ChainPlan& plan_;
  Scratch& scratch_;
  const Index n_, starts_, parts_;
  const bool reverse_;
  Rows<Number> rows_;
  Scaled<Number> given_;  // the rates, as the conventions read them
  Conventions<Number> conventions_;
  JetInput<Number> rates_, time_, initial_;
  const Jets by_edge_, jumps_, sums_, masses_, d_time_;
  const std::array<Jets, 3> by_start_;
  std::array<Jets, 4> work_{};  // with one more direction, in the reverse sweep
  std::vector<Jets> powers_, path_;
  Index walked_ = 0, most_ = 0;
  double least_halvings_ = 0;
  Real halvings_{}, squarings_{};
  Mask<Real> early_{};
  Number step_{}, per_series_{};
};

}  // namespace ctmc
