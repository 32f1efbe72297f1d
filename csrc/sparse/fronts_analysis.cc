// Groups the states of a large chain into fronts, from its pattern alone. fronts.py calls these.
//
// A state's *parent* is the first to go among the neighbours that it has at its own turn. Its other
// neighbours are then its parent's too, so states that follow each other up this tree have nearly
// the same neighbours, and can share one dense matrix.
#include <algorithm>
#include <new>
#include <numeric>
#include <vector>

#include "batch/job.h"

namespace ctmc {
namespace {

using Indices = std::vector<Index>;
constexpr Index kNone = -1;

// The undirected graph, in compressed rows.
struct Graph {
  Index size;
  const Index *first, *neighbour;

  template <class Body>
  void each_neighbour(Index state, Body body) const {
    for (Index i = first[state]; i < first[state + 1]; i++) body(neighbour[i]);
  }
};

// Sets of states, each named by its highest in the tree.
class Sets {
 public:
  explicit Sets(Index size) : above_(size) { std::iota(above_.begin(), above_.end(), 0); }

  void join(Index top, Index parent) { above_[top] = parent; }
  Index top(Index state) {
    while (above_[state] != state) state = above_[state] = above_[above_[state]];
    return state;
  }

 private:
  Indices above_;
};

// The tree when the states go in the order of their numbers (Liu, 1986).
Indices parents(const Graph& graph) {
  Indices parent(graph.size, kNone);
  Sets subtrees(graph.size);
  for (Index k = 0; k < graph.size; k++) {
    graph.each_neighbour(k, [&](Index i) {
      if (const Index top = subtrees.top(i); top < k) subtrees.join(top, parent[top] = k);
    });
  }
  return parent;
}

// An order with the same fill, in which each subtree is consecutive and ends with its top.
Indices postorder(const Indices& parent) {
  const auto size = static_cast<Index>(parent.size());
  Indices weight(size, 1), free(size), order(size);
  for (Index k = 0; k < size; k++) {
    if (parent[k] != kNone) weight[parent[k]] += weight[k];
  }
  for (Index k = size - 1, free_at_top = size; k >= 0; k--) {
    Index& end = parent[k] == kNone ? free_at_top : free[parent[k]];
    order[free[k] = end - 1] = k;
    end -= weight[k];
  }
  return order;
}

// How many neighbours each state has at its turn, in about the time that it takes to read the graph
// (Gilbert, Ng and Peyton, 1994).
//
// A state neighbours those on the paths that lead up to it from its first neighbours. So add 1 at
// the start of each path, take 1 away where it joins another or ends, and sum over subtrees.
Indices degrees(const Graph& graph, const Indices& parent, const Indices& order) {
  Indices degree(graph.size), previous(graph.size, kNone);
  Sets subtrees(graph.size);
  for (const Index k : order) {
    graph.each_neighbour(k, [&](Index i) {
      if (i <= k) return;
      degree[k]++;
      degree[previous[i] == kNone ? i : subtrees.top(previous[i])]--;
      previous[i] = k;
    });
    if (parent[k] == kNone) continue;
    subtrees.join(k, parent[k]);
    degree[parent[k]] += degree[k];
  }
  return degree;
}

// Joins a front to its parent's wherever that stores few zeros.
void find_fronts(const Graph& graph, Index* front, Index* above, Index* border) {
  const Indices parent = parents(graph), order = postorder(parent);
  const Indices degree = degrees(graph, parent, order);
  Indices pivots(graph.size, 1), zeros(graph.size);
  std::vector<bool> joins(graph.size);
  for (const Index k : order) {
    const Index up = parent[k];
    if (up == kNone) continue;
    const Index count = pivots[k] + pivots[up];
    const Index wasted = zeros[k] + zeros[up] + pivots[k] * (pivots[up] + degree[up] - degree[k]);
    joins[k] = wasted <= 32 + count * (count / 2 + degree[up]) / 16;
    if (!joins[k]) continue;
    pivots[up] = count;
    zeros[up] = wasted;
  }
  for (Index turn = graph.size - 1, fronts = 0; turn >= 0; turn--) {
    const Index k = order[turn], up = parent[k] == kNone ? kNone : front[parent[k]];
    front[k] = joins[k] ? up : fronts++;
    if (joins[k]) continue;
    above[front[k]] = up;
    border[front[k]] = degree[k] + 1;
  }
}

}  // namespace
}  // namespace ctmc

using ctmc::Index;

#pragma GCC visibility push(default)

// For states that go in the order of their numbers, finds the front of each, and each front's
// parent and the size of its border, with the sink. Says whether there was the memory.
extern "C" bool ctmc_find_fronts(Index size, const Index* first, const Index* neighbour,
                                 Index* front, Index* parent, Index* border) {
  try {
    ctmc::find_fronts({size, first, neighbour}, front, parent, border);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// For states that are numbered front by front, appends each one's position to the borders that it
// is in. Those already hold the sink, and `end` is where each ends so far.
extern "C" void ctmc_fill_borders(Index size, const Index* first, const Index* neighbour,
                                  const Index* front, const Index* parent, Index* end,
                                  Index* borders) {
  const ctmc::Graph graph{size, first, neighbour};
  for (Index k = 0; k < size; k++) {
    graph.each_neighbour(k, [&](Index i) {
      for (Index f = front[i]; f > front[k] && borders[end[f] - 1] != k + 1; f = parent[f]) {
        borders[end[f]++] = k + 1;
      }
    });
  }
}

#pragma GCC visibility pop
