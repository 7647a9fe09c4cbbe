#pragma once

#include "base/matrix.h"
#include "checkpoint/json.h"

namespace hysparse {

// GPTQ's second version differs in its zero points.
enum class QweightLayout { none, awq, gptq, gptq_v2 };

// What a `quantization_config` says that the tensors' own types and shapes do not.
struct QuantizationScheme {
  bool quantized = false;
  int block_rows = 0;  // of the blocks that share a scale; 0 if scales go by tensor, row or group
  int block_cols = 0;
  Sparsity sparsity = Sparsity::none;  // of the matrices that are stored without their zeros
  QweightLayout qweight = QweightLayout::none;
  bool symmetric = false;  // all the zero points of a qweight are at the centre
};

// From a whole config.json. Refuses by name what is not supported.
QuantizationScheme read_quantization_scheme(const Json& config);

}  // namespace hysparse
