#include "dense/transient.h"

#include "batch/batch.h"

namespace ctmc {

bool solve_transient(const Job& job, const Threads& threads) {
  // A second derivative of a logarithm is a difference of far larger terms.
  const bool is_hard = order_of(job) + static_cast<Index>(job.mode == Mode::kVjp) > 1;
  const Index n = job.chain.states();
  return solve_batch<DenseTransient>(job, threads, n * n * n,
                                     [=](Index /*row*/) { return is_hard; });
}

}  // namespace ctmc
