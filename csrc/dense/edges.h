// Walks along a chain's edges, dense or listed, and moves vectors between states and positions.
#pragma once

#include <algorithm>

#include "vectors/packs.h"

namespace ctmc {

// Calls `body(edge, source, target, slot)`.
template <class Body>
CTMC_INLINE void each_edge(const ChainPlan plan, Body body) {
  if (!plan.dense) {
    for (Index e = 0; e < plan.edges(); e++) {
      body(e, plan.edge_source[e], plan.edge_target[e], plan.edge_slot[e]);
    }
    return;
  }
  for (Index i = 1, n = plan.states(); i <= n; i++) {
    for (Index j = 1; j <= n; j++) body((i - 1) * n + j - 1, i, j, i * plan.stride + j);
  }
}

// Calls `body(edge)` for each edge from a state to itself.
template <class Body>
void each_loop(const ChainPlan& plan, Body body) {
  for (Index edge = 0; edge < plan.edges(); edge += plan.dense ? plan.states() + 1 : 1) {
    if (plan.dense || plan.edge_source[edge] == plan.edge_target[edge]) body(edge);
  }
}

// Puts the rates in their slots. The sink's slots are left to the caller.
template <class Number>
void place_rates(const ChainPlan& plan, const Number* rates, Number* slots) {
  if (plan.dense) {
    const Index n = plan.states();
    for (Index i = 0; i < n; i++) {
      assign(slots + (i + 1) * plan.stride + 1, 0, n, entries(rates + i * n));
    }
  } else {
    fill(slots, plan.slots());
    for (Index e = 0; e < plan.edges(); e++) slots[plan.edge_slot[e]] += rates[e];
  }
}

template <class Number>
void by_state(const ChainPlan& plan, const Number* from, Number* to) {
  for (Index i = 0; i < plan.states(); i++) to[i] = from[plan.position[i]];
}

template <class Number>
void by_position(const ChainPlan& plan, const Number* from, Number* to) {
  to[0] = Number{};
  for (Index i = 0; i < plan.states(); i++) to[plan.position[i]] = from[i];
}

}  // namespace ctmc
