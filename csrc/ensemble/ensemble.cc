#include "ensemble/ensemble.h"

#include "batch/batch.h"

namespace ctmc {
namespace {

// Whether a row's first few logits are already so far apart that float32 is likely to underflow.
bool is_overconfident(const Job& job, Index row) {
  if (!job.value[kLogs] || job.value[kTemperature] || job.value[kCovered]) return false;
  const Part& part = job.value[kLogs].parts.front();
  const float* logits = static_cast<const float*>(part.data) + row * part.width;
  const Index count = std::min({Index{16}, part.width, job.ensemble.first_column(1)});
  bool found = false;
  each<float>(0, count, [&](auto at) CTMC_LAMBDA {
    const auto gap = at.only(magnitude(at(logits) - logits[0]));
    found |= any(where(gap < infinity<Lanes<float>>(), gap) > 48);
  });
  return found;
}

}  // namespace

bool solve_ensemble(const Job& job, const Threads& threads) {
  return solve_batch<Ensemble>(job, threads, 4 * job.ensemble.columns(),
                               [&](Index row) { return is_overconfident(job, row); });
}

}  // namespace ctmc
