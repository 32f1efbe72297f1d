// The distributions of one large chain at many times, and their derivatives, in one kind of number.
//
// Time is cut into stages, and one series gives the distribution at every time within a stage. The
// first is uniformisation, and so are the rest while that is affordable. Otherwise each later one
// is stiff, and many times as long as all before it, unless its checks fail. They bound the sum of
// the errors, or in a *strict* run each state's relative error. That may need far more stages, so
// the plan limits its steps.
//
// The derivatives are those of the same stages. They can oscillate where the distribution is at
// rest, so their stages must also pass the checks for a *probe*: the tangent in a random direction.
#pragma once

#include <random>

#include "dense/edges.h"
#include "sparse/series.h"

namespace ctmc {

inline bool is_strict(const Job& job) { return job.chain.iteration.most_steps > 0; }

// The inputs and outputs of `transient`, or their tangents.
struct TransientArrays {
  Exact* rates;  // by edge
  Exact* start;  // by state, and normalised
  Vector times;  // in the `unit`
  Exact* probs;  // by time and state
  // A power of two near the latest time, so that the user's unit takes none of a double's range.
  Exact unit = one<Exact>();
};

template <class Number>
class Stages {
  using Numbers = std::vector<Number>;

 public:
  // A tangent's rounding error grows with the largest rate times the time.
  static constexpr double kMostJumpsForTangents = 1e11;

  Stages(const Job& job, Scratch& scratch, const TransientArrays& arrays)
      : job_(job),
        plan_(job.chain),
        states_(plan_.states()),
        size_(plan_.positions()),
        strict_(is_strict(job)),
        arrays_(arrays),
        times_(arrays.times),
        series_(plan_, scratch, job.mode == Mode::kVjp),
        terms_{scratch.array<Number>((kBlock + 1) * size_), size_},
        d_terms_{scratch.array<Number>(may_probe() ? (kBlock + 1) * size_ : 0), size_} {}

  // The largest outflow times a time.
  double jumps(double time) const { return series_.pace() * time; }
  // Up to this time the errors are relative, but for underflow.
  double relative_until() const { return relative_until_; }

  // Finds the probabilities at those times, which are from the latest to the earliest. Returns how
  // many it did not reach. In doubles, they hold the last distribution that it did.
  Index advance(std::vector<Index> waiting) {
    series_.set_rates(by_edge(arrays_.rates), latest(waiting) > 0 ? latest(waiting) : 1);
    const auto is_too_late = [&](Index t) {
      return strict_ && !(jumps(times_[t]) <= kMostJumpsForTangents);
    };
    const auto in_time = std::partition_point(waiting.begin(), waiting.end(), is_too_late);
    std::vector<Index> missed(waiting.begin(), in_time);
    waiting.erase(waiting.begin(), in_time);
    stages_.clear();
    budget_ = kTolerance;
    relative_until_ = infinity<double>();
    const Numbers last = run(waiting);
    missed.insert(missed.end(), waiting.begin(), waiting.end());
    for (const Index t : missed) {
      if (kPlain<Number>) by_state(last.data(), arrays_.probs + t * states_);
    }
    return static_cast<Index>(missed.size());
  }

  // Leaves the derivatives at those times to another run.
  void forget(const std::vector<Index>& times) {
    const auto is_gone = [&](Index t) { return std::count(times.begin(), times.end(), t) > 0; };
    for (Stage& stage : stages_) {
      auto& own = stage.times;
      own.erase(std::remove_if(own.begin(), own.end(), is_gone), own.end());
    }
    while (!stages_.empty() && stages_.back().times.empty()) stages_.pop_back();
  }

  // Writes the tangents of its own times' probabilities.
  void jvp(TransientArrays& d) {
    series_.set_tangents(by_edge(d.rates));
    Numbers d_p = by_position(d.start);
    for (const Stage& stage : stages_) {
      Numbers weights = resume(stage), by_time = weights_of(stage, true);
      Numbers sums((stage.times.size() + 1) * size_);
      for (std::size_t i = 0; i < by_time.size(); i++) {
        by_time[i] = multiplied(by_time[i], d.times[stage.times[i / stage.terms]]);
      }
      for (Index first = 0; first < stage.terms; first += kBlock) {
        const Index count = next_terms(stage, first);
        find_tangent_terms(d_p, count);
        add(sums, weights, first, count, d_terms_);
        add(sums, by_time, first, count, terms_);
      }
      d_p = hand_out(stage, sums, d.probs);
    }
  }

  // The transpose, which adds to the cotangents of the rates and the start.
  void vjp(TransientArrays& d) {
    Numbers d_rates(plan_.edges()), d_p(size_);
    for (Index s = static_cast<Index>(stages_.size()) - 1; s >= 0; s--) {
      vjp_stage(stages_[s], d, d_p, d_rates);
    }
    for (Index e = 0; e < plan_.edges(); e++) d.rates[e] += exact(d_rates[e]) * arrays_.unit;
    for (Index i = 0; i < states_; i++) d.start[i] += exact(d_p[plan_.position[i]]);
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

  struct Stage {
    double begin, length;
    bool stiff;
    Numbers start;
    std::vector<Index> times;  // which fall in it
    Index terms = 0;
  };

  double latest(const std::vector<Index>& some) const { return some.empty() ? 0 : times_[some[0]]; }

  // The lengths of time, and the steps, that limit the stages of a run.
  struct Bounds {
    double longest, shortest_stiff, affordable, uniform_until, steps;
  };

  Bounds bounds_for(const std::vector<Index>& waiting) const {
    const double jump = 1 / series_.pace(), cost = series_.stiff_cost(), ever = infinity<double>();
    const double kept =
        job_.mode == Mode::kVjp ? kBlock * kMostKept / static_cast<double>(size_) : kMostUniform;
    // A derivative may take more steps, so that it reaches whatever the value has.
    const Index steps = plan_.iteration.most_steps * (job_.mode == Mode::kValue ? 1 : 2);
    Bounds bounds{
        jump * std::clamp(kept, kLeastStiff, kMostUniform),
        jump * std::max(kLeastStiff, cost) * (strict_ ? 4 : 1),
        series_.can_be_stiff() ? jump * std::max(kAffordable, kUsualStiffStages * cost) : ever,
        jump * kFirstJumps, strict_ ? static_cast<double>(steps) : ever};
    for (const Index t : waiting) {
      if (times_[t] > bounds.affordable) continue;
      bounds.uniform_until = std::max(bounds.uniform_until, times_[t]);
    }
    return bounds;
  }

  // Chooses the stages, and removes the times that they reach. Returns the last distribution.
  Numbers run(std::vector<Index>& waiting) {
    auto [longest, shortest_stiff, affordable, uniform_until, steps] = bounds_for(waiting);
    const double last = latest(waiting), cost = kLeastStiff + series_.stiff_cost();
    double length = 0, now = 0, growth = kGrowth;
    Numbers p = by_position(arrays_.start);
    begin_probe(last, affordable);
    if (!(uniform_until < kMostTries * longest)) return p;
    for (Index tries = 0; tries < kMostTries && !waiting.empty(); tries++) {
      const bool early = now < uniform_until;
      const bool stiff = !early && std::min(length, last - now) > shortest_stiff;
      const double between = std::max(shortest_stiff, strict_ ? now / 2 : 0);
      if (!stiff) length = std::min(early ? uniform_until - now : between, longest);
      length = std::min(length, last - now);
      if (!early) steps -= stiff ? cost : jumps(length);
      if (steps < 0) break;
      if (add_stage({now, length, stiff, p, {}}, waiting, p)) {
        now += length;
        length = (early ? now : length) * growth;
        growth = std::min(growth * growth, kGrowth);
      } else {
        length /= 2;
        growth = 1.1;
      }
    }
    return p;
  }

  // Unless a check fails, moves the times that fall in the stage to it, and keeps it.
  bool add_stage(Stage stage, std::vector<Index>& waiting, Numbers& end) {
    const auto falls_later = [&](Index t) { return times_[t] - stage.begin > stage.length; };
    const auto due = std::partition_point(waiting.begin(), waiting.end(), falls_later);
    stage.times.assign(due, waiting.end());
    if (!try_stage(stage, end)) return false;
    if (stage.stiff && !strict_) relative_until_ = std::min(relative_until_, stage.begin);
    waiting.erase(due, waiting.end());
    if (job_.mode != Mode::kValue) stages_.push_back(std::move(stage));
    return true;
  }

  // A strict value says whether its derivatives can be had too.
  bool may_probe() const { return strict_ || job_.mode != Mode::kValue; }

  // It changes each rate by a share of itself, or by enough to matter in the time that there is.
  void begin_probe(double last, double affordable) {
    const bool needed = may_probe() && last > affordable && jumps(last) <= kMostJumpsForTangents;
    probe_.assign(needed ? size_ : 0, Number{});
    if (!needed) return;
    std::minstd_rand random(size_);
    const auto share = [&] { return static_cast<double>(random()) * 0x1p-30 - 1; };
    Numbers d_rates = by_edge(arrays_.rates);
    for (Number& rate : d_rates) rate = as<Number>((nearest(rate) + 1 / last) * share());
    each_loop(plan_, [&](Index edge) { d_rates[edge] = Number{}; });
    series_.set_tangents(d_rates);
    if (!strict_ && !job_.tangent[kInitial] && !job_.tangent[kLogInitial]) return;
    for (Index k = 1; k < size_; k++) probe_[k] = as<Number>(share() / static_cast<double>(size_));
  }

  // Unless a check fails, finds the probabilities at the stage's times and at its end.
  bool try_stage(Stage& stage, Numbers& end) {
    series_.begin_stage(stage.length, stage.stiff);
    const Index times = static_cast<Index>(stage.times.size());
    Numbers weights, probe_weights, sums, probe_sums, probe = probe_;
    for (Index first = 0; first < stage.terms || needs_more_terms(stage, weights, sums);) {
      if (first == stage.terms) {
        // Wide numbers go on from the end of a block.
        const Index more = first == 0 ? series_.terms() : first + first / 8;
        stage.terms = kPlain<Number> ? more : (more + kBlock - 1) / kBlock * kBlock;
        series_.set_terms(stage.terms);
        weights = weights_of(stage, false);
        append(weights, series_.checks(stage.length));
        sums.resize(weights.size() / stage.terms * size_);
        // The probe has only the last rows of the weights: those of the end, and of the checks.
        probe_weights.assign(weights.begin() + times * stage.terms, weights.end());
        probe_sums.resize(probe.empty() ? 0 : sums.size() - times * size_);
      }
      const Index count = next_terms(stage, first);
      add(sums, weights, first, count, terms_);
      if (!probe.empty()) {
        find_tangent_terms(probe, count);
        add(probe_sums, probe_weights, first, count, d_terms_);
      }
      first += count;
    }
    const double error = strict_ ? relative_error(stage, sums) : worst_check(sums, times + 1);
    if (!(error < kShare * budget_)) return false;
    if (!probe.empty()) {
      const double noise = 16 * Limits<double>::epsilon() * jumps(stage.length);
      const double allowed = kShare * kTolerance * (1 + norm(probe_sums.data())) + noise;
      if (!(worst_check(probe_sums, 1) < allowed)) return false;
      std::copy_n(probe_sums.begin(), size_, probe_.begin());
    }
    budget_ -= error;
    end = hand_out(stage, sums, arrays_.probs);
    return true;
  }

  // Whether the terms after the block in `terms_` could still change a probability at the end of
  // uniformisation. They weigh less at any earlier time. None exceeds 1, and as M is not negative,
  // none grows faster than the last did.
  bool needs_more_terms(const Stage& stage, const Numbers& weights, const Numbers& sums) const {
    if (stage.terms == 0) return true;
    if (kPlain<Number> || stage.stiff || is_zero(weights.back())) return false;
    const Number *last = terms_[kBlock - 1], *next = terms_[kBlock],
                 *end = &sums.back() + 1 - size_;
    double growth = 0, share = 0, most = 0;
    for (Index k = 1; k < size_; k++) {
      if (is_zero(last[k]) && !is_zero(next[k])) return true;
      const Number weight = weights.back() * reciprocal(end[k]);
      growth = std::max(growth, nearest(next[k] * reciprocal(last[k])));
      share = std::max(share, nearest(weight * last[k]));
      most = std::max(most, nearest(weight));
    }
    const bool shrinks =
        growth * series_.tau(stage.length) < 0.99 * static_cast<double>(stage.terms);
    return (shrinks ? share : most) > 1e-18;
  }

  double norm(const Number* x) const {
    double total = 0;
    for (Index k = 0; k < size_; k++) total += std::abs(nearest(x[k]));
    return total;
  }

  // The largest norm among the rows of `sums` from `first` on, or NaN.
  double worst_check(const Numbers& sums, Index first) const {
    double worst = 0;
    for (std::size_t row = first * size_; row < sums.size() && !std::isnan(worst); row += size_) {
      worst = std::max(norm(&sums[row]), worst);
    }
    return worst;
  }

  // The largest check of any state, as a share of its least probability in the stage, or NaN.
  // Doubles leave out what is too small for the outputs, or for themselves.
  double relative_error(const Stage& stage, const Numbers& sums) const {
    const bool is_deep = job_.precise || job_.has(kLogProbs);
    const Number floor = as<Number>(!kPlain<Number> ? 0 : is_deep ? 1e-284 : 1e-42);
    const auto checks = static_cast<Index>(stage.times.size() + 1) * size_;
    double worst = 0;
    for (Index k = 1; stage.stiff && k < size_ && !std::isnan(worst); k++) {
      Number least = stage.start[k];
      for (Index i = k; i < checks; i += size_) {
        if (mantissa_of(sums[i] - least) < 0) least = sums[i];
      }
      least += floor;
      if (mantissa_of(least) < 0) return infinity<double>();
      for (std::size_t i = checks + k; i < sums.size(); i += size_) {
        worst = std::max(std::abs(nearest(sums[i] * reciprocal(least))), worst);
      }
    }
    return worst;
  }

  // Finds the tangents of the block in `terms_` from that of its first, which becomes the next's.
  void find_tangent_terms(Numbers& d_p, Index count) {
    for (Index k = 0; k < count; k++) {
      std::copy(d_p.begin(), d_p.end(), d_terms_[k]);
      series_.jvp(terms_[k], terms_[k + 1], d_p.data(), d_terms_[kBlock]);
      std::copy_n(d_terms_[kBlock], size_, d_p.begin());
    }
  }

  // Keeps only the first term of each block on the way forward, and finds the rest again.
  void vjp_stage(const Stage& stage, TransientArrays& d, Numbers& d_p, Numbers& d_rates) {
    Numbers weights = resume(stage), by_time = weights_of(stage, true);
    const Index terms = stage.terms, times = static_cast<Index>(stage.times.size());
    Numbers d_sums, velocities(times * size_), transposed(kBlock * (times + 1));
    for (const Index t : stage.times) append(d_sums, by_position(d.probs + t * states_));
    append(d_sums, std::exchange(d_p, Numbers(size_)));
    std::vector<Numbers> firsts;
    for (Index first = 0; first < terms; first += kBlock) {
      add(velocities, by_time, first, next_terms(stage, first), terms_);
      firsts.emplace_back(terms_[0], terms_[1]);
    }
    for (Index r = 0; r < times; r++) {
      d.times[stage.times[r]] = nearest(dot(&d_sums[r * size_], &velocities[r * size_], size_));
    }
    for (; !firsts.empty(); firsts.pop_back()) {
      const Index first = static_cast<Index>(firsts.size() - 1) * kBlock;
      const Index count = find_terms(firsts.back().data(), first);
      for (Index i = 0; i < count * (times + 1); i++) {
        transposed[i] = weights[i % (times + 1) * terms + first + i / (times + 1)];
      }
      std::fill_n(d_terms_.data, count * size_, Number{});
      add_product(d_terms_, {transposed.data(), times + 1}, {d_sums.data(), size_}, count,
                  times + 1);
      for (Index k = count - 1; k >= 0; k--) {
        series_.vjp(terms_[k], terms_[k + 1], d_p.data(), d_terms_[kBlock], d_rates.data());
        std::copy_n(d_terms_[kBlock], size_, d_p.begin());
        series_.add(d_p.data(), d_terms_[k]);
      }
    }
  }

  // Prepares the series of a stage that has passed, and returns its weights.
  Numbers resume(const Stage& stage) {
    series_.begin_stage(stage.length, stage.stiff);
    series_.set_terms(stage.terms);
    return weights_of(stage, false);
  }

  // A row for each of a stage's times. Unless they are tangents, there is one for its end too.
  Numbers weights_of(const Stage& stage, bool tangent) const {
    Numbers weights;
    for (const Index t : stage.times)
      append(weights, series_.weights(times_[t] - stage.begin, tangent));
    if (!tangent) append(weights, series_.weights(stage.length));
    return weights;
  }

  // `find_terms`, for the block after the one in `terms_`.
  Index next_terms(const Stage& stage, Index first) {
    return find_terms(first == 0 ? stage.start.data() : terms_[kBlock], first);
  }

  // Finds a block of terms from its first, and the term after them. Returns how many it has.
  Index find_terms(const Number* start, Index first) {
    const Index count = std::min(kBlock, series_.terms() - first);
    std::copy_n(start, size_, terms_[0]);
    for (Index k = 0; k < count; k++) series_.step(terms_[k], terms_[k + 1]);
    return count;
  }

  // Adds a block of terms to a row of `sums` for each row of `weights`.
  void add(Numbers& sums, Numbers& weights, Index first, Index count, Matrix<Number> terms) const {
    if (weights.empty()) return;
    const Matrix<Number> block{weights.data() + first, series_.terms()}, to{sums.data(), size_};
    // Far from its own time, a row has no weight.
    const auto is_idle = [&](Index r) {
      return std::all_of(block[r], block[r] + count, [](Number x) { return is_zero(x); });
    };
    Index top = 0, bottom = static_cast<Index>(weights.size()) / series_.terms();
    while (top < bottom && is_idle(top)) top++;
    while (top < bottom && is_idle(bottom - 1)) bottom--;
    if (top < bottom) add_product(to.from(top, 0), block.from(top, 0), terms, bottom - top, count);
  }

  // c += a·b, where c and b have a column for each position.
  void add_product(Matrix<Number> c, Matrix<Number> a, Matrix<Number> b, Index rows,
                   Index depth) const {
    series_.in_strips(depth, [&](Index begin, Index end) {
      add_large_product(c.from(0, begin), a, b.from(0, begin), rows, depth, end - begin);
    });
  }

  // Copies the rows of a stage's times to their places, and returns that of its end.
  Numbers hand_out(const Stage& stage, const Numbers& sums, Exact* to) const {
    const Number* row = sums.data();
    for (const Index t : stage.times) by_state(std::exchange(row, row + size_), to + t * states_);
    return {row, row + size_};
  }

  void by_state(const Number* from, Exact* to) const {
    for (Index i = 0; i < states_; i++) to[i] = exact(from[plan_.position[i]]);
  }

  Numbers by_position(const Exact* from) const {
    Numbers to(size_);
    for (Index i = 0; i < states_; i++) to[plan_.position[i]] = nearest<Number>(from[i]);
    return to;
  }

  Numbers by_edge(const Exact* from) const {
    Numbers to(plan_.edges());
    for (Index e = 0; e < plan_.edges(); e++) to[e] = nearest<Number>(from[e] * arrays_.unit);
    return to;
  }

  static void append(Numbers& to, const Numbers& more) {
    to.insert(to.end(), more.begin(), more.end());
  }

  const Job& job_;
  const ChainPlan& plan_;
  const Index states_, size_;
  const bool strict_;
  const TransientArrays& arrays_;
  const Vector& times_;
  Series<Number> series_;
  const Matrix<Number> terms_, d_terms_;
  Numbers probe_;
  double budget_ = 0;  // what is left of the tolerance
  double relative_until_ = 0;
  std::vector<Stage> stages_;
};

}  // namespace ctmc
