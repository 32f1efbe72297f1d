// Runs the routines for large sparse chains on each row of a job.
#include "batch/batch.h"
#include "dense/hitting.h"
#include "dense/stationary.h"
#include "sparse/fronts.h"
#include "sparse/fronts_transient.h"

namespace ctmc {
namespace {

// Rows are solved side by side only while they have no more slots than this together.
constexpr Index kMostSlotsAtOnce = Index{1} << 24;

template <class Number>
using StationaryByFronts = Stationary<Number, Fronts<Number>>;
template <class Number>
using HittingByFronts = Hitting<Number, Fronts<Number>>;

// Calls `solve(job, threads for the rows, cost of a row)`.
template <class Solve>
bool by_fronts(Job job, const Threads& threads, Solve solve) {
  const Index cost = job.chain.slots() + job.chain.edges();
  const Threads for_rows{std::clamp<Index>(kMostSlotsAtOnce / cost, 1, threads.count),
                         threads.schedule};
  job.chain.fronts.threads = &threads;
  return solve(job, for_rows, 8 * cost);
}

template <template <class> class Routine>
bool in_double_or_wide(const Job& job, const Threads& threads, Index cost) {
  return solve_rows<Routine, double, double>(job, threads, cost,
                                             [](Index /*row*/) { return true; });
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

}  // namespace

bool solve_by_fronts(const Job& job, const Threads& threads) {
  if (job.value[kTimes]) return by_fronts(job, threads, transients);
  if (job.value[kTargets]) return by_fronts(job, threads, in_double_or_wide<HittingByFronts>);
  return by_fronts(job, threads, in_double_or_wide<StationaryByFronts>);
}

}  // namespace ctmc
