#pragma once

#include <string>

#include "base/matrix.h"
#include "checkpoint/quantization_scheme.h"
#include "checkpoint/safetensors.h"

namespace hysparse {

// A matrix as a checkpoint holds it: floats, or quantised values beside their scales.
class StoredMatrix {
 public:
  // Checks types and shapes, and reads no weights.
  StoredMatrix(const Safetensors& files, const QuantizationScheme& scheme, const std::string& name,
               MatrixShape shape);

  static bool exists(const Safetensors& files, const std::string& name);

  // In place wherever the file's layout is the engine's.
  Matrix read() const;

 private:
  void find_scales(const Safetensors& files, const QuantizationScheme& scheme, const std::string& name);
  std::shared_ptr<const std::byte> read_values() const;

  MatrixShape shape_;
  DType type_ = DType::f32;
  bool packed_ = false;  // offset to be unsigned, in rows of whole 32-bit words
  const StoredTensor* values_ = nullptr;
  const StoredTensor* scales_ = nullptr;
  int block_rows_ = 1;  // that share a scale
  int block_cols_ = 1;
};

std::vector<float> floats_of(const Matrix& matrix);

}  // namespace hysparse
