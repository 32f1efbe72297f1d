// One call's plan and arrays. Nothing here knows XLA, or the width of a vector.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace ctmc {

using Index = std::ptrdiff_t;

struct Table {
  const std::int32_t* data = nullptr;
  Index size = 0;

  Index operator[](Index i) const { return data[i]; }
};

struct Threads;

// A large chain has fronts in place of a core and steps. See fronts.py and fronts_tree.h.
//
// After slot 0, it has a slot for each edge, in the order of the fronts. Then each position has one
// for its rate to the sink, and then one for that from the sink.
struct FrontPlan {
  Table first_pivot, first_link, first_edge;  // of each front, and then how many there are
  Table parent;                               // an earlier front, or −1
  Table neighbour, place;  // of each link: its position, and its index in the parent
  Table row, column;       // of each edge's slot, in its front
  Index slots = 0, factors = 0;
  const Threads* threads = nullptr;

  Index pivots(Index front) const { return first_pivot[front + 1] - first_pivot[front]; }
  Index border(Index front) const { return first_link[front + 1] - first_link[front]; }
};

// Whether a large chain is iterated before its fronts are tried, and how far. See iteration.h.
// For a transient, the steps are those of a strict run. See stages.h.
struct IterationPlan {
  Index most_steps = 0;    // in each solve
  double tolerance = 0;    // the relative error to prove
  bool* proved = nullptr;  // becomes false when a solve fails
};

// Where a chain's rates go, and the order in which its states are eliminated. See tables.py.
//
// Each state has a position, and the last position goes first. Position 0 is the *sink*, which
// neighbours every state and is never eliminated. Each rate lives in a slot. The first slots are
// the dense matrix of the core, and then each step has its rates out followed by its rates in.
struct ChainPlan {
  bool dense = false;  // whether the edges are a whole matrix, and so have no tables
  Index core = 0, stride = 0;
  Table position;    // of each state
  Table first_link;  // of each step, and then the number of links
  Table neighbour;   // the position at the far end of each link; a step's first is the sink
  Table detour;      // for each step and each pair of its links, the slot that joins their ends
  Table edge_source, edge_target;  // positions
  Table edge_slot;                 // 0 for a loop
  FrontPlan fronts;
  IterationPlan iteration;

  Index states() const { return position.size; }
  Index positions() const { return position.size + 1; }
  Index steps() const { return first_link.size - 1; }
  Index edges() const { return dense ? states() * states() : edge_slot.size; }
  Index slots() const { return core * stride + 2 * neighbour.size + fronts.slots; }
};

// In the order of `_RULES` in rules/native.py.
enum class Rule : std::uint8_t { kCtmc, kMean, kMMean, kProd, kMProd };

// An ensemble's columns. See layout.py. A *run* is consecutive columns of one cell, whose classes
// are consecutive too. Atoms and classifiers have positions, which under `kCtmc` are those of the
// chain. Its edges lead from each cell's atom to its classifier, and then back.
struct EnsemblePlan {
  Rule rule = Rule::kCtmc;
  bool hard = false;  // whether each classifier gives all its mass to its top class
  Index positions = 0;
  Table first_run, first_cell;  // of each classifier, and then how many there are
  Table run_column;             // the first of each run, and then the number of columns
  Table run_class, run_cell;
  Table class_atom, cell_atom, classifier;  // positions

  bool multiplies() const { return rule == Rule::kProd || rule == Rule::kMProd; }
  Index classifiers() const { return first_run.size - 1; }
  Index cells() const { return first_cell[classifiers()]; }
  Index classes() const { return class_atom.size; }
  Index columns() const { return run_column[run_class.size]; }
  Index first_column(Index classifier) const { return run_column[first_run[classifier]]; }
};

// The inputs and then the outputs, in the order of `Field` in derivative.py, which defines them.
enum Name : std::uint8_t {
  kValues,  // probabilities or rates
  kLogs,    // logits or the logarithms of rates
  kTemperature,
  kBias,
  kCovered,
  kWeights,
  kLogWeights,
  kInitial,
  kLogInitial,
  kTargets,
  kTimes,
  kForcing,  // These three have only tangents.
  kWeightForcing,
  kStartForcing,
  kProbs,
  kLogProbs,
  kRelevance,
  kState,
  kPrediction,
  kStatus,
  kResidual,
  kNames
};

enum class Status : std::uint8_t { kOk = 0, kNotUnique = 1, kNotConverged = 2, kInvalidInput = 3 };
enum class Type : std::uint8_t { kFloat, kDouble, kBool, kInt };

// Some consecutive columns of a field, for every row.
struct Part {
  void* data;
  Type type;
  Index first, width;
};

// A matrix with a row for each row of the batch. Columns in no part are 0, or are not wanted.
struct Field {
  std::vector<Part> parts;

  explicit operator bool() const { return !parts.empty(); }
};

// `kJvp` takes the inputs' tangents to the outputs', and `kVjp` is its transpose.
enum class Mode : std::uint8_t { kValue, kJvp, kVjp };

struct Job {
  Mode mode = Mode::kValue;
  bool precise = false;    // whether the arrays are float64
  bool by_lanes = false;   // whether the lanes hold rows, or else consecutive entries of one row
  bool long_sums = false;  // whether float32 would lose too much to rounding
  bool timed = false;      // whether the time to the targets is wanted, or else the chance of each
  bool interruptible = false;  // whether Ctrl-C should stop it
  Index answers = 1;           // for each state: one for each set of targets, or for each time
  Index rows = 0;
  ChainPlan chain;
  EnsemblePlan ensemble;
  std::array<Field, kNames> value, tangent;

  bool is_ensemble() const { return ensemble.positions > 0; }
  // How many directions follow each input of a dense transient.
  Index directions() const { return static_cast<Index>(value[kTimes].parts.size()) - 1; }
  // Whether an output or its tangent takes part.
  bool has(Name name) const { return value[name] || tangent[name]; }
  // Whether the inputs' tangents are given as a forcing.
  bool forced() const {
    return tangent[kForcing] || tangent[kWeightForcing] || tangent[kStartForcing];
  }
  // Whether a derivative is by rates or probabilities themselves, or by weights themselves.
  bool by_values() const { return tangent[kValues] || (tangent[kForcing] && value[kValues]); }
  bool by_weights() const {
    return tangent[kWeights] || (tangent[kWeightForcing] && value[kWeights]);
  }
};

struct Threads {
  Index count = 1;
  std::function<void(std::function<void()>)> schedule;
};

// Each runs a job that has passed its check in checks.h, and says whether there was the memory.
bool solve_batch(const Job& job, const Threads& threads);
bool solve_by_fronts(const Job& job, const Threads& threads);

}  // namespace ctmc
