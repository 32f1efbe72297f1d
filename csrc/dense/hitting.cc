#include "dense/hitting.h"

#include "batch/batch.h"

namespace ctmc {

namespace {
template <class Number>
using SmallHitting = Hitting<Number>;
}  // namespace

bool solve_hitting(const Job& job, const Threads& threads) {
  return solve_batch<SmallHitting>(job, threads, 0, [](Index /*row*/) { return false; });
}

}  // namespace ctmc
