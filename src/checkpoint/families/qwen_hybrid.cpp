// Qwen3-Next, and Qwen3.5 and its successors: Gated DeltaNet layers, with gated attention in every fourth.
#include <algorithm>

#include "base/rearranging.h"
#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

constexpr double kRotatedHeadShare = 0.25;

DeltaRulePlan read_delta_rule(const Json& config) {
  const DeltaRulePlan plan{.key_heads = config["linear_num_key_heads"].size(kMostHeads),
                           .value_heads = config["linear_num_value_heads"].size(kMostHeads),
                           .key_dim = config["linear_key_head_dim"].size(DeltaRulePlan::kWidestHead),
                           .value_dim = config["linear_value_head_dim"].size(DeltaRulePlan::kWidestHead),
                           .taps = config["linear_conv_kernel_dim"].size(DeltaRulePlan::kMostTaps)};
  if (plan.value_heads % plan.key_heads != 0)
    config["linear_num_key_heads"].refuse("must divide the ", plan.value_heads, " value heads");
  if (config["hidden_act"]) config["hidden_act"].choice({"silu", "swish"});
  return plan;
}

bool is_recurrent(const Json& config, int layer) {
  if (!config["layer_types"]) return (layer + 1) % config["full_attention_interval"].size_or(4) != 0;
  return per_layer(config, "layer_types")[layer].choice({"linear_attention", "full_attention"}) == 0;
}

FfnPlan hybrid_ffn(const Json& config, int layer) {
  if (config["num_experts"].count_or(0) == 0) return dense_ffn(config);
  FfnPlan ffn = qwen_ffn(config, layer, true);
  if (!ffn.routed()) return ffn;
  ffn.dense_width = config["shared_expert_intermediate_size"].size();
  ffn.joining = Joining::gated;
  return ffn;
}

void add_gated_attention(const Json& config, Plan& plan, const FfnPlan& ffn, int window = 0) {
  config["attention_bias"].require_unset();
  if (!config["attn_output_gate"].flag_or(true)) config["attn_output_gate"].refuse("false is not supported");
  Attention attention = read_attention(config);
  attention.norm = true;
  attention.window = window;
  attention.rotation =
      add_rotation(plan, global_rotation(config, attention.key_dim, 10000, kRotatedHeadShare));
  add_layer(plan, attention, ffn).reads.front().gate = Gate::element;
}

// The stored rows come in `groups` equal groups, each of parts with these heights. The result has the parts
// [first, end) in turn, each from all the groups.
TensorSource interleaved(const std::string& name, int groups, const std::vector<int>& heights, size_t first,
                         size_t end, MatrixShape shape) {
  std::vector<int> starts{0};
  for (const int height : heights) starts.push_back(starts.back() + height);
  return {.name = name,
          .stored_shape = {groups * starts.back(), shape.cols},
          .rearrange = [=](const Matrix& all) {
            std::vector<Matrix> parts;
            for (size_t part = first; part < end; ++part) {
              for (int64_t group = 0; group < groups; ++group)
                parts.push_back(
                    rows_of(all, group * starts.back() + starts[part], {heights[part], all.shape.cols}));
            }
            return stack_rows(parts, {shape.rows, all.shape.cols});
          }};
}

// Element (row, col) of the result is the stored one at row * row_stride + first + col * col_stride.
TensorSource strided(const std::string& name, MatrixShape stored, MatrixShape shape, int64_t row_stride,
                     int64_t col_stride, int64_t first = 0) {
  return {.name = name, .stored_shape = stored, .rearrange = [=](const Matrix& all) {
            const std::vector<float> source = floats_of(all);
            std::vector<float> values(shape.elements());
            for (int64_t i = 0; i < shape.elements(); ++i)
              values[i] = source[first + i / shape.cols * row_stride + i % shape.cols * col_stride];
            return encode_matrix(values, shape, {all.format.quantized() ? DType::f32 : all.format.type});
          }};
}

}  // namespace

Plan translate_qwen_hybrid(const Json& config) {
  Plan plan = start_plan(config);
  for (int layer = 0; layer < layer_count(config); ++layer) {
    if (!is_recurrent(config, layer)) {
      add_gated_attention(config, plan, hybrid_ffn(config, layer));
      continue;
    }
    DeltaRulePlan mixer = read_delta_rule(config);
    mixer.state = static_cast<int>(plan.recurrent.size());
    plan.recurrent.push_back({mixer.state_elements()});
    plan.layers.push_back({{mixer, hybrid_ffn(config, layer)}});
  }
  if (plan.caches.empty()) config["layer_types"].refuse("needs a full_attention layer");
  if (config["mtp_num_hidden_layers"].count_or(0) == 0) return plan;
  Plan drafter = start_plan(config);
  add_gated_attention(config, drafter, plan.layers.back().ffn(), kLongestDraftWindow);
  plan.drafter = {std::make_shared<Plan>(std::move(drafter)), plan.layer_count(), true};
  return plan;
}

TensorSource locate_qwen3_5(const Json& config, const TensorSpec& tensor) {
  const MatrixShape shape = tensor.shape;
  std::string name = replaced(tensor.name, "mtp.layer.", "mtp.layers.0.");
  name = replaced(name, "mtp.embedding_norm", "mtp.pre_fc_norm_embedding");
  name = replaced(name, "mtp.state_norm", "mtp.pre_fc_norm_hidden");
  if (name == "mtp.embedding_proj.weight" || name == "mtp.proj.weight") {
    const int width = 2 * shape.cols;
    return strided("mtp.fc.weight", {shape.rows, width}, shape, width, 1,
                   name == "mtp.proj.weight" ? shape.cols : 0);
  }
  if (name.ends_with("conv1d.weight")) return strided(name, {shape.cols, shape.rows}, shape, 1, shape.rows);
  if (const bool gate = name.ends_with("self_attn.gate_proj.weight");
      gate || name.ends_with("q_proj.weight")) {
    const Attention attention = read_attention(config);
    return interleaved(replaced(name, "gate_proj", "q_proj"), attention.heads,
                       {attention.key_dim, attention.value_dim}, gate ? 1 : 0, gate ? 2 : 1, shape);
  }
  const bool stored_less_one = tensor.role == TensorRole::norm && !name.ends_with("linear_attn.norm.weight");
  return {.name = name, .offset = stored_less_one ? 1.0F : 0.0F};
}

TensorSource locate_qwen3_next(const Json& config, const TensorSpec& tensor) {
  const size_t at = tensor.name.find("in_proj_");
  if (at == std::string::npos) return locate_qwen3_5(config, tensor);
  const std::string prefix = tensor.name.substr(0, at);
  const DeltaRulePlan plan = read_delta_rule(config);
  const int heads = plan.value_heads / plan.key_heads;
  if (const bool b = tensor.name.ends_with("_b.weight"); b || tensor.name.ends_with("_a.weight"))
    return interleaved(prefix + "in_proj_ba.weight", plan.key_heads, {heads, heads}, b ? 0 : 1, b ? 1 : 2,
                       tensor.shape);
  const bool z = tensor.name.ends_with("_z.weight");
  return interleaved(prefix + "in_proj_qkvz.weight", plan.key_heads,
                     {plan.key_dim, plan.key_dim, heads * plan.value_dim, heads * plan.value_dim}, z ? 3 : 0,
                     z ? 4 : 3, tensor.shape);
}

}  // namespace hysparse
