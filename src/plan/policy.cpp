#include "plan/policy.h"

#include <algorithm>
#include <cmath>

namespace hysparse {
namespace {

constexpr int32_t kEndless = std::numeric_limits<int32_t>::max();

// Rounded down, but not below what the share's decimal digits meant.
int share_of(int count, double share) { return static_cast<int>(count * share + 1e-3); }

bool treats_generated_apart(const Policy& policy) {
  return (policy.selection && !policy.selection->prefill) || (policy.ffn && !policy.ffn->prefill);
}

}  // namespace

float GainEstimate::operator()(float entropy, float change) const {
  // A fitted power may be negative.
  constexpr float kLeast = 1e-4F;
  return scale * std::pow(std::max(entropy, kLeast), entropy_power) *
         std::pow(std::max(change, kLeast), change_power);
}

GainEstimate DepthPolicy::estimate_after(int layers) const {
  const auto found = estimates.find(layers);
  return found != estimates.end() ? found->second : GainEstimate();
}

int HeadPolicy::most_frozen_of(int kv_heads) const { return share_of(kv_heads, most_frozen); }

int FfnPolicy::most_groups_skipped(const Plan& plan, int layer) const {
  const FfnPlan ffn = plan.layers[layer].ffn();
  if (!skips_neurons() || !ffn.gated() || value_for(thresholds, layer, 1) == 0) return 0;
  return share_of(ffn.dense_width / group_size,
                  std::min(value_for(most_skipped, layer, 1), 1 - value_for(kept_shares, layer, 0)));
}

Phase phase_at(const Policy& policy, int32_t context, int32_t position) {
  if (policy.watches_warmup() && position < policy.warmup_tokens) return Phase::warmup;
  return position < context ? Phase::prompt : Phase::generated;
}

int32_t phase_end(const Policy& policy, int32_t context, int32_t position) {
  const Phase phase = phase_at(policy, context, position);
  if (phase == Phase::warmup) return policy.warmup_tokens;
  return phase == Phase::prompt ? context : kEndless;
}

bool may_leave(const Policy& policy, int32_t context, int32_t position) {
  if (!policy.depth || position < policy.warmup_tokens) return false;
  return position < context ? position < context - policy.depth->last_tokens : policy.depth->decode;
}

float tokens_wanted(const SelectionPolicy& selection, int32_t context, int32_t position) {
  const int32_t tenth = context / 10;
  const bool at_edge = position < tenth || (position >= context - tenth && position < context);
  return selection.share * static_cast<float>(position + 1) * (at_edge ? selection.edge_boost : 1);
}

int32_t stable_prefix(const Policy& policy, int32_t context) {
  int32_t stable = treats_generated_apart(policy) ? context : kEndless;
  if (policy.depth)
    stable = std::min(stable, std::max(policy.warmup_tokens, context - policy.depth->last_tokens));
  if (policy.selection && policy.selection->prefill && policy.selection->edge_boost != 1)
    stable = std::min(stable, context / 10);
  return stable;
}

Plan freezing_plan(Plan plan, const Policy& policy) {
  const int end = policy.selection ? policy.selection->anchors.front() : plan.layer_count();
  for (CachePlan& cache : plan.caches) {
    if (policy.heads && cache.grows() && cache.layer < end) cache.recent = policy.heads->recent_tokens;
  }
  return plan;
}

int32_t opening_tokens(const Policy& policy) {
  if (!policy.heads) return 0;
  return std::max(policy.heads->first_tokens, policy.watches_warmup() ? policy.warmup_tokens : 0);
}

Plan selecting_plan(Plan plan, const SelectionPolicy& selection) {
  for (int index = selection.anchors.front(); index < plan.layer_count(); ++index) {
    AttentionPlan& layer = plan.layers[index].attention();
    if (std::ranges::binary_search(selection.anchors, index)) {
      layer.selection = {selection.max_tokens, 1, selection.recent_tokens};
    } else {
      layer.reads.front().sparse = layer.cache(plan).grows();
    }
  }
  return plan;
}

bool is_ordinary(const Plan& plan) {
  if (plan.streams > 1 || plan.residual_blocks) return false;
  for (int index = 0; index < plan.layer_count(); ++index) {
    const LayerPlan& layer = plan.layers[index];
    const std::span<const ReadPlan> reads = layer.reads();
    if (layer.sublayers.size() != 2 || reads.size() != 1 || layer.attention().selection ||
        reads.front().sparse || reads.front().squared || plan.cache_of(layer).source != index) {
      return false;
    }
  }
  return true;
}

}  // namespace hysparse
