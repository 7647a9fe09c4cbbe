// The keys and building blocks that families share.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "plan/plan.h"

namespace hysparse {

// Bounds that keep every product of sizes within an int.
constexpr int kMostLayers = 1024;
constexpr int kMostHeads = 4096;
constexpr int kWidestHead = 4096;
constexpr int kWidestHidden = 1 << 20;

// A drafter's windows take their whole size at once. A shorter one can only change guesses.
constexpr int kLongestDraftWindow = 4096;

// A plan with no layers yet.
Plan start_plan(const Json& config, bool tied_by_default = false);

int layer_count(const Json& config);

// A list with one entry for each layer.
std::vector<Json> per_layer(const Json& config, const char* key);

// For each layer, whether `layer_types` gives it a window; `fallback` if there is no such key.
std::vector<bool> sliding_layers(const Json& config, std::vector<bool> fallback);

int add_rotation(Plan& plan, const Rotation& rotation);

struct Attention {
  int heads = 0;
  int kv_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int window = 0;
  int rotation = kNoRotation;
  bool bias = false;  // of queries, keys and values
  bool norm = false;  // of queries and keys
};

// The heads' counts and sizes, from keys that may start with a prefix.
Attention read_attention(const Json& config, const std::string& prefix = "");

// A cache that the next layer fills from its own input.
int add_cache(Plan& plan, const Attention& attention);

// A layer of attention and an FFN, with one read: of a new cache, or of an earlier layer's.
AttentionPlan& add_layer(Plan& plan, const Attention& attention, const FfnPlan& ffn);
AttentionPlan& add_layer(Plan& plan, const Attention& attention, const FfnPlan& ffn, int cache);

Activation read_activation(const Json& name, Activation fallback = Activation::silu);
FfnPlan dense_ffn(const Json& config);
FfnPlan routed_ffn(const Json& config, const Json& experts);
// In qwen.cpp: dense or routed, as this layer is.
FfnPlan qwen_ffn(const Json& config, int layer, bool normalize_by_default);

// The layer in a tensor's name; -1 if it has none.
int layer_in(const std::string& name);

// `text` with its first `from`, if any, changed to `to`.
std::string replaced(std::string text, const std::string& from, const std::string& to);

}  // namespace hysparse
