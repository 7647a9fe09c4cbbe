// A model as data: what each layer caches, what it reads, and its FFN. Nothing here names a family.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace hysparse {

constexpr int kNoRotation = -1;

// Turns dimensions d and d + frequencies.size() by position * frequencies[d]; leaves the rest alone.
struct Rotation {
  std::vector<double> frequencies;
  double amplitude = 1;  // multiplies the cosine and the sine

  bool operator==(const Rotation&) const = default;
};

// How one kind of head is finished after its projection: normalised, then rotated.
struct HeadPlan {
  int dim = 0;
  bool bias = false;
  bool norm = false;           // RMS norm over the head, with a weight
  int rotation = kNoRotation;  // index into Plan::rotations
};

// Keys and values, kept for every token or for a window of them.
struct CachePlan {
  int layer = 0;   // whose weights project them
  int source = 0;  // whose input they are projected from; an earlier layer if bridged
  int window = 0;  // tokens read, counting the reader itself; 0 if the cache grows
  int heads = 0;
  HeadPlan key;
  HeadPlan value;
  int recent = 0;  // if it grows, but heads can freeze and then keep only this many last tokens

  bool grows() const { return window == 0; }
  bool bridged() const { return source != layer; }
  int entry_elements() const { return heads * (key.dim + value.dim); }
};

enum class Gate { none, head, element };

// One softmax over one cache. A layer adds up its reads before the output projection.
struct ReadPlan {
  int cache = 0;               // index into Plan::caches; it may belong to an earlier layer
  bool sparse = false;         // only the tokens of the latest selection
  int rotation = kNoRotation;  // of the queries
  bool sink = false;
  Gate gate = Gate::none;
  bool squared = false;  // ReLU² in place of the exponential; see Attend
};

// Each row and KV head takes its best `tokens / block` blocks, and always its last `recent` tokens.
struct SelectionPlan {
  int tokens = 0;
  int block = 1;
  int recent = 0;

  int capacity() const { return tokens + recent; }
};

// relu_squared has no gate: GatedWeights::gate_up is then the up projection alone.
enum class Activation { silu, gelu_tanh, relu_squared };
enum class RouterScore { sigmoid, softmax };

struct RoutingPlan {
  int experts = 0;
  int chosen = 0;
  RouterScore score = RouterScore::sigmoid;
  bool normalize = true;  // the chosen experts' weights sum to one...
  float scale = 1;        // ...and are then multiplied by this
};

// A gated FFN that every token takes, routed experts, or the sum of both.
struct FfnPlan {
  Activation activation = Activation::silu;
  int dense_width = 0;
  int expert_width = 0;
  RoutingPlan routing;

  bool gated() const { return activation != Activation::relu_squared; }
  bool routed() const { return routing.experts > 0; }
};

// A third sublayer in every layer. It gates a vector that the token has for that layer: a row of a table plus
// a projection of the token's embedding. Then the layer scales the stream.
struct LayerInputPlan {
  int width = 0;  // 0 for none
  float table_scale = 1;
};

// A table with rows for the hashes of the n-grams that end at each token.
struct NgramPlan {
  std::vector<int> orders;  // ascending; empty for no table
  int heads = 0;            // rows that each order looks up...
  int page_heads = 0;       // ...this many on one page
  int pages = 0;            // of each order
  int page_rows = 0;
  int dim = 0;
  int taps = 0;  // of the convolution, which are the longest order apart

  int lookups() const { return static_cast<int>(orders.size()) * heads; }
  int table_rows() const { return static_cast<int>(orders.size()) * pages * page_rows; }
  int reach() const { return orders.empty() ? 0 : orders.back() - 1; }
};

struct LayerPlan {
  int heads = 0;  // consecutive ones share a KV head
  bool query_bias = false;
  bool query_norm = false;
  bool output_bias = false;
  float score_scale = 0;
  std::vector<ReadPlan> reads;
  std::optional<SelectionPlan> selection;  // made by the first read, for the sparse reads that follow
  bool output_norms = false;               // each sublayer's output is normalised before it is added
  FfnPlan ffn;
  int block = 0;  // the stream that it adds to, if the streams are residual blocks
  // In place of attention and an FFN: projects keys and values from the n-grams' rows, gates the values by
  // how the keys match the input, and convolves them over its window.
  bool recalls_ngrams = false;
};

struct Plan {
  int vocab_size = 0;
  int hidden = 0;
  int streams = 1;
  // Stream 0 is the normalised embedding, each other is the sum of some layers' outputs, and every sublayer
  // reads a softmax mix of those begun so far.
  bool residual_blocks = false;
  float norm_epsilon = 0;
  std::optional<float> head_epsilon;  // of the heads' norms, if it is another
  float embedding_scale = 1;
  float logit_cap = 0;  // logits become cap * tanh(logit / cap); 0 for none
  bool tied_embeddings = false;
  int64_t max_context = 0;
  LayerInputPlan layer_inputs;
  NgramPlan ngrams;
  std::vector<Rotation> rotations;
  std::vector<CachePlan> caches;
  std::vector<LayerPlan> layers;
  // The multi-token-prediction layer, as a model of its own. From the input of layer `drafter_source` and the
  // next token, it guesses the token after that.
  std::shared_ptr<const Plan> drafter;
  int drafter_source = 0;

  int layer_count() const { return static_cast<int>(layers.size()); }
  float head_norm_epsilon() const { return head_epsilon.value_or(norm_epsilon); }
  int input_width(const CachePlan& cache) const {
    return layers[cache.layer].recalls_ngrams ? ngrams.lookups() * ngrams.dim : hidden;
  }
  const CachePlan& cache_of(const LayerPlan& layer) const { return caches[layer.reads.front().cache]; }
};

// The number of gate values in a row.
inline int gate_width(const Plan& plan, const LayerPlan& layer, const ReadPlan& read) {
  if (read.gate == Gate::none) return 0;
  return layer.heads * (read.gate == Gate::element ? plan.caches[read.cache].value.dim : 1);
}

}  // namespace hysparse
