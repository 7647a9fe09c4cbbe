#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <bit>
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

const StoredTensor& scales_of(const Safetensors& files, const std::string& name) {
  // Despite its name, an inverse scale multiplies too.
  const StoredTensor& scales = files.at(name + (files.has(name + "_scale_inv") ? "_scale_inv" : "_scale"));
  if (bits_of(type_of(scales)) <= 8) scales.refuse("must have the type F32, F16 or BF16");
  return scales;
}

void append_floats(const StoredTensor& tensor, std::vector<float>& values) {
  const int64_t count = tensor.bytes / bytes_of(type_of(tensor), 1);
  values.resize(values.size() + count);
  decode(type_of(tensor), tensor.data().get(), count, &values[values.size() - count]);
}

bool has_mxfp4_blocks(const Safetensors& files, const std::string& name) {
  return name.find(".experts.") != std::string::npos && files.has(name + "_blocks");
}

std::vector<float> powers_of_two(const StoredTensor& exponents) {
  const auto data = exponents.data();
  std::vector<float> values(exponents.bytes);
  std::transform(data.get(), data.get() + exponents.bytes, values.begin(), [](std::byte exponent) {
    return std::max(std::bit_cast<float>(std::to_integer<uint32_t>(exponent) << 23), 0x1p-127F);
  });
  return values;
}

}  // namespace

StoredMatrix::StoredMatrix(const Safetensors& files, const QuantizationScheme& scheme,
                           const std::string& name, MatrixShape shape, const FusedHeads& fused)
    : shape_(shape), packed_(files.has(name + "_packed")) {
  if (StoredSparse::exists(files, name)) {
    sparse_.emplace(files, scheme.sparsity, name, shape);
    return;
  }
  if (has_mxfp4_blocks(files, name)) {
    find_mxfp4(files, name);
    return;
  }
  values_ = &files.at(packed_ ? name + "_packed" : name);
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
  scales_ = &scales_of(files, name);
  if (!find_fused_scales(files, scheme, fused)) find_blocks(scheme);
}

bool StoredMatrix::exists(const Safetensors& files, const std::string& name) {
  return files.has(name) || files.has(name + "_packed") || has_mxfp4_blocks(files, name) ||
         StoredSparse::exists(files, name);
}

void StoredMatrix::find_mxfp4(const Safetensors& files, const std::string& name) {
  type_ = DType::fp4;
  values_ = &files.at(name + "_blocks");
  scales_ = &files.at(name + "_scales");
  if (shape_.cols % kMxfp4Group != 0) values_->refuse("cannot hold rows of ", shape_.cols, " weights");
  for (const StoredTensor* tensor : {values_, scales_}) {
    if (tensor->dtype != "U8") tensor->refuse("must have the type U8");
    require_shape(*tensor, {shape_.count, shape_.rows, shape_.cols / kMxfp4Group,
                            tensor == values_ ? kMxfp4Group / 2 : 1});
  }
}

bool StoredMatrix::find_fused_scales(const Safetensors& files, const QuantizationScheme& scheme,
                                     const FusedHeads& fused) {
  if (scheme.block_rows == 0 || !files.has(fused.keys + "_scale_inv")) return false;
  const StoredTensor& key_scales = scales_of(files, fused.keys);
  const int64_t key_blocks = ceil_div(fused.key_rows, scheme.block_rows);
  const int64_t grid_cols = ceil_div(shape_.cols, scheme.block_cols);
  const bool telling = fused.heads * key_blocks != ceil_div(fused.heads * fused.key_rows, scheme.block_rows);
  if (!telling || !has_shape(key_scales, {fused.heads * key_blocks, grid_cols})) return false;
  block_rows_ = scheme.block_rows;
  block_cols_ = scheme.block_cols;
  runs_ = fused.heads;
  if (scales_ == &key_scales) return true;
  lead_rows_ = fused.key_rows;
  lead_scales_ = &key_scales;
  require_shape(*scales_,
                {runs_ * (ceil_div(lead_rows_ + shape_.rows / runs_, block_rows_) - key_blocks), grid_cols});
  return true;
}

void StoredMatrix::find_blocks(const QuantizationScheme& scheme) {
  runs_ = shape_.count;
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

// Counting the leading tensor's rows of scales first.
int64_t StoredMatrix::grid_row(int64_t row) const {
  const int64_t run_rows = shape_.total_rows() / runs_;
  const int64_t run = row / run_rows;
  const int64_t block = (lead_rows_ + row % run_rows) / block_rows_;
  const int64_t lead_blocks = ceil_div(lead_rows_, block_rows_);
  if (block < lead_blocks) return run * lead_blocks + block;
  const int64_t own_blocks = ceil_div(lead_rows_ + run_rows, block_rows_) - lead_blocks;
  return runs_ * lead_blocks + run * own_blocks + block - lead_blocks;
}

Matrix StoredMatrix::read() const {
  if (sparse_) return sparse_->read();
  Matrix matrix{shape_, {type_}, read_values(), {}};
  if (scales_ == nullptr) return matrix;
  if (type_ == DType::fp4) return {shape_, {type_, kMxfp4Group}, matrix.data, powers_of_two(*scales_)};

  std::vector<float> grid;
  if (lead_scales_ != nullptr) append_floats(*lead_scales_, grid);
  append_floats(*scales_, grid);
  const int64_t grid_cols = ceil_div(shape_.cols, block_cols_);
  const int group = grid_cols == 1 ? shape_.cols : std::gcd(block_cols_, shape_.cols);
  matrix.format.group = group;
  matrix.scales.reserve(shape_.total_rows() * matrix.groups());
  for (int64_t row = 0; row < shape_.total_rows(); ++row) {
    const float* scales = &grid[grid_row(row) * grid_cols];
    for (int col = 0; col < shape_.cols; col += group) {
      matrix.scales.push_back(scales[col / block_cols_]);
    }
  }
  // No kernel takes narrower groups.
  return group == shape_.cols || group % 32 == 0 ? matrix : convert_matrix(matrix, {});
}

Matrix rows_of(const Matrix& matrix, int64_t first, MatrixShape shape) {
  const auto scales = matrix.scales.begin() + first * matrix.groups();
  return {shape,
          matrix.format,
          {matrix.data, matrix.row(first)},
          {scales, scales + shape.total_rows() * matrix.groups()}};
}

std::vector<float> floats_of(const Matrix& matrix) {
  std::vector<float> values(matrix.shape.elements());
  for (int64_t row = 0; row < matrix.shape.total_rows(); ++row) {
    matrix.decode_row(row, &values[row * matrix.shape.cols]);
  }
  return values;
}

}  // namespace hysparse
