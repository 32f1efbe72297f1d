// The fronts of a plan as a tree, which threads climb or descend together.
#pragma once

#include <functional>
#include <vector>

#include "batch/job.h"

namespace ctmc {

// A dense matrix over a border of states that stay, and then the pivots that it eliminates.
//
// Its factors are the pivots' rows, and then the border's rates into the pivots.
struct Front {
  Index index, parent;
  Index border, pivots;
  Index first;                    // the position of the first pivot
  Index factor;                   // the first
  const std::int32_t* neighbour;  // the position of each state of the border, the sink first
  const std::int32_t* place;      // its index in the parent's matrix
  Index child = -1, sibling = -1;

  Index size() const { return border + pivots; }
  Index factors() const { return pivots * (size() + border); }
  // About how many multiplications eliminate it.
  Index cost() const { return pivots * size() * (size() + 2 * border) / 3; }
};

class FrontTree {
 public:
  explicit FrontTree(const FrontPlan& plan);

  // Each after its parent.
  std::vector<Front> fronts;

  // Calls `body` for each front after its children, or before them, on any thread.
  void upwards(const std::function<void(const Front&)>& body) const;
  void downwards(const std::function<void(const Front&)>& body) const;

  // Calls `body(begin, end)` on any thread for blocks of rows, each of about `row_cost`.
  void in_blocks(Index rows, Index block, Index row_cost,
                 const std::function<void(Index, Index)>& body) const;

 private:
  // A small subtree or a single large front, with parents first.
  using Task = std::vector<Index>;
  // Tasks that can run at once.
  struct Wave {
    std::vector<Task> tasks;
    Index cost = 0;
  };

  void share(Index count, Index cost, const std::function<void(Index)>& body) const;

  const Threads& threads_;
  std::vector<Wave> waves_;
};

}  // namespace ctmc
