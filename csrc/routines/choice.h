// Chooses a job's routine by its plan and its arrays.
#pragma once

#include <memory>

#include "dense/hitting.h"
#include "dense/stationary.h"
#include "dense/transient.h"
#include "ensemble/ctmc.h"
#include "ensemble/pooling.h"
#include "routines/routine.h"

namespace ctmc {

template <class Number>
AnyRoutine<Number>::AnyRoutine(const Job& job, Scratch& scratch) {
  if (job.is_ensemble()) {
    job.ensemble.rule == Rule::kCtmc ? choose<Ctmc<Number>>(job, scratch)
                                     : choose<Pooling<Number>>(job, scratch);
  } else if (job.value[kTimes]) {
    choose<DenseTransient<Number>>(job, scratch);
  } else if (job.value[kTargets]) {
    choose<Hitting<Number>>(job, scratch);
  } else {
    choose<Stationary<Number>>(job, scratch);
  }
}

template <class Number>
template <class Routine>
void AnyRoutine<Number>::choose(const Job& job, Scratch& scratch) {
  solve_ = [routine = std::make_shared<Routine>(job, scratch)](Block block) {
    return (*routine)(block);
  };
}

}  // namespace ctmc
