// gpt-oss: alternating windows, sinks, and experts with biases and a clamped activation.
#include <cmath>

#include "base/rearranging.h"
#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

constexpr std::string_view kYarn =
    R"({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096})";

FfnPlan gpt_oss_ffn(const Json& config) {
  for (const auto& [key, value] : {std::pair{"swiglu_alpha", kSwigluSlope}, {"swiglu_limit", kSwigluLimit}}) {
    if (std::fabs(config[key].number_or(value) - value) > 1e-6) config[key].refuse("must be ", value);
  }
  FfnPlan ffn = routed_ffn(config.with("moe_intermediate_size", config["intermediate_size"]),
                           config["num_local_experts"].or_else(config["num_experts"]));
  ffn.activation = Activation::clamped_swiglu;
  ffn.routing.score = RouterScore::softmax;
  ffn.routing.bias = RouterBias::logits;
  ffn.expert_biases = true;
  return ffn;
}

Matrix transposed(const Matrix& all) {
  const auto [rows, cols, count] = all.shape;
  std::vector<Matrix> parts;
  for (int64_t expert = 0; expert < count; ++expert) {
    const std::vector<float> source = floats_of(rows_of(all, expert * rows, {rows, cols}));
    std::vector<float> values(source.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = source[i % rows * cols + i / rows];
    parts.push_back(
        encode_matrix(values, {cols, rows}, {all.format.quantized() ? DType::f32 : all.format.type}));
  }
  return stack_rows(parts, {cols, rows, count});
}

// From rows that alternate between the gate and the up projection.
Matrix gates_first(const Matrix& all) { return gather_rows(all, all.shape, evens_first(all.shape.rows)); }

}  // namespace

Plan translate_gpt_oss(const Json& config) {
  Plan plan = start_plan(config);
  Attention attention = read_attention(config);
  attention.bias = config["attention_bias"].flag_or(true);
  const bool scaled = config["rope_parameters"] || config["rope_scaling"];
  const Json rotating =
      scaled ? config : with_rope_scaling(config, Json::parse(kYarn, "the family's defaults"));
  attention.rotation = add_rotation(plan, global_rotation(rotating, attention.key_dim, 150000));
  std::vector<bool> alternating;
  for (int layer = 0; layer < layer_count(config); ++layer) alternating.push_back(layer % 2 == 0);
  for (const bool sliding : sliding_layers(config, alternating)) {
    attention.window = sliding ? config["sliding_window"].size() : 0;
    AttentionPlan& mixer = add_layer(plan, attention, gpt_oss_ffn(config));
    mixer.output_bias = attention.bias;
    mixer.reads.front().sink = true;
  }
  return plan;
}

TensorSource locate_gpt_oss(const Json& config, const TensorSpec& tensor) {
  if (tensor.role != TensorRole::experts)
    return {replaced(replaced(tensor.name, "mlp.gate.", "mlp.router."), "e_score_correction_bias", "bias")};
  // Floats are stored as [in, out].
  const bool floats = !config["quantization_config"];
  const bool gated = tensor.name.ends_with("gate_up_proj");
  const auto [rows, cols, count] = tensor.shape;
  return {.name = tensor.name,
          .stored_shape = floats ? MatrixShape{cols, rows, count} : tensor.shape,
          .rearrange = [=](const Matrix& stored) {
            const Matrix matrix = floats ? transposed(stored) : stored;
            return gated ? gates_first(matrix) : matrix;
          }};
}

}  // namespace hysparse
