// The factors of a chain's generator, and the sweeps that solve with them. panels.h defines s_k,
// P_kj and q_ik. `Fronts` has the same interface, for large chains. Vectors are by position.
//
//     xQ = −div f    is    `reroute`, and then `solve_triangular`;
//     Qh = −r        is    `solve_transposed`, and then `differences`, or `propagate` for h itself.
#pragma once

#include "batch/job.h"
#include "batch/scratch.h"
#include "dense/panels.h"

namespace ctmc {

template <class Number>
class Factors {
  using Real = RealIn<Number>;

 public:
  Factors(const ChainPlan& plan, Scratch& scratch)
      : slots(scratch.array<Number>(plan.slots())),
        holding(scratch.array<Number>(plan.positions())),
        root(scratch.array<Mask<Real>>(plan.positions())),
        plan_(plan),
        core_{slots, plan.stride} {}

  Number* const slots;    // the rates, and after `eliminate` each P_kj and q_ik
  Number* const holding;  // 1 / s_k. Setting it to 0 keeps that state at 0 in the sweeps.
  Mask<Real>* const root;

  // The slots of the rates from a position to the sink, and from the sink to it.
  Index to_sink(Index k) const { return k < plan_.core ? k * plan_.stride : step_of(k).out; }
  Index from_sink(Index k) const { return k < plan_.core ? k : step_of(k).in; }

  void eliminate() {
    holding[0] = one<Number>();
    root[0] = everywhere<Real>(false);
    forwards([&](const Step& step) CTMC_LAMBDA {
      const Number* jumps = slots + step.out;
      pivot(slots + step.out, step.links, holding[step.position], root[step.position]);
      for (Index i = kFirstRow; i < step.links; i++) {
        const Number rate = slots[step.in + i];
        const std::int32_t* detour = step.detour + i * step.links;
        for (Index j = 0; j < step.links; j++) {
          slots[detour[j]] += rate * jumps[j];
        }
      }
    });
    const Panels panels(core_, 0, holding, root, kMultiply);
    panels.eliminate_rows(1, plan_.core);
    if constexpr (kFirstRow == 0) panels.update_panel(0, 1, 1, plan_.core);
  }

  // x_k ← (x_k + Σ_i x_i q_ik) / s_k. It turns each state's inflow from none into its occupancy.
  void solve_triangular(Number* x) const {
    for (Index i = kFirstRow; i < plan_.core; i++) {
      x[i] *= holding[i];
      add_scaled(x + i + 1, plan_.core - i - 1, x[i], core_[i] + i + 1);
    }
    backwards([&](const Step& step) CTMC_LAMBDA {
      Number inflow = x[step.position];
      for (Index i = kFirstRow; i < step.links; i++) {
        inflow += x[step.neighbour[i]] * slots[step.in + i];
      }
      x[step.position] = inflow * holding[step.position];
    });
  }

  // The transpose. It turns rates of reward into what each state earns before it reaches one that
  // outlasts it.
  void solve_transposed(Number* reward) const {
    forwards([&](const Step& step) CTMC_LAMBDA {
      const Number earned = reward[step.position] * holding[step.position];
      reward[step.position] = earned;
      for (Index i = 1; i < step.links; i++)
        reward[step.neighbour[i]] += slots[step.in + i] * earned;
    });
    for (Index i = plan_.core - 1; i > 0; i--) {
      const Number later = dot(core_[i] + i + 1, reward + i + 1, plan_.core - i - 1);
      reward[i] = (reward[i] + later) * holding[i];
    }
  }

  // h_k = earned_k + Σ_j P_kj h_j, in place. It is what each state earns before the sink.
  void propagate(Number* h) const {
    h[0] = Number{};
    for (Index k = 1; k < plan_.core; k++) h[k] += dot(core_[k], h, k);
    backwards([&](const Step& step) CTMC_LAMBDA {
      for (Index j = 1; j < step.links; j++) {
        h[step.position] += slots[step.out + j] * h[step.neighbour[j]];
      }
    });
  }

  // The transpose. It turns start masses into each state's inflow at its turn.
  void propagate_transposed(Number* mass) const {
    forwards([&](const Step& step) CTMC_LAMBDA {
      for (Index j = 1; j < step.links; j++) {
        mass[step.neighbour[j]] += mass[step.position] * slots[step.out + j];
      }
    });
    for (Index k = plan_.core - 1; k > 0; k--) add_scaled(mass, k, mass[k], core_[k]);
    mass[0] = Number{};
  }

  // For that h, fills the slot of each i and k with h_k − h_i. See `extend_differences`.
  void differences(const Number* earned, Number* d) const {
    d[0] = Number{};
    extend_differences<Number>({d, plan_.stride}, core_.from(1, 0), earned + 1, 1, plan_.core,
                               kWidth, kMultiply);
    backwards([&](const Step& step) CTMC_LAMBDA {
      for (Index i = 0; i < step.links; i++) {
        const std::int32_t* detour = step.detour + i * step.links;
        Number total = earned[step.position];
        for (Index j = 0; j < step.links; j++) total += slots[step.out + j] * d[detour[j]];
        d[step.in + i] = total;
        d[step.out + i] = -total;
      }
    });
  }

  // The transpose. It reroutes the flows in those slots, and finds each state's net inflow.
  void reroute(Number* flows, Number* inflow) const {
    forwards([&](const Step& step) CTMC_LAMBDA {
      Number total{};
      for (Index i = 0; i < step.links; i++) {
        const std::int32_t* detour = step.detour + i * step.links;
        const Number net = flows[step.in + i] - flows[step.out + i];
        for (Index j = 0; j < step.links; j++) flows[detour[j]] += net * slots[step.out + j];
        total += net;
      }
      inflow[step.position] = total;
    });
    reroute_flows<Number>({flows, plan_.stride}, core_.from(1, 0), inflow + 1, 1, plan_.core,
                          kWidth, kMultiply);
    inflow[0] = Number{};
  }

  // Whether the first root will do for a derivative by the rates. See `Chain::prepare_tangents`.
  static bool any_root_serves(const ChainPlan& /*plan*/, const Number* /*rates*/) { return false; }

 private:
  // The sink's row is the start distribution, which only wide numbers need.
  static constexpr Index kFirstRow = kPlain<Number> ? 1 : 0;
  static constexpr Index kWidth = kPackSize<Number> == 1 ? 4 : 16;  // of a panel of differences
  static constexpr auto kMultiply = add_product<Number>;

  struct Step {
    Index position, links;
    Index out, in;  // the first slots
    const std::int32_t* neighbour;
    const std::int32_t* detour;
  };

  CTMC_INLINE Step step_of(Index position) const {
    const Index step = plan_.states() - position, first = plan_.first_link[step];
    const Index links = plan_.first_link[step + 1] - first;
    const Index out = plan_.core * plan_.stride + 2 * first;
    return {position, links, out, out + links, plan_.neighbour.data + first, nullptr};
  }

  template <class Body>
  CTMC_INLINE static void visit(Step step, Body body) {
    with_known<Number>(step.links, [&](Index links) CTMC_LAMBDA {
      step.links = links;
      body(step);
    });
  }

  template <class Body>
  CTMC_INLINE void forwards(Body body) const {
    const std::int32_t* detour = plan_.detour.data;
    for (Index k = plan_.states(); k >= plan_.core; k--) {
      Step step = step_of(k);
      step.detour = std::exchange(detour, detour + step.links * step.links);
      visit(step, body);
    }
  }

  template <class Body>
  CTMC_INLINE void backwards(Body body) const {
    const std::int32_t* detour = plan_.detour.data + plan_.detour.size;
    for (Index k = plan_.core; k <= plan_.states(); k++) {
      Step step = step_of(k);
      step.detour = detour -= step.links * step.links;
      visit(step, body);
    }
  }

  const ChainPlan& plan_;
  const Matrix<Number> core_;
};

}  // namespace ctmc
