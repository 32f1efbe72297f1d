// The elimination of Grassmann, Taksar and Heyman, and the four sweeps that use its factors.
//
// To eliminate state k is to reroute what flows into it straight to where it would go next:
//
//     s_k = Σ_j q_kj,    P_kj = q_kj / s_k,    q_ij += q_ik P_kj,
//
// over the states i and j that remain. The outflow s_k is summed from the row, never read from a
// diagonal, so nothing is subtracted. A state with no outflow at its turn is the *root* of a closed
// class, and is given a unit rate to the sink. Vectors are indexed by position.
#pragma once

#include "batch/job.h"
#include "batch/scratch.h"
#include "vectors/product.h"

namespace ctmc {

// Whether a sweep solves for the roots as for any state, or keeps them at 0.
enum class Roots : std::uint8_t { kFree, kFixed };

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
  Number* const holding;  // 1 / s_k
  Mask<Real>* const root;

  // The slots of the rates from a position to the sink, and from the sink to it.
  Index to_sink(Index k) const { return k < plan_.core ? k * plan_.stride : step_of(k).out; }
  Index from_sink(Index k) const { return k < plan_.core ? k : step_of(k).in; }

  void eliminate() {
    holding[0] = one<Number>();
    root[0] = everywhere<Real>(false);
    forwards([&](const Step& step) CTMC_LAMBDA {
      const Number* jumps = slots + step.out;
      pivot(step.position, slots + step.out, step.links);
      for (Index i = kFirstRow; i < step.links; i++) {
        const Number rate = slots[step.in + i];
        const std::int32_t* detour = step.detour + i * step.links;
        for (Index j = 0; j < step.links; j++) slots[detour[j]] += rate * jumps[j];
      }
    });
    eliminate_rows(1, plan_.core);
    if constexpr (kFirstRow == 0) update_panel(0, 1, 1, plan_.core);
  }

  // x_k ← (x_k + Σ_i x_i q_ik) / s_k. It turns each state's inflow from none into its occupancy.
  void solve_triangular(Number* x, Roots roots = Roots::kFree) const {
    for (Index i = kFirstRow; i < plan_.core; i++) {
      x[i] *= stay(i, roots);
      add_scaled(x + i + 1, plan_.core - i - 1, x[i], core_[i] + i + 1);
    }
    backwards([&](const Step& step) CTMC_LAMBDA {
      Number inflow = x[step.position];
      for (Index i = kFirstRow; i < step.links; i++) {
        inflow += x[step.neighbour[i]] * slots[step.in + i];
      }
      x[step.position] = inflow * stay(step.position, roots);
    });
  }

  // The transpose. It turns rates of reward into what each state earns before it reaches one that
  // outlasts it.
  void solve_transposed(Number* reward, Roots roots = Roots::kFree) const {
    forwards([&](const Step& step) CTMC_LAMBDA {
      const Number earned = reward[step.position] * stay(step.position, roots);
      reward[step.position] = earned;
      for (Index i = 1; i < step.links; i++)
        reward[step.neighbour[i]] += slots[step.in + i] * earned;
    });
    for (Index i = plan_.core - 1; i > 0; i--) {
      const Number later = dot(core_[i] + i + 1, reward + i + 1, plan_.core - i - 1);
      reward[i] = (reward[i] + later) * stay(i, roots);
    }
  }

  // For h_k = earned_k + Σ_j P_kj h_j, fills the slot of each i and k with D_ik = h_k − h_i:
  //
  //     D_ik = earned_k + Σ_j P_kj D_ij.
  //
  // h itself is vast where the chain mixes slowly, and would lose the differences to rounding.
  void differences(const Number* earned, Number* d) const {
    const Matrix<Number> core{d, plan_.stride};
    d[0] = Number{};
    for (Index k = 1; k < plan_.core; k++) {
      fill(core[k], k, -earned[k]);
      add_product(core.from(k, 0), core_.from(k, 0), core, 1, k, k);
      for (Index i = 0; i < k; i++) core[i][k] = -core[k][i];
      core[k][k] = Number{};
    }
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
    const Matrix<Number> core{flows, plan_.stride};
    for (Index k = plan_.core - 1; k > 0; k--) {
      Number total{};
      for (Index i = 0; i < k; i++) {
        core[i][k] -= core[k][i];
        total += core[i][k];
      }
      add_product(core, core.from(0, k), core_.from(k, 0), k, 1, k);
      inflow[k] = total;
    }
    inflow[0] = Number{};
  }

 private:
  // The sink's row is the start distribution, which only wide numbers need.
  static constexpr Index kFirstRow = kPlain<Number> ? 1 : 0;
  // Up to this many states of the core go one by one, and not by matrix products.
  static constexpr Index kPanel = 4;

  struct Step {
    Index position, links;
    Index out, in;  // the first slots
    const std::int32_t* neighbour;
    const std::int32_t* detour;
  };

  CTMC_INLINE Number stay(Index k, Roots roots) const {
    return roots == Roots::kFixed ? where(!root[k], holding[k]) : holding[k];
  }

  CTMC_INLINE Step step_of(Index position) const {
    const Index step = plan_.states() - position, first = plan_.first_link[step];
    const Index links = plan_.first_link[step + 1] - first;
    const Index out = plan_.core * plan_.stride + 2 * first;
    return {position, links, out, out + links, plan_.neighbour.data + first, nullptr};
  }

  template <class Body>
  CTMC_INLINE void forwards(Body body) const {
    const std::int32_t* detour = plan_.detour.data;
    for (Index k = plan_.states(); k >= plan_.core; k--) {
      Step step = step_of(k);
      step.detour = std::exchange(detour, detour + step.links * step.links);
      body(step);
    }
  }

  template <class Body>
  CTMC_INLINE void backwards(Body body) const {
    const std::int32_t* detour = plan_.detour.data + plan_.detour.size;
    for (Index k = plan_.core; k <= plan_.states(); k++) {
      Step step = step_of(k);
      step.detour = detour -= step.links * step.links;
      body(step);
    }
  }

  // Turns the rates out of a state, the first of which is to the sink, into probabilities.
  CTMC_INLINE void pivot(Index k, Number* rates, Index count) {
    const Number outflow = sum<Number>(0, count, entries(rates));
    root[k] = is_zero(outflow);
    holding[k] = reciprocal(select(root[k], one<Number>(), outflow));
    scale(rates, count, holding[k]);
    rates[0] = select(root[k], one<Number>(), rates[0]);
  }

  static Index middle(Index low, Index high) {
    return high - (high - low + kPanel) / (2 * kPanel) * kPanel;
  }

  // Eliminates the core's states from `low` to `high`, whose rows the later states have reached.
  void eliminate_rows(Index low, Index high) {
    if (high - low <= kPanel) {
      for (Index k = high - 1; k >= low; k--) {
        pivot(k, core_[k], k);
        for (Index i = low; i < k; i++) add_scaled(core_[i], k, core_[i][k], core_[k]);
      }
      return;
    }
    const Index mid = middle(low, high);
    eliminate_rows(mid, high);
    update_panel(low, mid, mid, high);
    add_product(core_.from(low, 0), core_.from(low, mid), core_.from(mid, 0), mid - low, high - mid,
                mid);
    eliminate_rows(low, mid);
  }

  // Finds the rates from the rows `top` to `bottom` into the states `low` to `high`, at their
  // turns.
  void update_panel(Index top, Index bottom, Index low, Index high) {
    if (high - low <= kPanel) {
      for (Index k = high - 1; k > low; k--) {
        for (Index j = low; j < k; j++) {
          const Number jump = core_[k][j];
          for (Index i = top; i < bottom; i++) core_[i][j] += core_[i][k] * jump;
        }
      }
      return;
    }
    const Index mid = middle(low, high);
    update_panel(top, bottom, mid, high);
    add_product(core_.from(top, low), core_.from(top, mid), core_.from(mid, low), bottom - top,
                high - mid, mid - low);
    update_panel(top, bottom, low, mid);
  }

  const ChainPlan& plan_;
  const Matrix<Number> core_;
};

}  // namespace ctmc
