// Asks the processor whether arithmetic in doubles has kept its relative accuracy.
#pragma once

#include <functional>

namespace ctmc {

// Runs `body`, and says whether no result on this thread underflowed or overflowed. It is compiled
// apart from its callers, so that no arithmetic can be moved out of it.
bool stays_in_range(const std::function<void()>& body);

// Within `stays_in_range`, these two read and set its flag, so that it can follow other threads.
bool has_left_range();
void leave_range();

}  // namespace ctmc
