// Lets Ctrl-C stop a long solve. Python's own handler only sets a flag, which no kernel reads.
#pragma once

#include <chrono>
#include <stdexcept>

namespace ctmc {

struct Interrupted : std::runtime_error {
  Interrupted() : std::runtime_error("ctmc_jax's kernel was interrupted.") {}
};

// While one exists, SIGINT is noted before it goes on to the process's own handler.
class Interrupts {
 public:
  explicit Interrupts(bool listens);
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;
  ~Interrupts();

  // The one that this thread works under, or null. `share_rows` passes it on to other threads.
  static const Interrupts*& current();

  // Throws `Interrupted` if the signal has come since that one began to listen, and that was a
  // second ago. A shorter call ends, since its error would spoil the state of a training loop.
  static void poll();

 private:
  bool listens_;
  unsigned seen_ = 0;
  std::chrono::steady_clock::time_point start_;
  const Interrupts* outer_ = nullptr;
};

}  // namespace ctmc
