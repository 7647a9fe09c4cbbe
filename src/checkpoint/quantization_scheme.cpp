#include "checkpoint/quantization_scheme.h"

#include "checkpoint/stored_mixture.h"

namespace hysparse {
namespace {

void read_block(const Json& block, QuantizationScheme& scheme) {
  if (!block) return;
  const std::vector<Json> sides = block.items();
  if (sides.size() != 2) block.refuse("must be a number of rows and one of columns");
  if (scheme.block_rows != 0 &&
      (scheme.block_rows != sides[0].size() || scheme.block_cols != sides[1].size())) {
    block.refuse("differs between groups, which is not supported");
  }
  scheme.block_rows = sides[0].size();
  scheme.block_cols = sides[1].size();
}

void check_format(const Json& format) {
  if (!format) return;
  format.choice({"float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
                 "nvfp4-pack-quantized", "mxfp4-pack-quantized"});
}

void read_weights(const Json& weights, QuantizationScheme& scheme) {
  const bool integers = !weights["type"] || weights["type"].choice({"int", "float"}) == 0;
  const int bits = weights["num_bits"].size_or(8, 8);
  if (integers ? bits < 2 : bits % 4 != 0)
    weights["num_bits"].refuse(bits, " is not supported (supported: FP8, FP4, INT2 to INT8)");
  if (!integers && !weights["symmetric"].flag_or(true))
    weights["symmetric"].refuse("false is not supported for floats");
  if (weights["strategy"])
    weights["strategy"].choice({"tensor", "channel", "group", "block", "tensor_group"});
  if (integers && weights["strategy"].text_or("") == "tensor_group")
    weights["strategy"].refuse("tensor_group is only supported for FP4");
  read_block(weights["block_structure"], scheme);
}

QuantizationScheme read_awq(const Json& settings) {
  const Json version = settings["version"].or_else(settings["format"]);
  if (version && version.text() != "GEMM") version.choice({"gemm"});
  if (settings["backend"].text_or("") == "llm-awq") settings["backend"].refuse("llm-awq is not supported");
  if (const Json bits = settings["bits"].or_else(settings["w_bit"])) bits.integer(4, 4);
  return {.quantized = true, .qweight = QweightLayout::awq};
}

QuantizationScheme read_gptq(const Json& settings) {
  if (const int bits = settings["bits"].size_or(4); bits != 2 && bits != 4 && bits != 8)
    settings["bits"].refuse(bits, " is not supported (supported: 2, 4, 8)");
  settings["is_marlin_format"].require_unset();
  settings["rotation"].require_unset();
  settings["adapter"].require_unset();
  const Json format = settings["checkpoint_format"].or_else(settings["format"]);
  return {.quantized = true,
          .qweight = format && format.choice({"gptq", "gptq_v2"}) == 1 ? QweightLayout::gptq_v2
                                                                       : QweightLayout::gptq,
          .symmetric = settings["sym"].flag_or(true)};
}

void refuse_other_libraries(const Json& config) {
  const char* advice =
      ", which is not supported. Take a GGUF, AWQ or GPTQ release, or the original with --quantize int4";
  const Json settings = config["quantization_config"];
  const Json mlx = config["quantization"].or_else(settings);
  if (mlx.is_object() && mlx["bits"] && !mlx["quant_method"])
    mlx.refuse("says that the weights are in MLX's format", advice);
  if (settings["quant_method"].text_or("") == "bitsandbytes" || settings["load_in_4bit"] ||
      settings["load_in_8bit"])
    settings.refuse("says that the weights are in the format of bitsandbytes", advice);
}

}  // namespace

QuantizationScheme read_quantization_scheme(const Json& config) {
  refuse_other_libraries(config);
  const Json settings = config["quantization_config"];
  if (!settings) return {};
  QuantizationScheme scheme{.quantized = true};
  const std::vector<std::string_view> methods{"fp8",  "compressed-tensors", "mxfp4",       "awq",
                                              "gptq", "modelopt",           kMixtureMethod};
  const std::string_view method = methods[settings["quant_method"].choice(methods)];
  if (method == "awq") return read_awq(settings);
  if (method == "gptq") return read_gptq(settings);
  if (method == "modelopt" && settings["quant_algo"])
    settings["quant_algo"].choice({"NVFP4", "W4A16_NVFP4", "FP8", "MIXED_PRECISION"});
  if (method == kMixtureMethod) settings["version"].require_version(kMixtureVersion);
  if (method == "fp8") {
    if (settings["fmt"]) settings["fmt"].choice({"e4m3"});
    read_block(settings["weight_block_size"], scheme);
  }
  if (method != "compressed-tensors") return scheme;
  check_format(settings["format"]);
  settings["transform_config"].require_unset();
  if (const Json sparsity = settings["sparsity_config"]["format"]) sparsity.choice({"dense"});
  const Json groups = settings["config_groups"];
  for (const std::string& name : groups.keys()) {
    check_format(groups[name]["format"]);
    if (groups[name]["weights"]) read_weights(groups[name]["weights"], scheme);
  }
  return scheme;
}

}  // namespace hysparse
