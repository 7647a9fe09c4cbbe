#include "model/weights.h"

#include <algorithm>

#include "base/rearranging.h"
#include "checkpoint/policy_file.h"
#include "model/sublayers/sublayers.h"

namespace hysparse {
namespace {

// The layers' names begin with prefix_of(layer).
void load_layers(Loader& load, const Plan& plan, const Policy& policy, std::string (*prefix_of)(int),
                 ModelWeights& weights) {
  weights.caches.resize(plan.caches.size());
  weights.predictors.resize(plan.layers.size());
  for (int layer = 0; layer < plan.layer_count(); ++layer) {
    auto& sublayers = weights.layers.emplace_back();
    plan.for_each_sublayer(layer, [&](Site site, const auto& sublayer) {
      sublayers.push_back(load_sublayer({load, site, prefix_of(layer), policy, weights}, sublayer));
    });
  }
  for (const Rotation& rotation : plan.rotations)
    weights.frequencies.push_back(load.put(rotation.frequencies));
}

ModelWeights load_drafter(Loader& load, const DrafterPlan& drafter, const ModelWeights& model) {
  const std::string prefix = kDrafterPrefix;
  ModelWeights weights{.input = load_draft_input(load, drafter, model),
                       .head_input = {.input_norm = load.vector(prefix + "norm.weight")},
                       .head = model.head};
  load_layers(
      load, *drafter.plan, {}, [](int) { return std::string(kDrafterPrefix) + "layer."; }, weights);
  weights.extras = model.extras;
  return weights;
}

}  // namespace

bool can_skip_neurons(const Checkpoint& checkpoint, const WeightFormats& formats) {
  return std::ranges::all_of(tensors_of(checkpoint.plan()), [&](const TensorSpec& tensor) {
    const bool of_ffn = tensor.role == TensorRole::dense && tensor.name.find(".mlp.") != std::string::npos;
    return !of_ffn || (simple_format_for(format_for(tensor, formats, checkpoint.format_of(tensor))) &&
                       !checkpoint.has_low_rank(tensor) && !checkpoint.is_reordered(tensor));
  });
}

ModelWeights load_weights(Backend& backend, const Plan& plan, const Checkpoint* checkpoint,
                          const WeightFormats& formats, ModelPart part, const Policy& policy) {
  ModelWeights weights;
  Loader load(backend, plan, checkpoint, formats, part, weights);
  load.check_room();
  weights.head_input = {.input_norm = load.vector(kLastNormName),
                        .block_query = load.vector("model.output_query")};
  weights.input = load_embedding(load, weights);
  // The largest matrices come first, while there is room to repack them.
  weights.head = plan.tied_embeddings ? embedding_table(load) : load.matrix(kHeadName);
  load_layers(load, plan, policy, layer_prefix, weights);
  if (policy.ffn && !policy.ffn->predictor.empty()) {
    auto loaded = weights.predictors.begin();
    for (const GatePredictor& predictor : read_predictors(policy.ffn->predictor, plan))
      *loaded++ = {load.put(predictor.first), load.put(predictor.second)};
  }
  if (plan.drafter)
    weights.drafter = std::make_shared<ModelWeights>(load_drafter(load, *plan.drafter, weights));
  return weights;
}

}  // namespace hysparse
