// The elimination of Grassmann, Taksar and Heyman on a dense matrix, by matrix products.
//
// To eliminate state k is to reroute what flows into it straight to where it would go next:
//
//     s_k = Σ_j q_kj,    P_kj = q_kj / s_k,    q_ij += q_ik P_kj,
//
// over the states i and j that remain, which are those before k. The outflow s_k is summed from the
// row, never read from a diagonal, so nothing is subtracted. P_kj and q_ik replace the rates.
#pragma once

#include "vectors/product.h"

namespace ctmc {

// Turns the rates out of a state, the first of which is to the sink, into P_kj, and finds 1 / s_k.
// A state whose outflow vanishes is the *root* of a closed class. If it is 0, the root is given a
// unit rate to the sink.
template <class Number>
CTMC_INLINE void pivot(Number* rates, Index count, Number& holding, MaskIn<Number>& root) {
  const Number outflow = sum<Number>(0, count, entries(rates));
  root = vanishes(outflow);
  holding = reciprocal(unit_of(outflow));
  scale(rates, count, holding);
  rates[0] = select(is_zero(outflow), one<Number>(), rates[0]);
}

// `multiply` has the arguments of `add_product`.
template <class Number, class Multiply>
class Panels {
 public:
  // `holding` and `root` start at the matrix's state `first`.
  Panels(Matrix<Number> q, Index first, Number* holding, MaskIn<Number>* root, Multiply multiply)
      : q_(q), first_(first), holding_(holding), root_(root), multiply_(multiply) {}

  // Eliminates the states from `low` to `high`, whose rows the later states have reached.
  void eliminate_rows(Index low, Index high) const {
    if constexpr (kPlain<Number> && kPackSize<Number> == 1) {
      if (high <= kShortRow && high - low > kPanel) {
        for (Index i = high - 1; i >= low; i--) eliminate_in_registers(i, high);
        return;
      }
    }
    if (high - low <= kPanel) {
      for (Index k = high - 1; k >= low; k--) {
        pivot(q_[k], k, holding_[k - first_], root_[k - first_]);
        for (Index i = low; i < k; i++) add_scaled(q_[i], k, q_[i][k], q_[k]);
      }
      return;
    }
    const Index mid = middle(low, high);
    eliminate_rows(mid, high);
    update_panel(low, mid, mid, high);
    multiply_(q_.from(low, 0), q_.from(low, mid), q_.from(mid, 0), mid - low, high - mid, mid);
    eliminate_rows(low, mid);
  }

  // Finds q_ik for the rows `top` to `bottom` and the eliminated states `low` to `high`.
  void update_panel(Index top, Index bottom, Index low, Index high) const {
    if (high - low <= kPanel) {
      for (Index k = high - 1; k > low; k--) {
        for (Index j = low; j < k; j++) {
          const Number jump = q_[k][j];
          for (Index i = top; i < bottom; i++) q_[i][j] += q_[i][k] * jump;
        }
      }
      return;
    }
    const Index mid = middle(low, high);
    update_panel(top, bottom, mid, high);
    multiply_(q_.from(top, low), q_.from(top, mid), q_.from(mid, low), bottom - top, high - mid,
              mid - low);
    update_panel(top, bottom, low, mid);
  }

 private:
  // Up to this many states go one by one, and not by matrix products.
  static constexpr Index kPanel = 4;

  static constexpr int kShortRow = kRegisters - 4;

  // Eliminates state i, after rerouting its rates round each of the states up to `high`. Its row
  // stays in registers meanwhile, since a processor stores a vector more slowly than it multiplies.
  [[gnu::noinline]] void eliminate_in_registers(Index i, Index high) const {
    Number* const own = q_[i];
    const Matrix<Number> q = q_;
    Number row[kShortRow];
    CTMC_UNROLL
    for (int j = 0; j < kShortRow; j++) row[j] = j < high ? own[j] : Number{};
    CTMC_UNROLL
    for (int k = kShortRow - 1; k >= 0; k--) {
      if (k >= high) continue;
      own[k] = row[k];
      if (k <= i) continue;
      const Number* jumps = q[k];
      CTMC_UNROLL
      for (int j = k - 1; j >= 0; j--) row[j] += row[k] * jumps[j];
    }
    pivot(own, i, holding_[i - first_], root_[i - first_]);
  }

  static Index middle(Index low, Index high) {
    return high - (high - low + kPanel) / (2 * kPanel) * kPanel;
  }

  const Matrix<Number> q_;
  const Index first_;
  Number* const holding_;
  MaskIn<Number>* const root_;
  const Multiply multiply_;
};

// Extends the differences D_ik = h_k − h_i in `d` to the states from `low` to `high`:
//
//     D_ik = earned_k + Σ_j P_kj D_ij.
//
// h itself is vast where the chain mixes slowly, and would lose the differences to rounding. The
// rows of `jumps` and the entries of `earned` start at `low`. States go `width` at a time.
template <class Number, class Multiply>
void extend_differences(Matrix<Number> d, Matrix<Number> jumps, const Number* earned, Index low,
                        Index high, Index width, Multiply multiply) {
  for (; low < high; low += width, earned += width, jumps = jumps.from(width, 0)) {
    const Index count = std::min(width, high - low);
    for (Index r = 0; r < count; r++) fill(d[low + r], low + r, -earned[r]);
    multiply(d.from(low, 0), jumps, d, count, low, low);
    for (Index r = 0, k = low; r < count; r++, k++) {
      for (Index j = low; j < k; j++) add_scaled(d[k], k, jumps[r][j], d[j]);
      for (Index i = low; i < k; i++) d[k][i] -= dot(jumps[r], d[i], low);
      for (Index i = 0; i < k; i++) d[i][k] = -d[k][i];
      d[k][k] = Number{};
    }
  }
}

// The transpose. It reroutes the flows round those states, and finds the net inflow of each.
template <class Number, class Multiply>
void reroute_flows(Matrix<Number> f, Matrix<Number> jumps, Number* inflow, Index first, Index high,
                   Index width, Multiply multiply) {
  for (; high > first; high -= width) {
    const Index low = std::max(first, high - width);
    const Matrix<Number> own = jumps.from(low - first, 0);
    for (Index k = high - 1, r = k - low; k >= low; r--, k--) {
      Number total{};
      for (Index i = 0; i < k; i++) {
        f[i][k] -= f[k][i];
        total += f[i][k];
      }
      inflow[k - first] = total;
      add_product(f.from(0, low), f.from(0, k), own.from(r, low), k, 1, r);
      add_product(f.from(low, 0), f.from(low, k), own.from(r, 0), r, 1, low);
    }
    multiply(f, f.from(0, low), own, low, high - low, low);
  }
}

}  // namespace ctmc
