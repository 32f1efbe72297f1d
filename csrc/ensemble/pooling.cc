#include "ensemble/pooling.h"

#include "batch/batch.h"

namespace ctmc {

bool solve_pooling(const Job& job, const Threads& threads) {
  const bool sums_probs = !job.ensemble.multiplies() && !job.ensemble.hard;
  return solve_batch<Pooling>(job, threads, 4 * job.ensemble.columns(),
                              [&](Index row) { return sums_probs && is_overconfident(job, row); });
}

}  // namespace ctmc
