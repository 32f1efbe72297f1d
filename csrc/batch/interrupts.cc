#include "batch/interrupts.h"

#include <atomic>
#include <csignal>
#include <mutex>
#include <utility>

namespace ctmc {
namespace {

using Action = struct sigaction;

std::atomic<unsigned> signals{0};
std::atomic<void (*)(int)> own_handler{nullptr};
std::mutex mutex;
int listeners = 0;

void note(int number) {
  signals++;
  own_handler.load()(number);
}

}  // namespace

Interrupts::Interrupts(bool listens) : listens_(listens) {
  if (!listens_) return;
  start_ = std::chrono::steady_clock::now();
  outer_ = std::exchange(current(), this);
  const std::scoped_lock lock(mutex);
  seen_ = signals;
  listeners++;
  Action action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  const bool is_plain = (action.sa_flags & SA_SIGINFO) == 0;
  if (!is_plain || handler == SIG_DFL || handler == SIG_IGN || handler == note) return;
  own_handler = handler;
  action.sa_handler = note;
  sigaction(SIGINT, &action, nullptr);
}

Interrupts::~Interrupts() {
  if (!listens_) return;
  current() = outer_;
  const std::scoped_lock lock(mutex);
  Action action{};
  sigaction(SIGINT, nullptr, &action);
  if (--listeners > 0 || action.sa_handler != note) return;
  action.sa_handler = own_handler;
  sigaction(SIGINT, &action, nullptr);
}

const Interrupts*& Interrupts::current() {
  thread_local const Interrupts* interrupts = nullptr;
  return interrupts;
}

void Interrupts::poll() {
  const Interrupts* own = current();
  if (own == nullptr || signals == own->seen_) return;
  if (std::chrono::steady_clock::now() - own->start_ > std::chrono::seconds(1)) throw Interrupted();
}

}  // namespace ctmc
