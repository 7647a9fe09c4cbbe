// What the kernel for sparse weights takes.
#pragma once

#include "base/sparse_panels.h"

namespace hysparse::cpu {

constexpr int kSparseRowGroup = 16;
constexpr int kSparseTileRows = 4 * kSparseRowGroup;

struct SparsePanel {
  SparsePanels layout;
  const std::byte* data = nullptr;

  const float* scales() const { return reinterpret_cast<const float*>(data); }
  const std::byte* body() const { return data + layout.scale_bytes(); }
};

// Up to kSparseTileRows rows: as [row, column], or by columns, as [group of rows, column, row].
struct SparseInput {
  const float* data = nullptr;
  int rows = 0;
  bool by_columns = false;
};

}  // namespace hysparse::cpu
