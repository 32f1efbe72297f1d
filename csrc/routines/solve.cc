// Runs a routine on every row of a job: on all the threads, and in the cheapest sound numbers.
//
// A row is tried in float32, then in float64, and then in wide numbers, which never fail. What
// becomes of it depends on its own values alone, never on its neighbours or on the threads.
#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "batch/interrupts.h"
#include "batch/threads.h"
#include "routines/routine.h"

namespace ctmc {
namespace {

// A routine in one kind of number. Rows wait on it until they fill the lanes.
template <class Number, class Next = void>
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
  std::optional<AnyRoutine<Number>> routine_;
};

// Whether a row's first few logits are already so far apart that float32 is likely to underflow.
bool is_overconfident(const Job& job, Index row) {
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

// Whether that test applies: the rule sums probabilities, and the logits are used as they are.
bool may_be_overconfident(const Job& job) {
  return job.is_ensemble() && !job.ensemble.multiplies() && !job.ensemble.hard &&
         job.value[kLogs] && !job.value[kTemperature] && !job.value[kCovered];
}

bool needs_doubles(const Job& job) {
  // A tangent by a rate or probability is divided by the weakest flow, and so is its rounding
  // error. A transient's second derivative is a difference of far larger terms.
  const Index order = job.directions() + static_cast<Index>(job.mode == Mode::kVjp);
  return job.precise || job.long_sums || job.by_values() || order > 1;
}

// About how many multiplications a row takes.
Index row_cost(const Job& job) {
  const ChainPlan& plan = job.chain;
  const Index n = plan.states();
  const Index own = job.is_ensemble()   ? 4 * job.ensemble.columns()
                    : job.value[kTimes] ? n * n * n
                                        : 0;
  return 4 * (own + plan.edges() + plan.detour.size + 8) + plan.core * plan.core * plan.core / 3;
}

template <class Float, class Double>
bool solve_rows(const Job& job, const Threads& threads) {
  const bool skips_float = needs_doubles(job), guesses = may_be_overconfident(job);
  // A hard classifier nearly always leaves states that the chain never comes back to.
  const bool skips_plain = job.ensemble.hard && job.ensemble.rule == Rule::kCtmc;
  return share_rows(threads, job.rows, kRows<Float>, row_cost(job), [&](Chunks& chunks) {
    Scratch scratch;
    Precision<Wide<Double>> wide(job, scratch);
    Precision<Double, decltype(wide)> doubles(job, scratch, &wide);
    Precision<Float, decltype(doubles)> floats(job, scratch, &doubles);
    do {
      for (Index row = chunks.begin(), end = chunks.end(); row < end; row++) {
        if (skips_plain) {
          wide.add(row);
        } else if (skips_float || (guesses && is_overconfident(job, row))) {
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

}  // namespace

bool solve_batch(const Job& job, const Threads& threads) {
  // Listening takes four system calls, which a short job would notice.
  const Interrupts interrupts(job.interruptible && job.rows > (Index{1} << 24) / row_cost(job));
  return job.by_lanes ? solve_rows<Lanes<float>, Lanes<double>>(job, threads)
                      : solve_rows<float, double>(job, threads);
}

}  // namespace ctmc
