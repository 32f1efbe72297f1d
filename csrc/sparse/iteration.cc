// Runs `stationary` and the hitting routines by iteration, on each row of a job.
#include "sparse/iteration.h"

#include "batch/batch.h"
#include "dense/hitting.h"
#include "dense/stationary.h"

namespace ctmc {
namespace {

// The tables of a plan for `Iteration`. It keeps the states' own order, which tends to follow the
// chain's structure.
class InOwnOrder {
 public:
  explicit InOwnOrder(const ChainPlan& plan) : position_(plan.states()) {
    std::iota(position_.begin(), position_.end(), 1);
    Entries renamed(plan.positions());
    for (Index i = 0; i < plan.states(); i++) renamed[plan.position[i]] = position_[i];
    each_edge(plan, [&](Index e, Index source, Index target, Index /*slot*/) {
      source_.push_back(renamed[source]);
      target_.push_back(renamed[target]);
      slot_.push_back(source == target ? 0 : static_cast<std::int32_t>(e + 1));
    });
  }

  void replace_in(ChainPlan& plan) const {
    plan.position = table(position_);
    plan.edge_source = table(source_);
    plan.edge_target = table(target_);
    plan.edge_slot = table(slot_);
    plan.fronts.slots = plan.edges() + 1;
  }

 private:
  using Entries = std::vector<std::int32_t>;
  static Table table(const Entries& x) { return {x.data(), static_cast<Index>(x.size())}; }

  Entries position_, source_, target_, slot_;
};

// Calls `body` with the start of a row of floats.
template <class Body>
void with_row(const Part& part, Index row, Body body) {
  if (part.type == Type::kFloat) {
    body(static_cast<float*>(part.data) + row * part.width);
  } else {
    body(static_cast<double*>(part.data) + row * part.width);
  }
}

// A row that is not proved has no derivative, unless what is pushed or pulled through it is 0.
void flag(const Job& job, Index row) {
  for (const Part& part : job.value[kStatus].parts) {
    auto& status = static_cast<std::int32_t*>(part.data)[row];
    status = std::max(status, static_cast<std::int32_t>(Status::kNotConverged));
  }
  bool moves = false;
  for (const bool results : {false, true}) {
    for (Index name = 0; name < kNames; name++) {
      if (results != ((name >= kProbs) == (job.mode == Mode::kJvp))) continue;
      for (const Part& part : job.tangent[name].parts) {
        with_row(part, row, [&](auto* x) {
          if (results) std::fill_n(x, part.width, moves ? NAN : 0);
          moves |= std::any_of(x, x + part.width, [](auto entry) { return entry != 0; });
        });
      }
    }
  }
}

template <class Routine>
bool iterate_rows(const Job& job, const Threads& threads, std::vector<char>& unproved) {
  const InOwnOrder tables(job.chain);
  return share_rows(threads, job.rows, 1, 1000 * job.chain.positions(), [&](Chunks& chunks) {
    bool proved = true;
    Job own = job;
    tables.replace_in(own.chain);
    own.chain.iteration.proved = &proved;
    Scratch scratch;
    Routine routine(own, scratch);
    do {
      for (Index row = chunks.begin(); row < chunks.end(); row++) {
        routine(&row);
        unproved[row] = static_cast<char>(!std::exchange(proved, true) && routine.good());
        if (unproved[row] != 0) flag(job, row);
      }
    } while (chunks.next());
  });
}

}  // namespace

bool solve_by_iteration(const Job& job, const Threads& threads, std::vector<char>& unproved) {
  using Number = Wide<double>;
  return job.value[kTargets] ? iterate_rows<Hitting<Number, Iteration>>(job, threads, unproved)
                             : iterate_rows<Stationary<Number, Iteration>>(job, threads, unproved);
}

}  // namespace ctmc
