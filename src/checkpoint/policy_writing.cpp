#include <array>
#include <charconv>

#include "checkpoint/json.h"
#include "checkpoint/policy_file.h"

namespace hysparse {
namespace {

std::string yaml_of(int value) { return std::to_string(value); }
std::string yaml_of(bool value) { return value ? "true" : "false"; }
std::string yaml_of(const std::string& value) { return Json::string(value).dump(); }

// The fewest digits that read back as the same number.
std::string yaml_of(float value) {
  std::array<char, 64> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value, std::chars_format::fixed).ptr};
}

template <typename T>
std::string yaml_of(const std::vector<T>& values) {
  std::string text;
  for (const T& value : values) text += (text.empty() ? "" : ", ") + yaml_of(value);
  return "[" + text + "]";
}

std::string yaml_of(const GainEstimate& estimate) {
  return yaml_of(std::vector{estimate.scale, estimate.entropy_power, estimate.change_power});
}

std::string yaml_of(const Interval& interval) { return yaml_of(std::vector{interval.least, interval.most}); }

std::string yaml_of(const PrefillPolicy& prefill) {
  const KeyBudget& keys = prefill.keys;
  return concat("{share: ", yaml_of(keys.share), ", min_tokens: ", keys.min_tokens,
                ", max_tokens: ", keys.max_tokens, ", recent_tokens: ", keys.recent_tokens,
                ", edge_boost: ", yaml_of(keys.edge_boost), ", last_tokens: ", prefill.last_tokens, "}");
}

class PolicyWriter {
 public:
  std::string text;

  void section(const char* name) {
    text += concat(name, ":\n");
    indent_ = "  ";
  }

  template <typename T>
  void set(const char* key, const T& value) {
    text += concat(indent_, key, ": ", yaml_of(value), "\n");
  }

  void set_for_layers(const char* key, const std::vector<float>& values) {
    if (values.size() == 1) set(key, values.front());
    if (values.size() > 1) set(key, values);
  }

  template <typename T>
  void set(const char* key, const std::map<int, T>& values) {
    if (!values.empty()) text += concat(indent_, key, ":\n");
    for (const auto& [layer, value] : values)
      text += concat(indent_, "  ", layer, ": ", yaml_of(value), "\n");
  }

  void set_path(const char* key, const std::filesystem::path& path) {
    if (!path.empty()) set(key, path.filename().string());
  }

 private:
  const char* indent_ = "";
};

void write_depth(PolicyWriter& out, const DepthPolicy& depth) {
  const bool dynamic = depth.least_gain > 0;
  out.text += dynamic ? "strategy: dynamic\n" : "strategy: fixed\n";
  if (dynamic) out.set("min_layers", depth.min_layers);
  out.set("max_layers", depth.max_layers);
  out.section("exit_criteria");
  out.set("last_tokens", depth.last_tokens);
  out.set("decode", depth.decode);
  if (!dynamic) return;
  out.set("mutual_information_gain", depth.least_gain);
  out.set("check_every", depth.check_every);
  out.set("estimates", depth.estimates);
}

void write_heads(PolicyWriter& out, const HeadPolicy& heads) {
  out.section("attention");
  if (heads.entropy_threshold > 0) out.set("entropy_threshold", heads.entropy_threshold);
  out.set("max_head_skip_ratio", heads.most_frozen);
  out.set("first_tokens", heads.first_tokens);
  out.set("recent_tokens", heads.recent_tokens);
  out.set("frozen_heads", heads.frozen);
}

void write_selection(PolicyWriter& out, const SelectionPolicy& selection,
                     const std::optional<PrefillPolicy>& prefill) {
  const KeyBudget& keys = selection.keys;
  out.set("anchors", selection.anchors);
  if (selection.pooled) out.set("pooled", true);
  out.set("max_tokens", keys.max_tokens);
  out.set("recent_tokens", keys.recent_tokens);
  if (prefill && prefill != PrefillPolicy{keys}) {
    out.set("prefill", *prefill);
  } else {
    out.set("prefill", prefill.has_value());
  }
  if (keys.share > 0) {
    out.set("share", keys.share);
    out.set("min_tokens", keys.min_tokens);
    out.set("entropy_weight", selection.entropy_weight);
    out.set("edge_boost", keys.edge_boost);
  }
  out.set("heads", selection.heads);
}

void write_ffn(PolicyWriter& out, const FfnPolicy& ffn) {
  out.section("ffn");
  out.set_for_layers("activation_threshold", ffn.thresholds);
  out.set_for_layers("top_k_share", ffn.kept_shares);
  out.set_for_layers("max_neuron_skip_ratio", ffn.most_skipped);
  out.set("group_size", ffn.group_size);
  out.set_path("predictor", ffn.predictor);
  if (ffn.expert_mass < 1) out.set("expert_mass", ffn.expert_mass);
  out.set("prefill", ffn.prefill);
}

}  // namespace

std::string policy_text(const PolicyFile& file) {
  const Policy& policy = file.policy;
  PolicyWriter out;
  out.set("version", kPolicyVersion);
  if (policy.skips()) out.set("warmup_tokens", policy.warmup_tokens);
  if (policy.depth) write_depth(out, *policy.depth);
  if (policy.heads) write_heads(out, *policy.heads);
  if (policy.selection || policy.prefill) out.section("selection");
  if (policy.selection) write_selection(out, *policy.selection, policy.prefill);
  if (policy.prefill && !policy.selection) out.set("prefill", *policy.prefill);
  if (policy.ffn) write_ffn(out, *policy.ffn);
  if (policy.min_confidence > 0 || policy.range) out.section("fallback");
  if (policy.min_confidence > 0) out.set("min_confidence", policy.min_confidence);
  if (policy.range) {
    out.set("layer", policy.range->layer);
    out.set("entropy", policy.range->entropy);
    out.set("change", policy.range->change);
  }
  if (file.model) {
    out.section("model");
    out.set("name", file.model->name);
    out.set("layers", file.model->layers);
    if (!file.model->fingerprint.empty()) out.set("fingerprint", file.model->fingerprint);
    if (!file.model->norm_fingerprint.empty()) out.set("norm_fingerprint", file.model->norm_fingerprint);
  }
  if (!file.dataset.empty() || file.sample_count > 0 || policy.bucket_size > 0) out.section("calibration");
  out.set_path("dataset", file.dataset);
  if (file.sample_count > 0) out.set("sample_count", file.sample_count);
  if (policy.bucket_size > 0) out.set("bucket_size", policy.bucket_size);
  return out.text;
}

}  // namespace hysparse
