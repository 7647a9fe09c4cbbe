// Llama, with SmolLM2, which is one. Mistral adds a window, and Ministral 3 queries that grow with the
// position.
#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

Plan uniform_decoder(const Json& config, int window, bool bias) {
  Plan plan = start_plan(config);
  Attention attention = read_attention(config);
  attention.rotation = add_rotation(plan, global_rotation(config, attention.key_dim, 10000));
  attention.window = window < plan.max_context ? window : 0;
  attention.bias = bias;
  for (int layer = 0; layer < layer_count(config); ++layer) {
    add_layer(plan, attention, dense_ffn(config)).output_bias = bias;
  }
  return plan;
}

}  // namespace

Plan translate_llama(const Json& config) {
  return uniform_decoder(config, 0, config["attention_bias"].flag_or(false));
}

Plan translate_mistral(const Json& config) {
  config["layer_types"].require_unset();
  return uniform_decoder(config, config.has("sliding_window") ? config["sliding_window"].size_or(0) : 4096,
                         false);
}

Plan translate_ministral3(const Json& config) {
  config["layer_types"].require_unset();
  Plan plan = uniform_decoder(config, config["sliding_window"].size_or(0), false);
  const Json parameters = config["rope_parameters"];
  Rotation rotation = plan.rotations.front();
  if (2 * std::ssize(rotation.frequencies) != plan.caches.front().key.dim)
    parameters["partial_rotary_factor"].refuse("is not supported in this family");
  rotation.growth = {parameters["llama_4_scaling_beta"].number(),
                     parameters["original_max_position_embeddings"].size()};
  const int growing = add_rotation(plan, rotation);
  for (LayerPlan& layer : plan.layers) layer.attention().reads.front().rotation = growing;
  return plan;
}

Plan translate_mistral3(const Json& config) {
  const Json type = config["model_type"];
  return type && type.choice({"mistral", "ministral3"}) == 1 ? translate_ministral3(config)
                                                             : translate_mistral(config);
}

}  // namespace hysparse
