// A chain's rates, read and checked.
#pragma once

#include "batch/scaled.h"
#include "dense/conventions.h"
#include "dense/edges.h"

namespace ctmc {

template <class Number>
class Rates : public Scaled<Number> {
 public:
  // They go to `values`, by edge, with 0 on the loops.
  Rates(Rows<Number>& rows, Scratch& scratch, Number* values)
      : Scaled<Number>(rows, scratch, kValues, kLogs, kForcing, values, rows.job.chain.edges()),
        block_(rows),
        conventions_(rows.job, scratch, *this) {}

  // As `Scaled::finish`.
  RealIn<Number> read(bool keeps_scale = false) {
    this->load();
    block_.good &= conventions_.hold();
    each_loop(block_.job.chain, [&](Index edge) { this->ignore(edge); });
    return this->finish(keeps_scale);
  }

 private:
  Rows<Number>& block_;
  Conventions<Number> conventions_;
};

}  // namespace ctmc
