// A libFuzzer harness: no call that passes the checks may index out of bounds, or fail to end.
//
// An input is tables of int32, each after its length: the call, its arrays, and then the plan's.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>

#include "ffi/checks.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace ctmc {
namespace {

using Words = std::vector<std::int32_t>;
using Random = std::minstd_rand;

struct Handler {
  Job (*check)(Table, Index, const std::vector<Array>&);
  bool (*solve)(const Job&, const Threads&);
};
// In the order of `_ROUTINES` in library.py.
constexpr std::array kHandlers{Handler{chain_job, solve_batch}, Handler{ensemble_job, solve_batch},
                               Handler{fronts_job, solve_by_fronts}};
constexpr Index kCallWords = 3;   // the routine, the mode, and the seed of the values
constexpr Index kArrayWords = 6;  // the three of its role, whether it is a result, type and width
constexpr Index kRows = 3, kWidest = 1 << 14;

Words words_of(const std::uint8_t* data, std::size_t size) {
  Words words(size / sizeof(std::int32_t));
  std::copy_n(data, words.size() * sizeof(std::int32_t), reinterpret_cast<char*>(words.data()));
  return words;
}

// Each row needs wider numbers than the last. Only the last has zeros and illegal values.
double value(Index name, Index row, bool is_timed, Random& random) {
  const bool is_log = name == kLogs || name == kLogWeights || name == kLogInitial || name == kBias;
  if (name == kTargets || name == kCovered) return (random() % 4 == 0) == (name == kTargets);
  const double scale =
      is_timed ? 1 : std::pow(40, row);  // A transient's steps grow with its rates.
  const double log = -scale * std::generate_canonical<double, 24>(random);
  const bool is_odd = row == kRows - 1 && random() % 8 == 0;
  const double odd = random() % 64 == 0 ? std::nan("") : -HUGE_VAL;
  return is_log ? (is_odd ? odd : log) : std::exp(is_odd ? odd : log);
}

// An allocation of its own and of its exact size, so that the sanitizer sees any overrun.
template <class T>
std::shared_ptr<void> filled(const Array& array, bool is_timed, Random& random) {
  const Index width = array.part.width;
  T* values = new T[kRows * width]();
  for (Index i = 0; i < kRows * width && !array.is_result && !std::is_same_v<T, int>; i++) {
    values[i] = static_cast<T>(value(array.name, i / width, is_timed, random));
  }
  return {values, [](T* each) { delete[] each; }};
}

void call(const Words& words) {
  const auto size = static_cast<Index>(words.size());
  if (size < kCallWords + 2 || words[0] != kCallWords) return;
  const Index routine = words[1], mode = words[2], described = words[kCallWords + 1];
  const Index first = kCallWords + 2, end = first + described;
  if (routine < 0 || routine >= Index{kHandlers.size()} || described < 0 || end > size) return;

  std::vector<Array> arrays;
  for (Index i = first; i + kArrayWords <= end; i += kArrayWords) {
    const Part part{nullptr, static_cast<Type>(words[i + 4] & 3), words[i + 2], words[i + 5]};
    if (part.width < 0 || part.width > kWidest) return;
    arrays.push_back({words[i], words[i + 1] != 0, words[i + 3] != 0, kRows, part});
  }
  const Words tables(words.begin() + end, words.end());
  const auto check = [&] {
    return kHandlers[routine].check({tables.data(), size - end}, mode, arrays);
  };
  bool is_timed = false;
  try {
    is_timed = static_cast<bool>(check().value[kTimes]);
  } catch (const std::invalid_argument&) {
    return;
  }
  constexpr std::array kFillByType{filled<float>, filled<double>, filled<bool>, filled<int>};
  Random random(words[3]);  // NOLINT(misc-const-correctness): each fill advances it
  std::vector<std::shared_ptr<void>> memory;
  for (Array& array : arrays) {
    memory.push_back(kFillByType[static_cast<int>(array.part.type)](array, is_timed, random));
    array.part.data = memory.back().get();
  }
  kHandlers[routine].solve(check(), Threads{});
}

// Changes one entry of one table a little. A change of bytes would seldom stay in range.
void mutate(Words& words, Random& random) {
  const auto size = static_cast<Index>(words.size());
  std::vector<Index> starts;
  for (Index i = 0; i < size && words[i] >= 0 && words[i] < size - i; i += Index{words[i]} + 1) {
    if (words[i] > 0) starts.push_back(i);
  }
  if (starts.empty()) return;
  const Index start = starts[random() % starts.size()];
  const auto pick = [&] { return start + 1 + static_cast<Index>(random() % words[start]); };
  const Index at = pick(), other = pick();
  const std::int32_t copy = words[other];
  switch (random() % 8) {
    case 0:
      words.erase(words.begin() + at);
      words[start]--;
      break;
    case 1:
      words.insert(words.begin() + at, copy);
      words[start]++;
      break;
    case 2:
      std::swap(words[at], words[other]);
      break;
    case 3:
      words[at] = copy;
      break;
    case 4:
      words[at] = static_cast<std::int32_t>(random() % 4) - 1;
      break;
    default:
      words[at] = static_cast<std::int32_t>(Index{words[at]} + (random() % 2 == 0 ? 1 : -1));
  }
}

}  // namespace
}  // namespace ctmc

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ctmc::call(ctmc::words_of(data, size));
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  ctmc::Random random(seed);
  if (random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  ctmc::Words words = ctmc::words_of(data, size);
  ctmc::mutate(words, random);
  size = std::min(most, words.size() * sizeof(std::int32_t));
  std::copy_n(reinterpret_cast<const std::uint8_t*>(words.data()), size, data);
  return size;
}
