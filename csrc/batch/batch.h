// Runs a routine on every row of a job: on all the threads, and in the cheapest sound numbers.
//
// A row is tried in float32, then in float64, and then in wide numbers, which never fail. What
// becomes of it depends on its own values alone, never on its neighbours or on the threads.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "batch/fields.h"
#include "batch/scratch.h"
#include "batch/threads.h"

namespace ctmc {

// One of those precisions. Rows wait on it until they fill the lanes.
template <template <class> class Routine, class Number, class Next = void>
class Precision {
 public:
  // The rows that it cannot solve go to the `next`.
  Precision(const Job& job, Scratch& scratch, Next* next = nullptr)
      : job_(job), scratch_(scratch), next_(next) {}

  void add(Index row) {
    rows_[count_++] = row;
    if (count_ == kRows<Number>) solve();
  }

  // Solves the rows that wait, however few.
  void solve() {
    const int count = std::exchange(count_, 0);
    if (count == 0) return;
    if (!routine_) routine_.emplace(job_, scratch_);
    std::fill(rows_.begin() + count, rows_.end(), rows_[count - 1]);
    [[maybe_unused]] const auto failed = !(*routine_)(rows_.data());
    if constexpr (!std::is_void_v<Next>) {
      if (!any(failed)) return;
      for (int r = 0; r < count; r++) {
        if (lane(failed, r)) next_->add(rows_[r]);
      }
    }
  }

 private:
  const Job& job_;
  Scratch& scratch_;
  Next* next_;
  std::array<Index, kRows<Number>> rows_{};
  int count_ = 0;
  std::optional<Routine<Number>> routine_;
};

// `is_hard(row)` guesses that float32 will fail, which saves trying it.
template <template <class> class Routine, class Float, class Double, class IsHard>
bool solve_rows(const Job& job, const Threads& threads, Index row_cost, IsHard is_hard) {
  // A tangent by a rate or probability is divided by the weakest flow, and so is its rounding
  // error.
  const bool skips_float = job.precise || job.long_sums || job.by_values();
  // A hard classifier nearly always leaves states that the chain never comes back to.
  const bool skips_plain = job.ensemble.hard && job.ensemble.rule == Rule::kCtmc;
  return share_rows(threads, job.rows, kRows<Float>, row_cost, [&](Chunks& chunks) {
    Scratch scratch;
    Precision<Routine, Wide<Double>> wide(job, scratch);
    Precision<Routine, Double, decltype(wide)> doubles(job, scratch, &wide);
    Precision<Routine, Float, decltype(doubles)> floats(job, scratch, &doubles);
    do {
      for (Index row = chunks.begin(), end = chunks.end(); row < end; row++) {
        if (skips_plain) {
          wide.add(row);
        } else if (skips_float || is_hard(row)) {
          doubles.add(row);
        } else {
          floats.add(row);
        }
      }
    } while (chunks.next());
    floats.solve();
    doubles.solve();
    wide.solve();
  });
}

template <template <class> class Routine, class IsHard>
bool solve_batch(const Job& job, const Threads& threads, Index columns, IsHard is_hard) {
  const ChainPlan& plan = job.chain;
  const Index cost =
      4 * (columns + plan.edges() + plan.detour.size + 8) + plan.core * plan.core * plan.core / 3;
  return job.by_lanes
             ? solve_rows<Routine, Lanes<float>, Lanes<double>>(job, threads, cost, is_hard)
             : solve_rows<Routine, float, double>(job, threads, cost, is_hard);
}

}  // namespace ctmc
