#include "sparse/fronts.h"

#include <algorithm>
#include <atomic>

#include "dense/panels.h"
#include "sparse/scaled_product.h"
#include "sparse/underflow.h"

namespace ctmc {
namespace {

constexpr Index kPanelOfDifferences = 16;
constexpr Index kLeastSharedProduct = Index{1} << 20;

// Calls `body(0.0)` if it `may_be_plain`, and unless that stays in range, `body(Exact{})`.
template <class Body>
void in_doubles_or_wide(bool may_be_plain, Body body) {
  if (!may_be_plain || !stays_in_range([&body] { body(0.0); })) body(Exact{});
}

// The two parts of a front's factors.
template <class Number>
Matrix<Number> rows(const Front& front, Number* factors) {
  return {factors, front.size()};
}
template <class Number>
Matrix<Number> inward(const Front& front, Number* factors) {
  return {factors + front.pivots * front.size(), front.pivots};
}

template <class Number>
[[gnu::noinline]] void copy(Matrix<Number> to, Matrix<Number> from, Index height, Index width) {
  // A wide number's two parts need not be told apart.
  constexpr Index parts = sizeof(Number) / sizeof(double);
  for (Index i = 0; i < height; i++) {
    assign(reinterpret_cast<double*>(to[i]), 0, parts * width,
           entries(reinterpret_cast<const double*>(from[i])));
  }
}

// A sweep up the tree adds to the border, and one down the tree reads it.
bool goes_up(Sweep sweep) {
  return sweep == Sweep::kTransposed || sweep == Sweep::kPropagateTransposed;
}

// One front's part of a sweep. `x` has its border, and then its pivots.
template <class Number>
[[gnu::noinline]] void sweep_front(Sweep sweep, const Front& front, Number* factors,
                                   const Number* holding, Number* x) {
  const Index border = front.border, pivots = front.pivots;
  const Matrix<Number> jumps = rows(front, factors), in = inward(front, factors);
  const Matrix<Number> q = jumps.from(0, border);
  Number* own = x + border;
  if (sweep == Sweep::kTriangular) {
    add_product<Number>({own, 0}, {x, 0}, in, 1, border, pivots);
    for (Index k = 0; k < pivots; k++) {
      own[k] *= holding[k];
      add_scaled(own + k + 1, pivots - k - 1, own[k], q[k] + k + 1);
    }
  } else if (sweep == Sweep::kTransposed) {
    for (Index k = pivots - 1; k >= 0; k--) {
      own[k] = (own[k] + dot(q[k] + k + 1, own + k + 1, pivots - k - 1)) * holding[k];
    }
    for (Index i = 1; i < border; i++) x[i] += dot(in[i], own, pivots);
  } else if (sweep == Sweep::kPropagate) {
    for (Index k = 0; k < pivots; k++) own[k] += dot(jumps[k], x, border + k);
  } else {
    for (Index k = pivots - 1; k > 0; k--) add_scaled(own, k, own[k], q[k]);
    add_product<Number>({x, 0}, {own, 0}, jumps, 1, pivots, border);
  }
}

}  // namespace

void add_large_product(Matrix<double> c, Matrix<double> a, Matrix<double> b, Index rows,
                       Index depth, Index columns) {
  add_product(c, a, b, rows, depth, columns);
}

void add_large_product(Matrix<Exact> c, Matrix<Exact> a, Matrix<Exact> b, Index rows, Index depth,
                       Index columns) {
  ScaledProduct::add(c, a, b, rows, depth, columns);
}

Fronts::Fronts(const ChainPlan& plan, Scratch& scratch, bool may_underflow)
    : Elimination(plan, scratch),
      tree_(plan.fronts),
      may_underflow_(may_underflow),
      plain_(scratch.array<double>(plan.fronts.factors)),
      plain_holding_(scratch.array<double>(size_)),
      plain_local_(scratch.array<double>(2 * size_)),
      local_(scratch.array<Exact>(size_)) {}

bool Fronts::has_restarts() const {
  const Exact rate = slots[to_sink(1)];
  return !is_zero(rate) && vanishes(rate);
}

// Restarts make every front wide, and matter only to a chain that is not irreducible.
void Fronts::eliminate() {
  eliminate(false);
  if (has_restarts() && std::count(root, root + size_, true) != 1) eliminate(true);
}

void Fronts::solve_triangular(Exact* x) {
  if (is_zero(x[0]) || with_restarts_) return sweep(Sweep::kTriangular, x);
  for (Index k = 0; k < size_; k++) x[k] = where(root[k], one<Exact>());
  sweep(Sweep::kTriangular, x);
  if (std::none_of(x + 1, x + size_, [](Exact mass) { return is_zero(mass); })) return;
  eliminate(true);
  for (Index k = 0; k < size_; k++) x[k] = where(k == 0, one<Exact>());
  sweep(Sweep::kTriangular, x);
}

void Fronts::eliminate(bool with_restarts) {
  with_restarts_ = with_restarts;
  holding[0] = one<Exact>();
  root[0] = false;
  wide_.assign(tree_.fronts.size(), nullptr);
  climb(slots, with_restarts, true, [&](const Front& front, auto q, double /*shift*/) {
    using Number = std::decay_t<decltype(*q.data)>;
    const Index border = front.border, first = front.first;
    Number *own_holding = nullptr, *kept = nullptr;
    if constexpr (kPlain<Number>) {
      own_holding = plain_holding_ + first;
      kept = plain_ + front.factor;
    } else {
      own_holding = holding + first;
      wide_[front.index] = allocate(front.factors() * sizeof(Exact));
      kept = static_cast<Exact*>(wide_[front.index].get());
    }
    const Panels panels(q, border, own_holding, root + first,
                        [this](auto... parts) { this->multiply(parts...); });
    panels.eliminate_rows(border, front.size());
    panels.update_panel(0, border, border, front.size());
    multiply(q, q.from(0, border), q.from(border, 0), border, front.pivots, border);
    copy(rows(front, kept), q.from(border, 0), front.pivots, front.size());
    copy(inward(front, kept), q.from(0, border), border, front.pivots);
    for (Index k = 0; k < front.pivots; k++) holding[first + k] = raised(own_holding[k], 0);
  });
}

void Fronts::sweep(Sweep sweep, double* x) {
  double* const local = plain_local_;
  x[0] = 0;
  in_sweep_order(sweep, [&](const Front& front) {
    double* own = local + front.border;
    for (Index i = 0; i < front.border; i++) local[i] = x[front.neighbour[i]];
    for (Index k = 0; k < front.pivots; k++) own[k] = x[front.first + k];
    sweep_front(sweep, front, plain_ + front.factor, plain_holding_ + front.first, local);
    for (Index k = 0; k < front.pivots; k++) x[front.first + k] = own[k];
    for (Index i = 1; i < front.border && goes_up(sweep); i++) x[front.neighbour[i]] = local[i];
  });
}

void Fronts::sweep(Sweep sweep, Exact* x) {
  const bool up = goes_up(sweep);
  if (sweep == Sweep::kPropagate || sweep == Sweep::kPropagateTransposed) x[0] = Exact{};
  in_sweep_order(sweep, [&](const Front& front) {
    for (Index i = 0; i < front.border; i++) local_[i] = up ? Exact{} : x[front.neighbour[i]];
    std::copy_n(x + front.first, front.pivots, local_ + front.border);
    if (!sweep_in_doubles(sweep, front)) {
      Memory room;
      sweep_front(sweep, front, factors<Exact>(front, room), holding + front.first, local_);
    }
    std::copy_n(local_ + front.border, front.pivots, x + front.first);
    for (Index i = 1; i < front.border && up; i++) x[front.neighbour[i]] += local_[i];
  });
}

// Sweeps `local_`, unless that would leave the range of doubles. Says whether it did.
bool Fronts::sweep_in_doubles(Sweep sweep, const Front& front) {
  const Index size = front.size();
  Range range;
  for (Index i = 0; i < size; i++) range.add(local_[i]);
  if (range.is_empty()) return true;
  const double shift = range.centre();
  double *const x = plain_local_, *const own_holding = x + size;
  const auto body = [&] {
    for (Index i = 0; i < size; i++) x[i] = lowered<double>(local_[i], shift);
    for (Index k = 0, at = front.first; k < front.pivots; k++, at++) {
      own_holding[k] = is_zero(holding[at]) ? 0 : plain_holding_[at];
    }
    sweep_front(sweep, front, plain_ + front.factor, own_holding, x);
  };
  if (!is_plain(front) || !range.fits() || !stays_in_range(std::cref(body))) return false;
  assign(local_, goes_up(sweep) ? 0 : front.border, size,
         [=](auto at) CTMC_LAMBDA { return raised(at(x), shift); });
  return true;
}

void Fronts::differences(const Exact* earned, Exact* d) {
  std::vector<Square> of_parent(tree_.fronts.size());
  const FrontPlan& plan = plan_.fronts;
  d[0] = Exact{};
  tree_.downwards([&](const Front& front) {
    const Square square = extended(front, std::exchange(of_parent[front.index], {}), earned);
    for (Index e = plan.first_edge[front.index]; e < plan.first_edge[front.index + 1]; e++) {
      d[e + 1] = square.at(plan.row[e], plan.column[e]);
    }
    for (Index k = 0; k < front.pivots; k++) {
      d[from_sink(front.first + k)] = square.at(0, front.border + k);
    }
    for (Index c = front.child; c >= 0; c = tree_.fronts[c].sibling) of_parent[c] = square;
  });
}

// The differences between all a front's states, from those of its parent.
Square Fronts::extended(const Front& front, const Square& above, const Exact* earned) const {
  Range range = is_plain(front) ? above.range_of(front) : Range{};
  for (Index k = 0; k < front.pivots; k++) range.add(earned[front.first + k]);
  Square square;
  in_doubles_or_wide(is_plain(front) && range.fits(), [&](auto zero) {
    using Number = decltype(zero);
    square = Square::of<Number>(front.size(), range);
    square.take<Number>(front, above);
    std::vector<Number> own(front.pivots);
    for (Index k = 0; k < front.pivots; k++) {
      own[k] = lowered<Number>(earned[front.first + k], square.shift());
    }
    Memory room;
    extend_differences<Number>(square.matrix<Number>(), rows(front, factors<Number>(front, room)),
                               own.data(), front.border, front.size(), kPanelOfDifferences,
                               [this](auto... parts) { this->multiply(parts...); });
  });
  return square;
}

void Fronts::reroute(const Exact* flows, Exact* inflow) {
  inflow[0] = Exact{};
  climb(flows, true, false, [&](const Front& front, auto f, double shift) {
    using Number = std::decay_t<decltype(*f.data)>;
    std::vector<Number> own(front.pivots);
    Memory room;
    reroute_flows(f, rows(front, factors<Number>(front, room)), own.data(), front.border,
                  front.size(), kPanelOfDifferences,
                  [this](auto... parts) { this->multiply(parts...); });
    for (Index k = 0; k < front.pivots; k++) inflow[front.first + k] = raised(own[k], shift);
  });
}

// Calls `body(row, column, value)` for a front's own slots among the `values`.
template <class Body>
void Fronts::each_entry(const Front& front, const Exact* values, bool with_restarts,
                        Body body) const {
  const FrontPlan& plan = plan_.fronts;
  for (Index e = plan.first_edge[front.index]; e < plan.first_edge[front.index + 1]; e++) {
    body(plan.row[e], plan.column[e], values[e + 1]);
  }
  for (Index k = 0; k < front.pivots; k++) {
    const Exact out = values[to_sink(front.first + k)];
    if (with_restarts || !vanishes(out)) body(front.border + k, 0, out);
    if (with_restarts) body(0, front.border + k, values[from_sink(front.first + k)]);
  }
}

// Calls `body(front, matrix, shift)` on the front's own `values` plus what its children have left.
// Rates are not shifted, and flows need the front's factors.
template <class Body>
void Fronts::climb(const Exact* values, bool with_restarts, bool are_rates, Body body) const {
  std::vector<Square> left(tree_.fronts.size());
  tree_.upwards([&](const Front& front) {
    Range range;
    if (are_rates) {
      range.add({1, -Range::kReach});
      range.add({1, Range::kReach});
    }
    const Range unshifted = range;
    each_entry(front, values, with_restarts, [&](Index, Index, Exact x) { range.add(x); });
    bool may_be_plain = is_plain(front);
    for (Index c = front.child; c >= 0; c = tree_.fronts[c].sibling) {
      may_be_plain &= left[c].is_plain;
      range.add(left[c].unit);
    }
    const auto solve = [&](auto zero) {
      using Number = decltype(zero);
      const Square square = Square::of<Number>(front.size(), are_rates ? unshifted : range);
      const Matrix<Number> matrix = square.matrix<Number>();
      std::fill_n(matrix.data, front.size() * matrix.stride, Number{});
      for (Index c = front.child; c >= 0; c = tree_.fronts[c].sibling) {
        square.add(tree_.fronts[c], left[c]);
      }
      each_entry(front, values, with_restarts, [&](Index row, Index column, Exact x) {
        matrix[row][column] += lowered<Number>(x, square.shift());
      });
      body(front, matrix, square.shift());
      if (front.parent >= 0) left[front.index] = square;
    };
    may_underflow_ ? solve(0.0) : in_doubles_or_wide(may_be_plain && range.fits(), solve);
    for (Index c = front.child; c >= 0; c = tree_.fronts[c].sibling) left[c] = {};
  });
}

template <class Body>
void Fronts::in_sweep_order(Sweep sweep, Body body) const {
  const auto count = static_cast<Index>(tree_.fronts.size());
  for (Index f = 0; f < count; f++) body(tree_.fronts[goes_up(sweep) ? count - 1 - f : f]);
}

// `add_product`, on several threads if it is large.
template <class Number>
void Fronts::multiply(Matrix<Number> c, Matrix<Number> a, Matrix<Number> b, Index height,
                      Index depth, Index width) const {
  if (height * depth * width < kLeastSharedProduct) {
    return add_large_product(c, a, b, height, depth, width);
  }
  std::atomic<bool> has_left = has_left_range();
  // Each block of wide rows scales b again, so they are fewer.
  tree_.in_blocks(height, kPlain<Number> ? 64 : 192, depth * width, [&](Index top, Index bottom) {
    const auto block = [&] {
      add_large_product(c.from(top, 0), a.from(top, 0), b, bottom - top, depth, width);
    };
    if (!stays_in_range(std::cref(block))) has_left = true;
  });
  if (has_left) leave_range();
}

template <class Number>
Number* Fronts::factors(const Front& front, Memory& room) const {
  double* plain = plain_ + front.factor;
  if constexpr (kPlain<Number>) {
    return plain;
  } else {
    if (!is_plain(front)) return static_cast<Exact*>(wide_[front.index].get());
    room = allocate(front.factors() * sizeof(Exact));
    auto* wide = static_cast<Exact*>(room.get());
    assign(wide, 0, front.factors(), [=](auto at) CTMC_LAMBDA { return raised(at(plain), 0); });
    return wide;
  }
}

}  // namespace ctmc
