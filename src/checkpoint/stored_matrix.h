// The layouts in which safetensors hold a matrix.
#pragma once

#include <functional>
#include <string>

#include "base/matrix.h"
#include "checkpoint/quantization_scheme.h"
#include "checkpoint/safetensors.h"

namespace hysparse {

// Some checkpoints were quantised with each head's keys and values as one matrix, and split afterwards. Their
// blocks of scales restart at each head, and a head's first values share the block of its last keys.
struct FusedHeads {
  std::string keys;  // the keys' tensor; empty if this cannot be such a matrix
  int heads = 0;
  int key_rows = 0;  // of each head
};

// A matrix whose tensors have the right types and shapes, and have not been read.
struct StoredMatrix {
  MatrixFormat format;           // as far as it can be told without reading
  std::function<Matrix()> read;  // in place wherever the file's layout is the engine's
  bool reordered = false;        // it will have an `order`
};

bool has_matrix(const Safetensors& files, const std::string& name);

StoredMatrix open_matrix(const Safetensors& files, const QuantizationScheme& scheme, const std::string& name,
                         MatrixShape shape, const FusedHeads& fused = {});

}  // namespace hysparse
