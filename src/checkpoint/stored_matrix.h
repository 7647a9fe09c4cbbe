#pragma once

#include <optional>
#include <string>

#include "base/matrix.h"
#include "checkpoint/quantization_scheme.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_sparse.h"

namespace hysparse {

// Some checkpoints were quantised with each head's keys and values as one matrix, and split afterwards. Their
// blocks of scales restart at each head, and a head's first values share the block of its last keys.
struct FusedHeads {
  std::string keys;  // the keys' tensor; empty if this cannot be such a matrix
  int heads = 0;
  int key_rows = 0;  // of each head
};

// A matrix as a checkpoint holds it: floats, quantised values beside their scales, or either without zeros.
class StoredMatrix {
 public:
  // Checks types and shapes, and reads no weights.
  StoredMatrix(const Safetensors& files, const QuantizationScheme& scheme, const std::string& name,
               MatrixShape shape, const FusedHeads& fused = {});

  static bool exists(const Safetensors& files, const std::string& name);

  // In place wherever the file's layout is the engine's.
  Matrix read() const;

 private:
  void find_mxfp4(const Safetensors& files, const std::string& name);
  bool find_fused_scales(const Safetensors& files, const QuantizationScheme& scheme, const FusedHeads& fused);
  void find_blocks(const QuantizationScheme& scheme);
  int64_t grid_row(int64_t row) const;
  std::shared_ptr<const std::byte> read_values() const;

  MatrixShape shape_;
  std::optional<StoredSparse> sparse_;  // if set, the rest is unused
  DType type_ = DType::f32;
  bool packed_ = false;  // offset to be unsigned, in rows of whole 32-bit words
  const StoredTensor* values_ = nullptr;
  const StoredTensor* scales_ = nullptr;
  int block_rows_ = 1;  // that share a scale
  int block_cols_ = 1;
  int runs_ = 1;       // stretches of rows, at each of which the blocks restart
  int lead_rows_ = 0;  // rows of another tensor that came first in each run
  const StoredTensor* lead_scales_ = nullptr;
};

std::vector<float> floats_of(const Matrix& matrix);

// Consecutive rows from `first` on, as a matrix of this shape. They are not copied.
Matrix rows_of(const Matrix& matrix, int64_t first, MatrixShape shape);

}  // namespace hysparse
