// Lets Ctrl-C stop a long solve. Python's own handler only sets a flag, which no kernel reads.
#pragma once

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

  // Throws `Interrupted` if the signal has come since this began to listen.
  void poll() const;

 private:
  bool listens_;
  unsigned seen_ = 0;
};

}  // namespace ctmc
