#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "plan/policy.h"

namespace hysparse {

// In all of these, what the plan does not have is null.
struct Projection {
  const Weight* weight = nullptr;
  const float* bias = nullptr;
  const float* head_norm = nullptr;

  Product into(const Rows& output) const { return {weight, bias, output}; }
};

struct CacheWeights {
  const float* bridge_norm = nullptr;
  const float* bridge_query = nullptr;
  Projection key;
  Projection value;
};

struct ReadWeights {
  const float* sinks = nullptr;
  Projection gate;
};

// What surrounds attention or an FFN.
struct SublayerWeights {
  const float* mix = nullptr;
  const float* mix_bias = nullptr;
  const float* input_norm = nullptr;
  const float* output_norm = nullptr;
  const float* block_query = nullptr;
};

struct LayerInputWeights {
  Projection embedding;
  const float* norm = nullptr;
  Projection gate;
  Projection down;
  const float* output_norm = nullptr;
  const float* stream_scale = nullptr;
};

struct LayerWeights {
  SublayerWeights attention;
  Projection query;
  std::vector<ReadWeights> reads;
  Projection output;
  SublayerWeights ffn;
  GatedWeights dense;
  const Weight* predictor_first = nullptr;  // see NeuronSkipping
  const Weight* predictor_second = nullptr;
  GatedWeights experts;
  const Weight* router = nullptr;
  const float* router_bias = nullptr;
  LayerInputWeights input;
  const float* convolution = nullptr;
};

// A plan's tensors in a back end's memory.
struct ModelWeights {
  const Weight* embedding = nullptr;
  const Weight* layer_inputs = nullptr;
  const Weight* ngrams = nullptr;
  std::vector<LayerWeights> layers;
  std::vector<CacheWeights> caches;
  std::vector<const double*> frequencies;  // of each rotation
  SublayerWeights head_input;
  const Weight* head = nullptr;
  std::shared_ptr<const ModelWeights> drafter;  // it owns nothing
  const Weight* boundary = nullptr;             // in a drafter: projects the model's state

  int64_t bytes = 0;
  std::vector<std::shared_ptr<const void>> owned;
};

// `entries` is what the growing caches' entries take: see plan/entries.h. The other weights are null.
enum class ModelPart { whole, entries };

// Without a checkpoint the weights are random, and scaled so that routing spreads over the experts.
ModelWeights load_weights(Backend& backend, const Plan& plan, const Checkpoint* checkpoint,
                          const WeightFormats& formats, ModelPart part, const Policy& policy = {});

}  // namespace hysparse
