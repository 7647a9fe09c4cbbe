#pragma once

#include <vector>

#include "model/weights.h"

namespace hysparse {

// Memory for one activation, large enough for its widest use in a full step.
struct Activations {
  void* data = nullptr;
  DType type = DType::f32;

  Rows operator()(int rows, int cols) const { return {data, type, rows, cols}; }
};

// Memory that each sublayer uses in turn. Equal requests get equal addresses.
class Scratch {
 public:
  Scratch() = default;
  Scratch(std::byte* memory, int64_t bytes, DType type) : next_(memory), left_(bytes), type_(type) {}

  // Null if there are no columns.
  Rows take(int rows, int cols) { return take(rows, cols, type_); }
  Rows take(int rows, int cols, DType type);

 private:
  std::byte* next_ = nullptr;
  int64_t left_ = 0;
  DType type_ = DType::f32;
};

// Everything that a forward pass writes besides the sequences' state, allocated once.
class Workspace {
 public:
  Workspace(Backend& backend, const Plan& plan, const ModelWeights& weights, int chunk_rows);

  Activations streams, shares, normed, update;
  Activations embedded;             // the tokens' embeddings, if layers read them again
  std::vector<Activations> angles;  // of each rotation
  SelectionView selection;
  int32_t* pool = nullptr;  // of the latest Index that filled one
  Scratch scratch;
  int logit_rows = 0;  // logits are made this many rows at a time
  Activations logits;
  Alternative* results = nullptr;

 private:
  std::vector<Buffer> buffers_;
};

}  // namespace hysparse
