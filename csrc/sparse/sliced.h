// A sparse matrix in slices of as many rows as a vector has lanes, each padded to its longest row.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "vectors/packs.h"

namespace ctmc {

template <class Number>
class SlicedMatrix {
 public:
  SlicedMatrix() = default;

  // `each_entry(add)` calls `add(row, column, value)` for the entries beside the `diagonal`.
  template <class EachEntry>
  SlicedMatrix(std::vector<Number> diagonal, EachEntry each_entry)
      : diagonal_(std::move(diagonal)), first_(diagonal_.size() / kSlice + 2) {
    std::vector<Index> count(diagonal_.size());
    each_entry([&](Index row, Index /*column*/, Number /*value*/) {
      Index& room = first_[row / kSlice + 1];
      room = std::max(room, ++count[row] * kSlice);
    });
    // Only a sum keeps a wide number's mantissa in range.
    for (Index& room : first_) room = std::max(room, kPlain<Number> ? 0 : kSlice);
    first_[0] = 0;
    std::partial_sum(first_.begin(), first_.end(), first_.begin());
    columns_.resize(first_.back());
    values_.resize(first_.back());
    each_entry([&](Index row, Index column, Number value) {
      const Index place = first_[row / kSlice] + --count[row] * kSlice + row % kSlice;
      columns_[place] = static_cast<std::int32_t>(column);
      values_[place] = value;
    });
  }

  // The rows from `begin`, which starts a slice, to `end` of the product with v.
  void multiply(const Number* v, Number* product, Index begin, Index end) const {
    const Number *diagonal = diagonal_.data(), *values = values_.data();
    const std::int32_t* columns = columns_.data();
    const Index* first = first_.data();
    assign(product, begin, end, [=](auto at) CTMC_LAMBDA {
      Pack<Number> total = at(diagonal) * at(v);
      const Index slice = at.index / kSlice;
      for (Index i = first[slice]; i < first[slice + 1]; i += kSlice) {
        total += At<false>{i}(values)*gather(v, columns + i, std::make_index_sequence<kSlice>{});
      }
      return total;
    });
  }

 private:
  static constexpr Index kSlice = kPackSize<Number>;

  template <std::size_t... Lane>
  CTMC_INLINE static Pack<Number> gather(const Number* v, const std::int32_t* columns,
                                         std::index_sequence<Lane...> /*lanes*/) {
    if constexpr (kPlain<Number>) {
      return Pack<double>{v[columns[Lane]]...};
    } else {
      const Number found[] = {v[columns[Lane]]...};
      return {Pack<double>{found[Lane].mantissa...}, Pack<double>{found[Lane].exponent...}};
    }
  }

  std::vector<Number> diagonal_, values_;
  std::vector<std::int32_t> columns_;
  std::vector<Index> first_;  // of each slice
};

}  // namespace ctmc
