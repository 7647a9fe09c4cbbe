#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backend/cpu/kernels.h"
#include "backend/cpu/pool.h"
#include "base/matrix.h"

namespace hysparse::cpu {

// bf16 or f32.
DType narrowest_exact_type(const std::vector<float>& scales);

// Zeroed memory for weights, end to end on huge pages: decode reads all of it for every token.
class WeightArena {
 public:
  std::shared_ptr<std::byte> allocate(int64_t bytes);

 private:
  std::shared_ptr<std::byte> block_;
  int64_t size_ = 0;
  int64_t used_ = 0;
};

// A matrix as panels, in the number format that it came in. Of a gated FFN's first matrix, each panel of the
// gate is followed by the matching one of the up projection.
class PackedWeight final : public Weight {
 public:
  PackedWeight(const Matrix& source, WeightUse use, WeightArena& arena, Pool& pool);

  static const PackedWeight& of(const Weight* weight) { return static_cast<const PackedWeight&>(*weight); }

  bool gated() const { return gated_; }
  int outputs() const { return gated_ ? shape().rows / 2 : shape().rows; }
  int panels() const { return ceil_div(outputs(), kPanelWidth) * (gated_ ? 2 : 1); }  // in each matrix
  int64_t panel_bytes() const { return word_bytes_ + scale_bytes_; }
  Panel panel(int matrix, int index) const;

  // A row of a table.
  void decode_row(int row, float* values) const;

 private:
  void pack_panel(const Matrix& source, int matrix, int index);

  bool gated_;
  DType scale_type_;
  int64_t word_bytes_;  // in a panel
  int64_t scale_bytes_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace hysparse::cpu
