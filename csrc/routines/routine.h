// The routine that a job asks for, in one kind of number. Each kind is compiled by itself, so that
// the parts that the routines share are compiled once.
#pragma once

#include <functional>

#include "batch/fields.h"
#include "batch/scratch.h"

namespace ctmc {

template <class Number>
class AnyRoutine {
 public:
  AnyRoutine(const Job& job, Scratch& scratch);

  // Solves a block, and returns which rows are done.
  MaskIn<Number> operator()(Block block) { return solve_(block); }

 private:
  template <class Routine>
  void choose(const Job& job, Scratch& scratch);

  std::function<MaskIn<Number>(Block)> solve_;
};

}  // namespace ctmc
