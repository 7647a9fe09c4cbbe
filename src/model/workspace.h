#pragma once

#include <array>
#include <vector>

#include "backend/backend.h"

namespace hysparse {

// Memory for one activation, large enough for its widest use in a full step.
struct Activations {
  void* data = nullptr;
  DType type = DType::f32;

  Rows operator()(int rows, int cols) const { return {data, type, rows, cols}; }
};

// Everything that a forward pass writes besides the caches, allocated once.
class Workspace {
 public:
  Workspace(Backend& backend, const Plan& plan, int chunk_rows);

  static constexpr int kMaxReads = 2;

  Activations streams, shares, normed, unit, bridged, update;
  std::array<Activations, kMaxReads> queries, gates;
  Activations boundary;  // `unit` of the layer that a drafter reads, which must outlast the step
  Activations keys, values, attended;
  Activations embedded;  // the embeddings, or the n-grams' rows, as the input of a product
  Activations looked_up, input_gates, input_parts;
  std::vector<Activations> angles;  // of each rotation
  SelectionView selection;
  int32_t* chosen_experts = nullptr;
  float* chosen_weights = nullptr;
  int logit_rows = 0;  // logits are made this many rows at a time
  Activations logits;
  Alternative* results = nullptr;

 private:
  std::vector<Buffer> buffers_;
};

}  // namespace hysparse
