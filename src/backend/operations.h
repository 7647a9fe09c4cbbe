// The arguments of each operation. reference/ states the arithmetic. Unless noted, Rows have the back end's
// activation type, a null member is left out, and sizes are arbitrary.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>

#include "backend/views.h"
#include "hysparse/request.h"
#include "plan/sublayers/attention.h"
#include "plan/sublayers/delta_rule.h"
#include "plan/sublayers/ffn.h"

namespace hysparse {

// Fills every stream of a row with its token's row of the table, times `scale`.
struct Embed {
  const Weight* table = nullptr;
  const Token* tokens = nullptr;
  float scale = 1;
  Rows streams;  // f32, [rows, streams * table's cols]
};

// Ends one sublayer and begins the next: adds `update` to the streams, mixes them, and normalises.
struct MixNorm {
  Rows streams;  // f32, [rows, stream_count * hidden]
  int stream_count = 1;
  Rows update;                         // [rows, hidden]
  const float* update_norm = nullptr;  // [hidden]: the update is first normalised, with this weight
  // [rows, stream_count], if there are several streams: read as the update's share for each stream, then, if
  // there is a `mix_weight`, overwritten with the next update's.
  float* shares = nullptr;
  const float* mix_weight = nullptr;  // [2 * stream_count, stream_count * hidden]; null sums the streams
  const float* mix_bias = nullptr;
  const float* norm_weight = nullptr;
  float epsilon = 0;
  Rows output;  // [rows, hidden]
  Rows unit;    // the output before `norm_weight`, for as many rows; optional
};

// Ends one sublayer and begins the next, where the residual is a list of blocks: adds `update` to one block,
// mixes them all by the softmax of query · rms(block), and normalises the mixture.
struct MixBlocks {
  Rows blocks;  // f32, [rows, at least count * hidden]
  int count = 0;
  Rows update;
  int target = 0;
  bool opens = false;  // the update replaces the target, which may hold anything
  const float* query = nullptr;
  float epsilon = 0;
  Rows output;  // [rows, hidden]
};

// sums = (sums + rms(update) ⊙ update_norm) * *scale, and then `copy` gets the sums.
struct AddUpdate {
  Rows sums;  // f32
  Rows update;
  const float* update_norm = nullptr;  // needed with an update
  float epsilon = 0;
  const float* scale = nullptr;
  Rows copy;
  bool opens = false;  // the sums count as zeros, whatever they hold
};

// What tells whether a row is done.
struct Progress {
  float entropy = 0;  // the mean over the heads
  float change = 0;   // |update| / |sums| before the update, or 0 if the sums are all zero
};

// Adds an FFN's update to the stream, and measures it.
struct MeasureUpdate {
  Rows sums;  // f32
  Rows update;
  const float* update_norm = nullptr;  // as in MixNorm
  float epsilon = 0;
  Rows entropies;              // f32, [rows, heads]
  Progress* output = nullptr;  // for each row; optional
};

// In place: row i becomes what row order[i] was.
struct PermuteRows {
  Rows rows;  // f32, or any other words of 32 bits
  const int32_t* order = nullptr;
};

// output = activation(gates) ⊙ values. It may be `gates`.
struct GateRows {
  Rows gates;
  Rows values;  // f32
  Activation activation = Activation::silu;
  Rows output;
};

// Multiplies `values` by σ(sign(z) √(|z| + 1e-6)), where z = rms(queries) · rms(keys) / √cols.
struct GateByMatch {
  Rows queries;
  Rows keys;
  Rows values;
  float epsilon = 0;
};

// A causal convolution of each column of a window cache with one head. At position p, output =
// value(p) + silu(Σ_i weight[column, i] · key(p - (taps - 1 - i) * dilation)), with zeros before the
// span's `window_start`.
struct Convolve {
  Spans spans;
  CacheView cache;
  const float* weight = nullptr;  // [cols, taps]
  int taps = 0;
  int dilation = 0;
  Rows output;
};

// The gated delta rule. At each position, the inputs' causal convolution and silu give a query and a key of
// unit length, and a value, and each value head then takes
//   S = decay S;  S += key (beta (value - Sᵀ key))ᵀ;  output = rms(Sᵀ query / √key_dim) ⊙ norm ⊙ silu(gate)
// where beta = σ(b), and decay = exp(-exp(log_rate) softplus(a + step_bias)).
struct DeltaRule {
  static constexpr float kLengthEpsilon = 1e-6F;  // added to a query's or key's squared length

  DeltaRulePlan shape;
  Scans scans;
  StateView states;
  Rows inputs;                         // [rows, channels]: queries, keys, values
  Rows rates;                          // f32, [rows, 2 * value_heads]: b, then a
  const float* convolution = nullptr;  // [taps, channels]; the last tap meets the row itself
  const float* log_rates = nullptr;    // [value_heads]
  const float* step_biases = nullptr;  // [value_heads]
  const float* norm = nullptr;         // [value_dim]
  float epsilon = 0;
  Rows gates;   // as `output`
  Rows output;  // [the first rows, value_width]; the others only advance the state
};

// output = input times a weight for each column.
struct ScaleColumns {
  Rows input;
  const float* weight = nullptr;
  Rows output;
};

// Column i of the output is column order[i] of the input, or column i if there is no order.
struct MoveColumns {
  Rows input;
  const int32_t* order = nullptr;
  Rows output;              // of the input's type, which may be f32
  bool accumulate = false;  // add to the output
};

struct Product {
  const Weight* weight = nullptr;
  const float* bias = nullptr;
  Rows output;  // may be f32 whatever the activation type, and may have fewer rows than the input
};

// Products that share an input.
struct Linear {
  Rows input;
  std::span<const Product> products;  // the host's
};

// The cosine and sine of position * frequency, worked out in f64, times `amplitude` and `growth`.
struct Angles {
  const int32_t* positions = nullptr;
  const double* frequencies = nullptr;
  double amplitude = 1;
  Rows output;  // f32, [rows, 2 * pairs]: the cosines, then the sines
  Growth growth;
};

// Each head is normalised if there is a `norm_weight`, then rotated if there are `angles`.
struct Heads {
  Rows input;  // [rows, heads * dim]
  int dim = 0;
  const float* norm_weight = nullptr;  // [dim]
  Rows angles;
};

// Finishes queries, and finishes and stores keys and values. Either half may be absent; their rows may
// differ.
struct RotateStore {
  Heads queries;
  Rows query_output;  // may be the input
  Heads keys;
  Heads values;
  const int32_t* slots = nullptr;  // for each row of `keys`; kNoSlot stores nothing
  CacheView cache;
  float epsilon = 0;
  const int32_t* recent_slots = nullptr;  // likewise, for the cache's `recent_head_pages`; optional

  // Where one head of a row goes; negative for nowhere. For back ends in the host's memory.
  std::array<int64_t, 2> entries_of(int row, int head) const {
    return {
        slots[row] != kNoSlot ? cache.entry(slots[row], head) : kNoSlot,
        recent_slots != nullptr ? cache.entry_in(cache.recent_head_pages, recent_slots[row], head) : kNoSlot};
  }
};

// Rounds stored keys and values to NVFP4.
struct RoundEntries {
  CacheView cache;      // not in head pages
  CacheView unrounded;  // first gets the first head's keys, unless its `keys` are null
  int count = 0;
  const int32_t* slots = nullptr;  // kNoSlot is passed over
};

// Gives entries other positions: copies them to other slots, and turns their keys by the distance.
struct MoveEntries {
  CacheView cache;  // a head that either page lacks is passed over
  int count = 0;
  const int32_t* from = nullptr;
  const int32_t* to = nullptr;  // each is its own `from`, or none of them
  Rows angles;                  // one row, as from Angles; null if the keys do not rotate
};

// A KV head whose bit is set in Span::frozen_heads[layer] reads only the first and the last positions; the
// latter through Span::window_slots if the cache has `recent_head_pages`. Only for dense reads of growing
// caches that do not select.
struct FrozenReads {
  int layer = 0;
  int first = 0;
  int recent = 0;  // counting the reader itself; 0 if no head is frozen. Else every span has `frozen_heads`.
};

// Attention of each row over its own position and earlier ones, whose entries are already stored.
struct Attend {
  Rows queries;  // [rows, heads * key_dim]
  Spans spans;
  CacheView cache;
  int window = 0;           // if not 0, only the last `window` positions, through Span::window_slots
  SelectionView selection;  // if set, only these slots
  float scale = 0;
  const float* sinks = nullptr;  // [heads]
  Rows gates;                    // logits: [rows, heads] or [rows, heads * value_dim]
  bool accumulate = false;       // add to the output
  Rows output;                   // [rows, heads * value_dim]
  // A key weighs max(score, 0)², not exp(score), and selection ranks scores, not probabilities. Needs sinks.
  bool squared = false;
  FrozenReads frozen;
  const int32_t* selection_heads = nullptr;  // [KV head]: whose list each one reads; null for its own
  // f32, [rows, heads]: the entropy of each softmax, its sink included, over the logarithm of the number of
  // entries read, or of 2 if that is one. Not with `squared`.
  Rows entropies;
};

// A row and KV head takes round(wanted[row] * (1 + entropy_weight * (2 e - 1))) tokens, but at least `least`
// and at most the plan's. e is the mean entropy of its query heads. Only for blocks of one token.
struct SelectionBudget {
  const float* wanted = nullptr;  // null takes the plan's number
  int least = 0;
  float entropy_weight = 0;  // if not 0, the attention has `entropies`
  int leading = 0;           // first positions that rank above all others; at most 16
};

// Blocks whose log-probabilities are this close to that of the last one taken are tied with it, and the
// earlier ones win. Repeated text has many that differ by rounding alone, which differs between a warm run
// and a cold.
constexpr float kBlockTie = 1e-4F;

// Selection of whole blocks of kPooledBlock keys, from what attention has seen anyway. A block scores the sum
// of its best key's probability over the rows and query heads that share a list.
//
// A list takes its first row's tokens, rounded down to blocks, but always the first block. Those that reach
// into that row's recent positions are no candidates: they follow, up to the last row of the output's `tile`.
// The plan's block is 1. Not with `squared`, frozen heads or an `entropy_weight`.
struct Pooling {
  int rows = 0;        // consecutive ones of a span that make one list; 0 selects as the plan says
  bool heads = false;  // all KV heads get the same list
};

// Full attention that also selects for its first `rows` rows, which end where a span does.
struct AttendSelect {
  Attend attend;
  SelectionPlan plan;
  int rows = 0;
  SelectionView output;
  SelectionBudget budget;
  Pooling pooling;
};

// Selects for each row, and writes only the list of the first KV head. A key scores Σ max(query · key, 0)
// over the plan's heads, with the queries rounded to NVFP4, and the earlier one wins a tie.
//
// A row that sees more than the pool holds looks only at its best groups. A group is scored by the mean of
// its unrounded keys, rounded to NVFP4; one that is not yet whole scores zero.
struct Index {
  IndexPlan plan;
  Rows queries;  // [rows, all heads * key_dim]
  Spans spans;   // without `positions`
  CacheView cache;
  CacheView unrounded;      // if it fills the pool
  int32_t* pool = nullptr;  // [rows, pool_groups], ascending; only of rows that see more
  SelectionView output;
};

constexpr int32_t kNoExpert = -1;

// Chooses the experts that rank highest, the lower index on a tie, best first.
struct Route {
  Rows input;
  const Weight* router = nullptr;  // logits stay in f32
  const float* bias = nullptr;
  RoutingPlan plan;
  int32_t* experts = nullptr;  // [rows, chosen]
  float* weights = nullptr;    // [rows, chosen]
  // If below 1, only the fewest first experts that hold this share of the weights stay. Theirs are scaled up
  // to the same sum, and the others become kNoExpert with a weight of 0.
  float kept_mass = 1;
  const float* scales = nullptr;  // [experts]: each weight is at last multiplied by its expert's
};

// down * (activation(gate * input) ⊙ (up * input))
struct GatedWeights {
  const Weight* gate_up = nullptr;
  const Weight* down = nullptr;
  // Only of experts that have a gate.
  const float* gate_up_bias = nullptr;  // [expert, neuron, 2]
  const float* down_bias = nullptr;     // [expert, hidden]

  explicit operator bool() const { return gate_up != nullptr; }
};

// Each row leaves out some groups of neurons of the dense FFN, whose weights it then need not read. A group's
// score is the mean of |activation(gate)|. Of the groups that score below `threshold` times the root mean
// square of the row's scores, the `most` lowest are left out; the higher index goes first on a tie.
struct NeuronSkipping {
  int group = 0;        // 1 or 16, which divides the width; 0 skips nothing
  float threshold = 0;  // may be kAnyScore
  int most = 0;
  // If set, scores take second * (first * input) for the gate, whose rows are then skipped too.
  const Weight* predictor_first = nullptr;   // [rank, hidden]
  const Weight* predictor_second = nullptr;  // [width, rank]
  int32_t* skipped = nullptr;                // for each row, the groups left out; optional
};

// Every score is below this, even in a row of zeros, so exactly `most` groups are left out.
constexpr float kAnyScore = std::numeric_limits<float>::infinity();

// The dense FFN plus the weighted sum of each row's experts. Either may be absent.
struct FeedForward {
  Rows input;
  Activation activation = Activation::silu;
  GatedWeights dense;
  GatedWeights experts;
  int chosen = 0;
  const int32_t* chosen_experts = nullptr;  // [rows, chosen], distinct within a row, or kNoExpert
  const float* chosen_weights = nullptr;
  Rows output;
  NeuronSkipping skipping;
  const float* dense_gates = nullptr;  // [rows], if it has both: their sigmoids scale the dense FFN's output
};

// logit = (logit > 0 ? logit / divisor : logit * divisor) + offset
struct LogitEdit {
  Token token = 0;
  float divisor = 1;
  float offset = 0;
};

constexpr Token kSampled = -1;

// How to choose one row's token. Ranks go by edited logit, the lower id first on a tie.
struct Draw {
  Token forced = kSampled;  // a prompt's token is only scored
  float temperature = 0;    // 0 takes the first rank
  int32_t top_k = 0;        // 0 for no limit
  float top_p = 1;          // keeps the fewest ranks that hold this share of what top-k kept
  float min_p = 0;          // keeps what is at least this share as likely as the first rank
  float uniform = 0;        // in [0, 1): where the token lies in the kept mass, summed in the order of ids
  int32_t top_count = 0;    // alternatives to report
  int32_t edit_count = 0;
  const LogitEdit* edits = nullptr;  // of distinct tokens
  const uint32_t* mask = nullptr;    // a bit for each id below `token_count`; at least one is set
};

struct Sample {
  Rows logits;          // f32; overwritten
  float logit_cap = 0;  // applied first
  int token_count = 0;  // later ids count in log-probabilities, but are never drawn or listed
  const Draw* draws = nullptr;
  // [rows, stride]: the token, then its `top_count` alternatives, with log-probabilities before any edit.
  // Logits that are not finite give some valid id with a log-probability of NaN.
  Alternative* results = nullptr;
  int stride = 0;
};

}  // namespace hysparse
