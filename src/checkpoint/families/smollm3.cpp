// SmolLM3 is a Llama in which some layers do not rotate.
#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

// Despite its name, `no_rope_layers` has a 1 for each layer that rotates.
std::vector<bool> unrotated_layers(const Json& config) {
  std::vector<bool> unrotated;
  if (config["no_rope_layers"]) {
    for (const Json& rotates : per_layer(config, "no_rope_layers"))
      unrotated.push_back(rotates.integer(0, 1) == 0);
    return unrotated;
  }
  const int interval = config["no_rope_layer_interval"].size_or(4);
  for (int layer = 1; layer <= layer_count(config); ++layer) unrotated.push_back(layer % interval == 0);
  return unrotated;
}

}  // namespace

Plan translate_smollm3(const Json& config) {
  Plan plan = start_plan(config, true);
  Attention attention = read_attention(config);
  attention.bias = config["attention_bias"].flag_or(false);
  const int rotation = add_rotation(plan, global_rotation(config, attention.key_dim, 2e6));
  const std::vector<bool> unrotated = unrotated_layers(config);
  const bool windows = config["use_sliding_window"].flag_or(false);
  const std::vector<bool> sliding =
      sliding_layers(config, windows ? unrotated : std::vector<bool>(unrotated.size()));
  for (int layer = 0; layer < layer_count(config); ++layer) {
    attention.rotation = unrotated[layer] ? kNoRotation : rotation;
    attention.window = sliding[layer] ? config["sliding_window"].size_or(0) : 0;
    add_layer(plan, attention, dense_ffn(config)).output_bias = attention.bias;
  }
  return plan;
}

}  // namespace hysparse
