// The binding to XLA's foreign function interface.
//
// A call's first operand is the plan. Its `roles` say what each other operand and each result
// holds, in three numbers: its `Name`, whether it is a tangent, and its first column.
#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "batch/interrupts.h"
#include "ffi/checks.h"
#include "xla/ffi/api/ffi.h"

namespace ctmc {
namespace {

namespace ffi = xla::ffi;
using Roles = ffi::Span<const std::int64_t>;

Type type_of(ffi::DataType type) {
  if (type == ffi::F32) return Type::kFloat;
  if (type == ffi::F64) return Type::kDouble;
  if (type == ffi::PRED) return Type::kBool;
  require(type == ffi::S32, "an array has the wrong type");
  return Type::kInt;
}

std::vector<Array> arrays_of(ffi::RemainingArgs operands, ffi::RemainingRets results, Roles roles) {
  require(roles.size() == 3 * (operands.size() + results.size()), "an array has no role");
  std::vector<Array> arrays;
  arrays.reserve(roles.size() / 3);
  const auto add = [&](const ffi::AnyBuffer& buffer, bool is_result) {
    const auto shape = buffer.dimensions();
    require(shape.size() > 0, "an array has no rows");
    Index width = 1;
    for (std::size_t axis = 1; axis < shape.size(); axis++) width *= shape[axis];
    const std::int64_t* role = roles.begin() + 3 * arrays.size();
    const Part part{buffer.untyped_data(), type_of(buffer.element_type()), role[2], width};
    arrays.push_back({role[0], role[1] != 0, is_result, shape[0], part});
  };
  for (std::size_t i = 0; i < operands.size(); i++) {
    const auto operand = operands.get<ffi::AnyBuffer>(i);
    require(operand.has_value(), "an operand is not an array");
    add(*operand, false);
  }
  for (std::size_t i = 0; i < results.size(); i++) {
    auto result = results.get<ffi::AnyBuffer>(i);
    require(result.has_value(), "a result is not an array");
    add(**result, true);
  }
  return arrays;
}

template <auto ReadJob, auto Solve>
ffi::Error handle(ffi::ThreadPool pool, ffi::BufferR1<ffi::S32> plan, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, std::int64_t mode, Roles roles, bool interruptible) {
  try {
    const Table tables{plan.typed_data(), static_cast<Index>(plan.element_count())};
    Job job = ReadJob(tables, mode, arrays_of(operands, results, roles));
    job.interruptible = interruptible;
    const Threads threads{pool.num_threads(),
                          [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
    if (Solve(job, threads)) return ffi::Error::Success();
    return {ffi::ErrorCode::kResourceExhausted, "ctmc_jax's kernel ran out of memory."};
  } catch (const Interrupted& error) {
    return {ffi::ErrorCode::kCancelled, error.what()};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("ctmc_jax's kernel refuses the call: ") +
                                       error.what() + ".");
  }
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::BufferR1<ffi::S32>>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::int64_t>("mode")
      .Attr<Roles>("roles")
      .Attr<bool>("interruptible");
}

constexpr auto kChain = handle<chain_job, solve_batch>;
constexpr auto kEnsemble = handle<ensemble_job, solve_batch>;
constexpr auto kFronts = handle<fronts_job, solve_by_fronts>;

}  // namespace
}  // namespace ctmc

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(ctmc_chain, ctmc::kChain, ctmc::binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(ctmc_ensemble, ctmc::kEnsemble, ctmc::binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(ctmc_fronts, ctmc::kFronts, ctmc::binding());

// library.py uses the kernel only if this is its `_VERSION`.
extern "C" int ctmc_version() { return 4; }

// How many of portable, AVX2 and AVX-512, in that order, this processor can run.
extern "C" int ctmc_instruction_sets() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? 3 : 2;
  }
#endif
  return 1;
}

#pragma GCC visibility pop
