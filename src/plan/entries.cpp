#include "plan/entries.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "plan/tensors.h"

namespace hysparse {
namespace {

// The layers below this one run whole. Of this one, only the input is needed.
int last_source(const Plan& plan) {
  int last = 0;
  for (const CachePlan& cache : plan.caches) last = std::max(last, cache.grows() ? cache.source : 0);
  return last;
}

}  // namespace

Demand entry_demand(const Plan& plan, int32_t first, int32_t end) {
  return demand_of(plan, Prefill::demand, {0, first, end, end});
}

std::optional<int32_t> entry_overlap(const Plan& plan) {
  if (!plan.recurrent.empty()) return std::nullopt;
  for (int layer = 0; layer < last_source(plan); ++layer) {
    for (const ReadPlan& read : plan.layers[layer].reads()) {
      if (plan.caches[read.cache].grows()) return std::nullopt;
    }
  }
  constexpr int32_t kFar = std::numeric_limits<int32_t>::max() - 1;
  return kFar - std::min(kFar, entry_demand(plan, kFar, kFar + 1).start());
}

std::set<std::string> entry_tensors(const Plan& plan) {
  const int last = last_source(plan);
  std::vector<std::string> prefixes{"model.embed_tokens.", "model.layer_inputs.", "model.ngrams.",
                                    "model.output_query"};
  for (int layer = 0; layer < last; ++layer) prefixes.push_back(layer_prefix(layer));
  for (const char* name : {"input_layernorm.", "attn_mix.", "attn_query"})
    prefixes.push_back(layer_prefix(last) + name);
  for (const CachePlan& cache : plan.caches) {
    if (!cache.grows() && cache.source >= last) continue;
    for (const char* name : {"k_", "v_", "kv_"})
      prefixes.push_back(layer_prefix(cache.layer) + "self_attn." + cache.prefix + name);
  }
  std::set<std::string> names;
  for (const TensorSpec& tensor : tensors_of(plan)) {
    const auto begins_it = [&](const std::string& prefix) { return tensor.name.starts_with(prefix); };
    if (std::any_of(prefixes.begin(), prefixes.end(), begins_it)) names.insert(tensor.name);
  }
  return names;
}

}  // namespace hysparse
