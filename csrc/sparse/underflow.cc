#include "sparse/underflow.h"

#include <cfenv>

namespace ctmc {
namespace {

constexpr int kFlags = FE_UNDERFLOW | FE_OVERFLOW;

// An emulator may have no flags.
bool has_flags() {
  std::feclearexcept(kFlags);
  leave_range();
  return has_left_range();
}

}  // namespace

bool stays_in_range(const std::function<void()>& body) {
  static const bool can_tell = has_flags();
  if (has_left_range()) std::feclearexcept(kFlags);
  body();
  return can_tell && !has_left_range();
}

bool has_left_range() { return std::fetestexcept(kFlags) != 0; }

void leave_range() {
  volatile double tiny = 1e-300;
  tiny = tiny * tiny;
}

}  // namespace ctmc
