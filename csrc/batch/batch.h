// Gathers rows into blocks for a routine, and hands those that fail to wider numbers.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "batch/fields.h"
#include "batch/interrupts.h"
#include "batch/scratch.h"
#include "batch/threads.h"

namespace ctmc {

// A routine in one kind of number. Rows wait on it until they fill the lanes.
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
    Interrupts::poll();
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

}  // namespace ctmc
