#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <numeric>

namespace hysparse {
namespace {

DType type_of(const StoredTensor& tensor) {
  if (tensor.dtype == "F32") return DType::f32;
  if (tensor.dtype == "F16") return DType::f16;
  if (tensor.dtype == "BF16") return DType::bf16;
  if (tensor.dtype == "F8_E4M3") return DType::fp8;
  if (tensor.dtype == "I8") return DType::int8;
  tensor.refuse("has the type ", printable(tensor.dtype), ", which is not supported");
}

Dimensions without_ones(Dimensions dimensions) {
  std::erase(dimensions, 1);
  return dimensions;
}

bool has_shape(const StoredTensor& tensor, const Dimensions& dimensions) {
  return without_ones(tensor.dimensions) == without_ones(dimensions);
}

void require_shape(const StoredTensor& tensor, const Dimensions& dimensions) {
  if (has_shape(tensor, dimensions)) return;
  tensor.refuse("has the shape ", list_of(tensor.dimensions), ", but config.json implies ",
                list_of(without_ones(dimensions)));
}

int64_t packed_words(DType type, int cols) { return ceil_div(bytes_of(type, cols), 4); }

}  // namespace

StoredMatrix::StoredMatrix(const Safetensors& files, const QuantizationScheme& scheme,
                           const std::string& name, MatrixShape shape)
    : shape_(shape),
      packed_(files.has(name + "_packed")),
      values_(&files.at(packed_ ? name + "_packed" : name)) {
  if (packed_) {
    if (values_->dtype != "I32") values_->refuse("must have the type I32");
    const bool nibbles =
        has_shape(*values_, {shape.count, shape.rows, packed_words(DType::int4, shape.cols)});
    type_ = nibbles ? DType::int4 : DType::int8;
  } else {
    type_ = type_of(*values_);
  }
  require_shape(*values_, {shape.count, shape.rows, packed_ ? packed_words(type_, shape.cols) : shape.cols});
  if (bits_of(type_) > 8) return;
  if (!scheme.quantized) values_->refuse("is quantised, but config.json has no quantization_config");
  find_scales(files, scheme, name);
}

bool StoredMatrix::exists(const Safetensors& files, const std::string& name) {
  return files.has(name) || files.has(name + "_packed");
}

void StoredMatrix::find_scales(const Safetensors& files, const QuantizationScheme& scheme,
                               const std::string& name) {
  // Despite its name, an inverse scale multiplies too.
  scales_ = &files.at(name + (files.has(name + "_scale_inv") ? "_scale_inv" : "_scale"));
  if (bits_of(type_of(*scales_)) <= 8) scales_->refuse("must have the type F32, F16 or BF16");
  const auto covers = [&](int rows, int cols) {
    block_rows_ = rows;
    block_cols_ = cols;
    return has_shape(*scales_, {shape_.count, ceil_div(shape_.rows, rows), ceil_div(shape_.cols, cols)});
  };
  if (scheme.block_rows != 0 && covers(scheme.block_rows, scheme.block_cols)) return;
  if (covers(shape_.rows, shape_.cols) || covers(1, shape_.cols)) return;
  const int64_t groups = scales_->dimensions.empty() ? 0 : scales_->dimensions.back();
  if (groups > 0 && shape_.cols % groups == 0 && covers(1, static_cast<int>(shape_.cols / groups))) return;
  scales_->refuse("has the shape ", list_of(scales_->dimensions), ", which does not divide a matrix of ",
                  list_of({shape_.rows, shape_.cols}));
}

std::shared_ptr<const std::byte> StoredMatrix::read_values() const {
  auto stored = values_->data();
  const int64_t row_bytes = bytes_of(type_, shape_.cols);
  const int64_t stride = values_->bytes / shape_.total_rows();
  const std::byte sign_flip{packed_ && type_ == DType::int8 ? uint8_t{0x80} : uint8_t{0}};
  if (stride == row_bytes && sign_flip == std::byte{0}) return stored;
  const auto bytes = std::make_shared<std::vector<std::byte>>(shape_.total_rows() * row_bytes);
  for (int64_t row = 0; row < shape_.total_rows(); ++row) {
    const std::byte* first = stored.get() + row * stride;
    std::transform(first, first + row_bytes, bytes->data() + row * row_bytes,
                   [&](std::byte value) { return value ^ sign_flip; });
  }
  return {bytes, bytes->data()};
}

Matrix StoredMatrix::read() const {
  Matrix matrix{shape_, {type_}, read_values(), {}};
  if (scales_ == nullptr) return matrix;

  const int64_t grid_rows = ceil_div(shape_.rows, block_rows_);
  const int64_t grid_cols = ceil_div(shape_.cols, block_cols_);
  std::vector<float> grid(shape_.count * grid_rows * grid_cols);
  decode(type_of(*scales_), scales_->data().get(), std::ssize(grid), grid.data());

  const int group = grid_cols == 1 ? shape_.cols : std::gcd(block_cols_, shape_.cols);
  matrix.format.group = group;
  matrix.scales.reserve(shape_.total_rows() * matrix.groups());
  for (int64_t row = 0; row < shape_.total_rows(); ++row) {
    const int64_t grid_row = row / shape_.rows * grid_rows + row % shape_.rows / block_rows_;
    for (int col = 0; col < shape_.cols; col += group) {
      matrix.scales.push_back(grid[grid_row * grid_cols + col / block_cols_]);
    }
  }
  // No kernel takes narrower groups.
  return group == shape_.cols || group % 32 == 0 ? matrix : convert_matrix(matrix, {});
}

std::vector<float> floats_of(const Matrix& matrix) {
  std::vector<float> values(matrix.shape.elements());
  for (int64_t row = 0; row < matrix.shape.total_rows(); ++row) {
    matrix.decode_row(row, &values[row * matrix.shape.cols]);
  }
  return values;
}

}  // namespace hysparse
