// From config.json to a plan. That the plans compute the right thing is the engine's test.
#include <map>
#include <numeric>

#include "folders.h"
#include "hysparse/models.h"

namespace hysparse {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

struct Refusal {
  const char* members;
  const char* message;
};

void expect_refusals(const std::string& original, const std::vector<Refusal>& refusals) {
  for (const auto& [members, message] : refusals) {
    const Folder folder(original);
    folder.configure(members);
    EXPECT_THAT(error_of([&] { folder.plan(); }), AllOf(HasSubstr("config.json: "), HasSubstr(message)))
        << members;
  }
}

TEST(Config, ImpossibleHySparseIsRefusedByKey) {
  expect_refusals("cases/hysparse2",
                  {{R"("layer_types": ["sparse_attention"])", "needs a full_attention layer before it"},
                   {R"("layer_types": ["linear_attention"])", R"("linear_attention" is not supported)"},
                   {R"("layer_types": [])", "layer_types must list"},
                   {R"("kv_bridge": {"5": 5})", "kv_bridge.5 must be an earlier layer"},
                   {R"("kv_bridge": {"4": 2})", "kv_bridge.4 does not name a full_attention layer"},
                   {R"("kv_bridge": {"x": 2})", "kv_bridge.x does not name"},
                   {R"("kv_bridge": {"5": -1})", "kv_bridge.5 must be a whole number"},
                   {R"("num_key_value_heads": 3)", "num_key_value_heads must divide"},
                   {R"("rotary_dim": 31)", "rotary_dim must be even"},
                   {R"("rotary_dim": 66)", "rotary_dim must be a whole number from 0 to 64"},
                   {R"("rope_theta": 0)", "rope_theta must be above zero"},
                   {R"("sliding_window": 0)", "sliding_window must be"},
                   {R"("sparse_block_size": 5)", "sparse_top_k must be a multiple"},
                   {R"("sparse_local": "both")", R"(sparse_local "both" is not supported)"},
                   {R"("attention_gate": "row")", R"(attention_gate "row" is not supported)"},
                   {R"("residual_streams": 0)", "residual_streams must be"},
                   {R"("num_experts_per_tok": 5)", "num_experts_per_tok must be a whole number from 1 to 4"},
                   {R"("hidden_size": "32")", "hidden_size must be a whole number"},
                   {R"("vocab_size": null)", "vocab_size is missing"},
                   {R"("eos_token_id": "end")", "eos_token_id must be"}});
}

TEST(Config, UnsupportedFeatureIsRefusedByName) {
  expect_refusals(
      "families/llama",
      {{R"("model_type": "mamba")", R"("mamba" is not supported (supported: hysparse, llama)"},
       {R"("hidden_act": "gelu")", R"(hidden_act "gelu" is not supported)"},
       {R"("mlp_bias": true)", "mlp_bias true is not supported"},
       {R"("rope_scaling": {"type": "longrope"})", R"("longrope" is not supported)"},
       {R"("rope_scaling": {"factor": 2})", "is missing"},
       {R"("rope_scaling": null, "rope_parameters": {"rope_type": "dynamic"})", "dynamic"},
       {R"("quantization_config": {"quant_method": "hqq"})", R"("hqq" is not supported)"},
       {R"("quantization_config": {"quant_method": "awq", "version": "gemv"})", R"("gemv" is not supported)"},
       {R"("quantization_config": {"quant_method": "gptq", "bits": 3})", "bits 3"},
       {R"("quantization_config": {"quant_method": "bitsandbytes"})",
        "bitsandbytes, which is not supported. Take"},
       {R"("quantization": {"group_size": 64, "bits": 4})", "MLX's format"},
       {R"("quantization_config": {"quant_method": "fp8", "fmt": "e5m2"})", "e5m2"}});
  expect_refusals("families/gemma3",
                  {{R"("attn_logit_softcapping": 50)", "attn_logit_softcapping 50"},
                   {R"("use_bidirectional_attention": true)", "use_bidirectional_attention"}});
  expect_refusals("families/gemma4", {{R"("num_kv_shared_layers": 5)", "no cache of its kind"}});
  expect_refusals("families/qwen3-next",
                  {{R"("linear_num_key_heads": 3)", "must divide"},
                   {R"("linear_key_head_dim": 256)", "linear_key_head_dim"},
                   {R"("attn_output_gate": false)", "attn_output_gate"},
                   {R"("full_attention_interval": 9)", "needs a full_attention layer"}});
  expect_refusals("families/gpt-oss", {{R"("swiglu_limit": 10)", "swiglu_limit must be 7"}});
  expect_refusals("families/kolibri",
                  {{R"("index_layers": [2])", "must have the first"},
                   {R"("kv_source_layers": [0, 1, 1, 3, 2, 4, 1])", "no keys of its own"},
                   {R"("kv_source_layers": [0, 1, 4, 3, 4, 4, 1])", "must name an earlier"},
                   {R"("index_pool_size": 25)", "multiple of index_compression"}});
  expect_refusals("families/embla", {{R"("embla_q4": {"group_size": 64})", "embla_q4"},
                                     {R"("engram_layer": 2)", "engram_layer"},
                                     {R"("kv_sources": {"1": 3})", "kv_sources.1"}});
  expect_refusals("families/mimo",
                  {{R"("n_group": 2)", "n_group"}, {R"("moe_layer_freq": [0])", "moe_layer_freq"}});
}

TEST(Config, UnsupportedCompressionIsRefusedByName) {
  for (const auto& [members, message] : std::vector<Refusal>{
           {R"("format": "marlin-24")", "marlin-24"},
           {R"("sparsity_config": {"format": "sparse-24-bitmask"})", "sparse-24"},
           {R"("transform_config": {"config_groups": {}})", "transform_config"},
           {R"("config_groups": {"g": {"weights": {"type": "float", "symmetric": false}}})", "symmetric"},
           {R"("config_groups": {"g": {"weights": {"type": "float", "num_bits": 6}}})", "num_bits 6"},
           {R"("config_groups": {"g": {"weights": {"strategy": "tensor_group"}}})", "tensor_group"}}) {
    const std::string config =
        concat(R"("quantization_config": {"quant_method": "compressed-tensors", )", members, "}");
    expect_refusals("families/llama", {{config.c_str(), message}});
  }
}

TEST(Config, AnyValueOfAnyKeyGivesAPlanOrAnError) {
  for (const char* name : {"cases/odd-gated", "families/llama", "families/qwen2", "families/qwen3-moe",
                           "families/gemma3", "families/gemma4", "families/embla", "families/mimo",
                           "families/qwen3-next", "families/kolibri", "families/gpt-oss"}) {
    const Folder folder(name);
    const Json config = Json::load(folder.path("config.json"));
    for (const std::string& key : config.keys()) {
      for (const char* value : {"null", "0", "-1", "1", "16777216", "1e300", "\"x\"", "[]", "[[1]]", "{}"}) {
        folder.write("config.json", config.with(key, Json::parse(value, "")).dump());
        error_of([&] {
          for (const TensorSpec& tensor : tensors_of(folder.plan())) {
            ASSERT_GT(tensor.shape.elements(), 0) << name << ": " << key << " = " << value;
          }
        });
      }
    }
  }
}

TEST(Config, ByteOrderMarkAndCarriageReturnsAreFine) {
  const Folder folder("cases/hysparse2");
  folder.write("config.json", concat("\xEF\xBB\xBF", folder.read("config.json"), "\r\n"));
  EXPECT_EQ(describe_model(folder.path("config.json")).plan.layer_count(), 9);
}

TEST(Config, MissingOrBrokenFileIsNamed) {
  const Folder folder;
  EXPECT_THAT(load_error(folder), HasSubstr("config.json: No such file"));
  folder.write("config.json", "{\"a\":\n");
  EXPECT_THAT(load_error(folder), HasSubstr("config.json is not valid JSON"));
  EXPECT_THAT(error_of([] { describe_model("no-such-model"); }), HasSubstr("nor a preset (hysparse2-80b"));
}

TEST(Config, EveryEndTokenCounts) {
  const Folder folder("cases/hysparse2");
  EXPECT_THAT(describe_model(folder.path()).eos_tokens, ElementsAre());
  folder.configure(R"("eos_token_id": 0)");
  EXPECT_THAT(describe_model(folder.path()).eos_tokens, ElementsAre(0));
  folder.configure(R"("eos_token_id": [0, 7])");
  folder.write("generation_config.json", R"({"eos_token_id": [7, 9]})");
  EXPECT_THAT(describe_model(folder.path()).eos_tokens, ElementsAre(0, 7, 9));
}

TEST(Config, UnusedSlidingWindowIsNoWindow) {
  const Folder folder("families/qwen2");
  EXPECT_EQ(folder.plan().caches[1].window, 16);
  folder.configure(R"("use_sliding_window": false)");
  EXPECT_TRUE(folder.plan().caches[1].grows());
}

TEST(Config, RopeParametersEqualTheOlderKeys) {
  const Folder folder("families/qwen2");
  const Plan older = folder.plan();
  EXPECT_EQ(older.max_context, 512);
  folder.configure(R"("rope_theta": null, "rope_scaling": null, "rope_parameters": {"rope_type": "yarn",
                      "factor": 4, "original_max_position_embeddings": 128, "rope_theta": 1e6})");
  EXPECT_EQ(folder.plan().rotations, older.rotations);
}

TEST(Config, OverrideScalesOnlyFullLayersAndStretchesTheContext) {
  for (const char* name : {"families/gemma3", "families/gemma3-multimodal", "cases/hysparse1"}) {
    const Folder folder(name);
    const Plan plain = describe_model(folder.path(), R"({"rope_type": "default"})").plan;
    const Plan scaled = describe_model(folder.path(), R"({"rope_type": "linear", "factor": 4})").plan;
    EXPECT_EQ(scaled.max_context, 4 * plain.max_context);
    for (size_t index = 0; index < plain.caches.size(); ++index) {
      const auto frequency = [&](const Plan& plan) {
        return plan.rotations[plan.caches[index].key.rotation].frequencies[1];
      };
      EXPECT_DOUBLE_EQ(frequency(plain) / frequency(scaled), plain.caches[index].grows() ? 4 : 1) << name;
    }
  }
}

TEST(Config, OverrideIsNeverIgnored) {
  const auto error = [](const char* model, const char* scaling) {
    return error_of([&] { describe_model(model, scaling); });
  };
  EXPECT_THAT(error("hysparse2-80b", R"({"rope_type": "yarn", "factor": 4})"), HasSubstr("do not rotate"));
  EXPECT_THAT(error("qwen3-8b", R"({"rope_type": "magic"})"), HasSubstr("magic"));
  EXPECT_THAT(error("qwen3-8b", "{}"), HasSubstr("rope_type is missing"));
  EXPECT_THAT(error("qwen3-8b", "yarn"), HasSubstr("not valid JSON"));
}

TEST(Config, OnlyUsedSelectionsAreMade) {
  const Folder folder("cases/hysparse2");
  const Plan plan = folder.plan();
  EXPECT_FALSE(plan.layers[2].attention().selection);
  EXPECT_EQ(plan.layers[5].attention().selection.value_or(SelectionPlan{}).capacity(), 32 + 16);
  EXPECT_EQ(plan.cache_of(plan.layers[8]).layer, 7);
  EXPECT_EQ(plan.cache_of(plan.layers[8]).source, 2);
}

double billions_of_parameters(const std::string& preset) {
  const std::vector<TensorSpec> tensors = tensors_of(describe_model(preset).plan);
  return std::accumulate(tensors.begin(), tensors.end(), 0.0, [](double sum, const TensorSpec& tensor) {
    return sum + static_cast<double>(tensor.shape.elements()) / 1e9;
  });
}

TEST(Presets, HaveTheirPublishedSizes) {
  const std::map<std::string, double> published{{"hysparse2-80b", 80},
                                                {"hysparse-80b", 80},
                                                {"hybrid-swa-80b", 80},
                                                {"smollm3-3b", 3.075},
                                                {"qwen3-8b", 8.2},
                                                {"qwen3-30b-a3b", 30.5},
                                                {"qwen3-next-80b-a3b", 80},
                                                {"gpt-oss-20b", 20.91},
                                                {"gpt-oss-120b", 116.83},
                                                {"kolibri-1.1", 75.11},
                                                // Without the encoders of images and sound.
                                                {"qwen3.5-0.8b", 0.752},
                                                {"qwen3.8-27b", 26.9},
                                                {"qwen3.5-35b-a3b", 34.66},
                                                {"ministral-3-8b", 8.49},
                                                {"gemma-4-31b", 30.7},
                                                {"gemma-4-26b-a4b", 25.2},
                                                {"gemma-4-e2b", 4.63},
                                                {"gemma-4-e4b", 7.46}};
  for (const std::string& name : preset_names()) {
    EXPECT_NEAR(billions_of_parameters(name) / published.at(name), 1, name.ends_with("80b") ? 0.04 : 0.005)
        << name;
  }
}

TEST(Presets, HaveNoWeights) {
  EXPECT_THAT(error_of([] { read_all("qwen3-8b"); }), HasSubstr("has no weights"));
}

}  // namespace
}  // namespace hysparse
