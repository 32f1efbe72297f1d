// Moves a block of rows between a job's fields and arrays of `Real`, with a row in each lane.
#pragma once

#include <algorithm>

#include "batch/job.h"
#include "vectors/packs.h"

namespace ctmc {

// The row in each lane. A block that is short of rows repeats its last.
using Block = const Index*;

// Reads the columns from `begin` to `end` of a part, and touches no others of `to`.
template <class Real, class T>
void read_part(const T* data, Index width, Block rows, Real* to, Index begin, Index end) {
  constexpr int lanes = kLanes<Real>;
  if constexpr (lanes == 1) {
    std::copy(data + rows[0] * width + begin, data + rows[0] * width + end, to + begin);
  } else {
    const T* from[lanes];
    for (int r = 0; r < lanes; r++) from[r] = data + rows[r] * width;
    Real square[lanes];
    for (; begin + lanes <= end; begin += lanes) {
      CTMC_UNROLL
      for (int r = 0; r < lanes; r++) square[r] = held(load_lanes<Real>(from[r] + begin));
      transpose(square);
      CTMC_UNROLL
      for (int r = 0; r < lanes; r++) to[begin + r] = square[r];
    }
    if (begin == end) return;
    const auto count = static_cast<int>(end - begin);
    CTMC_UNROLL
    for (int r = 0; r < lanes; r++) square[r] = load_lanes<Real>(from[r] + begin, count);
    transpose(square);
    CTMC_UNROLL
    for (int r = 0; r < lanes; r++) {
      if (r < count) to[begin + r] = square[r];
    }
  }
}

// Writes the first `count` columns of rows that are `width` apart.
template <class Real, class T>
void write_part(T* data, Index width, Block rows, const Real* from, Index count) {
  constexpr int lanes = kLanes<Real>;
  if constexpr (lanes == 1) {
    std::copy_n(from, count, data + rows[0] * width);
  } else if (count < lanes) {
    for (int r = 0; r < lanes; r++) {
      for (Index j = 0; j < count; j++) data[rows[r] * width + j] = static_cast<T>(from[j][r]);
    }
  } else {
    T* to[lanes];
    for (int r = 0; r < lanes; r++) to[r] = data + rows[r] * width;
    for (Index next = 0; next < count; next += lanes) {
      const Index j = std::min(next, count - lanes);
      Real square[lanes];
      CTMC_UNROLL
      for (int r = 0; r < lanes; r++) square[r] = from[j + r];
      transpose(square);
      CTMC_UNROLL
      for (int r = 0; r < lanes; r++) store_lanes(to[r] + j, square[r]);
    }
  }
}

// Reads the columns from `begin` to `end`.
template <class Real>
void read(const Field& field, Block rows, Real* to, Index end, Index begin = 0) {
  for (const Part& part : field.parts) {
    const Index first = std::max(begin, part.first), last = std::min(end, part.first + part.width);
    if (first >= last) continue;
    fill(to + begin, first - begin);
    const auto read_as = [&](const auto* data) CTMC_LAMBDA {
      read_part(data, part.width, rows, to + part.first, first - part.first, last - part.first);
    };
    if (part.type == Type::kFloat) {
      read_as(static_cast<const float*>(part.data));
    } else if (part.type == Type::kDouble) {
      read_as(static_cast<const double*>(part.data));
    } else {
      read_as(static_cast<const std::uint8_t*>(part.data));
    }
    begin = last;
  }
  fill(to + begin, end - begin);
}

// Writes `count` columns of a part, from its column `first` on.
template <class Real>
void write(const Part& part, Block rows, const Real* from, Index first, Index count) {
  if (part.type == Type::kFloat) {
    write_part(static_cast<float*>(part.data) + first, part.width, rows, from, count);
  } else if (part.type == Type::kDouble) {
    write_part(static_cast<double*>(part.data) + first, part.width, rows, from, count);
  } else {
    auto* integers = static_cast<std::int32_t*>(part.data);
    for (int r = 0; r < kLanes<Real>; r++) {
      integers[rows[r]] = static_cast<std::int32_t>(lane(*from, r));
    }
  }
}

// Asks for the next block of a field a cache line at a time, so that it arrives during arithmetic.
class Lookahead {
 public:
  Lookahead(const Job& job, const Field& field, Index row, Index count)
      : part_(field.parts.data()),
        last_(part_ + field.parts.size()),
        row_(row),
        count_(std::min(count, job.rows - row)) {}

  template <int Lines = 1>
  CTMC_INLINE void advance() {
    if (__builtin_expect(next_ >= end_, 0)) {
      if (part_ == last_) return;
      const Index bytes = part_->width * (part_->type == Type::kDouble ? 8 : 4);
      next_ = reinterpret_cast<std::intptr_t>(part_++->data) + row_ * bytes;
      end_ = next_ + count_ * bytes;
    }
    CTMC_UNROLL
    for (int i = 0; i < Lines; i++, next_ += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may pass the array, as no pointer may
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
    }
  }

 private:
  const Part *part_, *last_;
  Index row_, count_;
  std::intptr_t next_ = 0, end_ = 0;
};

// `assign` for a term that is a long chain of operations, so that four of them overlap.
template <class Number, class Term>
CTMC_INLINE void assign_in_fours(Number* array, Index begin, Index end, Lookahead& ahead,
                                 Term term) {
  constexpr Index size = kPackSize<Number>;
  for (; kPlain<Number> && begin + 4 * size <= end; begin += 4 * size) {
    ahead.advance<4>();
    Pack<Number> found[4];
    CTMC_UNROLL
    for (Index i = 0; i < 4; i++) found[i] = term(At<false>{begin + i * size});
    CTMC_UNROLL
    for (Index i = 0; i < 4; i++) At<false>{begin + i * size}.store(array, found[i]);
  }
  assign(array, begin, end, [&](auto at) CTMC_LAMBDA {
    ahead.advance();
    return term(at);
  });
}

}  // namespace ctmc
