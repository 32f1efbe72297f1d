// Reads a call's plan and arrays into a job, and checks all that the routines will index with.
#pragma once

#include <stdexcept>
#include <vector>

#include "batch/job.h"

namespace ctmc {

// An operand or a result, and what it holds.
struct Array {
  Index name;
  bool is_tangent, is_result;
  Index rows;
  Part part;
};

// Each throws `std::invalid_argument`, naming what is wrong.
Job chain_job(Table plan, Index mode, const std::vector<Array>& arrays);
Job ensemble_job(Table plan, Index mode, const std::vector<Array>& arrays);
Job fronts_job(Table plan, Index mode, const std::vector<Array>& arrays);

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

}  // namespace ctmc
