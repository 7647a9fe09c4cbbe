// The compact layout of pruned matrices, which docs/formats.md defines.
#pragma once

#include <string>

#include "base/sparsity.h"
#include "checkpoint/safetensors.h"

namespace hysparse {

constexpr const char* kSparsityKey = "sparse_weights";  // in config.json

Sparsity read_sparsity(const Json& settings);
Json describe_sparsity(Sparsity sparsity);

// The shape of the mask, in bytes, which has a bit for each cell.
Dimensions mask_dimensions(MatrixShape shape, MatrixFormat format);

class StoredSparse {
 public:
  // Checks types and shapes, and reads no weights.
  StoredSparse(const Safetensors& files, Sparsity sparsity, const std::string& name, MatrixShape shape);

  static bool exists(const Safetensors& files, const std::string& name) { return files.has(name + "_kept"); }

  MatrixFormat format() const { return format_; }
  // With its zeros. Checks the mask.
  Matrix read() const;

 private:
  std::vector<int> columns_of(const std::byte* mask, int row) const;

  MatrixShape shape_;
  MatrixFormat format_;
  const StoredTensor* kept_;
  const StoredTensor* mask_;
  const StoredTensor* scales_ = nullptr;
};

}  // namespace hysparse
