#include "batch/threads.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <new>
#include <thread>
#include <utility>

#include "batch/interrupts.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ctmc {
namespace {

// Less work than this, in multiplications, does not repay waking a thread.
constexpr Index kLeastShare = 200'000;
constexpr Index kMostBlocks = 32;

// Flushes subnormal numbers to 0 on every thread alike, as XLA does. They are slow besides.
class FlushToZero {
 public:
  FlushToZero() { set(before_ | kFlush); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;
  ~FlushToZero() { set(before_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;
  static std::uint64_t get() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "The kernel is for x86-64 and 64-bit ARM."
#endif
  std::uint64_t before_ = get();
};

// A thread may start after the call has returned. It then finds no chunk, and touches only this.
struct Progress {
  std::atomic<Index> taken{0}, working{0};
  std::atomic<bool> failed{false};

  void give_up(Index rows) {
    failed = true;
    taken = rows;
  }
};

}  // namespace

bool share_rows(const Threads& threads, Index rows, Index block, Index row_cost,
                const std::function<void(Chunks&)>& work) {
  const Index blocks = (rows + block - 1) / block;
  const Index worthwhile = rows / (kLeastShare / row_cost + 1);
  const Index count = std::max<Index>(1, std::min({threads.count, blocks, worthwhile}));
  const Index size = block * std::clamp<Index>(blocks / (16 * count), 1, kMostBlocks);
  const auto progress = std::make_shared<Progress>();
  const auto take_part = [progress, size, rows, &work, interrupts = Interrupts::current()] {
    progress->working++;
    if (Chunks chunks(progress->taken, size, rows); chunks.next()) {
      const FlushToZero flush;
      const Interrupts* const own = std::exchange(Interrupts::current(), interrupts);
      try {
        work(chunks);
      } catch (const std::bad_alloc&) {
        progress->give_up(rows);
      } catch (const Interrupted&) {
        progress->give_up(rows);
      }
      Interrupts::current() = own;
    }
    progress->working--;
  };
  for (Index i = 1; i < count; i++) threads.schedule(take_part);
  // The caller works too, so the batch is solved even if the pool is busy with other calls.
  take_part();
  for (Index waits = 0; progress->working > 0; waits++) {
    if (waits < 1000) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  if (progress->failed) Interrupts::poll();
  return !progress->failed;
}

}  // namespace ctmc
