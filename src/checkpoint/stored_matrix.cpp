#include "checkpoint/stored_matrix.h"

#include <numeric>

#include "base/codes.h"
#include "checkpoint/stored_fp4.h"
#include "checkpoint/stored_integers.h"
#include "checkpoint/stored_mixture.h"
#include "checkpoint/stored_sparse.h"

namespace hysparse {
namespace {

const StoredTensor& scales_of(const Safetensors& files, const std::string& name) {
  // Despite its name, an inverse scale multiplies too.
  const StoredTensor& scales = files.at(name + (files.has(name + "_scale_inv") ? "_scale_inv" : "_scale"));
  if (bits_of(type_of(scales)) <= 8) scales.refuse("must have the type F32, F16 or BF16");
  return scales;
}

// Scales for a whole matrix, or for each row, group or block.
class ScaleGrid {
 public:
  ScaleGrid(const Safetensors& files, const QuantizationScheme& scheme, const std::string& name,
            MatrixShape shape, const FusedHeads& fused)
      : shape_(shape), scales_(&scales_of(files, name)) {
    if (!find_fused_scales(files, scheme, fused)) find_blocks(scheme);
  }

  int group() const { return block_cols_ >= shape_.cols ? shape_.cols : std::gcd(block_cols_, shape_.cols); }

  // For each row and group.
  std::vector<float> operator()() const {
    std::vector<float> grid = lead_scales_ != nullptr ? lead_scales_->floats() : std::vector<float>();
    std::ranges::copy(scales_->floats(), std::back_inserter(grid));
    const int64_t grid_cols = ceil_div(shape_.cols, block_cols_);
    const int width = group();
    std::vector<float> scales;
    scales.reserve(shape_.elements() / width);
    for (int64_t row = 0; row < shape_.total_rows(); ++row) {
      const float* own = &grid[grid_row(row) * grid_cols];
      for (int col = 0; col < shape_.cols; col += width) scales.push_back(own[col / block_cols_]);
    }
    return scales;
  }

 private:
  bool find_fused_scales(const Safetensors& files, const QuantizationScheme& scheme,
                         const FusedHeads& fused) {
    if (scheme.block_rows == 0 || !files.has(fused.keys + "_scale_inv")) return false;
    const StoredTensor& key_scales = scales_of(files, fused.keys);
    const int64_t key_blocks = ceil_div(fused.key_rows, scheme.block_rows);
    const int64_t grid_cols = ceil_div(shape_.cols, scheme.block_cols);
    const bool telling =
        fused.heads * key_blocks != ceil_div(fused.heads * fused.key_rows, scheme.block_rows);
    if (!telling || !key_scales.has_shape({fused.heads * key_blocks, grid_cols})) return false;
    block_rows_ = scheme.block_rows;
    block_cols_ = scheme.block_cols;
    runs_ = fused.heads;
    if (scales_ == &key_scales) return true;
    lead_rows_ = fused.key_rows;
    lead_scales_ = &key_scales;
    scales_->require_shape(
        {runs_ * (ceil_div(lead_rows_ + shape_.rows / runs_, block_rows_) - key_blocks), grid_cols});
    return true;
  }

  void find_blocks(const QuantizationScheme& scheme) {
    runs_ = shape_.count;
    const auto covers = [&](int rows, int cols) {
      block_rows_ = rows;
      block_cols_ = cols;
      return scales_->has_shape({shape_.count, ceil_div(shape_.rows, rows), ceil_div(shape_.cols, cols)});
    };
    if (scheme.block_rows != 0 && covers(scheme.block_rows, scheme.block_cols)) return;
    if (covers(shape_.rows, shape_.cols) || covers(1, shape_.cols)) return;
    const int64_t groups = scales_->dimensions.empty() ? 0 : scales_->dimensions.back();
    if (groups > 0 && shape_.cols % groups == 0 && covers(1, static_cast<int>(shape_.cols / groups))) return;
    scales_->refuse("has the shape ", list_of(scales_->dimensions), ", which does not divide a matrix of ",
                    list_of({shape_.rows, shape_.cols}));
  }

  // Counting the leading tensor's rows of scales first.
  int64_t grid_row(int64_t row) const {
    const int64_t run_rows = shape_.total_rows() / runs_;
    const int64_t run = row / run_rows;
    const int64_t block = (lead_rows_ + row % run_rows) / block_rows_;
    const int64_t lead_blocks = ceil_div(lead_rows_, block_rows_);
    if (block < lead_blocks) return run * lead_blocks + block;
    const int64_t own_blocks = ceil_div(lead_rows_ + run_rows, block_rows_) - lead_blocks;
    return runs_ * lead_blocks + run * own_blocks + block - lead_blocks;
  }

  MatrixShape shape_;
  const StoredTensor* scales_;
  int block_rows_ = 1;  // that share a scale
  int block_cols_ = 1;
  int runs_ = 1;       // ranges of rows, at each of which the blocks restart
  int lead_rows_ = 0;  // rows of another tensor that came first in each run
  const StoredTensor* lead_scales_ = nullptr;
};

StoredMatrix open_layout(const Safetensors& files, const QuantizationScheme& scheme, const std::string& name,
                         MatrixShape shape, const FusedHeads& fused) {
  if (StoredSparse::exists(files, name)) {
    const StoredSparse sparse(files, scheme.sparsity, name, shape);
    return {sparse.format(), [sparse] { return sparse.read(); }};
  }
  if (has_mixture_codes(files, name)) return open_mixture_codes(files, name, shape);
  if (has_qweight(files, name)) return open_qweight(files, scheme, name, shape);
  if (const std::optional<StoredMatrix> fp4 = open_fp4(files, name, shape)) return *fp4;
  const bool packed = files.has(name + "_packed");
  const StoredTensor& values = files.at(packed ? name + "_packed" : name);
  const DType type = packed ? DType::int8 : type_of(values);
  if (!packed) values.require_shape({shape.count, shape.rows, shape.cols});
  if (bits_of(type) > 8)
    return {{type}, [&values, shape, type] { return Matrix{shape, {type}, values.data()}; }};
  if (!scheme.quantized) values.refuse("is quantised, but config.json has no quantization_config");
  const ScaleGrid grid(files, scheme, name, shape, fused);
  if (packed) return open_packed(files, name, shape, grid.group(), grid);
  MatrixFormat format{type, grid.group()};
  const StoredTensor* zeros =
      type == DType::int8 && files.has(name + "_zero_point") ? &files.at(name + "_zero_point") : nullptr;
  if (zeros != nullptr) {
    zeros->require("I8", {shape.count, shape.rows, shape.cols / format.group});
    format.offsets = Offsets::zero_points;
  }
  if (files.has(name + "_g_idx"))
    values.refuse("has reordered columns, which only the pack-quantized layout may have");
  return {format, [&values, shape, format, grid, zeros] {
            return Matrix{shape, format, values.data(), grid(),
                          zeros != nullptr ? zeros->floats() : std::vector<float>()};
          }};
}

}  // namespace

bool has_matrix(const Safetensors& files, const std::string& name) {
  return files.has(name) || files.has(name + "_packed") || has_qweight(files, name) ||
         has_mixture_codes(files, name) || has_mxfp4_blocks(files, name) || StoredSparse::exists(files, name);
}

StoredMatrix open_matrix(const Safetensors& files, const QuantizationScheme& scheme, const std::string& name,
                         MatrixShape shape, const FusedHeads& fused) {
  StoredMatrix stored = open_layout(files, scheme, name, shape, fused);
  if (stored.format.group == shape.cols || stored.format.group % kCodeBlock == 0) return stored;
  // No kernel takes narrower groups.
  return {{}, [read = std::move(stored.read)] { return convert_matrix(read(), {}); }};
}

}  // namespace hysparse
