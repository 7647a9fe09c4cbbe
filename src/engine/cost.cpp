#include "hysparse/cost.h"

#include <limits>

#include "base/fail.h"
#include "checkpoint/gguf/file.h"
#include "engine/loaded_model.h"
#include "engine/memory.h"
#include "plan/cost.h"

namespace hysparse {

CostReport estimate_cost(const EngineOptions& options, int64_t context) {
  constexpr int64_t kLongest = std::numeric_limits<int32_t>::max();
  if (context < 1 || context > kLongest) {
    fail(ErrorKind::invalid_argument, "the context must be between 1 and ", kLongest, " tokens, not ",
         context);
  }
  Plan plan = describe_model(options.model, options.rope_scaling).plan;
  // A folder may have only its config.json, so its weights count as bf16. A GGUF's header gives their types.
  std::map<std::string, MatrixFormat> stored;
  if (gguf::is_gguf(options.model) && !options.random_weights) {
    const Checkpoint checkpoint(options.model, plan);
    plan = checkpoint.plan();
    for (const TensorSpec& tensor : tensors_of(plan)) stored[tensor.name] = checkpoint.format_of(tensor);
  }
  const auto format_of = [&](const TensorSpec& tensor) {
    if (stored.empty()) return format_for(tensor, options.quantize, {DType::bf16});
    // The comparison with full attention has matrices that the file lacks.
    const auto found = stored.find(tensor.name);
    return format_for(tensor, options.quantize, found != stored.end() ? found->second : tensor.mixed);
  };
  const DType type = cache_type_for(options, options.dtype == Precision::f32 ? DType::f32 : DType::bf16);
  const auto cost = [&](const Plan& each) {
    return cost_of(each, static_cast<int32_t>(context), type, format_of);
  };
  return {cost(plan), cost(with_full_attention(plan))};
}

DeviceLimits measure_limits(const EngineOptions& options) {
  return open_backend(options.device, backend_options(options))->measure_limits();
}

int64_t free_memory(const EngineOptions& options) {
  return open_backend(options.device, backend_options(options))->free_bytes();
}

}  // namespace hysparse
