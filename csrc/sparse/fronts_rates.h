// A large chain's rates, at the scale on which they were given.
#pragma once

#include "batch/scaled.h"

namespace ctmc {

// The inputs and outputs of a large chain cost little beside its solve, so they are always wide.
using Exact = Wide<double>;

// The nearest `Number`, which may be infinite.
template <class Number>
Number from_exact(Exact x) {
  if constexpr (kPlain<Number>) {
    return x.exponent < kExponentBias<double> - 4 ? rounded(x) : x.mantissa * infinity<double>();
  } else {
    return x;
  }
}
inline Exact to_exact(double x) { return as<Exact>(x); }
inline Exact to_exact(Exact x) { return x; }

class Rates {
 public:
  Rates(Rows<Exact>& rows, Scratch& scratch)
      : values(scratch.array<Exact>(rows.job.chain.edges())),
        tangents(scratch.array<Exact>(rows.job.mode == Mode::kValue ? 0 : rows.job.chain.edges())),
        plan_(rows.job.chain),
        given_(rows, scratch, kValues, kLogs, values, plan_.edges()) {}

  Exact* const values;  // by edge, and 0 on loops
  Exact* const tangents;

  void read() {
    given_.load();
    each_loop([&](Index edge) { given_.ignore(edge); });
    given_.finish(/*keeps_scale=*/true);
  }

  // Reads the tangents.
  const Exact* jvp() {
    given_.jvp(tangents);
    each_loop([&](Index edge) { tangents[edge] = {}; });
    return tangents;
  }

  // Writes them.
  void vjp() { given_.vjp(tangents); }

 private:
  template <class Body>
  void each_loop(Body body) const {
    for (Index e = 0; e < plan_.edges(); e++) {
      if (plan_.edge_source[e] == plan_.edge_target[e]) body(e);
    }
  }

  const ChainPlan& plan_;
  Scaled<Exact> given_;
};

}  // namespace ctmc
