#include "hysparse/cost.h"

#include <limits>

#include "base/fail.h"
#include "checkpoint/gguf/file.h"
#include "engine/loaded_model.h"
#include "engine/memory.h"
#include "plan/cost.h"

namespace hysparse {
namespace {

// Null for a preset, and for a folder with only its settings or part of its weights.
std::unique_ptr<Checkpoint> weights_if_any(const EngineOptions& options, const Plan& plan) {
  try {
    return std::make_unique<Checkpoint>(options.model, plan, "", options.student);
  } catch (const Error&) {
    if (gguf::is_gguf(options.model)) throw;
    return nullptr;
  }
}

}  // namespace

CostReport estimate_cost(const EngineOptions& options, int64_t context) {
  constexpr int64_t kLongest = std::numeric_limits<int32_t>::max();
  if (context < 1 || context > kLongest) {
    fail(ErrorKind::invalid_argument, "the context must be between 1 and ", kLongest, " tokens, not ",
         context);
  }
  Plan plan = describe_model(options.model, options.rope_scaling).plan;
  // Where there are no weights, they count as bf16.
  std::map<std::string, MatrixFormat> stored;
  const auto checkpoint = options.random_weights ? nullptr : weights_if_any(options, plan);
  plan = plan_to_run(options, plan, checkpoint.get());
  if (checkpoint) {
    for (const TensorSpec& tensor : tensors_of(plan)) stored[tensor.name] = checkpoint->format_of(tensor);
  }
  const auto format_of = [&](const TensorSpec& tensor) {
    if (stored.empty()) return format_for(tensor, options.quantize, {DType::bf16});
    // The comparison with full attention has matrices that the file lacks.
    const auto found = stored.find(tensor.name);
    return format_for(tensor, options.quantize, found != stored.end() ? found->second : tensor.mixed);
  };
  const DType type = cache_type_for(options, options.dtype == Precision::f32 ? DType::f32 : DType::bf16);
  const auto cost = [&](const Plan& each, const Policy& policy = {}) {
    return cost_of(each, static_cast<int32_t>(context), type, format_of, policy);
  };
  CostReport report{cost(plan), cost(with_full_attention(plan))};
  if (!options.policy.empty()) report.with_policy = cost(plan, policy_for(options, plan, nullptr));
  report.max_context = plan.max_context;
  return report;
}

DeviceLimits measure_limits(const EngineOptions& options) {
  return open_backend(options.device, backend_options(options))->measure_limits();
}

int64_t free_memory(const EngineOptions& options) {
  return open_backend(options.device, backend_options(options))->free_bytes();
}

}  // namespace hysparse
