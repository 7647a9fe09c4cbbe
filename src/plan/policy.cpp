#include "plan/policy.h"

#include <algorithm>
#include <cmath>

namespace hysparse {
namespace {

constexpr int32_t kEndless = std::numeric_limits<int32_t>::max();

// Rounded down, but not below what the share's decimal digits meant.
int share_of(int count, double share) { return static_cast<int>(count * share + 1e-3); }

bool treats_generated_apart(const Policy& policy) {
  return policy.selection || (policy.ffn && !policy.ffn->prefill);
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

float tokens_wanted(const KeyBudget& keys, int32_t context, int32_t position) {
  const int32_t tenth = context / 10;
  const bool at_edge = position < tenth || (position >= context - tenth && position < context);
  return keys.share * static_cast<float>(position + 1) * (at_edge ? keys.edge_boost : 1);
}

int tokens_selected(const KeyBudget& keys, int32_t context, int32_t position) {
  return static_cast<int>(
      std::clamp<double>(std::round(tokens_wanted(keys, context, position)), keys.least(), keys.max_tokens));
}

Tiles sparse_tiles(const Policy& policy, int32_t context) {
  if (!policy.prefill) return {};
  // Earlier tiles would leave out too little to pay for choosing.
  const int32_t first = std::max(2 * (policy.prefill->keys.least() + policy.prefill->keys.recent_tokens),
                                 policy.watches_warmup() ? policy.warmup_tokens : 0);
  const int32_t begin = round_up(first, kTileRows);
  return {begin, std::max(begin, (context - policy.prefill->last_tokens) / kTileRows * kTileRows)};
}

int keys_of_tile(const KeyBudget& keys, int32_t context, int32_t position) {
  const int blocks = std::max(0, position + 1 - keys.recent_tokens) / kPooledBlock;
  const int taken = std::max(1, tokens_selected(keys, context, position) / kPooledBlock);
  return position + kTileRows - std::max(0, blocks - taken) * kPooledBlock;
}

bool prefills_sparsely(const Plan& plan, const Policy& policy, int layer) {
  // Once rows have left, those that remain no longer form tiles.
  const std::optional<DepthPolicy>& depth = policy.depth;
  if (!policy.prefill || (depth && layer >= (depth->least_gain > 0 ? depth->min_layers : depth->max_layers)))
    return false;
  const std::span<const ReadPlan> reads = plan.layers[layer].reads();
  return reads.size() == 1 && !reads.front().sparse && !reads.front().squared &&
         plan.caches[reads.front().cache].grows() && plan.layers[layer].attention().selected() == 0;
}

int32_t stable_prefix(const Policy& policy, int32_t context) {
  int32_t stable = treats_generated_apart(policy) ? context : kEndless;
  if (policy.depth)
    stable = std::min(stable, std::max(policy.warmup_tokens, context - policy.depth->last_tokens));
  if (!policy.prefill) return stable;
  const Tiles tiles = sparse_tiles(policy, context);
  const int32_t end = policy.prefill->keys.edge_boost != 1 ? std::min(tiles.end, context / 10) : tiles.end;
  return tiles.start_of(std::min(stable, std::max(tiles.begin, end)));
}

Plan freezing_plan(Plan plan, const Policy& policy) {
  const int end = policy.selection ? policy.selection->anchors.front() : plan.layer_count();
  for (CachePlan& cache : plan.caches) {
    if (policy.heads && cache.grows() && cache.layer < end) cache.recent = policy.heads->recent_tokens;
  }
  return plan;
}

int32_t kept_prefix_of(const Policy& policy) {
  if (!policy.heads) return 0;
  return std::max(policy.heads->first_tokens, policy.watches_warmup() ? policy.warmup_tokens : 0);
}

Plan selecting_plan(Plan plan, const SelectionPolicy& selection) {
  for (int index = selection.anchors.front(); index < plan.layer_count(); ++index) {
    AttentionPlan& layer = plan.layers[index].attention();
    if (std::ranges::binary_search(selection.anchors, index)) {
      layer.selection = selection.keys.plan();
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
