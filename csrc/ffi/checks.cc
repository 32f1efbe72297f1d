#include "ffi/checks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace ctmc {
namespace {

using Widths = std::array<Index, kNames>;
constexpr Index kNotTaken = -1;
constexpr Index kLargestCore = 1 << 15, kMostCopies = 16;

// A plan is a list of tables, each after its length.
class TableReader {
 public:
  explicit TableReader(Table plan) : rest_(plan) {}

  Table next() {
    require(rest_.size > 0 && rest_[0] >= 0 && rest_[0] < rest_.size, "the plan is cut short");
    const Table table{rest_.data + 1, rest_[0]};
    rest_ = {table.data + table.size, rest_.size - table.size - 1};
    return table;
  }

  // A table of `size` entries, each from `low` up to but not including `high`.
  Table next(Index size, Index low, Index high) {
    const Table table = next(low, high);
    require(table.size == size, "a table of the plan has the wrong length");
    return table;
  }

  Table next(Index low, Index high) {
    const Table table = next();
    require(high <= INT32_MAX, "the plan is too large");
    const auto first = static_cast<std::int32_t>(low), end = static_cast<std::int32_t>(high);
    int strays = 0;
    for (Index i = 0; i < table.size; i++) {
      strays |= static_cast<int>(table.data[i] < first) | static_cast<int>(table.data[i] >= end);
    }
    require(strays == 0, "an index of the plan is out of range");
    return table;
  }

  // Where each of some groups starts, none of them empty, and then where the last ends.
  Table starts() {
    const Table table = next();
    bool rising = table.size > 0 && table[0] == 0;
    for (Index i = 1; i < table.size; i++) rising &= table[i - 1] < table[i];
    require(rising, "the offsets of the plan do not rise from 0");
    return table;
  }

 private:
  Table rest_;
};

Index last(Table starts) { return starts[starts.size - 1]; }

// Every plan begins with these.
Job read_options(TableReader& reader) {
  const Table options = reader.next(4, 0, INT32_MAX);
  Job job;
  job.by_lanes = options[0] != 0;
  job.long_sums = options[1] != 0;
  job.timed = options[2] != 0;
  job.answers = options[3];
  return job;
}

ChainPlan read_chain(TableReader& reader) {
  ChainPlan plan;
  const Table sizes = reader.next(3, 0, kLargestCore);
  plan.dense = sizes[0] != 0;
  plan.core = sizes[1];
  plan.stride = sizes[2];
  require(plan.core >= 2 && plan.stride >= plan.core, "the core of the plan has no room");
  plan.first_link = reader.starts();
  require(!plan.dense || plan.steps() == 0, "a dense plan has steps");
  const Index positions = plan.core + plan.steps();
  plan.position = reader.next(positions - 1, 1, positions);
  plan.neighbour = reader.next(last(plan.first_link), 0, positions);
  Index detours = 0;
  for (Index step = 0; step < plan.steps(); step++) {
    const Index links = plan.first_link[step + 1] - plan.first_link[step];
    detours += links * links;
  }
  plan.detour = reader.next(detours, 0, plan.slots());
  plan.edge_slot = reader.next(0, plan.slots());
  plan.edge_source = reader.next(plan.edge_slot.size, 1, positions);
  plan.edge_target = reader.next(plan.edge_slot.size, 1, positions);
  return plan;
}

EnsemblePlan read_ensemble(TableReader& reader) {
  EnsemblePlan plan;
  const Table sizes = reader.next(3, 0, INT32_MAX);
  require(sizes[0] <= static_cast<Index>(Rule::kMProd), "the rule is unknown");
  plan.rule = static_cast<Rule>(sizes[0]);
  plan.hard = sizes[1] != 0;
  plan.positions = sizes[2];
  plan.first_run = reader.starts();
  plan.first_cell = reader.starts();
  plan.run_column = reader.starts();
  const Index runs = last(plan.first_run);
  require(runs > 0 && plan.first_cell.size == plan.first_run.size &&
              plan.run_column.size == runs + 1 &&
              plan.positions <= 1 + plan.cells() + plan.classifiers(),
          "the tables of the classifiers do not match");
  plan.classifier = reader.next(plan.classifiers(), 1, plan.positions);
  plan.cell_atom = reader.next(plan.cells(), 1, plan.positions);
  plan.class_atom = reader.next(1, plan.positions);
  plan.run_class = reader.next(runs, 0, plan.classes());
  plan.run_cell = reader.next(runs, 0, plan.cells());
  bool fits = true;
  for (Index r = 0; r < runs; r++) {
    fits &= plan.run_class[r] + plan.run_column[r + 1] - plan.run_column[r] <= plan.classes();
  }
  require(fits, "a run of the plan passes the last class");
  return plan;
}

// With no fronts, the plan is the edges alone.
ChainPlan read_fronts(TableReader& reader) {
  const Index states = reader.next(1, 1, INT32_MAX)[0];
  ChainPlan plan;
  FrontPlan& fronts = plan.fronts;
  fronts.first_pivot = reader.starts();
  fronts.first_link = reader.starts();
  const Index count = fronts.first_pivot.size - 1;
  require(fronts.first_link.size == count + 1 && (count == 0 || last(fronts.first_pivot) == states),
          "the fronts of the plan do not match its chain");
  fronts.parent = reader.next(count, -1, count);
  fronts.neighbour = reader.next(last(fronts.first_link), 0, states + 1);
  fronts.place = reader.next(last(fronts.first_link), 0, states + 1);
  plan.position = reader.next(states, 1, states + 1);
  plan.edge_source = reader.next(1, states + 1);
  const Index edges = plan.edge_source.size;
  plan.edge_target = reader.next(edges, 1, states + 1);
  plan.edge_slot = reader.next(edges, 0, edges + 1);
  fronts.slots = 1 + edges + 2 * plan.positions();
  fronts.row = reader.next(count == 0 ? 0 : edges, 0, kLargestCore);
  fronts.column = reader.next(fronts.row.size, 0, kLargestCore);
  fronts.first_edge = reader.next(count + 1, 0, fronts.row.size + 1);
  for (Index f = 0; f < count; f++) {
    const Index parent = fronts.parent[f], size = fronts.border(f) + fronts.pivots(f);
    require(parent < f && size <= states + 1 && size <= kLargestCore, "a front is out of place");
    const Index room = parent < 0 ? 1 : fronts.border(parent) + fronts.pivots(parent);
    const std::int32_t* place = fronts.place.data + fronts.first_link[f];
    require(*std::max_element(place, place + fronts.border(f)) < room, "a front passes its parent");
    Index farthest = 0;
    for (Index e = fronts.first_edge[f]; e < fronts.first_edge[f + 1]; e++) {
      farthest = std::max({farthest, fronts.row[e], fronts.column[e]});
    }
    require(farthest < size && fronts.first_edge[f] <= fronts.first_edge[f + 1],
            "an edge is outside its front");
    fronts.factors += fronts.pivots(f) * (size + fronts.border(f));
  }
  const Table settings = reader.next(2, 0, INT32_MAX);
  plan.iteration.most_steps = settings[0];
  plan.iteration.tolerance = std::exp2(static_cast<double>(settings[1]) / -1024);
  return plan;
}

Type type_of(Index name, bool precise) {
  if (name == kCovered) return Type::kBool;
  if (name == kPrediction || name == kStatus) return Type::kInt;
  return precise ? Type::kDouble : Type::kFloat;
}

void add_arrays(Job& job, Index mode, const std::vector<Array>& arrays, const Widths& widths) {
  require(mode >= 0 && mode <= static_cast<Index>(Mode::kVjp), "the mode is unknown");
  require(!arrays.empty(), "there are no arrays");
  job.mode = static_cast<Mode>(mode);
  job.rows = arrays.front().rows;
  job.precise = arrays.front().part.type == Type::kDouble;
  for (const auto& [name, is_tangent, is_result, rows, part] : arrays) {
    require(name >= 0 && name < kNames && widths[name] != kNotTaken, "an array is not taken");
    const bool is_output = name >= kProbs;
    require(is_tangent ? job.mode != Mode::kValue : !is_output || job.mode == Mode::kValue,
            "an array does not belong to the mode");
    require(is_result == (is_output != (is_tangent && job.mode == Mode::kVjp)),
            "operands and results are confused");
    require(part.type == type_of(name, job.precise), "an array has the wrong type");
    require(!is_tangent || part.type == type_of(kValues, job.precise), "an integer has a tangent");
    require(rows == job.rows, "the arrays differ in their rows");
    auto& parts = (is_tangent ? job.tangent : job.value)[name].parts;
    const Index reached = parts.empty() ? 0 : parts.back().first + parts.back().width;
    require((is_tangent ? part.first >= reached : part.first == reached) &&
                part.first <= widths[name] - part.width && (part.width > 0 || widths[name] == 0),
            "an array has the wrong width");
    parts.push_back(part);
  }
  for (Index name = 0; name < kNames; name++) {
    const auto& parts = job.value[name].parts;
    require(parts.empty() || parts.back().first + parts.back().width == widths[name],
            "an array has the wrong width");
    require(name >= kForcing || !job.tangent[name] || (job.value[name] && !job.forced()),
            "a tangent has no input, or comes with a forcing");
    require(name < kForcing || name >= kProbs || !job.value[name], "a forcing is no tangent");
  }
  require(job.value[kValues] || job.value[kLogs], "the main input is missing");
}

Widths common_widths(Index edges, Index states, Index outputs) {
  Widths widths;
  widths.fill(kNotTaken);
  widths[kValues] = widths[kLogs] = edges;
  widths[kInitial] = widths[kLogInitial] = states;
  widths[kProbs] = widths[kLogProbs] = outputs;
  widths[kStatus] = 1;
  return widths;
}

bool has(const std::vector<Array>& arrays, Name name) {
  return std::any_of(arrays.begin(), arrays.end(), [=](const Array& x) { return x.name == name; });
}

// The arrays say which routine it is: targets or times, or else `stationary`.
Job with_chain_arrays(Job job, Index mode, const std::vector<Array>& arrays) {
  const Index edges = job.chain.edges(), states = job.chain.states();
  Widths widths = common_widths(edges, states, job.answers * states);
  if (has(arrays, kTimes)) {
    widths[kTimes] = job.answers;
  } else if (has(arrays, kTargets)) {
    require(job.answers == 1 || (job.answers > 0 && !job.timed), "there are no sets, or too many");
    widths[kTargets] = widths[kForcing] = job.answers * states;
    widths[kState] = job.answers * edges;
  } else {
    require(job.answers == 1, "the routine is unknown");
    widths[kForcing] = edges;
    widths[kStartForcing] = states;
    widths[kState] = 1 + states;
    widths[kResidual] = 1;
  }
  add_arrays(job, mode, arrays, widths);
  return job;
}

// A dense transient has one time, and each input is followed by its directions.
Job with_jets(Job job, Index mode, const std::vector<Array>& arrays) {
  const Index copies = std::count_if(arrays.begin(), arrays.end(), [](const Array& x) {
    return x.name == kTimes && !x.is_tangent;
  });
  require(copies > 0 && copies <= kMostCopies && mode != static_cast<Index>(Mode::kJvp),
          "the derivative is unknown");
  const Index masses = job.answers * job.chain.states();
  Widths widths = common_widths(copies * job.chain.edges(), copies * masses, masses);
  widths[kTimes] = copies;
  add_arrays(job, mode, arrays, widths);
  for (const Name name : {kValues, kLogs, kInitial, kLogInitial, kTimes}) {
    for (const Part& part : job.tangent[name].parts) {
      require(part.first + part.width <= widths[name] / copies, "an array has the wrong width");
    }
  }
  return job;
}

}  // namespace

Job chain_job(Table plan, Index mode, const std::vector<Array>& arrays) {
  TableReader reader(plan);
  Job job = read_options(reader);
  job.chain = read_chain(reader);
  return (has(arrays, kTimes) ? with_jets : with_chain_arrays)(job, mode, arrays);
}

Job fronts_job(Table plan, Index mode, const std::vector<Array>& arrays) {
  TableReader reader(plan);
  Job job = read_options(reader);
  job.chain = read_fronts(reader);
  require(has(arrays, kTimes) || job.chain.fronts.parent.size + job.chain.iteration.most_steps > 0,
          "the plan has no fronts");
  return with_chain_arrays(job, mode, arrays);
}

Job ensemble_job(Table plan, Index mode, const std::vector<Array>& arrays) {
  TableReader reader(plan);
  Job job = read_options(reader);
  const EnsemblePlan& ensemble = job.ensemble = read_ensemble(reader);
  const Index columns = ensemble.columns(), classes = ensemble.classes();
  Widths widths = common_widths(columns, classes, classes);
  widths[kBias] = widths[kCovered] = columns;
  widths[kTemperature] = widths[kWeights] = widths[kLogWeights] = widths[kRelevance] =
      ensemble.classifiers();
  widths[kPrediction] = 1;
  if (ensemble.rule == Rule::kCtmc) {
    const ChainPlan& chain = job.chain = read_chain(reader);
    require(!chain.dense && chain.edges() == 2 * ensemble.cells() &&
                chain.positions() == ensemble.positions,
            "the classifiers of the plan do not match its chain");
    widths[kForcing] = widths[kWeightForcing] = columns;
    widths[kStartForcing] = classes;
    widths[kState] = 1 + classes + ensemble.classifiers();
  }
  add_arrays(job, mode, arrays, widths);
  require(ensemble.rule == Rule::kCtmc || job.mode == Mode::kValue, "the rule has no derivative");
  require(!job.value[kValues] || !(job.value[kLogs] || job.value[kTemperature]),
          "probabilities come with logits or a temperature");
  return job;
}

}  // namespace ctmc
