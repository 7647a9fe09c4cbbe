// Llama, with SmolLM2, which is one, and Mistral, which adds a window.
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

}  // namespace hysparse
