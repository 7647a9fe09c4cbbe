#include <algorithm>

#include "checkpoint/checkpoint.h"
#include "checkpoint/family.h"
#include "checkpoint/gguf/settings.h"
#include "checkpoint/presets.h"
#include "checkpoint/quantization_scheme.h"
#include "checkpoint/rope.h"
#include "checkpoint/unsupported.h"
#include "hysparse/models.h"

namespace hysparse {
namespace {

Json load_config(const std::filesystem::path& model) {
  std::error_code ignored;
  if (gguf::is_gguf(model)) return gguf::config_of(gguf::File(model));
  if (!exists(model / "config.json", ignored)) refuse_other_forms(model);
  if (is_directory(model, ignored)) return Json::load(model / "config.json");
  if (exists(model, ignored)) return Json::load(model);
  std::string names;
  for (const Preset& preset : presets()) {
    if (preset.name == model.string()) return preset.config;
    names += (names.empty() ? "" : ", ") + preset.name;
  }
  fail(ErrorKind::checkpoint, model.string(), " is neither a folder, a GGUF, a config.json nor a preset (",
       names, ")");
}

void add_eos_tokens(const Json& config, ModelDescription& description) {
  const Json ids = config["eos_token_id"];
  if (!ids) return;
  std::vector<Token>& tokens = description.eos_tokens;
  for (const Json& id : ids.is_list() ? ids.items() : std::vector{ids}) {
    // An id outside the vocabulary is never sampled, so it does no harm.
    const auto token = static_cast<Token>(id.integer(INT32_MIN, INT32_MAX));
    const bool possible = token >= 0 && token < description.plan.vocab_size;
    if (possible && std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  }
}

}  // namespace

ModelDescription describe_model(const std::string& model, const std::string& rope_scaling) {
  ModelConfig config(load_config(model));
  read_quantization_scheme(config.whole);
  if (!rope_scaling.empty()) {
    config.text = with_rope_scaling(config.text, Json::parse(rope_scaling, "the RoPE scaling"));
  }
  ModelDescription description{config.family->translate(config.text), {}};
  add_eos_tokens(config.whole, description);
  add_eos_tokens(config.text, description);
  const auto generation = std::filesystem::path(model) / "generation_config.json";
  if (std::error_code ignored; exists(generation, ignored))
    add_eos_tokens(Json::load(generation), description);
  return description;
}

std::vector<FamilyInfo> supported_families() {
  std::vector<FamilyInfo> list;
  for (const Family& family : families()) {
    list.push_back({std::string(family.model_type), std::string(family.models)});
  }
  return list;
}

std::string gguf_settings(const std::string& path) {
  const gguf::File file(path);
  gguf::config_of(file);
  return file.settings.dump();
}

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Preset& preset : presets()) names.push_back(preset.name);
  return names;
}

}  // namespace hysparse
