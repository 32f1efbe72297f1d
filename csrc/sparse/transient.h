// `transient` for one large chain and one start, at many times.
//
// It runs in doubles. If logarithms are wanted, the times at which a probability has underflowed
// are then solved again in wide numbers. A strict run gives NaN for each output that it does not
// reach.
#pragma once

#include "dense/rates.h"
#include "sparse/stages.h"

namespace ctmc {

class Transient {
 public:
  Transient(const Job& job, Scratch& scratch)
      : job_(job),
        plan_(job.chain),
        scratch_(scratch),
        states_(plan_.states()),
        count_(job.answers),
        rows_(job, scratch, std::max({plan_.edges(), states_, count_ * states_})),
        given_(arrays(true)),
        d_(arrays(job.mode != Mode::kValue)),
        rates_(rows_, scratch, given_.rates),
        mass_(scratch.array<Exact>(states_)),
        initial_(rows_, scratch, kInitial, kLogInitial, kStartForcing, mass_, states_),
        plain_(job, scratch, given_) {}

  void operator()(Block block) {
    rows_.begin(block);
    read_inputs();
    is_wide_ = has_tangents_ = false;
    missed_ = missed_logs_ = {};
    if (rows_.good) advance();
    if (job_.mode == Mode::kJvp) jvp();
    if (job_.mode == Mode::kVjp) vjp();
    rows_.write_probs(given_.probs);
    rows_.write_status(Status::kNotConverged, !missed_.empty());
    if (!is_strict(job_)) return;
    blank(kProbs, missed_);
    blank(kLogProbs, missed_);
    blank(kLogProbs, missed_logs_);
  }

  bool good() const { return rows_.good; }

 private:
  // Doubles are accurate down to this probability.
  static constexpr double kLeastPlain = 1e-280;
  // Wide numbers take a step for each jump, and one for each edge on the way to the farthest state.
  // Unless the run is strict, those steps times the states and edges may be this many at most.
  static constexpr double kMostWideWork = 3e8;

  TransientArrays arrays(bool needed) {
    const auto array = [&](Index size) { return scratch_.array<Exact>(needed ? size : 0); };
    return {array(plan_.edges()), array(states_), Vector(count_), array(count_ * states_)};
  }

  void read_inputs() {
    rates_.read(/*keeps_scale=*/true);
    initial_.load();
    initial_.finish();
    per_mass_ = reciprocal(total(mass_));
    for (Index i = 0; i < states_; i++) given_.start[i] = mass_[i] * per_mass_;
    read(job_.value[kTimes], rows_.block, given_.times.data(), count_);
    rows_.good &= !is_zero(per_mass_);
    for (const double time : given_.times) rows_.good &= time >= 0 && time < infinity<double>();
    double latest = 0;
    for (const double time : given_.times) latest = std::max(latest, time);
    given_.unit = {1, rows_.good && latest > 0 ? exact(latest).exponent : 0};
    to_unit(given_.times);
  }

  void to_unit(Vector& times) const {
    for (double& time : times) time = std::ldexp(time, -static_cast<int>(given_.unit.exponent));
  }

  void advance() {
    const Vector& times = given_.times;
    std::vector<Index> order(count_);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](Index a, Index b) { return times[a] > times[b]; });
    const auto reached = order.begin() + plain_.advance(order);
    missed_.assign(order.begin(), reached);
    const std::vector<Index> deep = underflowed({reached, order.end()});
    is_wide_ = !deep.empty();
    if (is_wide_) {
      if (!wide_) wide_.emplace(job_, scratch_, given_);
      const auto mended = deep.begin() + wide_->advance(deep);
      missed_logs_.assign(deep.begin(), mended);
      plain_.forget({mended, deep.end()});
    }
    Exact* probs = given_.probs;
    for (Index i = 0; i < count_ * states_; i++) probs[i] = where(probs[i].mantissa > 0, probs[i]);
    const double jumps = count_ > 0 ? plain_.jumps(times[order[0]]) : 0;
    has_tangents_ =
        is_strict(job_) || (missed_.empty() && jumps <= Stages<double>::kMostJumpsForTangents);
  }

  // Overwrites an output with NaN at those times.
  void blank(Name name, const std::vector<Index>& times) const {
    const Vector none(times.empty() ? 0 : states_, NAN);
    for (const Part& part : job_.value[name].parts) {
      for (const Index t : times) {
        const Index first = std::max(t * states_, part.first);
        const Index count = std::min((t + 1) * states_, part.first + part.width) - first;
        if (count > 0) write(part, rows_.block, none.data(), first - part.first, count);
      }
    }
  }

  // Those of the times that wide numbers should solve again.
  std::vector<Index> underflowed(const std::vector<Index>& reached) const {
    std::vector<Index> found, depth;
    double farthest = 0;
    for (const Index t : reached) {
      const double time = given_.times[t];
      if (!job_.has(kLogProbs) || time > plain_.relative_until()) continue;
      for (Index i = 0; i < states_; i++) {
        if (rounded(given_.probs[t * states_ + i]) >= kLeastPlain) continue;
        if (time == 0 && is_zero(given_.start[i])) continue;
        if (depth.empty()) {
          depth = depths();
          farthest = static_cast<double>(*std::max_element(depth.begin(), depth.end()));
        }
        if (depth[plan_.position[i]] < 0) continue;
        const double steps = farthest + plain_.jumps(time);
        const double work = steps * static_cast<double>(states_ + plan_.edges());
        if (is_strict(job_) || work <= kMostWideWork) found.push_back(t);
        break;
      }
    }
    return found;
  }

  // For each position, the fewest jumps that reach it from the start, or −1.
  std::vector<Index> depths() const {
    std::vector<Index> depth(plan_.positions(), -1), first(depth), next(plan_.edges()), queue;
    for (Index e = 0; e < plan_.edges(); e++) {
      if (!is_zero(given_.rates[e])) next[e] = std::exchange(first[plan_.edge_source[e]], e);
    }
    const auto reach = [&](Index k, Index jumps) {
      if (depth[k] >= 0) return;
      depth[k] = jumps;
      queue.push_back(k);
    };
    for (Index i = 0; i < states_; i++) {
      if (!is_zero(given_.start[i])) reach(plan_.position[i], 0);
    }
    for (std::size_t done = 0; done < queue.size();) {
      const Index k = queue[done++];
      for (Index e = first[k]; e >= 0; e = next[e]) reach(plan_.edge_target[e], depth[k] + 1);
    }
    return depth;
  }

  void jvp() {
    std::fill_n(d_.probs, count_ * states_, Exact{});
    if (rows_.good) {
      rates_.jvp(d_.rates);
      each_loop(plan_, [&](Index edge) { d_.rates[edge] = {}; });
      read(job_.tangent[kTimes], rows_.block, d_.times.data(), count_);
      to_unit(d_.times);
      initial_.jvp(d_.start);
      const Exact gain = total(d_.start);
      for (Index i = 0; i < states_; i++) {
        d_.start[i] = (d_.start[i] - gain * given_.start[i]) * per_mass_;
      }
      if (has_tangents_) {
        plain_.jvp(d_);
        if (is_wide_ && wide_) wide_->jvp(d_);
      } else if (moves(d_.start, states_) || moves(d_.rates, plan_.edges()) ||
                 moves(d_.times.data(), count_)) {
        std::fill_n(d_.probs, count_ * states_, exact(NAN));
      }
    }
    rows_.jvp_distribution(given_.probs, d_.probs, Exact{});
  }

  void vjp() {
    if (rows_.good) rows_.vjp_distribution(given_.probs, d_.probs, count_ * states_);
    const bool is_lost = rows_.good && !has_tangents_ && moves(d_.probs, count_ * states_);
    const double initially = is_lost ? NAN : 0;
    std::fill_n(d_.rates, plan_.edges(), exact(initially));
    std::fill_n(d_.start, states_, exact(initially));
    d_.times.assign(count_, initially);
    if (has_tangents_) plain_.vjp(d_);
    if (has_tangents_ && is_wide_ && wide_) wide_->vjp(d_);
    rates_.vjp(d_.rates);
    Exact mean;
    for (Index i = 0; i < states_; i++) mean += d_.start[i] * given_.start[i];
    for (Index i = 0; i < states_; i++) d_.start[i] = (d_.start[i] - mean) * per_mass_;
    initial_.vjp(d_.start);
    const auto per_unit = packed(reciprocal(given_.unit));
    rows_.write_tangent(kTimes, [&](auto at) { return as<Exact>(at(d_.times.data())) * per_unit; });
  }

  Exact total(const Exact* by_state) const {
    return std::accumulate(by_state, by_state + states_, Exact{});
  }

  template <class Number>
  static bool moves(const Number* tangents, Index size) {
    return std::any_of(tangents, tangents + size, [](Number x) { return !is_zero(x); });
  }

  const Job& job_;
  const ChainPlan& plan_;
  Scratch& scratch_;
  const Index states_, count_;
  // The inputs and outputs of a large chain cost little beside its series, so they are always wide.
  Rows<Exact> rows_;
  TransientArrays given_, d_;
  Rates<Exact> rates_;
  Exact* const mass_;
  Scaled<Exact> initial_;
  Stages<double> plain_;
  std::optional<Stages<Exact>> wide_;
  Exact per_mass_;
  std::vector<Index> missed_,
      missed_logs_;  // the times that doubles and wide numbers did not reach
  bool is_wide_ = false, has_tangents_ = false;
};

}  // namespace ctmc
