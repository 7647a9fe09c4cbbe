#pragma once

#include <cstdint>
#include <optional>

#include "hysparse/error.h"
#include "hysparse/options.h"

namespace hysparse {

// What one context costs, by arithmetic on the model's shape. A multiply-add is two FLOPs.
struct Cost {
  int64_t cache_bytes = 0;
  double demand_flops = 0;  // of prefill, under each schedule
  double exit_flops = 0;
  double all_flops = 0;
  int64_t decode_weight_bytes = 0;  // read for one more token
  int64_t decode_cache_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t expert_bytes = 0;         // of `weight_bytes`, the routed experts
  int64_t active_expert_bytes = 0;  // of `decode_weight_bytes`, the routed experts
  int64_t total_parameters = 0;
  int64_t active_parameters = 0;
};

struct CostReport {
  Cost model;
  Cost full_attention;  // the same shape with full attention in every layer
  // If the options name a policy: with the savings that no input can change.
  std::optional<Cost> with_policy;
  int64_t max_context = 0;  // the model's
};

// Reads `model` (a folder, a config.json or a preset), `dtype` (`automatic` is bf16), `kv_dtype`,
// `quantize` and `policy`. Loads no weights.
HYSPARSE_API CostReport estimate_cost(const EngineOptions& options, int64_t context);

// The ceilings of a roofline, measured now on the options' device and in their precision.
struct DeviceLimits {
  double flops_per_second = 0;  // of a large matrix product: by cuBLAS on a GPU
  double bytes_per_second = 0;  // of a large copy, counting reads and writes
};

HYSPARSE_API DeviceLimits measure_limits(const EngineOptions& options);

// The bytes that are free now on the options' device.
HYSPARSE_API int64_t free_memory(const EngineOptions& options);

}  // namespace hysparse
