#include "compress/compressed_tensors.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace hysparse {
namespace {

constexpr std::string_view kWeight = ".weight";

// INT8 is packed too, since vLLM reads unpacked INT8 only together with quantised activations.
bool is_packed(MatrixFormat format) { return format.type != DType::fp8; }

int64_t packed_row_bytes(const NewWeight& weight) {
  return round_up(bytes_of(weight.format.type, weight.shape.cols), 4);
}

std::vector<std::byte> pack(const NewWeight& weight, const Matrix& matrix) {
  const int64_t stride = packed_row_bytes(weight);
  const std::byte sign_flip{matrix.format.type == DType::int8 ? uint8_t{0x80} : uint8_t{0}};
  std::vector<std::byte> words(matrix.shape.rows * stride);
  for (int row = 0; row < matrix.shape.rows; ++row) {
    std::transform(matrix.row(row), matrix.row(row + 1), &words[row * stride],
                   [&](std::byte value) { return value ^ sign_flip; });
  }
  return words;
}

const char* layout_of(MatrixFormat format) {
  return is_packed(format) ? "pack-quantized" : "float-quantized";
}

bool is_expert(const NewWeight& weight) { return weight.name.find(".experts.") != std::string::npos; }

// The members of a config group, but for its targets.
std::string scheme_of(const NewWeight& weight) {
  const MatrixFormat format = weight.format;
  // vLLM has no kernels for FP8 experts with unquantised inputs.
  const char* inputs = format.type == DType::fp8 && is_expert(weight)
                           ? R"("input_activations": {"symmetric": true, "dynamic": true, "num_bits": 8,
                                                      "type": "float", "strategy": "token"}, )"
                           : "";
  return concat(inputs, R"("format": ")", layout_of(format),
                R"(", "weights": {"symmetric": true, "dynamic": false, "num_bits": )", bits_of(format.type),
                R"(, "type": )", is_packed(format) ? "\"int\"" : "\"float\"", R"(, "strategy": )",
                is_grouped(format) ? concat(R"("group", "group_size": )", format.group) : "\"channel\"", "}");
}

std::string module_of(const std::string& name) { return name.substr(0, name.size() - kWeight.size()); }

// Transformers knows the experts' scheme by a pattern that mentions them.
std::string target_of(const NewWeight& weight) {
  const std::string module = module_of(weight.name);
  if (!is_expert(weight)) return module;
  const size_t layer = module.find("layers.") + 7;
  return concat(R"(re:.*layers\.)", module.substr(layer, module.find('.', layer) - layer),
                R"(\..*experts\.\d+\)", module.substr(module.rfind('.')), "$");
}

std::string json_list(const std::set<std::string>& texts) {
  std::string list;
  for (const std::string& text : texts) list += concat(list.empty() ? "" : ",", Json::string(text).dump());
  return "[" + list + "]";
}

std::set<std::string> ignored_modules(const std::vector<NewWeight>& weights,
                                      const std::vector<SafetensorsWriter::Entry>& kept) {
  std::set<std::string> modules;
  if (std::ranges::none_of(weights,
                           [](const NewWeight& weight) { return weight.name.ends_with("lm_head.weight"); }))
    modules.insert("lm_head");
  for (const SafetensorsWriter::Entry& entry : kept) {
    if (entry.dimensions.size() != 2 || !entry.name.ends_with(kWeight)) continue;
    // Readers rename the modules of image and sound encoders as they load them.
    const bool encoder = entry.name.find("_tower.") != std::string::npos;
    modules.insert(encoder ? R"(re:.*_tower\..*)" : module_of(entry.name));
  }
  return modules;
}

}  // namespace

std::vector<SafetensorsWriter::Entry> entries_of(const NewWeight& weight) {
  const int64_t rows = weight.shape.rows;
  const int64_t cols = weight.shape.cols;
  const SafetensorsWriter::Entry scales = scales_entry_of(weight);
  if (!is_packed(weight.format)) return {scales, {weight.name, "F8_E4M3", {rows, cols}, rows * cols}};
  const int64_t stride = packed_row_bytes(weight);
  return {scales,
          {weight.name + "_packed", "I32", {rows, stride / 4}, rows * stride},
          {weight.name + "_shape", "I64", {2}, 2 * sizeof(int64_t)}};
}

void write_weight(SafetensorsWriter& writer, const NewWeight& weight, const Matrix& matrix) {
  write_scales(writer, weight, matrix);
  if (!is_packed(weight.format)) return writer.write(weight.name, matrix.data.get());
  writer.write(weight.name + "_packed", pack(weight, matrix).data());
  writer.write(weight.name + "_shape", std::array<int64_t, 2>{weight.shape.rows, weight.shape.cols}.data());
}

Json describe_quantization(const std::vector<NewWeight>& weights,
                           const std::vector<SafetensorsWriter::Entry>& kept) {
  std::map<std::string, std::set<std::string>> targets;  // of each scheme
  std::set<std::string> layouts;
  for (const NewWeight& weight : weights) {
    targets[scheme_of(weight)].insert(target_of(weight));
    layouts.insert(layout_of(weight.format));
  }
  // Names and patterns outrank a class, so the commonest scheme need not list its projections.
  const auto commonest = std::ranges::max_element(targets, {}, [](const auto& group) {
    return std::ranges::count_if(group.second,
                                 [](const std::string& name) { return !name.starts_with("re:"); });
  });
  std::erase_if(commonest->second,
                [](const std::string& name) { return name.find("embed_tokens") == std::string::npos; });
  commonest->second.insert("Linear");

  std::string groups;
  int index = 0;
  for (const auto& [scheme, modules] : targets) {
    groups += concat(index == 0 ? "" : ",", "\"group_", index, R"(": {"targets": )", json_list(modules), ",",
                     scheme, "}");
    ++index;
  }
  return Json::parse(concat(R"({"quant_method": "compressed-tensors", "quantization_status": "compressed", )",
                            R"("format": ")", layouts.size() == 1 ? *layouts.begin() : "mixed-precision",
                            R"(", "config_groups": {)", groups, R"(}, "ignore": )",
                            json_list(ignored_modules(weights, kept)), "}"),
                     "the new quantization_config");
}

}  // namespace hysparse
