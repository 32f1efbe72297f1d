#include "sparse/fronts.h"

#include <algorithm>
#include <memory>

#include "sparse/scaled_product.h"

namespace ctmc {
namespace {

constexpr Index kPanelOfDifferences = 16;
constexpr Index kLeastSharedProduct = Index{1} << 20;

}  // namespace

void add_large_product(Matrix<double> c, Matrix<double> a, Matrix<double> b, Index rows,
                       Index depth, Index columns) {
  add_product(c, a, b, rows, depth, columns);
}

void add_large_product(Matrix<Wide<double>> c, Matrix<Wide<double>> a, Matrix<Wide<double>> b,
                       Index rows, Index depth, Index columns) {
  ScaledProduct::add(c, a, b, rows, depth, columns,
                     [](Index count, Index /*cost*/, auto block) { block(0, count); });
}

// A front's matrix, which lasts while a copy does. Its rows start on cache lines.
template <class Number>
class Fronts<Number>::Square : public Matrix<Number> {
 public:
  Square() = default;
  explicit Square(Index size) : Matrix<Number>{nullptr, kLine * ((size + kLine - 1) / kLine | 1)} {
    std::size_t room = (size * this->stride + kLine) * sizeof(Number);
    void* start = ::operator new(room);
    memory_.reset(start, [](void* memory) { ::operator delete(memory); });
    this->data = static_cast<Number*>(std::align(kLine * sizeof(Number), 1, start, room));
  }

 private:
  static constexpr Index kLine = 64 / sizeof(Number);
  std::shared_ptr<void> memory_;
};

template <class Number>
Fronts<Number>::Fronts(const ChainPlan& plan, Scratch& scratch)
    : slots(scratch.array<Number>(plan.slots())),
      holding(scratch.array<Number>(plan.positions())),
      root(scratch.array<bool>(plan.positions())),
      tree_(plan.fronts),
      local_(scratch.array<Number>(plan.positions())) {}

template <class Number>
void Fronts<Number>::eliminate() {
  holding[0] = one<Number>();
  root[0] = false;
  climb(slots, [&](const Front& front, Matrix<Number> q) {
    const Index border = front.border;
    const Panels panels(q, border, holding + front.first, root + front.first,
                        [this](auto... parts) { this->multiply(parts...); });
    panels.eliminate_rows(border, front.size());
    panels.update_panel(0, border, border, front.size());
    multiply(q, q.from(0, border), q.from(border, 0), border, front.pivots, border);
    keep(front, q, slots);
  });
}

template <class Number>
void Fronts<Number>::solve_triangular(Number* x) const {
  for (const Front& front : tree_.fronts) {
    const Matrix<Number> q = rows(front, slots).from(0, front.border);
    Number* own = x + front.first;
    add_product<Number>({own, 0}, {gather(front, x), 0}, inward(front, slots), 1, front.border,
                        front.pivots);
    for (Index k = 0; k < front.pivots; k++) {
      own[k] *= holding[front.first + k];
      add_scaled(own + k + 1, front.pivots - k - 1, own[k], q[k] + k + 1);
    }
  }
}

template <class Number>
void Fronts<Number>::solve_transposed(Number* reward) const {
  std::for_each(tree_.fronts.rbegin(), tree_.fronts.rend(), [&](const Front& front) {
    const Matrix<Number> q = rows(front, slots).from(0, front.border), in = inward(front, slots);
    Number* own = reward + front.first;
    for (Index k = front.pivots - 1; k >= 0; k--) {
      own[k] += dot(q[k] + k + 1, own + k + 1, front.pivots - k - 1);
      own[k] *= holding[front.first + k];
    }
    for (Index i = 1; i < front.border; i++) {
      reward[front.neighbour[i]] += dot(in[i], own, front.pivots);
    }
  });
}

template <class Number>
void Fronts<Number>::propagate(Number* h) const {
  h[0] = Number{};
  for (const Front& front : tree_.fronts) {
    Number* local = gather(front, h);
    for (Index k = 0; k < front.pivots; k++) {
      const Index remaining = front.border + k;
      h[front.first + k] += dot(rows(front, slots)[k], local, remaining);
      local[remaining] = h[front.first + k];
    }
  }
}

template <class Number>
void Fronts<Number>::propagate_transposed(Number* mass) const {
  std::for_each(tree_.fronts.rbegin(), tree_.fronts.rend(), [&](const Front& front) {
    const Matrix<Number> jumps = rows(front, slots);
    Number* own = mass + front.first;
    for (Index k = front.pivots - 1; k > 0; k--)
      add_scaled(own, k, own[k], jumps[k] + front.border);
    add_product<Number>({gather(front, mass), 0}, {own, 0}, jumps, 1, front.pivots, front.border);
    for (Index i = 1; i < front.border; i++) mass[front.neighbour[i]] = local_[i];
  });
  mass[0] = Number{};
}

template <class Number>
void Fronts<Number>::differences(const Number* earned, Number* d) const {
  std::vector<Square> of_parent(tree_.fronts.size());
  d[0] = Number{};
  tree_.downwards([&](const Front& front) {
    const Square square(front.size()), above = std::move(of_parent[front.index]);
    for (Index i = 0; i < front.border; i++) {
      for (Index j = 0; j < front.border; j++) {
        square[i][j] = front.parent < 0 ? Number{} : above[front.place[i]][front.place[j]];
      }
    }
    extend_differences<Number>(square, rows(front, slots), earned + front.first, front.border,
                               front.size(), kPanelOfDifferences);
    keep(front, square, d);
    for (Index c = front.child; c >= 0; c = tree_.fronts[c].sibling) of_parent[c] = square;
  });
}

template <class Number>
void Fronts<Number>::reroute(Number* flows, Number* inflow) const {
  inflow[0] = Number{};
  climb(flows, [&](const Front& front, Matrix<Number> f) {
    reroute_flows(f, rows(front, slots), inflow + front.first, front.border, front.size(),
                  kPanelOfDifferences, [this](auto... parts) { this->multiply(parts...); });
  });
}

template <class Number>
bool Fronts<Number>::any_root_serves(const ChainPlan& plan, const Number* rates) {
  const auto edges = static_cast<double>(plan.edges());
  const Number per_mean =
      as<Number>(edges) * reciprocal(sum<Number>(0, plan.edges(), entries(rates)));
  for (Index e = 0; e < plan.edges(); e++) {
    if (plan.edge_slot[e] != 0 && rounded(rates[e] * per_mean) < 1e-4) return false;
  }
  return true;
}

// Calls `body(front, matrix)` on the front's slots in `store` plus what its children have left.
template <class Number>
template <class Body>
void Fronts<Number>::climb(Number* store, Body body) const {
  std::vector<Square> left(tree_.fronts.size());
  tree_.upwards([&](const Front& front) {
    const Square square(front.size());
    for (Index i = 0; i < front.border; i++) {
      fill(square[i], front.border);
      assign(square[i] + front.border, 0, front.pivots, entries(inward(front, store)[i]));
    }
    for (Index k = 0; k < front.pivots; k++) {
      assign(square[front.border + k], 0, front.size(), entries(rows(front, store)[k]));
    }
    for (Index c = front.child; c >= 0; c = tree_.fronts[c].sibling) {
      const Front& child = tree_.fronts[c];
      const Square rerouted = std::move(left[c]);
      for (Index i = 0; i < child.border; i++) {
        Number* row = square[child.place[i]];
        for (Index j = 0; j < child.border; j++) row[child.place[j]] += rerouted[i][j];
      }
    }
    body(front, square);
    if (front.parent >= 0) left[front.index] = square;
  });
}

template <class Number>
void Fronts<Number>::keep(const Front& front, Matrix<Number> square, Number* store) {
  for (Index i = 0; i < front.border; i++) {
    assign(inward(front, store)[i], 0, front.pivots, entries(square[i] + front.border));
  }
  for (Index k = 0; k < front.pivots; k++) {
    assign(rows(front, store)[k], 0, front.size(), entries(square[front.border + k]));
  }
}

// `add_product`, on several threads if it is large.
template <class Number>
void Fronts<Number>::multiply(Matrix<Number> c, Matrix<Number> a, Matrix<Number> b, Index height,
                              Index depth, Index width) const {
  const auto in_blocks = [&](Index count, Index cost, auto block) {
    count* cost < kLeastSharedProduct ? block(0, count) : tree_.in_blocks(count, cost, block);
  };
  if constexpr (kPlain<Number>) {
    in_blocks(height, depth * width, [&](Index top, Index bottom) {
      add_product(c.from(top, 0), a.from(top, 0), b, bottom - top, depth, width);
    });
  } else {
    ScaledProduct::add(c, a, b, height, depth, width, in_blocks);
  }
}

// Copies a vector's entries on a front's border to the start of `local_`.
template <class Number>
Number* Fronts<Number>::gather(const Front& front, const Number* x) const {
  for (Index i = 0; i < front.border; i++) local_[i] = x[front.neighbour[i]];
  return local_;
}

template class Fronts<double>;
template class Fronts<Wide<double>>;

}  // namespace ctmc
