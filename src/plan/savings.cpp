#include "plan/savings.h"

#include <algorithm>

namespace hysparse {

void LayerBytes::add(const TensorSpec& tensor, int64_t bytes) {
  const auto is = [&](const char* part) { return tensor.name.find(part) != std::string::npos; };
  all += bytes;
  if (is("k_proj") || is("v_proj")) entries += bytes;
  if (tensor.role == TensorRole::experts) return;
  if (is("gate_proj") && is("mlp")) gate += bytes;
  if (is("up_proj") || is("down_proj")) up_and_down += bytes;
}

Savings::Savings(const Plan& plan, const Policy& policy, int32_t context)
    : plan_(plan), policy_(policy), context_(context) {
  if (policy.heads) window_ = policy.heads->first_tokens + policy.heads->recent_tokens;
  if (!policy.prefill) return;
  const Tiles tiles = sparse_tiles(policy, context);
  for (int32_t first = tiles.begin; first < tiles.end; first += kTileRows) {
    const double unread = first + kTileRows - keys_of_tile(policy.prefill->keys, context, first);
    unread_keys_ += kTileRows * (unread - 1.0 * first / kRowsPerSample);
  }
}

int Savings::frozen_heads(int layer) const {
  return policy_.heads && policy_.heads->frozen.contains(layer)
             ? static_cast<int>(policy_.heads->frozen.at(layer).size())
             : 0;
}

double Savings::prefill_flops(std::span<const LayerCost> layers, const Demand& demand) const {
  double multiplies = 0;
  for (int layer = 0; layer < plan_.layer_count(); ++layer) {
    const LayerCost& cost = layers[layer];
    const int32_t first = demand.layers[layer].query;
    // The rows that have left by this layer.
    int32_t begin = context_;
    int32_t end = context_;
    if (is_left_out(layer)) {
      begin = std::min(context_, std::max(first, policy_.warmup_tokens));
      end = std::max(begin, context_ - policy_.depth->last_tokens);
    }
    multiplies += cost.multiplies.query * (end - begin);
    for (const LayerCost::Read& read : cost.reads) {
      const auto keys = [](int32_t from, int32_t to, int64_t limit) {
        return keys_read_before(to, static_cast<double>(limit)) -
               keys_read_before(from, static_cast<double>(limit));
      };
      const auto of_survivors = [&](int64_t limit) {
        return keys(first, context_, limit) - keys(begin, end, limit);
      };
      double unread = keys(begin, end, read.most_keys);
      if (frozen_heads(layer) > 0) {
        unread +=
            (of_survivors(read.most_keys) - of_survivors(window_)) * frozen_heads(layer) / kv_heads(layer);
      } else if (prefills_sparsely(plan_, policy_, layer) && first <= sparse_tiles(policy_, context_).begin) {
        unread += unread_keys_;
      }
      multiplies += read.multiplies * unread;
    }
  }
  return 2 * multiplies;
}

int64_t Savings::cache_elements() const {
  int64_t elements = 0;
  const Plan freezing = freezing_plan(plan_, policy_);
  for (const CachePlan& cache : freezing.caches) {
    const int64_t dropped =
        std::max<int64_t>(0, context_ - kept_prefix_of(policy_) - 2 * int64_t{cache.recent});
    if (cache.recent > 0)
      elements += cache.entry_elements() / cache.heads * frozen_heads(cache.layer) * dropped;
  }
  return elements;
}

int64_t Savings::elements_read(int layer, const LayerCost::Read& read) const {
  if (is_left_out(layer) && policy_.depth->decode) return 0;
  const int64_t keys = std::min<int64_t>(context_, read.most_keys);
  if (const auto& selection = policy_.selection; selection && layer >= selection->anchors.front()) {
    if (read.most_keys < kAllKeys || std::ranges::binary_search(selection->anchors, layer))
      return read.elements * keys;
    return read.elements * std::min<int64_t>(keys, tokens_selected(selection->keys, context_, context_ - 1) +
                                                       selection->keys.recent_tokens);
  }
  const int64_t frozen = frozen_heads(layer) > 0 ? read.elements / kv_heads(layer) * frozen_heads(layer) : 0;
  return (read.elements - frozen) * keys + frozen * std::min(keys, window_);
}

int64_t Savings::unread_bytes(int layer, const LayerBytes& bytes) const {
  if (is_left_out(layer) && policy_.depth->decode) return bytes.all - bytes.entries;
  const std::optional<FfnPolicy>& ffn = policy_.ffn;
  if (!ffn || ffn->kept_shares.empty() || bytes.gate == 0) return 0;
  const int64_t skippable = bytes.up_and_down + (ffn->predictor.empty() ? 0 : bytes.gate);
  return skippable * ffn->most_groups_skipped(plan_, layer) * ffn->group_size /
         plan_.layers[layer].ffn().dense_width;
}

}  // namespace hysparse
