#include "hysparse/cost.h"

#include <limits>

#include "base/fail.h"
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
  const auto cost = [&](const Plan& plan) {
    const DType type = cache_type_for(options, options.dtype == Precision::f32 ? DType::f32 : DType::bf16);
    return cost_of(plan, static_cast<int32_t>(context), type, options.quantize);
  };
  const Plan plan = describe_model(options.model, options.rope_scaling).plan;
  return {cost(plan), cost(with_full_attention(plan))};
}

DeviceLimits measure_limits(const EngineOptions& options) {
  return open_backend(options.device, backend_options(options))->measure_limits();
}

int64_t free_memory(const EngineOptions& options) {
  return open_backend(options.device, backend_options(options))->free_bytes();
}

}  // namespace hysparse
