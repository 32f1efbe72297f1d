// `transient` for one large chain and one start, at many times.
//
// Time is cut into stages, and one series gives the distribution at every time within a stage. The
// first is uniformisation. Each later one is many times as long as all before it, unless its checks
// fail. The derivatives are those of the same stages.
#pragma once

#include "dense/rates.h"
#include "sparse/fronts_series.h"

namespace ctmc {

// The inputs and outputs of a large chain cost little beside its series, so they are always wide.
using Exact = Wide<double>;

// The nearest double, which may be infinite.
inline double nearest(Exact x) {
  return x.exponent < kExponentBias<double> - 4 ? rounded(x) : x.mantissa * infinity<double>();
}

class Transient {
 public:
  Transient(const Job& job, Scratch& scratch)
      : job_(job),
        plan_(job.chain),
        states_(plan_.states()),
        size_(plan_.positions()),
        count_(job.answers),
        rows_(job, scratch, std::max({plan_.edges(), states_, count_ * states_})),
        values_(scratch.array<Exact>(plan_.edges())),
        d_values_(scratch.array<Exact>(job.mode == Mode::kValue ? 0 : plan_.edges())),
        rates_(rows_, scratch, values_),
        series_(plan_, scratch),
        mass_(scratch.array<Exact>(states_)),
        initial_(rows_, scratch, kInitial, kLogInitial, kStartForcing, mass_, states_),
        probs_(scratch.array<Exact>(count_ * states_)),
        tangents_(scratch.array<Exact>(job.mode == Mode::kValue ? 0 : (count_ + 1) * states_)),
        terms_{scratch.array<double>((kBlock + 1) * size_), size_},
        d_terms_{scratch.array<double>(job.mode == Mode::kValue ? 0 : (kBlock + 1) * size_), size_},
        times_(count_),
        d_times_(count_) {}

  void operator()(Block block) {
    rows_.begin(block);
    read_inputs();
    const bool converged = rows_.good && advance();
    const bool has_tangents = converged && series_.pace() * last_time() <= kMostJumpsForTangents;
    if (job_.mode == Mode::kJvp) jvp(has_tangents);
    if (job_.mode == Mode::kVjp) vjp(has_tangents);
    rows_.write_probs(probs_);
    rows_.write_status(Status::kNotConverged, !converged);
  }

 private:
  static constexpr Index kBlock = 32;  // terms that are summed at once
  static constexpr Index kMostTries = 1024;
  static constexpr double kFirstJumps = 64, kGrowth = 16, kTolerance = 1e-9;
  // A tangent's rounding error grows with the largest rate times the time.
  static constexpr double kMostJumpsForTangents = 1e11;

  double last_time() const {
    return std::accumulate(times_.begin(), times_.end(), 0.0, larger<double>);
  }

  struct Stage {
    double begin, length;
    bool stiff;
    Vector start;
    std::vector<Index> times;  // which fall in it
  };

  void read_inputs() {
    rates_.read(/*keeps_scale=*/true);
    initial_.load();
    initial_.finish();
    per_mass_ = reciprocal(sum<Exact>(0, states_, entries(mass_)));
    read(job_.value[kTimes], rows_.block, times_.data(), count_);
    const auto legal = [](double time) { return time >= 0 && time < infinity<double>(); };
    rows_.good &= !is_zero(per_mass_) && std::all_of(times_.begin(), times_.end(), legal);
  }

  // Chooses the stages and finds the probabilities. Says whether it reached the last time.
  bool advance() {
    const double last = last_time();
    series_.set_rates(plain(values_, plan_.edges()), last > 0 ? last : 1);
    const double uniform = Series::kMostJumps / series_.pace();
    double length = kFirstJumps / series_.pace(), now = 0, growth = kGrowth;
    for (const double time : times_) length = time <= uniform ? std::max(length, time) : length;
    Vector p = by_position(mass_, per_mass_);
    std::vector<Index> waiting(count_);
    std::iota(waiting.begin(), waiting.end(), 0);
    stages_.clear();
    const bool in_reach = uniform > 0 && (series_.can_be_stiff() || last < kMostTries * uniform);
    for (Index tries = 0; in_reach && tries < kMostTries && !waiting.empty(); tries++) {
      const bool stiff = series_.can_be_stiff() && std::min(length, last - now) > uniform;
      length = std::min(stiff || now == 0 ? length : uniform, last - now);
      const auto falls_later = [&](Index t) { return times_[t] - now > length; };
      const auto due = std::partition(waiting.begin(), waiting.end(), falls_later);
      Stage stage{now, length, stiff, std::move(p), {due, waiting.end()}};
      if (!try_stage(stage, p)) {
        p = std::move(stage.start);
        length /= 2;
        growth = 1.1;
        continue;
      }
      waiting.erase(due, waiting.end());
      if (job_.mode != Mode::kValue) stages_.push_back(std::move(stage));
      now += length;
      length *= growth;
      growth = std::min(growth * growth, kGrowth);
    }
    for (const Index t : waiting) by_state(p.data(), probs_ + t * states_);
    for (Index i = 0; i < count_ * states_; i++)
      probs_[i] = where(probs_[i].mantissa > 0, probs_[i]);
    return waiting.empty();
  }

  // Unless a check fails, finds the probabilities at the stage's times and at its end.
  bool try_stage(const Stage& stage, Vector& end) {
    Vector weights = begin(stage);
    const std::size_t checks_from = weights.size() / series_.terms();
    for (const Vector& check : series_.checks(stage.length)) append(weights, check);
    Vector sums(weights.size() / series_.terms() * size_);
    each_block(stage, [&](Index first, Index count) { add(sums, weights, first, count, terms_); });
    for (const double* check = sums.data() + checks_from * size_;
         check != sums.data() + sums.size(); check += size_) {
      if (!(sum<double>(0, size_, [&](auto at) { return magnitude(at(check)); }) < kTolerance)) {
        return false;
      }
    }
    end = hand_out(stage, sums, probs_);
    return true;
  }

  void jvp(bool has_tangents) {
    if (rows_.good) {
      rates_.jvp(d_values_);
      each_loop(plan_, [&](Index edge) { d_values_[edge] = {}; });
      const Vector d_rates = plain(d_values_, plan_.edges());
      read(job_.tangent[kTimes], rows_.block, d_times_.data(), count_);
      initial_.jvp(tangents_);
      add_scaled(tangents_, states_, -sum<Exact>(0, states_, entries(tangents_)) * per_mass_,
                 mass_);
      Vector d_p = by_position(tangents_, per_mass_);
      const bool moves = any_of(d_p) || any_of(d_rates) || any_of(d_times_);
      for (const Stage& stage : stages_) push_stage(stage, d_rates, d_p);
      if (!has_tangents) fill(tangents_, count_ * states_, as<Exact>(moves ? NAN : 0.0));
    }
    rows_.jvp_distribution(probs_, tangents_, Exact{});
  }

  void push_stage(const Stage& stage, const Vector& d_rates, Vector& d_p) {
    Vector weights = begin(stage);
    Vector by_time = weights_of(stage, true), sums((stage.times.size() + 1) * size_);
    for (std::size_t r = 0; r < stage.times.size(); r++) {
      scale(by_time.data() + r * series_.terms(), series_.terms(), d_times_[stage.times[r]]);
    }
    each_block(stage, [&](Index first, Index count) {
      for (Index k = 0; k < count; k++) {
        std::copy(d_p.begin(), d_p.end(), d_terms_[k]);
        series_.jvp(terms_[k], terms_[k + 1], d_rates.data(), d_p.data(), d_terms_[kBlock]);
        std::copy_n(d_terms_[kBlock], size_, d_p.begin());
      }
      add(sums, weights, first, count, d_terms_);
      add(sums, by_time, first, count, terms_);
    });
    d_p = hand_out(stage, sums, tangents_);
  }

  void vjp(bool has_tangents) {
    Vector d_rates(plan_.edges()), d_p(size_);
    std::fill(d_times_.begin(), d_times_.end(), 0);
    if (rows_.good) rows_.vjp_distribution(probs_, tangents_, count_ * states_);
    if (has_tangents) {
      std::for_each(stages_.rbegin(), stages_.rend(),
                    [&](const Stage& stage) { pull_stage(stage, d_p, d_rates); });
    } else if (rows_.good && any_of(plain(tangents_, count_ * states_))) {
      for (Vector* tangents : {&d_rates, &d_p, &d_times_}) tangents->assign(tangents->size(), NAN);
    }
    for (Index e = 0; e < plan_.edges(); e++) d_values_[e] = as<Exact>(d_rates[e]);
    rates_.vjp(d_values_);
    by_state(d_p.data(), tangents_);
    const Exact mean = dot(tangents_, mass_, states_) * per_mass_;
    for (Index i = 0; i < states_; i++) tangents_[i] = (tangents_[i] - mean) * per_mass_;
    initial_.vjp(tangents_);
    rows_.write_tangent(kTimes, [&](auto at) { return as<Exact>(at(d_times_.data())); });
  }

  // Keeps only the first term of each block on the way forward, and finds the rest again.
  void pull_stage(const Stage& stage, Vector& d_p, Vector& d_rates) {
    Vector weights = begin(stage), by_time = weights_of(stage, true);
    const Index terms = series_.terms(), times = static_cast<Index>(stage.times.size());
    Vector d_sums, velocities(times * size_), transposed(kBlock * (times + 1));
    for (const Index t : stage.times)
      append(d_sums, by_position(tangents_ + t * states_, one<Exact>()));
    append(d_sums, std::exchange(d_p, Vector(size_)));
    std::vector<Vector> firsts;
    each_block(stage, [&](Index first, Index count) {
      firsts.emplace_back(terms_[0], terms_[1]);
      add(velocities, by_time, first, count, terms_);
    });
    for (Index r = 0; r < times; r++) {
      d_times_[stage.times[r]] = dot(&d_sums[r * size_], &velocities[r * size_], size_);
    }
    for (; !firsts.empty(); firsts.pop_back()) {
      const Index first = static_cast<Index>(firsts.size() - 1) * kBlock;
      const Index count = find_terms(firsts.back().data(), first);
      for (Index i = 0; i < count * (times + 1); i++) {
        transposed[i] = weights[i % (times + 1) * terms + first + i / (times + 1)];
      }
      fill(d_terms_.data, count * size_);
      add_product<double>(d_terms_, {transposed.data(), times + 1}, {d_sums.data(), size_}, count,
                          times + 1, size_);
      for (Index k = count - 1; k >= 0; k--) {
        series_.vjp(terms_[k], terms_[k + 1], d_p.data(), d_terms_[kBlock], d_rates.data());
        assign(d_p.data(), 0, size_,
               [&](auto at) { return at(d_terms_[kBlock]) + at(d_terms_[k]); });
      }
    }
  }

  // Prepares a stage's series. Returns a row of weights for each of its times, and for its end.
  Vector begin(const Stage& stage) {
    series_.begin_stage(stage.length, stage.stiff);
    Vector weights = weights_of(stage, false);
    append(weights, series_.weights(stage.length));
    return weights;
  }

  Vector weights_of(const Stage& stage, bool tangent) const {
    Vector weights;
    for (const Index t : stage.times)
      append(weights, series_.weights(times_[t] - stage.begin, tangent));
    return weights;
  }

  // Calls `body(first, count)` with each block of a stage's terms in `terms_`.
  template <class Body>
  void each_block(const Stage& stage, Body body) {
    for (Index first = 0; first < series_.terms(); first += kBlock) {
      body(first, find_terms(first == 0 ? stage.start.data() : terms_[kBlock], first));
    }
  }

  // Finds a block of terms from its first, and the term after them. Returns how many it has.
  Index find_terms(const double* start, Index first) {
    const Index count = std::min(kBlock, series_.terms() - first);
    std::copy_n(start, size_, terms_[0]);
    for (Index k = 0; k < count; k++) series_.step(terms_[k], terms_[k + 1]);
    return count;
  }

  // Adds a block of terms to a row of `sums` for each row of `weights`.
  void add(Vector& sums, Vector& weights, Index first, Index count, Matrix<double> terms) const {
    if (weights.empty()) return;
    const Matrix<double> block{weights.data() + first, series_.terms()};
    const Index rows = static_cast<Index>(weights.size()) / series_.terms();
    add_product<double>({sums.data(), size_}, block, terms, rows, count, size_);
  }

  // Copies the rows of a stage's times to their places, and returns that of its end.
  Vector hand_out(const Stage& stage, const Vector& sums, Exact* to) const {
    const double* row = sums.data();
    for (const Index t : stage.times) by_state(std::exchange(row, row + size_), to + t * states_);
    return {row, row + size_};
  }

  void by_state(const double* from, Exact* to) const {
    for (Index i = 0; i < states_; i++) to[i] = as<Exact>(from[plan_.position[i]]);
  }

  Vector by_position(const Exact* from, Exact factor) const {
    Vector to(size_);
    for (Index i = 0; i < states_; i++) to[plan_.position[i]] = nearest(from[i] * factor);
    return to;
  }

  static Vector plain(const Exact* from, Index size) {
    Vector to(size);
    std::transform(from, from + size, to.begin(), nearest);
    return to;
  }

  static void append(Vector& to, const Vector& more) {
    to.insert(to.end(), more.begin(), more.end());
  }
  static bool any_of(const Vector& x) {
    return std::any_of(x.begin(), x.end(), [](double entry) { return entry != 0; });
  }

  const Job& job_;
  const ChainPlan& plan_;
  const Index states_, size_, count_;
  Rows<Exact> rows_;
  Exact *const values_, *const d_values_;  // by edge
  Rates<Exact> rates_;
  Series series_;
  Exact* const mass_;
  Scaled<Exact> initial_;
  Exact *const probs_, *const tangents_;  // for each time and each state
  const Matrix<double> terms_, d_terms_;
  Exact per_mass_;
  Vector times_, d_times_;
  std::vector<Stage> stages_;
};

}  // namespace ctmc
