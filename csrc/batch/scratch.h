// Working memory, which a thread keeps from call to call so that it stays mapped and in the cache.
#pragma once

#include <memory>
#include <new>
#include <vector>

#include "batch/job.h"

namespace ctmc {

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    std::size_t bytes = 0;
    for (const Block& block : blocks_) bytes += block.bytes;
    if (bytes <= kMostKept) kept() = std::move(blocks_);
  }

  // An array that lasts as long as this does, and holds nothing yet.
  template <class T>
  T* array(Index size) {
    return static_cast<T*>(allocate(size * sizeof(T)));
  }

 private:
#if defined(__SANITIZE_ADDRESS__)  // A block that is larger than its array would hide an overrun.
  static constexpr std::size_t kMostKept = 0;
#else
  static constexpr std::size_t kMostKept = std::size_t{32} << 20;
#endif
  static constexpr std::align_val_t kAlignment{64};

  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };
  using Memory = std::unique_ptr<void, Free>;
  struct Block {
    Memory memory;
    std::size_t bytes = 0;
  };

  [[gnu::noinline]] void* allocate(std::size_t bytes) {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
    if (block.bytes < bytes) {
      block = {};
      block = {Memory(::operator new(bytes, kAlignment)), bytes};
    }
    return block.memory.get();
  }

  static std::vector<Block>& kept() {
    thread_local std::vector<Block> blocks;
    return blocks;
  }

  std::vector<Block> blocks_ = std::move(kept());
  std::size_t used_ = 0;
};

}  // namespace ctmc
