#include "dense/stationary.h"

#include "batch/batch.h"

namespace ctmc {

namespace {
template <class Number>
using SmallStationary = Stationary<Number>;
}  // namespace

bool solve_stationary(const Job& job, const Threads& threads) {
  return solve_batch<SmallStationary>(job, threads, 0, [](Index /*row*/) { return false; });
}

}  // namespace ctmc
