// Runs the routines for large sparse chains on each row of a job.
#include "batch/batch.h"
#include "batch/interrupts.h"
#include "dense/hitting.h"
#include "dense/stationary.h"
#include "sparse/fronts.h"
#include "sparse/transient.h"

namespace ctmc {
namespace {

// Rows are solved side by side only while they have no more slots than this together.
constexpr Index kMostSlotsAtOnce = Index{1} << 24;

template <class Number>
using StationaryByFronts = Stationary<Number, Fronts<Number>>;
template <class Number>
using HittingByFronts = Hitting<Number, Fronts<Number>>;

// Eliminates the `wanted` rows in doubles, and again in wide numbers where those are not sound.
template <template <class> class Routine>
bool eliminate(const Job& job, const Threads& threads, Index cost,
               const std::vector<char>& wanted) {
  return share_rows(threads, job.rows, 1, cost, [&](Chunks& chunks) {
    Scratch scratch;
    Precision<Routine, Wide<double>> wide(job, scratch);
    Precision<Routine, double, decltype(wide)> doubles(job, scratch, &wide);
    do {
      for (Index row = chunks.begin(); row < chunks.end(); row++) {
        if (wanted[row] != 0) doubles.add(row);
      }
    } while (chunks.next());
  });
}

bool transients(const Job& job, const Threads& threads, Index cost) {
  return share_rows(threads, job.rows, 1, cost, [&](Chunks& chunks) {
    Scratch scratch;
    Transient routine(job, scratch);
    do {
      for (Index row = chunks.begin(); row < chunks.end(); row++) routine(&row);
    } while (chunks.next());
  });
}

bool solve(const Job& job, const Threads& threads) {
  const ChainPlan& plan = job.chain;
  const Index cost = plan.slots() + plan.edges();
  const Threads for_rows{std::clamp<Index>(kMostSlotsAtOnce / cost, 1, threads.count),
                         threads.schedule};
  if (job.value[kTimes]) return transients(job, for_rows, 8 * cost);
  std::vector<char> unsolved(job.rows, 1);
  if (plan.iteration.most_steps > 0 && !solve_by_iteration(job, threads, unsolved)) return false;
  if (plan.fronts.parent.size == 0) return true;
  return job.value[kTargets] ? eliminate<HittingByFronts>(job, for_rows, 8 * cost, unsolved)
                             : eliminate<StationaryByFronts>(job, for_rows, 8 * cost, unsolved);
}

}  // namespace

bool solve_by_fronts(const Job& job, const Threads& threads) {
  const Interrupts interrupts(job.chain.fronts.interruptible);
  Job running = job;
  running.chain.fronts.threads = &threads;
  running.chain.fronts.interrupts = &interrupts;
  if (solve(running, threads)) return true;
  interrupts.poll();
  return false;
}

}  // namespace ctmc
