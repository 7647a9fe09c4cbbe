#include <algorithm>
#include <charconv>

#include "checkpoint/policy_file.h"
#include "checkpoint/yaml.h"

namespace hysparse {
namespace {

constexpr int kMostPolicyLayers = 1024;
constexpr int kMostPolicyTokens = 1 << 20;
constexpr int kMostSelected = 16384;
constexpr double kLargestSetting = 1e9;

void allow_only(const Json& section, const std::vector<std::string>& known) {
  if (!section) return;
  for (const std::string& key : section.keys()) {
    if (std::ranges::find(known, key) != known.end()) continue;
    std::string list;
    for (const std::string& name : known) list += (list.empty() ? "" : ", ") + name;
    section[key].refuse("is not a key of a policy; here they are ", list);
  }
}

float number_within(const Json& value, double least, double most) {
  const double number = value.number();
  if (number < least || number > most) value.refuse("must be from ", least, " to ", most, ", not ", number);
  return static_cast<float>(number);
}

void take(const Json& value, float& setting, double least, double most) {
  if (value) setting = number_within(value, least, most);
}

void take(const Json& value, int& setting, int least, int most) {
  if (value) setting = static_cast<int>(value.integer(least, most));
}

std::vector<float> for_each_layer(const Json& value, double least, double most) {
  std::vector<float> values;
  for (const Json& item : value.is_list() ? value.items() : std::vector{value})
    values.push_back(number_within(item, least, most));
  if (values.empty()) value.refuse("is empty");
  return values;
}

std::vector<int> indices_in(const Json& list) {
  std::vector<int> indices;
  for (const Json& item : list.items())
    indices.push_back(static_cast<int>(item.integer(0, kMostPolicyLayers)));
  return indices;
}

template <typename Read>
auto by_layer(const Json& section, Read read) {
  std::map<int, decltype(read(section))> values;
  for (const std::string& key : section ? section.keys() : std::vector<std::string>()) {
    int layer = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, layer).ptr != end || layer < 0)
      section[key].refuse("must be a layer's number");
    values[layer] = read(section[key]);
  }
  return values;
}

std::vector<Json> exactly(const Json& list, size_t count) {
  std::vector<Json> items = list.items();
  if (items.size() != count) list.refuse("must be ", count, " numbers");
  return items;
}

std::optional<DepthPolicy> read_depth(const Json& root) {
  const Json exits = root["exit_criteria"];
  allow_only(exits, {"mutual_information_gain", "check_every", "last_tokens", "decode", "estimates"});
  DepthPolicy depth{.least_gain = 0.02F};
  take(root["max_layers"], depth.max_layers, 1, kMostPolicyLayers);
  take(root["min_layers"], depth.min_layers, 1, depth.max_layers > 0 ? depth.max_layers : kMostPolicyLayers);
  take(exits["mutual_information_gain"], depth.least_gain, 0, kLargestSetting);
  take(exits["check_every"], depth.check_every, 1, kMostPolicyLayers);
  take(exits["last_tokens"], depth.last_tokens, 1, kMostPolicyTokens);
  depth.decode = exits["decode"].flag_or(false);
  depth.estimates = by_layer(exits["estimates"], [](const Json& list) {
    const std::vector<Json> items = exactly(list, 3);
    return GainEstimate{number_within(items[0], 0, kLargestSetting), number_within(items[1], -8, 8),
                        number_within(items[2], -8, 8)};
  });
  const bool dynamic = root["strategy"] ? root["strategy"].choice({"fixed", "dynamic"}) == 1
                                        : exits["mutual_information_gain"] || root["min_layers"];
  if (root["strategy"] && !dynamic && depth.max_layers == 0)
    root["strategy"].refuse("fixed needs max_layers");
  if (!dynamic) depth.least_gain = 0;
  if (depth.least_gain == 0 && depth.max_layers == 0) return std::nullopt;
  return depth;
}

std::optional<HeadPolicy> read_heads(const Json& section) {
  allow_only(section,
             {"entropy_threshold", "max_head_skip_ratio", "frozen_heads", "first_tokens", "recent_tokens"});
  HeadPolicy heads{.frozen = by_layer(section["frozen_heads"], indices_in)};
  take(section["entropy_threshold"], heads.entropy_threshold, 0, 1);
  take(section["max_head_skip_ratio"], heads.most_frozen, 0, 1);
  take(section["first_tokens"], heads.first_tokens, 0, kMostPolicyTokens);
  take(section["recent_tokens"], heads.recent_tokens, 1, kMostPolicyTokens);
  if (heads.most_frozen == 0 || (heads.entropy_threshold == 0 && heads.frozen.empty())) return std::nullopt;
  return heads;
}

KeyBudget read_keys(const Json& section, KeyBudget keys, int most) {
  take(section["share"], keys.share, 0, 1);
  take(section["max_tokens"], keys.max_tokens, 0, most);
  take(section["min_tokens"], keys.min_tokens, 0, most);
  if (keys.min_tokens > keys.max_tokens)
    section["min_tokens"].refuse("is ", keys.min_tokens, ", but max_tokens is ", keys.max_tokens);
  take(section["recent_tokens"], keys.recent_tokens, 1, kMostSelected);
  take(section["edge_boost"], keys.edge_boost, 1, 100);
  return keys;
}

std::optional<SelectionPolicy> read_selection(const Json& section) {
  allow_only(section, {"anchors", "share", "min_tokens", "max_tokens", "recent_tokens", "entropy_weight",
                       "edge_boost", "heads", "pooled", "prefill"});
  // Only prompts can do without anchors.
  if (!section || (!section["anchors"] && section["prefill"])) return std::nullopt;
  SelectionPolicy selection{.anchors = indices_in(section["anchors"]),
                            .keys = read_keys(section, {}, kMostSelected),
                            .pooled = section["pooled"].flag_or(false),
                            .heads = by_layer(section["heads"], indices_in)};
  if (std::ranges::adjacent_find(selection.anchors, std::greater_equal()) != selection.anchors.end())
    section["anchors"].refuse("must ascend");
  take(section["entropy_weight"], selection.entropy_weight, 0, 1);
  if (selection.pooled && (selection.entropy_weight > 0 || !selection.heads.empty()))
    section["pooled"].refuse("makes one choice for all heads, so it takes no heads or entropy_weight");
  if (selection.anchors.empty()) return std::nullopt;
  return selection;
}

std::optional<PrefillPolicy> read_prefill(const Json& selection) {
  const Json section = selection["prefill"];
  PrefillPolicy prefill{read_keys(selection, {}, kMostSelected)};
  if (!section.is_object()) return section.flag_or(false) ? std::optional(prefill) : std::nullopt;
  allow_only(section, {"share", "min_tokens", "max_tokens", "recent_tokens", "edge_boost", "last_tokens"});
  prefill.keys = read_keys(section, prefill.keys, kMostPolicyTokens);
  take(section["last_tokens"], prefill.last_tokens, 1, kMostPolicyTokens);
  return prefill;
}

std::optional<FfnPolicy> read_ffn(const Json& section, const std::filesystem::path& folder) {
  allow_only(section, {"activation_threshold", "top_k_share", "max_neuron_skip_ratio", "group_size",
                       "predictor", "expert_mass", "prefill"});
  FfnPolicy ffn{.prefill = section["prefill"].flag_or(false)};
  if (section["activation_threshold"])
    ffn.thresholds = for_each_layer(section["activation_threshold"], 0, 100);
  if (section["top_k_share"]) {
    if (ffn.skips_neurons()) section["top_k_share"].refuse("cannot be combined with activation_threshold");
    ffn.kept_shares = for_each_layer(section["top_k_share"], 0, 1);
  }
  if (section["max_neuron_skip_ratio"])
    ffn.most_skipped = for_each_layer(section["max_neuron_skip_ratio"], 0, 1);
  take(section["group_size"], ffn.group_size, 1, 16);
  if (ffn.group_size != 1 && ffn.group_size != 16) section["group_size"].refuse("must be 1 or 16");
  if (section["predictor"]) ffn.predictor = folder / section["predictor"].text();
  take(section["expert_mass"], ffn.expert_mass, 0, 1);
  if (!ffn.skips_neurons() && ffn.expert_mass == 1) return std::nullopt;
  return ffn;
}

void read_fallback(const Json& section, Policy& policy) {
  allow_only(section, {"min_confidence", "layer", "entropy", "change"});
  take(section["min_confidence"], policy.min_confidence, 0, 1);
  if (!section["entropy"] && !section["change"]) return;
  const auto interval = [](const Json& list) {
    if (!list) return Interval();
    const std::vector<Json> ends = exactly(list, 2);
    const float least = number_within(ends[0], 0, kLargestSetting);
    return Interval{least, number_within(ends[1], ends[0].number(), kLargestSetting)};
  };
  policy.range = {static_cast<int>(section["layer"].integer(0, kMostPolicyLayers)),
                  interval(section["entropy"]), interval(section["change"])};
}

}  // namespace

PolicyFile read_policy(const std::filesystem::path& path) {
  const Json root = load_yaml(path);
  if (root["version"] && root["version"].size() != kPolicyVersion)
    root["version"].refuse("is not ", kPolicyVersion, "; the policy needs a newer hysparse");
  allow_only(root, {"version", "model", "strategy", "min_layers", "max_layers", "warmup_tokens",
                    "exit_criteria", "attention", "selection", "ffn", "fallback", "calibration"});
  PolicyFile file{{.depth = read_depth(root),
                   .heads = read_heads(root["attention"]),
                   .selection = read_selection(root["selection"]),
                   .prefill = read_prefill(root["selection"]),
                   .ffn = read_ffn(root["ffn"], path.parent_path())}};
  take(root["warmup_tokens"], file.policy.warmup_tokens, 2, kMostPolicyTokens);
  read_fallback(root["fallback"], file.policy);

  const Json calibration = root["calibration"];
  allow_only(calibration, {"dataset", "sample_count", "bucket_size"});
  if (calibration["dataset"]) file.dataset = path.parent_path() / calibration["dataset"].text();
  take(calibration["sample_count"], file.sample_count, 1, kMostPolicyTokens);
  take(calibration["bucket_size"], file.policy.bucket_size, 1, kMostPolicyTokens);

  if (const Json model = root["model"]) {
    allow_only(model, {"name", "layers", "fingerprint", "norm_fingerprint"});
    file.model = {model["name"].text_or(""), model["layers"].size(kMostPolicyLayers),
                  model["fingerprint"].text_or(""), model["norm_fingerprint"].text_or("")};
  }
  return file;
}

}  // namespace hysparse
