#include "engine/masked_model.h"

#include <set>

#include "backend/reference/vectors.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/stored_matrix.h"

namespace hysparse::test {
namespace {

using reference::Vector;

class MaskedModel {
 public:
  MaskedModel(const std::string& folder, const Policy& policy, int context)
      : plan_(describe_model(folder).plan), policy_(policy), context_(context), layers_(plan_.layers.size()) {
    const Checkpoint checkpoint(folder, plan_);
    for (const TensorSpec& tensor : tensors_of(plan_))
      tensors_[tensor.name] = floats_of(checkpoint.read(tensor));
  }

  MaskedRun run;

  // A tile, or one token.
  void add(std::span<const Token> tokens) {
    const int first = position_;
    std::vector<Vector> states;
    for (const Token token : tokens) {
      const float* embedding =
          &tensors_["model.embed_tokens.weight"][static_cast<size_t>(token) * plan_.hidden];
      states.emplace_back(embedding, embedding + plan_.hidden);
    }
    std::vector<bool> left(states.size());
    for (layer_ = 0; layer_ < plan_.layer_count(); ++layer_) {
      std::vector<Vector> queries;
      for (position_ = first; queries.size() < states.size(); ++position_)
        queries.push_back(store_entry(normed(name("input_layernorm"), states[position_ - first])));
      choose_for_tile(first, queries);
      for (size_t row = 0; row < states.size(); ++row) {
        position_ = first + static_cast<int>(row);
        Vector next = states[row];
        reference::add_scaled(next, 1, attention(queries[row]));
        const Vector update = ffn(normed(name("post_attention_layernorm"), next));
        const double change =
            std::sqrt(reference::dot(update, update.data()) / reference::dot(next, next.data()));
        reference::add_scaled(next, 1, update);
        if (left[row]) continue;
        states[row] = next;
        left[row] = leaves(reference::mean(entropies_), change);
        run.left += left[row] ? 1 : 0;
      }
    }
    for (const Vector& state : states) {
      Vector logits = project("lm_head", normed("model.norm", state));
      const double normalizer = reference::log_sum_exp(logits);
      for (double& logit : logits) logit -= normalizer;
      run.logprobs.push_back(logits);
    }
    if (++position_ == policy_.warmup_tokens && policy_.watches_warmup()) freeze_settled_heads();
  }

  bool starts_tile(int position) const {
    if (!policy_.prefill || position % 64 != 0) return false;
    const KeyBudget& keys = policy_.prefill->keys;
    return position >= 2 * ((keys.share > 0 ? keys.min_tokens : keys.max_tokens) + keys.recent_tokens) &&
           position + 64 <= context_ - policy_.prefill->last_tokens;
  }

 private:
  static constexpr int kHeads = 6, kKvHeads = 3, kDim = 8;

  struct Layer {
    std::vector<Vector> keys, values;
    Vector warmup_entropies = Vector(kHeads);
    std::set<int> settled;
  };

  std::string name(const std::string& part) const { return layer_prefix(layer_) + part; }
  bool warming_up() const { return policy_.watches_warmup() && position_ < policy_.warmup_tokens; }
  bool applies(bool in_prefill) const { return !warming_up() && (in_prefill || position_ >= context_); }

  Vector normed(const std::string& norm, const Vector& input) {
    return reference::times(reference::rms(input, plan_.norm_epsilon), tensors_[norm + ".weight"].data());
  }

  Vector project(const std::string& matrix, const Vector& input) {
    const std::vector<float>& weight = tensors_[matrix + ".weight"];
    const std::vector<float>& bias = tensors_[matrix + ".bias"];
    Vector output(weight.size() / input.size());
    for (size_t i = 0; i < output.size(); ++i)
      output[i] = reference::dot(input, &weight[i * input.size()]) + (bias.empty() ? 0 : bias[i]);
    return output;
  }

  Vector rotated(Vector heads) const {
    for (size_t head = 0; head < heads.size(); head += kDim) {
      for (size_t pair = 0; pair < kDim / 2; ++pair) {
        const double angle = position_ * plan_.rotations[0].frequencies[pair];
        double& x = heads[head + pair];
        double& y = heads[head + pair + kDim / 2];
        std::tie(x, y) =
            std::pair(x * std::cos(angle) - y * std::sin(angle), y * std::cos(angle) + x * std::sin(angle));
      }
    }
    return heads;
  }

  bool selects() const { return policy_.selection && applies(false); }
  bool is_anchor() const { return selects() && std::ranges::count(policy_.selection->anchors, layer_) > 0; }

  bool reads(int kv_head, int key) {
    const int age = position_ - key;
    if (plan_.caches[layer_].window > 0) return age < plan_.caches[layer_].window;
    if (is_anchor()) return true;
    if (!tile_keys_.empty()) {
      run.outside_tile += tile_keys_[kv_head][key] ? 0 : 1;
      return tile_keys_[kv_head][key];
    }
    if (selects() && layer_ > policy_.selection->anchors.front()) {
      const HeadsByLayer& sources = policy_.selection->heads;
      const bool selected = selected_[sources.contains(layer_) ? sources.at(layer_)[kv_head] : kv_head][key];
      run.unselected += selected ? 0 : 1;
      return selected;
    }
    if (!policy_.heads || warming_up()) return true;
    const HeadPolicy& heads = *policy_.heads;
    const bool frozen =
        layers_[layer_].settled.contains(kv_head) ||
        (heads.frozen.contains(layer_) && std::ranges::count(heads.frozen.at(layer_), kv_head) > 0);
    const bool masked = frozen && key >= heads.first_tokens && age >= heads.recent_tokens;
    run.frozen += masked ? 1 : 0;
    return !masked;
  }

  // Returns the queries.
  Vector store_entry(const Vector& input) {
    layers_[layer_].keys.push_back(rotated(project(name("self_attn.k_proj"), input)));
    layers_[layer_].values.push_back(project(name("self_attn.v_proj"), input));
    return rotated(project(name("self_attn.q_proj"), input));
  }

  Vector scores_of(const Vector& queries, int head) {
    const int kv = head / 2;
    const Vector query(&queries[head * kDim], &queries[head * kDim] + kDim);
    Vector scores;
    for (int key = 0; key <= position_; ++key)
      scores.push_back(reads(kv, key)
                           ? reference::dot(query, &layers_[layer_].keys[key][kv * kDim]) / std::sqrt(kDim)
                           : -HUGE_VAL);
    return scores;
  }

  Vector attention(const Vector& queries) {
    Layer& layer = layers_[layer_];
    Vector output(queries.size());
    std::vector<Vector> best(kKvHeads, Vector(position_ + 1));
    Vector blocks;
    for (int head = 0; head < kHeads; ++head) {
      const int kv = head / 2;
      const Vector scores = scores_of(queries, head);
      const Vector weights = reference::softmax(scores);
      const auto count = std::ranges::count_if(scores, [](double score) { return std::isfinite(score); });
      entropies_[head] = 0;
      for (int key = 0; key <= position_; ++key) {
        if (weights[key] == 0) continue;
        reference::add_scaled(std::span(output).subspan(head * kDim, kDim), weights[key],
                              std::span(layer.values[key]).subspan(kv * kDim, kDim));
        entropies_[head] -= weights[key] * std::log(weights[key]) / std::log(std::max(2L, count));
        best[kv][key] = std::max(best[kv][key], weights[key]);
      }
      add_block_maxima(blocks, weights);
    }
    reference::add_scaled(layer.warmup_entropies, 1.0 / (policy_.warmup_tokens - 1), entropies_);
    for (int kv = 0; is_anchor() && kv < kKvHeads; ++kv)
      selected_[kv] = policy_.selection->pooled ? best_blocks(policy_.selection->keys, blocks, 1)
                                                : best_tokens(kv, best[kv]);
    return project(name("self_attn.o_proj"), output);
  }

  int count_of(const KeyBudget& rule, double factor = 1) const {
    if (rule.share == 0) return rule.max_tokens;
    const bool edge =
        position_ < context_ / 10 || (position_ < context_ && context_ - position_ <= context_ / 10);
    return std::clamp(
        static_cast<int>(std::lround(rule.share * (position_ + 1.0) * (edge ? rule.edge_boost : 1) * factor)),
        rule.min_tokens, rule.max_tokens);
  }

  // Whether each key is read: those of the best `count` units of `size`, and all after the units.
  std::vector<bool> taking(const Vector& scores, int count, int size, int rows) const {
    std::vector<bool> taken(position_ + rows, true);
    const std::vector<int> ranked = reference::ranking(scores);
    for (size_t rank = count; rank < ranked.size(); ++rank)
      std::fill_n(taken.begin() + ranked[rank] * size, size, false);
    return taken;
  }

  std::vector<bool> best_tokens(int kv, Vector scores) const {
    const SelectionPolicy& rule = *policy_.selection;
    scores.resize(std::max(0, position_ + 1 - rule.keys.recent_tokens));
    std::fill_n(scores.begin(), std::min<size_t>(4, scores.size()), 2);
    const double entropy = (entropies_[2 * kv] + entropies_[2 * kv + 1]) / 2;
    return taking(scores, count_of(rule.keys, 1 + rule.entropy_weight * (2 * entropy - 1)), 1, 1);
  }

  static void add_block_maxima(Vector& blocks, const Vector& weights) {
    blocks.resize(weights.size() / 32);
    for (size_t block = 0; block < blocks.size(); ++block)
      blocks[block] += std::ranges::max(std::span(weights).subspan(block * 32, 32));
  }

  std::vector<bool> best_blocks(const KeyBudget& rule, Vector scores, int rows) const {
    scores.resize(std::max(0, position_ + 1 - rule.recent_tokens) / 32);
    if (!scores.empty()) scores.front() = HUGE_VAL;
    return taking(scores, std::max(1, count_of(rule) / 32), 32, rows);
  }

  void choose_for_tile(int first, const std::vector<Vector>& queries) {
    tile_keys_.clear();
    const std::optional<DepthPolicy>& depth = policy_.depth;
    if (queries.size() == 1 || plan_.caches[layer_].window > 0 || !layers_[layer_].settled.empty() ||
        (policy_.heads && policy_.heads->frozen.contains(layer_)) ||
        (depth && layer_ >= (depth->least_gain > 0 ? depth->min_layers : depth->max_layers)))
      return;
    std::vector<Vector> blocks(kKvHeads);
    for (position_ = first; position_ < first + 64; position_ += 16) {
      for (int head = 0; head < kHeads; ++head)
        add_block_maxima(blocks[head / 2], reference::softmax(scores_of(queries[position_ - first], head)));
    }
    position_ = first;
    for (const Vector& scores : blocks) tile_keys_.push_back(best_blocks(policy_.prefill->keys, scores, 64));
  }

  Vector ffn(const Vector& input) {
    Vector gates = project(name("mlp.gate_proj"), input);
    for (double& gate : gates) gate *= reference::sigmoid(gate);
    if (policy_.ffn && applies(policy_.ffn->prefill)) {
      const FfnPolicy& rule = *policy_.ffn;
      Vector scores(gates.size() / rule.group_size);
      for (size_t i = 0; i < gates.size(); ++i) scores[i / rule.group_size] += std::fabs(gates[i]);
      const double bar = value_for(rule.thresholds, layer_, 1e9) *
                         std::sqrt(reference::dot(scores, scores.data()) / std::ssize(scores));
      double room =
          std::min(value_for(rule.most_skipped, layer_, 1), 1 - value_for(rule.kept_shares, layer_, 0)) *
          std::ssize(scores);
      const std::vector<int> ranked = reference::ranking(scores);
      for (auto group = ranked.rbegin(); room-- >= 1 && scores[*group] < bar; ++group, ++run.thinned)
        std::fill_n(gates.begin() + *group * rule.group_size, rule.group_size, 0);
    }
    const Vector up = project(name("mlp.up_proj"), input);
    for (size_t i = 0; i < up.size(); ++i) gates[i] *= up[i];
    return project(name("mlp.down_proj"), gates);
  }

  bool leaves(double entropy, double change) const {
    if (!policy_.depth || position_ < policy_.warmup_tokens || layer_ + 1 == plan_.layer_count())
      return false;
    const DepthPolicy& depth = *policy_.depth;
    if (position_ < context_ ? context_ - position_ <= depth.last_tokens : !depth.decode) return false;
    const int past_least = layer_ + 1 - depth.min_layers;
    return layer_ + 1 == depth.max_layers || (past_least >= 0 && past_least % depth.check_every == 0 &&
                                              entropy * change * change < depth.least_gain);
  }

  void freeze_settled_heads() {
    const auto full_layers = static_cast<size_t>(std::ranges::count_if(plan_.caches, &CachePlan::grows));
    for (Layer& layer : std::span(layers_).first(full_layers - 1)) {
      Vector calm(kKvHeads);
      for (int kv = 0; kv < kKvHeads; ++kv)
        calm[kv] = -std::max(layer.warmup_entropies[2 * kv], layer.warmup_entropies[2 * kv + 1]);
      for (const int kv : reference::ranking(calm)) {
        if (-calm[kv] < policy_.heads->entropy_threshold &&
            layer.settled.size() + 1 <= policy_.heads->most_frozen * kKvHeads)
          layer.settled.insert(kv);
      }
    }
  }

  Plan plan_;
  const Policy& policy_;
  int context_;
  std::map<std::string, std::vector<float>> tensors_;
  std::vector<Layer> layers_;
  int position_ = 0;
  int layer_ = 0;
  Vector entropies_ = Vector(kHeads);
  std::array<std::vector<bool>, kKvHeads> selected_;
  std::vector<std::vector<bool>> tile_keys_;  // for each KV head; empty where the rows do not share a choice
};

}  // namespace

MaskedRun run_masked(const std::string& folder, const Policy& policy, const std::vector<Token>& tokens,
                     int context) {
  MaskedModel model(folder, policy, context);
  for (int position = 0; position < std::ssize(tokens);) {
    const int rows = model.starts_tile(position) ? 64 : 1;
    model.add(std::span(tokens).subspan(position, rows));
    position += rows;
  }
  return model.run;
}

}  // namespace hysparse::test
