// What work to skip on a model that was never trained for it. docs/skipping.md explains each setting.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "plan/tiles.h"

namespace hysparse {

// The nats that a token's prediction would still gain from the later layers, from one layer's measures.
struct GainEstimate {
  float scale = 1;
  float entropy_power = 1;
  float change_power = 2;

  float operator()(float entropy, float change) const;
};

struct DepthPolicy {
  int min_layers = 0;
  int max_layers = 0;
  float least_gain = 0;  // 0 for a fixed depth
  int check_every = 1;
  int last_tokens = 32;
  bool decode = false;
  std::map<int, GainEstimate> estimates;  // by the number of layers done

  bool checks_after(int layers) const {
    return least_gain > 0 && layers >= min_layers && layers < max_layers &&
           (layers - min_layers) % check_every == 0;
  }
  GainEstimate estimate_after(int layers) const;
};

using HeadsByLayer = std::map<int, std::vector<int>>;

struct HeadPolicy {
  float entropy_threshold = 0;  // 0 if no request decides for itself
  float most_frozen = 1;        // share of a layer's heads
  HeadsByLayer frozen;          // KV heads, for every request
  int first_tokens = 4;
  int recent_tokens = 256;

  int most_frozen_of(int kv_heads) const;
};

// Later layers park their attention on the first tokens, whether or not an anchor does.
constexpr int kSinkTokens = 4;

// How many keys a row reads.
struct KeyBudget {
  float share = 0;  // of the context; 0 always takes `max_tokens`
  int min_tokens = 0;
  int max_tokens = 1024;
  int recent_tokens = 128;
  float edge_boost = 1;

  int least() const { return share > 0 ? min_tokens : max_tokens; }
  SelectionPlan plan() const { return {max_tokens, 1, recent_tokens}; }
  bool operator==(const KeyBudget&) const = default;
};

// For generated tokens.
struct SelectionPolicy {
  std::vector<int> anchors;  // ascending
  KeyBudget keys;
  bool pooled = false;  // an anchor chooses blocks, once for all its heads
  float entropy_weight = 0;
  HeadsByLayer heads;  // for each KV head, the anchor's whose selection it reads
};

// For prompts: in every layer, each tile of rows chooses blocks of keys.
struct PrefillPolicy {
  KeyBudget keys;
  int last_tokens = 128;

  bool operator==(const PrefillPolicy&) const = default;
};

// One value for each layer, or one for all, or none if the setting is absent.
using LayerValues = std::vector<float>;

inline float value_for(const LayerValues& values, int layer, float absent) {
  return values.empty() ? absent : values[values.size() > 1 ? layer : 0];
}

struct FfnPolicy {
  LayerValues thresholds;
  LayerValues kept_shares;
  LayerValues most_skipped;  // as a share
  int group_size = 1;
  std::string predictor;  // a path
  float expert_mass = 1;
  bool prefill = false;

  bool skips_neurons() const { return !thresholds.empty() || !kept_shares.empty(); }
  int most_groups_skipped(const Plan& plan, int layer) const;
};

struct Interval {
  float least = 0;
  float most = std::numeric_limits<float>::infinity();

  bool holds(double value) const { return value >= least && value <= most; }
};

// The means of one layer's measures over a prompt like those of the calibration.
struct CalibratedRange {
  int layer = 0;
  Interval entropy;
  Interval change;
};

struct Policy {
  int warmup_tokens = 64;
  int bucket_size = 0;  // 0 for one group of all the survivors
  std::optional<DepthPolicy> depth;
  std::optional<HeadPolicy> heads;
  std::optional<SelectionPolicy> selection;
  std::optional<PrefillPolicy> prefill;
  std::optional<FfnPolicy> ffn;
  float min_confidence = 0;
  std::optional<CalibratedRange> range;

  bool depends_on_positions() const { return depth || heads || selection || prefill; }
  bool skips() const { return depends_on_positions() || ffn; }
  bool watches_warmup() const { return heads && heads->entropy_threshold > 0; }
};

// The rows of one step are all in one phase.
enum class Phase { exact, warmup, prompt, generated };

// In these, a request's first `context` tokens are its prompt, and the rest count as generated.
Phase phase_at(const Policy& policy, int32_t context, int32_t position);
// Where that phase ends.
int32_t phase_end(const Policy& policy, int32_t context, int32_t position);
bool may_leave(const Policy& policy, int32_t context, int32_t position);
// The tokens that a row wants selected, before its entropy and the bounds have their say.
float tokens_wanted(const KeyBudget& keys, int32_t context, int32_t position);
// With the bounds.
int tokens_selected(const KeyBudget& keys, int32_t context, int32_t position);
Tiles sparse_tiles(const Policy& policy, int32_t context);
// The keys in the list of the tile that starts at this position.
int keys_of_tile(const KeyBudget& keys, int32_t context, int32_t position);
// Whether this layer's tiles choose their keys, for a request that has frozen none of its heads.
bool prefills_sparsely(const Plan& plan, const Policy& policy, int layer);
// The positions that get the same entries however long the prompt goes on.
int32_t stable_prefix(const Policy& policy, int32_t context);

// The plan whose frozen heads keep only a window. Selection reads all heads, so its layers keep everything.
Plan freezing_plan(Plan plan, const Policy& policy);
// The first positions, for which frozen heads keep their entries too.
int32_t kept_prefix_of(const Policy& policy);

// The plan whose anchors select, and whose later layers read what they selected.
Plan selecting_plan(Plan plan, const SelectionPolicy& selection);

// Whether depth, heads and keys can be skipped: there is one stream, and each layer reads its own cache
// whole.
bool is_ordinary(const Plan& plan);

}  // namespace hysparse
