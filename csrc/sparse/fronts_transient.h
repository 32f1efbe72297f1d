// `transient` for one large chain and one start, at many times.
//
// Time is cut into stages, and one series gives the distribution at every time within a stage. The
// first is uniformisation, and so are the rest while that is affordable. Otherwise each later one
// is stiff, and many times as long as all before it, unless its checks fail.
//
// The derivatives are those of the same stages. They can oscillate where the distribution is at
// rest, so their stages must also pass the checks for a *probe*: the tangent in a random direction.
#pragma once

#include <random>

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
        series_(plan_, scratch, job.mode == Mode::kVjp),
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
  static constexpr double kFirstJumps = 64, kGrowth = 16;
  // In jumps, which are the largest outflow times the time: how far uniformisation always goes,
  // the least that a stiff stage takes, and the most that any other does.
  static constexpr double kAffordable = 1e4, kLeastStiff = 1000, kMostUniform = 1 << 14;
  static constexpr double kUsualStiffStages = 8;
  // The error of all the stages together, and the share of what is left of it that one may spend.
  static constexpr double kTolerance = 1e-8, kShare = 1.0 / 16;
  // The most numbers that a gradient keeps of one stage.
  static constexpr double kMostKept = 1 << 26;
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
    const double jump = 1 / series_.pace(), cost = series_.stiff_cost();
    const double kept =
        job_.mode == Mode::kVjp ? kBlock * kMostKept / static_cast<double>(size_) : kMostUniform;
    const double longest = jump * std::clamp(kept, kLeastStiff, kMostUniform);
    const double shortest_stiff = jump * std::max(kLeastStiff, cost);
    const double affordable = series_.can_be_stiff()
                                  ? jump * std::max(kAffordable, kUsualStiffStages * cost)
                                  : infinity<double>();
    double uniform_until = kFirstJumps * jump, length = 0, now = 0, growth = kGrowth;
    for (const double time : times_) {
      if (time <= affordable) uniform_until = std::max(uniform_until, time);
    }
    Vector p = by_position(mass_, per_mass_);
    std::vector<Index> waiting(count_);
    std::iota(waiting.begin(), waiting.end(), 0);
    std::sort(waiting.begin(), waiting.end(),
              [&](Index a, Index b) { return times_[a] > times_[b]; });
    stages_.clear();
    budget_ = kTolerance;
    begin_probe(job_.mode != Mode::kValue && last > affordable &&
                last <= kMostJumpsForTangents * jump);
    const bool in_reach = jump > 0 && uniform_until < kMostTries * longest;
    for (Index tries = 0; in_reach && tries < kMostTries && !waiting.empty(); tries++) {
      const bool early = now < uniform_until;
      const bool stiff = !early && std::min(length, last - now) > shortest_stiff;
      if (!stiff) length = std::min(early ? uniform_until - now : shortest_stiff, longest);
      length = std::min(length, last - now);
      const auto falls_later = [&](Index t) { return times_[t] - now > length; };
      const auto due = std::partition_point(waiting.begin(), waiting.end(), falls_later);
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
      length = (early ? now : length) * growth;
      growth = std::min(growth * growth, kGrowth);
    }
    for (const Index t : waiting) by_state(p.data(), probs_ + t * states_);
    for (Index i = 0; i < count_ * states_; i++)
      probs_[i] = where(probs_[i].mantissa > 0, probs_[i]);
    return waiting.empty();
  }

  // It changes each rate by a share of itself, or by enough to matter in the time that there is.
  void begin_probe(bool needed) {
    probe_.assign(needed ? size_ : 0, 0);
    if (!needed) return;
    std::minstd_rand random(size_);
    std::uniform_real_distribution<double> share(-1, 1);
    probe_rates_ = plain(values_, plan_.edges());
    const double least = 1 / last_time();
    for (double& rate : probe_rates_) rate = (rate + least) * share(random);
    each_loop(plan_, [&](Index edge) { probe_rates_[edge] = 0; });
    if (!job_.tangent[kInitial] && !job_.tangent[kLogInitial]) return;
    for (Index k = 1; k < size_; k++) probe_[k] = share(random) / static_cast<double>(states_);
  }

  // Unless a check fails, finds the probabilities at the stage's times and at its end.
  bool try_stage(const Stage& stage, Vector& end) {
    Vector weights = begin(stage), probe = probe_;
    // The probe has only the last rows of the weights: those of the end, and of the checks.
    const Index times = static_cast<Index>(stage.times.size());
    for (const Vector& check : series_.checks(stage.length)) append(weights, check);
    Vector sums(weights.size() / series_.terms() * size_);
    Vector probe_weights(weights.begin() + times * series_.terms(), weights.end());
    Vector probe_sums(probe.empty() ? 0 : sums.size() - times * size_);
    each_block(stage, [&](Index first, Index count) {
      add(sums, weights, first, count, terms_);
      if (probe.empty()) return;
      find_tangent_terms(probe_rates_, probe, count);
      add(probe_sums, probe_weights, first, count, d_terms_);
    });
    const double error = worst_check(sums, times + 1);
    if (!(error < kShare * budget_)) return false;
    if (!probe.empty()) {
      const double noise = 16 * Limits<double>::epsilon() * series_.pace() * stage.length;
      const double allowed = kShare * kTolerance * (1 + norm(probe_sums.data())) + noise;
      if (!(worst_check(probe_sums, 1) < allowed)) return false;
      std::copy_n(probe_sums.begin(), size_, probe_.begin());
    }
    budget_ -= error;
    end = hand_out(stage, sums, probs_);
    return true;
  }

  double norm(const double* x) const {
    return sum<double>(0, size_, [&](auto at) { return magnitude(at(x)); });
  }

  // The largest norm among the rows of `sums` from `first` on, or NaN.
  double worst_check(const Vector& sums, Index first) const {
    double worst = 0;
    for (std::size_t row = first * size_; row < sums.size() && !std::isnan(worst); row += size_) {
      worst = std::max(norm(&sums[row]), worst);
    }
    return worst;
  }

  // Finds the tangents of the block in `terms_` from that of its first, which becomes the next's.
  void find_tangent_terms(const Vector& d_rates, Vector& d_p, Index count) {
    for (Index k = 0; k < count; k++) {
      std::copy(d_p.begin(), d_p.end(), d_terms_[k]);
      series_.jvp(terms_[k], terms_[k + 1], d_rates.data(), d_p.data(), d_terms_[kBlock]);
      std::copy_n(d_terms_[kBlock], size_, d_p.begin());
    }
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
      find_tangent_terms(d_rates, d_p, count);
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
    const Matrix<double> block{weights.data() + first, series_.terms()}, to{sums.data(), size_};
    // Far from its own time, a row has no weight.
    const auto is_idle = [&](Index r) {
      return std::all_of(block[r], block[r] + count, is_zero<double>);
    };
    Index top = 0, bottom = static_cast<Index>(weights.size()) / series_.terms();
    while (top < bottom && is_idle(top)) top++;
    while (top < bottom && is_idle(bottom - 1)) bottom--;
    if (top == bottom) return;
    series_.in_strips(count, [&](Index begin, Index end) {
      add_product(to.from(top, begin), block.from(top, 0), terms.from(0, begin), bottom - top,
                  count, end - begin);
    });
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
  Vector probe_, probe_rates_;
  double budget_ = 0;  // what is left of the tolerance
  std::vector<Stage> stages_;
};

}  // namespace ctmc
