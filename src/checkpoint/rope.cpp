#include "checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace hysparse {
namespace {

enum class RopeType { plain, linear, llama3, yarn, proportional, divisors };

constexpr double kTurn = 2 * std::numbers::pi;
constexpr const char* kOriginalContext = "original_max_position_embeddings";

RopeType rope_type_of(const Json& scaling) {
  const Json type = scaling["rope_type"].or_else(scaling["type"]);
  if (!type && !scaling["factor"]) return RopeType::plain;
  if (scaling["divisors"] && type.text() == "rope_freqs") return RopeType::divisors;
  return static_cast<RopeType>(type.choice({"default", "linear", "llama3", "yarn", "proportional"}));
}

Json for_full_layers(const Json& parameters) { return parameters["full_attention"].or_else(parameters); }

Json global_scaling(const Json& config) {
  return for_full_layers(config["rope_scaling"].or_else(config["rope_parameters"]));
}

double original_context(const Json& config, const Json& scaling) {
  return scaling[kOriginalContext].or_else(config["max_position_embeddings"]).positive();
}

// Divides each frequency by `factor` to the degree, from 0 to 1, that `degree_of` gives for its index.
template <typename Degree>
void slow_down(Rotation& rotation, double factor, Degree degree_of) {
  for (size_t index = 0; index < rotation.frequencies.size(); ++index) {
    const double degree = std::clamp(degree_of(index), 0.0, 1.0);
    rotation.frequencies[index] *= 1 - degree + degree / factor;
  }
}

void apply_llama3(Rotation& rotation, const Json& scaling, double context) {
  const double low = scaling["low_freq_factor"].positive();
  const double high = scaling["high_freq_factor"].positive();
  if (high <= low) scaling["high_freq_factor"].refuse("must be above low_freq_factor");
  slow_down(rotation, scaling["factor"].positive(), [&](size_t index) {
    return (high - context * rotation.frequencies[index] / kTurn) / (high - low);
  });
}

void apply_yarn(Rotation& rotation, const Json& scaling, double context, double theta) {
  const double factor = scaling["factor"].positive();
  const auto pairs = static_cast<double>(rotation.frequencies.size());
  const auto index_that_turns = [&](double times) {
    return pairs * std::log(context / (times * kTurn)) / std::log(theta);
  };
  double first = index_that_turns(scaling["beta_fast"].positive_or(32));
  double last = index_that_turns(scaling["beta_slow"].positive_or(1));
  if (scaling["truncate"].flag_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double span = last == first ? 0.001 : last - first;
  slow_down(rotation, factor, [&](size_t index) { return (static_cast<double>(index) - first) / span; });

  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
  const double above = scaling["mscale"].number_or(0);
  const double below = scaling["mscale_all_dim"].number_or(0);
  rotation.amplitude =
      scaling["attention_factor"].positive_or(above != 0 && below != 0 ? gain(above) / gain(below) : gain(1));
}

// A GGUF's. They are zero if only the file's header has been fetched.
void apply_divisors(Rotation& rotation, const Json& divisors) {
  if (divisors.length() != std::ssize(rotation.frequencies))
    divisors.refuse("must have an entry for each pair");
  for (int index = 0; index < divisors.length(); ++index) {
    const double divisor = divisors.item(index).number();
    rotation.frequencies[index] = divisor > 0 ? rotation.frequencies[index] / divisor : 0;
  }
}

// `base` holds theta and the rotated share of a head, unless `scaling` repeats them.
Rotation read_rotation(const Json& config, const Json& base, const Json& scaling, int head_dim,
                       double default_theta, double default_share) {
  const auto setting = [&](const char* key) { return scaling[key].or_else(base[key]); };
  const double theta = setting("rope_theta").positive_or(default_theta);
  const Json share = setting("partial_rotary_factor").or_else(config["partial_rotary_factor"]);
  if (share.positive_or(1) > 1) share.refuse("must be at most 1");
  const int rotated_dim = static_cast<int>(head_dim * share.positive_or(default_share));
  const RopeType type = rope_type_of(scaling);
  const bool proportional = type == RopeType::proportional || rope_type_of(base) == RopeType::proportional;
  if (rotated_dim < 2 || (proportional ? head_dim : rotated_dim) % 2 != 0) {
    config["head_dim"].refuse("leaves ", rotated_dim, " dimensions to rotate; RoPE needs pairs");
  }

  Rotation rotation = plain_rotation(theta, proportional ? head_dim : rotated_dim);
  std::fill(rotation.frequencies.begin() + rotated_dim / 2, rotation.frequencies.end(), 0);
  const auto fully = [](size_t) { return 1.0; };
  switch (type) {
    case RopeType::plain: break;
    case RopeType::linear: slow_down(rotation, scaling["factor"].positive(), fully); break;
    case RopeType::proportional: slow_down(rotation, scaling["factor"].positive_or(1), fully); break;
    case RopeType::llama3: apply_llama3(rotation, scaling, original_context(config, scaling)); break;
    case RopeType::divisors: apply_divisors(rotation, scaling["divisors"]); break;
    case RopeType::yarn: apply_yarn(rotation, scaling, original_context(config, scaling), theta); break;
  }
  return rotation;
}

}  // namespace

Rotation plain_rotation(double theta, int rotated_dim) {
  Rotation rotation;
  for (int pair = 0; pair < rotated_dim / 2; ++pair) {
    rotation.frequencies.push_back(std::pow(theta, -2.0 * pair / rotated_dim));
  }
  return rotation;
}

Rotation global_rotation(const Json& config, int head_dim, double default_theta, double default_share) {
  return read_rotation(config, for_full_layers(config["rope_parameters"]), global_scaling(config), head_dim,
                       config["rope_theta"].positive_or(default_theta), default_share);
}

Rotation window_rotation(const Json& config, int head_dim, double default_theta, double default_share) {
  const Json parameters = config["rope_parameters"]["sliding_attention"];
  return read_rotation(config, parameters, parameters, head_dim, default_theta, default_share);
}

int64_t context_length(const Json& config) {
  constexpr int kLongest = 1 << 30;  // positions are 32-bit
  const int64_t stated = config["max_position_embeddings"].size(kLongest);
  const Json scaling = global_scaling(config);
  const RopeType type = rope_type_of(scaling);
  if (type != RopeType::yarn && !(type == RopeType::linear && scaling[kOriginalContext])) return stated;
  const double stretched = scaling["factor"].positive() * original_context(config, scaling);
  return std::max(stated, static_cast<int64_t>(std::min<double>(stretched, kLongest)));
}

Json with_rope_scaling(const Json& config, const Json& scaling) {
  if (!scaling["rope_type"] && !scaling["type"]) scaling["rope_type"].refuse("is missing");
  rope_type_of(scaling);
  const Json original = scaling[kOriginalContext].or_else(config["max_position_embeddings"]);
  return config.with("rope_scaling", scaling.with(kOriginalContext, original));
}

}  // namespace hysparse
