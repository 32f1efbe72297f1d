// Shares a batch among threads, in chunks of rows.
#pragma once

#include <atomic>
#include <functional>

#include "batch/job.h"

namespace ctmc {

// One thread's turns at the chunks.
class Chunks {
 public:
  Chunks(std::atomic<Index>& taken, Index size, Index rows)
      : taken_(taken), size_(size), rows_(rows) {}

  // Takes a chunk, if there is one left.
  bool next() {
    begin_ = taken_.fetch_add(size_);
    return begin_ < rows_;
  }
  Index begin() const { return begin_; }
  Index end() const { return begin_ + size_ < rows_ ? begin_ + size_ : rows_; }

 private:
  std::atomic<Index>& taken_;
  Index size_, rows_, begin_ = 0;
};

// Calls `work` on each thread that gets a chunk, to solve that one and those it takes after it.
// Chunks are multiples of `block` rows, and a row costs about `row_cost` multiplications. Returns
// when all are solved, with whether there was the memory, unless it throws `Interrupted`.
bool share_rows(const Threads& threads, Index rows, Index block, Index row_cost,
                const std::function<void(Chunks&)>& work);

}  // namespace ctmc
