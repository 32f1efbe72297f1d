#include "sparse/fronts_tree.h"

#include <algorithm>
#include <new>
#include <utility>

#include "batch/interrupts.h"
#include "batch/threads.h"

namespace ctmc {
namespace {

// Moving a front's entries takes as long as this many multiplications each.
constexpr Index kEntryCost = 8;
constexpr Index kTasksForEachThread = 16;

Index work_of(const Front& front) {
  return front.cost() + kEntryCost * front.size() * front.size();
}

}  // namespace

FrontTree::FrontTree(const FrontPlan& plan) : threads_(*plan.threads) {
  const Index count = plan.parent.size;
  fronts.reserve(count);
  for (Index f = 0, factor = 0; f < count; f++) {
    const Index link = plan.first_link[f];
    Front& front = fronts.emplace_back(Front{f, plan.parent[f], plan.border(f), plan.pivots(f),
                                             plan.first_pivot[f] + 1, factor,
                                             plan.neighbour.data + link, plan.place.data + link});
    if (front.parent >= 0) front.sibling = std::exchange(fronts[front.parent].child, f);
    factor += front.factors();
  }

  Index total = 0;
  for (const Front& front : fronts) total += work_of(front);
  const Index most = total / (kTasksForEachThread * threads_.count);
  std::vector<Index> subtree_work(count), wave(count), task(count);
  for (Index f = count - 1; f >= 0; f--) {
    subtree_work[f] += work_of(fronts[f]);
    const Index parent = fronts[f].parent;
    if (parent < 0) continue;
    subtree_work[parent] += subtree_work[f];
    if (subtree_work[parent] > most) wave[parent] = std::max(wave[parent], wave[f] + 1);
  }
  for (const Front& front : fronts) {
    const Index f = front.index;
    if (wave[f] >= static_cast<Index>(waves_.size())) waves_.resize(wave[f] + 1);
    auto& [tasks, cost] = waves_[wave[f]];
    const bool follows = front.parent >= 0 && wave[front.parent] == 0;
    task[f] = follows ? task[front.parent] : static_cast<Index>(tasks.size());
    (follows ? tasks[task[f]] : tasks.emplace_back()).push_back(f);
    cost += work_of(front);
  }
}

void FrontTree::upwards(const std::function<void(const Front&)>& body) const {
  for (const Wave& wave : waves_) {
    share(static_cast<Index>(wave.tasks.size()), wave.cost, [&](Index t) {
      std::for_each(wave.tasks[t].rbegin(), wave.tasks[t].rend(),
                    [&](Index f) { body(fronts[f]); });
    });
  }
}

void FrontTree::downwards(const std::function<void(const Front&)>& body) const {
  std::for_each(waves_.rbegin(), waves_.rend(), [&](const Wave& wave) {
    share(static_cast<Index>(wave.tasks.size()), wave.cost, [&](Index t) {
      for (const Index f : wave.tasks[t]) body(fronts[f]);
    });
  });
}

void FrontTree::in_blocks(Index rows, Index block, Index row_cost,
                          const std::function<void(Index, Index)>& body) const {
  // A product's multiplications are several times as quick as those that `share_rows` counts.
  share((rows + block - 1) / block, rows * row_cost / kEntryCost,
        [&](Index i) { body(i * block, std::min(rows, (i + 1) * block)); });
}

void FrontTree::share(Index count, Index cost, const std::function<void(Index)>& body) const {
  const auto work = [&](Chunks& chunks) {
    do {
      for (Index i = chunks.begin(); i < chunks.end(); i++) {
        Interrupts::poll();
        body(i);
      }
    } while (chunks.next());
  };
  if (!share_rows(threads_, count, 1, cost / count + 1, work)) throw std::bad_alloc();
}

}  // namespace ctmc
