#include "checkpoint/quantization_scheme.h"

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
  format.choice({"float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"});
}

void read_weights(const Json& weights, QuantizationScheme& scheme) {
  const bool integers = !weights["type"] || weights["type"].choice({"int", "float"}) == 0;
  const int bits = weights["num_bits"].size_or(8);
  if (bits != 8 && !(integers && bits == 4)) {
    weights["num_bits"].refuse(bits, " is not supported (supported: FP8, INT8, INT4)");
  }
  if (!weights["symmetric"].flag_or(true)) weights["symmetric"].refuse("false is not supported");
  if (weights["strategy"]) weights["strategy"].choice({"tensor", "channel", "group", "block"});
  // The other orders permute the columns between groups.
  if (weights["actorder"]) weights["actorder"].choice({"weight", "static"});
  read_block(weights["block_structure"], scheme);
}

}  // namespace

QuantizationScheme read_quantization_scheme(const Json& settings) {
  if (!settings) return {};
  QuantizationScheme scheme{.quantized = true};
  const int method = settings["quant_method"].choice({"fp8", "compressed-tensors", "mxfp4"});
  if (method == 2) return scheme;
  if (method == 0) {
    if (settings["fmt"]) settings["fmt"].choice({"e4m3"});
    read_block(settings["weight_block_size"], scheme);
    return scheme;
  }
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
