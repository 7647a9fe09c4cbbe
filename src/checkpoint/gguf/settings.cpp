#include "checkpoint/gguf/settings.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "checkpoint/families/common.h"

namespace hysparse::gguf {
namespace {

using Object = nlohmann::json;

// The file does not list all the tokens at which its model stops. llama.cpp knows these by name.
constexpr std::array<std::string_view, 13> kEndTokens{"<|eot_id|>",
                                                      "<|eom_id|>",
                                                      "<|end_of_text|>",
                                                      "<|im_end|>",
                                                      "<|endoftext|>",
                                                      "<end_of_turn>",
                                                      "<eos>",
                                                      "<turn|>",
                                                      "</s>",
                                                      "<|return|>",
                                                      "<|call|>",
                                                      "<|tool_response>",
                                                      "<｜end▁of▁sentence｜>"};

class Translation {
 public:
  Translation(const File& file, std::string architecture)
      : file_(file), prefix_(std::move(architecture) + ".") {
    layers_ = key("block_count").size(kMostLayers);
    drafters_ = key("nextn_predict_layers")
                    ? static_cast<int>(key("nextn_predict_layers").integer(0, layers_ - 1))
                    : 0;
    layers_ -= drafters_;
    if (!key("attention.causal").flag_or(true))
      key("attention.causal").refuse("false is not supported: this is a model for embeddings");
    const int hidden = key("embedding_length").size(kWidestHidden);
    const int heads = of_layer("attention.head_count", 0).size(kMostHeads);
    head_dim_ = key("attention.key_length").size_or(std::max(hidden / heads, 1), kWidestHead);
    config = {{"num_hidden_layers", layers_},
              {"hidden_size", hidden},
              {"num_attention_heads", heads},
              {"num_key_value_heads", of_layer("attention.head_count_kv", 0).size_or(heads)},
              {"head_dim", head_dim_},
              {"vocab_size", file_.at("token_embd.weight").dimensions.front()},
              {"max_position_embeddings", key("context_length").size(1 << 30)},
              {"rms_norm_eps", key("attention.layer_norm_rms_epsilon").positive()},
              {"tie_word_embeddings", !file.has("output.weight")},
              {"attention_bias", file.has("blk.0.attn_q.bias") || file.has("blk.0.attn_qkv.bias")},
              {"eos_token_id", end_tokens()},
              {"rope_parameters", rope()}};
    if (key("feed_forward_length")) config["intermediate_size"] = of_layer("feed_forward_length", 0).size();
  }

  void llama() {
    if (key("expert_count").count_or(0) > 0)
      key("expert_count").refuse("is not supported in this architecture, as in Mixtral");
  }

  void mistral3() {
    llama();
    config["sliding_window"] = nullptr;
    if (key("attention.temperature_scale").number_or(0) == 0) return;
    config["model_type"] = "ministral3";
    config["rope_parameters"]["llama_4_scaling_beta"] = key("attention.temperature_scale").number();
  }

  void smollm3() {
    if (!key("attention.rope_pattern")) return;
    for (int layer = 0; layer < layers_; ++layer)
      config["no_rope_layers"].push_back(is_set(of_layer("attention.rope_pattern", layer)) ? 1 : 0);
  }

  void qwen() {
    if (key("expert_count").count_or(0) == 0) return;
    experts("num_experts");
    config["norm_topk_prob"] = true;
    for (int layer = 0; layer < layers_; ++layer) {
      if (!is_routed(layer)) config["mlp_only_layers"].push_back(layer);
    }
  }

  void qwen_hybrid() {
    qwen();
    if (config.contains("num_experts"))
      config["shared_expert_intermediate_size"] = key("expert_shared_feed_forward_length").size();
    const int value_heads = key("ssm.time_step_rank").size();
    config.update({{"linear_conv_kernel_dim", key("ssm.conv_kernel").size()},
                   {"linear_key_head_dim", key("ssm.state_size").size()},
                   {"linear_num_key_heads", key("ssm.group_count").size()},
                   {"linear_num_value_heads", value_heads},
                   {"linear_value_head_dim", key("ssm.inner_size").size() / value_heads},
                   {"mtp_num_hidden_layers", drafters_}});
    for (int layer = 0; layer < layers_; ++layer)
      config["layer_types"].push_back(has(layer, "ssm_a") ? "linear_attention" : "full_attention");
  }

  void gemma3() {
    gemma();
    // Only the 27B model, which has 62 layers, does not scale by its heads' size.
    const int wide = config["hidden_size"].get<int>() / config["num_attention_heads"].get<int>();
    config["query_pre_attn_scalar"] = layers_ == 62 ? wide : head_dim_;
  }

  void gemma4() {
    gemma();
    // Said so, the pairs that do not rotate stay that way under another scaling.
    Object& rope = config["rope_parameters"];
    const auto turning = std::ranges::count(rope.value("divisors", std::vector<float>()), 1.0F);
    rope.update(
        {{"rope_type", "proportional"},
         {"partial_rotary_factor",
          turning > 0 ? std::min(1.0, (2.0 * static_cast<double>(turning) + 0.5) / head_dim_) : 0.25}});
    config["num_kv_shared_layers"] = key("attention.shared_kv_layers").count_or(0);
    config["hidden_size_per_layer_input"] = key("embedding_length_per_layer_input").count_or(0);
    for (int layer = 0; layer < layers_; ++layer) {
      const bool sliding = slides(layer, 6);
      config["per_layer_config"][std::to_string(layer)] = {
          {"head_dim", sliding ? key("attention.key_length_swa").size(kWidestHead) : head_dim_},
          {"num_key_value_heads", of_layer("attention.head_count_kv", layer).size()},
          {"intermediate_size", of_layer("feed_forward_length", layer).size()}};
      if (!sliding && has(layer, "attn_k.weight") && !has(layer, "attn_v.weight"))
        config["attention_k_eq_v"] = true;
    }
    if (!is_routed(0)) return;
    experts("num_experts");
    config.update({{"enable_moe_block", true}, {"top_k_experts", config["num_experts_per_tok"]}});
  }

  void gpt_oss() {
    windows(2);
    experts("num_local_experts");
    config["intermediate_size"] = config["moe_intermediate_size"];
    config["rope_parameters"]["truncate"] = key("rope.scaling.yarn_truncate").flag_or(false);
  }

  void mimo() {
    windows(1);
    experts("n_routed_experts");
    config["v_head_dim"] = key("attention.value_length").size(kWidestHead);
    config["attention_value_scale"] = key("attention.value_scale").number_or(1);
    config["routed_scaling_factor"] = key("expert_weights_scale").positive_or(1);
    config["swa_rope_theta"] = key("rope.freq_base_swa").positive_or(1e4);
    config["partial_rotary_factor"] = rotated_share();
    for (int layer = 0; layer < layers_; ++layer) {
      const bool sliding = slides(layer, 1);
      config["mlp_layer_types"].push_back(is_routed(layer) ? "sparse" : "dense");
      config[sliding ? "swa_num_key_value_heads" : "num_key_value_heads"] =
          of_layer("attention.head_count_kv", layer).size();
      config[sliding ? "add_swa_attention_sink_bias" : "add_full_attention_sink_bias"] =
          has(layer, "attn_sinks.weight");
    }
  }

  Object config;

 private:
  Json key(const std::string& name) const { return file_.settings[prefix_ + name]; }
  static bool is_set(const Json& flag) { return flag.is_number() ? flag.number() != 0 : flag.flag_or(false); }
  bool has(int layer, const char* name) const { return file_.has(concat("blk.", layer, ".", name)); }
  bool is_routed(int layer) const { return has(layer, "ffn_gate_inp.weight"); }

  // Of a key that has one value, or one for each layer.
  Json of_layer(const std::string& name, int layer) const {
    if (!key(name).is_list()) return key(name);
    if (key(name).length() < layers_ || key(name).length() > kMostLayers)
      key(name).refuse("must have an entry for each layer");
    return key(name).item(layer);
  }

  // A pattern is a list, or the period of the layers that have no window.
  bool slides(int layer, int usual_period) const {
    if (key("attention.sliding_window").count_or(0) == 0) return false;
    const Json pattern = key("attention.sliding_window_pattern");
    if (pattern.is_list()) return is_set(of_layer("attention.sliding_window_pattern", layer));
    return (layer + 1) % pattern.size_or(usual_period) != 0;
  }

  void windows(int usual_period) {
    config["sliding_window"] = key("attention.sliding_window").count_or(0);
    for (int layer = 0; layer < layers_; ++layer)
      config["layer_types"].push_back(slides(layer, usual_period) ? "sliding_attention" : "full_attention");
  }

  void experts(const char* count_name) {
    config[count_name] = key("expert_count").size();
    config["num_experts_per_tok"] = key("expert_used_count").size();
    config["moe_intermediate_size"] = of_layer("expert_feed_forward_length", layers_ - 1).size();
    config["n_group"] = key("expert_group_count").size_or(1);
  }

  void gemma() {
    windows(6);
    config["rope_local_base_freq"] = key("rope.freq_base_swa").positive_or(1e4);
    if (key("final_logit_softcapping").number_or(0) > 0)
      config["final_logit_softcapping"] = key("final_logit_softcapping").number();
  }

  // With half a dimension to spare, since the share is rounded down.
  double rotated_share() const {
    return std::min(1.0, (key("rope.dimension_count").size_or(head_dim_, head_dim_) + 0.5) / head_dim_);
  }

  Object rope() const {
    Object rope{{"partial_rotary_factor", rotated_share()}, {"rope_type", "default"}};
    if (key("rope.freq_base")) rope["rope_theta"] = key("rope.freq_base").positive();
    if (file_.has("rope_freqs.weight")) {
      const StoredTensor& divisors = file_.at("rope_freqs.weight");
      divisors.require("F32", {key("rope.dimension_count").size_or(head_dim_, head_dim_) / 2});
      rope.update({{"rope_type", "rope_freqs"}, {"divisors", divisors.floats()}});
      return rope;
    }
    const Json type = key("rope.scaling.type");
    const double factor = key("rope.scaling.factor").or_else(key("rope.scale_linear")).number_or(0);
    if (factor == 0 || (type && type.choice({"none", "linear", "yarn"}) == 0)) return rope;
    rope.update({{"rope_type", type.text_or("linear")}, {"factor", factor}});
    if (key("rope.scaling.attn_factor").number_or(1) != 1)
      key("rope.scaling.attn_factor").refuse("is not supported");
    if (const Json context = key("rope.scaling.original_context_length"))
      rope["original_max_position_embeddings"] = context.size(1 << 30);
    for (const auto& [ours, theirs] : {std::pair{"beta_fast", "beta_fast"},
                                       {"beta_slow", "beta_slow"},
                                       {"attention_factor", "attn_factor"},
                                       {"mscale_all_dim", "log_multiplier"}}) {
      if (const Json value = key(concat("rope.scaling.yarn_", theirs))) rope[ours] = value.number();
    }
    rope.update({{"mscale", 1}, {"truncate", key("rope.scaling.yarn_truncate").flag_or(true)}});
    return rope;
  }

  std::vector<int64_t> end_tokens() const {
    constexpr int kOrdinary = 1;
    std::vector<int64_t> ids;
    for (const char* name : {"eos", "eot", "eom"}) {
      if (const Json id = file_.settings[concat("tokenizer.ggml.", name, "_token_id")])
        ids.push_back(id.integer(-1, UINT32_MAX));
    }
    std::erase(ids, UINT32_MAX);
    const Json tokens = file_.settings["tokenizer.ggml.tokens"];
    const Json kinds = file_.settings["tokenizer.ggml.token_type"];
    for (int id = 0; tokens && kinds && id < std::min(tokens.length(), kinds.length()); ++id) {
      if (kinds.item(id).number() != kOrdinary && std::ranges::count(kEndTokens, tokens.item(id).text()) > 0)
        ids.push_back(id);
    }
    return ids;
  }

  const File& file_;
  std::string prefix_;
  int layers_ = 0;
  int drafters_ = 0;
  int head_dim_ = 0;
};

struct Architecture {
  std::string_view name;
  const char* model_type;
  void (Translation::*finish)();
};

constexpr std::array kArchitectures{
    Architecture{"llama", "llama", &Translation::llama},
    Architecture{"mistral3", "mistral", &Translation::mistral3},
    Architecture{"smollm3", "smollm3", &Translation::smollm3},
    Architecture{"qwen2", "qwen2", &Translation::qwen},
    Architecture{"qwen3", "qwen3", &Translation::qwen},
    Architecture{"qwen3moe", "qwen3_moe", &Translation::qwen},
    Architecture{"qwen3next", "qwen3_next", &Translation::qwen_hybrid},
    Architecture{"qwen35", "qwen3_5_text", &Translation::qwen_hybrid},
    Architecture{"qwen35moe", "qwen3_5_moe_text", &Translation::qwen_hybrid},
    Architecture{"gemma3", "gemma3_text", &Translation::gemma3},
    Architecture{"gemma4", "gemma4_text", &Translation::gemma4},
    Architecture{"gpt-oss", "gpt_oss", &Translation::gpt_oss},
    Architecture{"mimo2", "mimo_v2_flash", &Translation::mimo},
};

void require_model(const File& file) {
  const std::string kind = file.settings["general.type"].text_or("model");
  const char* problem = nullptr;
  if (kind == "adapter")
    problem = "is a LoRA adapter, not a model. Give --model its base, and --lora the adapter's PEFT folder";
  if (kind == "imatrix")
    problem = "is an importance matrix, not a model. Give the GGUF that was made with it";
  if (kind == "mmproj" || file.settings["general.architecture"].text_or("") == "clip")
    problem =
        "is a vision projector (mmproj), not a model. Give the larger GGUF that comes with it; only text is "
        "supported";
  if (problem != nullptr) fail(ErrorKind::checkpoint, file.path.string(), " ", problem);
}

}  // namespace

Json config_of(const File& file) {
  require_model(file);
  std::vector<std::string_view> names(kArchitectures.size());
  std::ranges::transform(kArchitectures, names.begin(), &Architecture::name);
  const Architecture& architecture = kArchitectures[file.settings["general.architecture"].choice(names)];
  Translation translation(file, std::string(architecture.name));
  translation.config["model_type"] = architecture.model_type;
  (translation.*architecture.finish)();
  return Json::adopt(std::move(translation.config), file.path.string());
}

}  // namespace hysparse::gguf
