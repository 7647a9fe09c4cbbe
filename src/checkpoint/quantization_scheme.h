#pragma once

#include "base/matrix.h"
#include "checkpoint/json.h"

namespace hysparse {

// What a `quantization_config` says that the tensors' own types and shapes do not.
struct QuantizationScheme {
  bool quantized = false;
  int block_rows = 0;  // of the blocks that share a scale; 0 if scales go by tensor, row or group
  int block_cols = 0;
  Sparsity sparsity = Sparsity::none;  // of the matrices that are stored without their zeros
};

// Refuses, by name, every scheme whose weights are not a stored value times a scale.
QuantizationScheme read_quantization_scheme(const Json& settings);

}  // namespace hysparse
