// A model as data: the sublayers of each layer, and their state. Nothing here names a family.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "plan/state.h"
#include "plan/sublayers/attention.h"
#include "plan/sublayers/delta_rule.h"
#include "plan/sublayers/ffn.h"
#include "plan/sublayers/layer_input.h"
#include "plan/sublayers/ngrams.h"

namespace hysparse {

using SublayerPlan =
    std::variant<AttentionPlan, DeltaRulePlan, NgramPlan, FfnPlan, LayerInputPlan, StreamScalePlan>;

struct LayerPlan {
  // The first, the mixer, may read other rows than its own. The rest treat each row by itself.
  std::vector<SublayerPlan> sublayers;
  bool output_norms = false;  // the mixer's and the FFN's outputs are normalised before they are added
  int block = 0;              // the stream that it adds to, if the streams are residual blocks

  template <typename Kind>
  const Kind* find() const {
    for (const SublayerPlan& sublayer : sublayers) {
      if (const Kind* found = std::get_if<Kind>(&sublayer)) return found;
    }
    return nullptr;
  }

  // Only if that is its mixer.
  AttentionPlan& attention() { return std::get<AttentionPlan>(sublayers.front()); }
  const AttentionPlan& attention() const { return std::get<AttentionPlan>(sublayers.front()); }
  std::span<const ReadPlan> reads() const {
    const auto* found = find<AttentionPlan>();
    return found != nullptr ? found->reads : std::span<const ReadPlan>();
  }
  // One with no neurons if it has none.
  FfnPlan ffn() const {
    const auto* found = find<FfnPlan>();
    return found != nullptr ? *found : FfnPlan();
  }
};

// A multi-token-prediction layer, as a model of its own. From the model's state at one token, and the next
// token, it guesses the one after that.
struct DrafterPlan {
  std::shared_ptr<const Plan> plan;
  int source = 0;  // the layer whose input is that state; after the last, it is the head's input
  // The embedding too is projected, and both are normalised first. Else it is added as it is.
  bool projects_embedding = false;
};

struct Plan {
  int vocab_size = 0;
  int hidden = 0;
  int streams = 1;
  // Stream 0 is the normalised embedding, each other is the sum of some layers' outputs, and every sublayer
  // reads a softmax mix of those begun so far.
  bool residual_blocks = false;
  float norm_epsilon = 0;
  std::optional<float> head_epsilon;  // of the heads' norms, if it is another
  float embedding_scale = 1;
  float logit_cap = 0;  // logits become cap * tanh(logit / cap); 0 for none
  bool tied_embeddings = false;
  int64_t max_context = 0;
  std::vector<Rotation> rotations;
  std::vector<CachePlan> caches;
  std::vector<RecurrentPlan> recurrent;  // a plan that has these has no windows
  std::vector<LayerPlan> layers;
  std::optional<DrafterPlan> drafter;

  int layer_count() const { return static_cast<int>(layers.size()); }
  float head_norm_epsilon() const { return head_epsilon.value_or(norm_epsilon); }
  const CachePlan& cache_of(const LayerPlan& layer) const { return layer.attention().cache(*this); }

  // The first sublayer of this kind.
  template <typename Kind>
  const Kind* find() const {
    for (const LayerPlan& layer : layers) {
      if (const Kind* found = layer.find<Kind>()) return found;
    }
    return nullptr;
  }

  // Calls visit(site, sublayer) for each of a layer's.
  template <typename Visit>
  void for_each_sublayer(int layer, Visit visit) const {
    for (const SublayerPlan& sublayer : layers[layer].sublayers)
      std::visit([&](const auto& kind) { visit(Site{*this, layer}, kind); }, sublayer);
  }
};

}  // namespace hysparse
