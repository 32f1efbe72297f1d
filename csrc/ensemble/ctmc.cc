#include "ensemble/ctmc.h"

#include "batch/batch.h"

namespace ctmc {

bool solve_ctmc(const Job& job, const Threads& threads) {
  return solve_batch<Ctmc>(job, threads, 4 * job.ensemble.columns(),
                           [&](Index row) { return is_overconfident(job, row); });
}

}  // namespace ctmc
