#include "backend/cpu/sparse_products.h"

#include <algorithm>
#include <array>

#include "backend/cpu/sparse_kernels.h"

namespace hysparse::cpu {
namespace {

static_assert(kSparseSlots == kPanelWidth);

constexpr int kMostSingleRows = 4;  // which go one by one
constexpr int kSparseTaskWork = 65536;

struct SparseWeight final : Weight {
  SparseWeight(const SparsePanels& layout, WeightArena& arena)
      : Weight(layout.shape, layout.format),
        layout(layout),
        data(arena.allocate(layout.count() * layout.panel_bytes())) {}

  std::byte* panel(int index) const { return data.get() + index * layout.panel_bytes(); }

  SparsePanels layout;
  std::shared_ptr<std::byte> data;
};

const SparseWeight& sparse_weight_of(const Product& product) {
  return static_cast<const SparseWeight&>(*product.weight);
}

}  // namespace

std::unique_ptr<Weight> SparseProducts::prepare(const Matrix& matrix, WeightUse use, WeightArena& arena) {
  auto weight = std::make_unique<SparseWeight>(
      SparsePanels{matrix.shape, matrix.format, use == WeightUse::gate_up}, arena);
  pool_.run(weight->layout.count(),
            [&](int index, int) { weight->layout.pack(matrix, index, weight->panel(index)); });
  return weight;
}

bool SparseProducts::owns(const Weight* weight) {
  return dynamic_cast<const SparseWeight*>(weight) != nullptr;
}

void SparseProducts::linear(const Linear& op, Activation activation) {
  tasks_.clear();
  for (int row = 0; row < op.input.rows; row += kSparseTileRows) {
    for (const Product& product : op.products) {
      if (row >= product.output.rows || !owns(product.weight)) continue;
      const int outputs = product.output.cols;
      const int run = round_up(ceil_div(kSparseTaskWork, product.weight->format().kept), kPanelWidth);
      for (int first = 0; first < outputs; first += run)
        tasks_.push_back({&product, row, first, std::min(outputs, first + run)});
    }
  }
  if (tasks_.empty()) return;
  const float* columns = op.input.rows > kMostSingleRows ? arrange_by_columns(op.input) : nullptr;
  pool_.run(static_cast<int>(tasks_.size()), [&](int index, int) {
    const Task& task = tasks_[index];
    const int rows = std::min(kSparseTileRows, task.product->output.rows - task.first_row);
    const bool by_columns = rows > kMostSingleRows;
    const float* input =
        (by_columns ? columns : op.input.as<float>()) + int64_t{task.first_row} * op.input.cols;
    run_task(task, {input, rows, by_columns}, activation);
  });
}

const float* SparseProducts::arrange_by_columns(const Rows& input) {
  const int groups = ceil_div(input.rows, kSparseRowGroup);
  const int64_t cols = input.cols;
  float* columns = columns_.reserve(groups * cols * kSparseRowGroup);
  pool_.for_rows(groups, cols * kSparseRowGroup, [&](int group, int) {
    std::array<const float*, kSparseRowGroup> rows{};
    for (int row = 0; row < kSparseRowGroup; ++row)
      rows[row] = input.as<float>() + std::min(group * kSparseRowGroup + row, input.rows - 1) * cols;
    float* target = columns + group * cols * kSparseRowGroup;
    for (int64_t col = 0; col < cols; ++col) {
      for (const float* row : rows) *target++ = row[col];
    }
  });
  return columns;
}

void SparseProducts::run_task(const Task& task, const SparseInput& input, Activation activation) const {
  constexpr int64_t kStride = int64_t{2} * kPanelWidth;
  const Product& product = *task.product;
  const SparseWeight& weight = sparse_weight_of(product);
  alignas(64) std::array<float, kSparseTileRows * kStride> tile;
  for (int first = task.first_output; first < task.end_output; first += kPanelWidth) {
    const int panel = first / kPanelWidth * (weight.layout.gated ? 2 : 1);
    kernels_.multiply_sparse(input, {weight.layout, weight.panel(panel)}, tile.data());
    if (weight.layout.gated) {
      kernels_.multiply_sparse(input, {weight.layout, weight.panel(panel + 1)},
                               tile.data() + kPanelWidth / 2);
      kernels_.activate(activation, input.rows, tile.data());
    }
    kernels_.store_tile(tile.data(), kStride, input.rows, std::min(kPanelWidth, task.end_output - first),
                        product.bias != nullptr ? product.bias + first : nullptr,
                        static_cast<float*>(product.output.row(task.first_row)) + first, product.output.cols);
  }
}

}  // namespace hysparse::cpu
