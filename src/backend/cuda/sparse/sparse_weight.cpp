#include "backend/cuda/sparse/sparse_weight.h"

#include <vector>

namespace hysparse::cuda {
namespace {

class SparseDeviceWeight final : public Weight {
 public:
  SparseDeviceWeight(const SparseView& view, Buffer memory)
      : Weight(view.layout.shape, view.layout.format), view(view), memory_(std::move(memory)) {}

  SparseView view;

 private:
  Buffer memory_;
};

// One row's part of all a tile's units. The row is the upper or lower one of the four lanes `team`. A step
// takes 32 columns, of which each lane holds the kept pairs of two windows. The places of a step's first 16
// columns come from one lane and the rest from the next, and the second step takes the other two lanes'.
void pack_unit_row(const Matrix& source, int row, int team, int lower, std::byte* unit) {
  const DType type = source.format.type;
  const std::vector<int> columns = kept_columns(source, row);
  const std::byte* elements = source.row(row);
  for (int64_t first = 0; first < std::ssize(columns); first += kUnitCols / 2, unit += unit_bytes(type)) {
    auto* values = reinterpret_cast<uint32_t*>(unit);
    auto* places = reinterpret_cast<uint32_t*>(unit + unit_value_bytes(type));
    for (int window = 0; window < kUnitCols / 4; ++window) {
      const int left = columns[first + int64_t{2} * window];
      const int right = columns[first + int64_t{2} * window + 1];
      const uint32_t pair = code_at(type, elements, left) | code_at(type, elements, right) << 16;
      const int lane = 4 * team + window % 4;
      const int step = window / 8;
      const int operand = window / 4 % 2 * 2 + lower;
      if (type == DType::int4) {
        values[2 * lane + step] |= pair << 4 * operand;
      } else {
        values[(32 * step + lane) * 4 + operand] = pair;
      }
      places[4 * team + window / 4] |= static_cast<uint32_t>(left % 4 | right % 4 << 2)
                                       << (16 * lower + window % 4 * 4);
    }
    if (type != DType::int4) continue;
    encode(DType::bf16, &source.scales[int64_t{row} * source.groups() + 2 * first / source.format.group], 1,
           unit + unit_scales_at(type) + int64_t{4} * team + int64_t{2} * lower);
  }
}

std::vector<std::byte> pack_units(const Matrix& source, const SparseView& view) {
  const WeightView dense = dense_shape_of(view.layout);
  const DType type = source.format.type;
  const int64_t tile_bytes = int64_t{view.units()} * unit_bytes(type);
  std::vector<std::byte> bytes(dense.tiles * tile_bytes);
  for (int row = 0; row < dense.padded_rows(); ++row) {
    // The places must be valid in the padding too, so it repeats the last row.
    const int tile = row / kStripRows * 2 + row / 2 % 2;
    pack_unit_row(source, dense.source_row(std::min(row, dense.rows - 1)), row % kStripRows / 4, row % 2,
                  &bytes[tile * tile_bytes]);
  }
  return bytes;
}

std::vector<std::byte> pack_sparse_panels(const Matrix& source, const SparsePanels& layout) {
  std::vector<std::byte> bytes(layout.count() * layout.panel_bytes());
  for (int panel = 0; panel < layout.count(); ++panel)
    layout.pack(source, panel, &bytes[panel * layout.panel_bytes()]);
  return bytes;
}

}  // namespace

const SparseView* sparse_view_of(const Weight* weight) {
  const auto* sparse = dynamic_cast<const SparseDeviceWeight*>(weight);
  return sparse != nullptr ? &sparse->view : nullptr;
}

WeightView dense_shape_of(const SparsePanels& layout) {
  return {.type = DType::bf16,
          .rows = layout.shape.rows,
          .cols = layout.shape.cols,
          .tiles = 2 * ceil_div(layout.shape.rows, kStripRows),
          .blocks = ceil_div(layout.shape.cols, kBlockCols),
          .packed = true,
          .gated = layout.gated};
}

int64_t dense_bytes_of(const SparsePanels& layout) {
  const WeightView dense = dense_shape_of(layout);
  return int64_t{dense.tiles} * dense.blocks * block_bytes(DType::bf16);
}

std::unique_ptr<Weight> prepare_sparse_weight(Context& context, DType activations, const Matrix& matrix,
                                              WeightUse use) {
  SparseView view{{matrix.shape, matrix.format, use == WeightUse::gate_up}};
  view.in_units = activations == DType::bf16 && matrix.format.sparsity == Sparsity::two_of_four &&
                  matrix.shape.cols % kUnitCols == 0 && matrix.format.group % kUnitCols == 0;
  const std::vector<std::byte> bytes =
      view.in_units ? pack_units(matrix, view) : pack_sparse_panels(matrix, view.layout);
  Buffer memory = allocate_device(std::ssize(bytes));
  check(cudaMemcpyAsync(memory.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice, context.stream));
  check(cudaStreamSynchronize(context.stream));
  view.data = memory.get();
  return std::make_unique<SparseDeviceWeight>(view, std::move(memory));
}

}  // namespace hysparse::cuda
