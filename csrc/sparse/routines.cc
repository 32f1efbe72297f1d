// Runs the routines for large sparse chains on each row of a job.
#include "batch/interrupts.h"
#include "dense/hitting.h"
#include "dense/stationary.h"
#include "sparse/fronts.h"
#include "sparse/iteration.h"
#include "sparse/transient.h"

namespace ctmc {
namespace {

// Rows are solved side by side only while they have no more factors and slots than this together.
constexpr Index kMostAtOnce = Index{1} << 24;

// The `Elimination` that a plan asks for, in the form in which the routines hold one.
class Chosen {
  static std::unique_ptr<Elimination> choose(const ChainPlan& plan, Scratch& scratch) {
    if (plan.iteration.proved != nullptr) return std::make_unique<Iteration>(plan, scratch);
    return std::make_unique<Fronts>(plan, scratch);
  }

  const std::unique_ptr<Elimination> method_;

 public:
  Chosen(const ChainPlan& plan, Scratch& scratch) : method_(choose(plan, scratch)) {}

  Exact *const slots = method_->slots, *const holding = method_->holding;
  bool* const root = method_->root;

  Index to_sink(Index k) const { return method_->to_sink(k); }
  Index from_sink(Index k) const { return method_->from_sink(k); }
  void eliminate() const { method_->eliminate(); }
  void solve_triangular(Exact* x) const { method_->solve_triangular(x); }
  void solve_transposed(Exact* reward) const { method_->solve_transposed(reward); }
  void propagate(Exact* h) const { method_->propagate(h); }
  void propagate_transposed(Exact* mass) const { method_->propagate_transposed(mass); }
  void differences(const Exact* earned, Exact* d) const { method_->differences(earned, d); }
  void reroute(const Exact* flows, Exact* inflow) const { method_->reroute(flows, inflow); }

  // A rare root spoils a derivative by a rate only as far as that rate is small. So if none is
  // tiny, doubles have the digits to spare, and a second elimination is saved.
  static bool any_root_serves(const ChainPlan& plan, const Exact* rates) {
    if (plan.iteration.proved != nullptr) return true;
    const Exact per_mean = exact(static_cast<double>(plan.edges())) *
                           reciprocal(sum<Exact>(0, plan.edges(), entries(rates)));
    for (Index e = 0; e < plan.edges(); e++) {
      if (plan.edge_slot[e] != 0 && rounded(rates[e] * per_mean) < 1e-4) return false;
    }
    return true;
  }
};

// The tables of a plan for `Iteration`. It keeps the states' own order, which tends to follow the
// chain's structure.
class InOwnOrder {
 public:
  explicit InOwnOrder(const ChainPlan& plan)
      : position_(plan.states()), source_(plan.edges()), target_(source_), slot_(source_) {
    std::iota(position_.begin(), position_.end(), 1);
    Entries renamed(plan.positions(), 1);  // A damaged plan may leave a position out.
    for (Index i = 0; i < plan.states(); i++) renamed[plan.position[i]] = position_[i];
    each_edge(plan, [&](Index e, Index source, Index target, Index /*slot*/) {
      source_[e] = renamed[source];
      target_[e] = renamed[target];
      slot_[e] = source == target ? 0 : static_cast<std::int32_t>(e + 1);
    });
  }

  void replace_in(ChainPlan& plan) const {
    plan.position = table(position_);
    plan.edge_source = table(source_);
    plan.edge_target = table(target_);
    plan.edge_slot = table(slot_);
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

// Solves the rows that are `left`. An iteration leaves those that it cannot prove.
template <class Routine>
bool solve_rows(const Job& job, const Threads& threads, Index row_cost, bool iterates,
                std::vector<char>& left) {
  return share_rows(threads, job.rows, 1, row_cost, [&](Chunks& chunks) {
    bool proved = true;
    Job own = job;
    own.chain.iteration.proved = iterates ? &proved : nullptr;
    Scratch scratch;
    Routine routine(own, scratch);
    do {
      for (Index row = chunks.begin(); row < chunks.end(); row++) {
        if (left[row] == 0) continue;
        routine(&row);
        left[row] = static_cast<char>(!std::exchange(proved, true) && routine.good());
        if (left[row] != 0) flag(job, row);
      }
    } while (chunks.next());
  });
}

}  // namespace

bool solve_by_fronts(const Job& job, const Threads& threads) {
  const Interrupts interrupts(job.interruptible);
  Job running = job;
  running.chain.fronts.threads = &threads;
  const ChainPlan& plan = job.chain;
  const auto solve = job.value[kTimes]     ? solve_rows<Transient>
                     : job.value[kTargets] ? solve_rows<Hitting<Exact, Chosen>>
                                           : solve_rows<Stationary<Exact, Chosen>>;
  std::vector<char> left(job.rows, 1);
  if (!job.value[kTimes] && plan.iteration.most_steps > 0) {
    const InOwnOrder tables(plan);
    Job iterated = running;
    tables.replace_in(iterated.chain);
    if (!solve(iterated, threads, 1000 * plan.positions(), true, left)) return false;
    if (plan.fronts.parent.size == 0 || std::count(left.begin(), left.end(), 1) == 0) return true;
  }
  const Index size = plan.fronts.factors + plan.slots();
  const Threads for_rows{std::clamp<Index>(kMostAtOnce / size, 1, threads.count), threads.schedule};
  return solve(running, for_rows, 8 * size, false, left);
}

}  // namespace ctmc
