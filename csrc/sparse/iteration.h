// An `Elimination` by iteration, for a chain whose factors would be too large.
//
// Nothing is eliminated. Each closed class has a root, and the sweeps solve the whole system on the
// jump chain, with the roots held fixed. The sink's slots are not read.
#pragma once

#include <optional>

#include "dense/edges.h"
#include "sparse/fixed_point.h"

namespace ctmc {

class Iteration final : public Elimination {
  using Number = Exact;

 public:
  Iteration(const ChainPlan& plan, Scratch& scratch)
      : Elimination(plan, scratch), proved_(*plan.iteration.proved) {}

  void eliminate() override {
    std::vector<Index> degree(size_);
    std::fill_n(holding, size_, Number{});
    each_jump([&](Index source, Index /*target*/, Index slot) {
      holding[source] += slots[slot];
      degree[source]++;
    });
    for (Index k = 0; k < size_; k++) holding[k] = reciprocal(unit_of(holding[k]));
    jumps_.resize(plan_.slots());
    each_jump([&](Index source, Index /*target*/, Index slot) {
      jumps_[slot] = rounded(slots[slot] * holding[source]);
    });
    roundings_ = *std::max_element(degree.begin(), degree.end()) + 16;
    find_roots(std::move(degree));
    forwards_.reset();
    backwards_.reset();
  }

  // From each state's inflow to its occupancy.
  void solve_triangular(Number* x) override {
    const FixedPoint& flows = system(forwards_, true);
    if (is_zero(x[0])) {
      for (Index k = 0; k < size_; k++) x[k] = where(!root[k], x[k]);
      solve(flows, x, Vector(size_));
    } else {
      const bool unique = std::count(root, root + size_, true) == 1;
      Vector guess = unique ? root_at_busiest(flows) : Vector(size_);
      for (Index k = 0; k < size_; k++) x[k] = where(root[k], one<Number>());
      solve(flows, x, std::move(guess));
      proved_ &= unique;
    }
    for (Index k = 0; k < size_; k++) x[k] *= holding[k];
  }

  // From rates of reward to all that each state earns.
  void solve_transposed(Number* reward) override {
    for (Index k = 0; k < size_; k++) reward[k] *= holding[k];
    solve(system(backwards_, false), reward, Vector(size_));
  }

  void propagate(Number* h) override { h[0] = Number{}; }
  void propagate_transposed(Number* mass) override { mass[0] = Number{}; }

  void differences(const Number* h, Number* d) override {
    std::fill_n(d + from_sink(0), size_, Number{});
    each_edge(plan_, [&](Index /*e*/, Index source, Index target, Index slot) {
      d[slot] = h[target] - h[source];
    });
    d[0] = Number{};
  }

  void reroute(const Number* flows, Number* inflow) override {
    std::fill_n(inflow, size_, Number{});
    each_edge(plan_, [&](Index /*e*/, Index source, Index target, Index slot) {
      if (slot == 0) return;
      inflow[target] += flows[slot];
      inflow[source] -= flows[slot];
    });
  }

 private:
  static constexpr int kSweepsForRoot = 24;

  // Calls `body(source, target, slot)` for each positive rate.
  template <class Body>
  void each_jump(Body body) const {
    each_edge(plan_, [&](Index /*e*/, Index source, Index target, Index slot) {
      if (slot != 0 && slots[slot].mantissa > 0) body(source, target, slot);
    });
  }

  const FixedPoint& system(std::optional<FixedPoint>& kept, bool forwards) const {
    if (kept) return *kept;
    return kept.emplace(plan_, root, roundings_, [&](auto add) {
      each_jump([&](Index source, Index target, Index slot) {
        add(forwards ? target : source, forwards ? source : target, jumps_[slot]);
      });
    });
  }

  // Replaces b by the solution.
  void solve(const FixedPoint& system, Number* b, Vector x) const {
    double top = Number{}.exponent;
    for (Index k = 1; k < size_; k++) top = is_zero(b[k]) ? top : std::max(top, b[k].exponent);
    b[0] = Number{};
    if (top == Number{}.exponent) return;
    Vector plain(size_);
    for (Index k = 1; k < size_; k++) {
      // What underflows must not pass for an exact 0.
      const double least = is_zero(b[k]) ? 0 : std::copysign(Limits<double>::min(), b[k].mantissa);
      plain[k] = rounded(Number{b[k].mantissa, b[k].exponent - top}) + least;
    }
    // Once a solve has failed, the rest are of use only if elimination cannot take over.
    if (proved_ || plan_.fronts.parent.size == 0) proved_ &= system.solve(plain, x);
    for (Index k = 1; k < size_; k++) b[k] = widen(x[k], top);
  }

  // The error bound grows with the jumps that it takes to reach the root. Returns a rough solution.
  Vector root_at_busiest(const FixedPoint& flows) const {
    Vector x(closed_.begin(), closed_.end());
    for (int sweep = 0; sweep < kSweepsForRoot; sweep++) flows.smooth(x);
    const auto busiest = std::max_element(x.begin(), x.end());
    if (!(*busiest > 0)) return Vector(size_);
    for (Index k = 0; k < size_; k++) root[k] = k == busiest - x.begin();
    scale(x.data(), size_, 1 / *busiest);
    return x;
  }

  // Finds the closed classes among the strongly connected components (Tarjan, 1972).
  void find_roots(std::vector<Index> end) {
    std::partial_sum(end.begin(), end.end(), end.begin());
    std::vector<Index> next = end, targets(end.back()), turn(size_), low(size_), path, open;
    each_jump(
        [&](Index source, Index target, Index /*slot*/) { targets[--next[source]] = target; });
    std::vector<bool> leaks(size_), done(size_);
    closed_.assign(size_, false);
    std::fill_n(root, size_, false);
    for (Index start = 1, turns = 0; start < size_; start++) {
      if (turn[start] == 0) path.push_back(start);
      while (!path.empty()) {
        const Index k = path.back();
        if (turn[k] == 0) {
          turn[k] = low[k] = ++turns;
          open.push_back(k);
        }
        for (; next[k] < end[k] && turn[targets[next[k]]] != 0; next[k]++) {
          const Index j = targets[next[k]];
          leaks[k] = leaks[k] || leaks[j] || done[j];
          low[k] = std::min(low[k], low[j]);
        }
        if (next[k] < end[k]) {
          path.push_back(targets[next[k]]);
          continue;
        }
        path.pop_back();
        if (low[k] < turn[k]) continue;
        root[k] = !leaks[k];
        for (; !done[k]; open.pop_back()) {
          done[open.back()] = true;
          low[open.back()] = size_;
          closed_[open.back()] = root[k];
        }
      }
    }
  }

  bool& proved_;
  Vector jumps_;  // by slot
  Index roundings_ = 0;
  std::vector<bool> closed_;
  std::optional<FixedPoint> forwards_, backwards_;  // built when first needed
};

}  // namespace ctmc
