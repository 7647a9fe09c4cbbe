#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "plan/policy.h"

namespace hysparse {

class Pass;

// In all of these, what the plan does not have is null.
struct Projection {
  const Weight* weight = nullptr;
  const float* bias = nullptr;
  const float* head_norm = nullptr;

  Product into(const Rows& output) const { return {weight, bias, output}; }
};

// How a sublayer reads the residual, and adds to it.
struct Junction {
  const float* mix = nullptr;
  const float* mix_bias = nullptr;
  const float* input_norm = nullptr;
  const float* output_norm = nullptr;
  const float* block_query = nullptr;
};

struct CacheWeights {
  Junction bridge;
  Projection key;
  Projection value;
};

// What Pass::linear does around a product.
struct Extras {
  const int32_t* order = nullptr;  // in which the weight wants its input's columns
  const Weight* down = nullptr;    // with `up`, an adapter's low rank, whose product is added
  const Weight* up = nullptr;
};

// See NeuronSkipping.
struct PredictorWeights {
  const Weight* first = nullptr;
  const Weight* second = nullptr;
};

// A sublayer's weights, and how it runs. sublayers/ has a file for each kind.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  // The most that it takes of Pass::scratch for each row, with activations of this type.
  virtual int64_t scratch_bytes(DType type) const = 0;
  virtual void run(Pass& pass) const = 0;
};

// A plan's tensors in a back end's memory.
struct ModelWeights {
  std::shared_ptr<const Sublayer> input;  // fills the streams
  std::vector<std::vector<std::shared_ptr<const Sublayer>>> layers;
  std::vector<CacheWeights> caches;
  std::vector<PredictorWeights> predictors;  // of each layer
  std::vector<const double*> frequencies;    // of each rotation
  Junction head_input;
  const Weight* head = nullptr;
  std::shared_ptr<const ModelWeights> drafter;  // it owns nothing
  std::map<const Weight*, Extras> extras;

  int64_t bytes = 0;
  std::vector<std::shared_ptr<const void>> owned;
  std::map<const Weight*, std::string> names;

  // As in plan/tensors.h; of two stacked matrices, the upper one's.
  const std::string& name_of(const Weight* weight) const { return names.at(weight); }
};

// `entries` is what the growing caches' entries take: see plan/entries.h. The other weights are null.
enum class ModelPart { whole, entries };

// Without a checkpoint the weights are random, and scaled so that routing spreads over the experts.
ModelWeights load_weights(Backend& backend, const Plan& plan, const Checkpoint* checkpoint,
                          const WeightFormats& formats, ModelPart part, const Policy& policy = {});

// Whether the dense FFNs can take the layout in which neurons are skipped without being widened to floats.
bool can_skip_neurons(const Checkpoint& checkpoint, const WeightFormats& formats);

}  // namespace hysparse
