#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backend/cpu/kernels.h"
#include "backend/cpu/pool.h"
#include "base/matrix.h"

namespace hysparse::cpu {

// Zeroed memory for weights, end to end on huge pages: decode reads all of it for every token.
class WeightArena {
 public:
  std::shared_ptr<std::byte> allocate(int64_t bytes);

 private:
  std::shared_ptr<std::byte> block_;
  int64_t size_ = 0;
  int64_t used_ = 0;
};

// A panel interleaves its outputs in cells of this many bytes.
constexpr int cell_bytes(DType type) { return type == DType::f16 ? 2 : 4; }

// The first of the types that holds all the values, or else f32.
DType narrowest_type(std::span<const float> values, std::initializer_list<DType> types);

// A matrix that products read as panels. Of a gated FFN's first matrix, each panel of the gate is followed by
// the matching one of the up projection.
class PanelWeight : public Weight {
 public:
  PanelWeight(const Matrix& source, bool gated, DType scale_type);

  bool gated() const { return gated_; }
  int outputs() const { return gated_ ? shape().rows / 2 : shape().rows; }
  int panels() const { return ceil_div(outputs(), kPanelWidth) * (gated_ ? 2 : 1); }  // in each matrix
  // A weight that is stored in another layout builds the panel in `scratch`.
  virtual Panel panel(int matrix, int index, Scratch<std::byte>& scratch) const = 0;
  virtual bool is_stored() const { return false; }

 protected:
  int64_t panel_bytes() const { return word_bytes_ + factor_bytes_; }
  Panel panel_at(const std::byte* memory, int index) const;

  bool gated_;
  DType scale_type_;
  DType offset_type_;
  int64_t word_bytes_;  // in a panel
  int64_t factor_bytes_;
};

// A matrix stored as panels, in the number format that it came in.
class PackedWeight final : public PanelWeight {
 public:
  PackedWeight(const Matrix& source, WeightUse use, WeightArena& arena, Pool& pool);

  static const PackedWeight& of(const Weight* weight) { return static_cast<const PackedWeight&>(*weight); }

  Panel panel(int matrix, int index, Scratch<std::byte>& scratch) const override;
  bool is_stored() const override { return true; }

  // A row of a table.
  void decode_row(int row, float* values) const;

 private:
  void pack_panel(const Matrix& source, int matrix, int index);

  std::shared_ptr<std::byte> data_;
};

}  // namespace hysparse::cpu
