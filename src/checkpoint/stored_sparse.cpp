#include "checkpoint/stored_sparse.h"

#include <bit>

namespace hysparse {
namespace {

constexpr int kSparseLayoutVersion = 1;

// In the order of Sparsity, after `none`.
std::vector<std::string_view> pattern_names() { return {"2:4", "4:8", "block"}; }

void require_form(const StoredTensor& tensor, const std::string& dtype, const Dimensions& dimensions) {
  if (tensor.dtype == dtype && tensor.dimensions == dimensions) return;
  tensor.refuse("is ", printable(tensor.dtype), " ", list_of(tensor.dimensions),
                ", but the model's settings imply ", dtype, " ", list_of(dimensions));
}

int64_t width_of_rows(const StoredTensor& tensor, int64_t most) {
  if (tensor.dimensions.size() == 2 && tensor.dimensions[1] > 0 && tensor.dimensions[1] <= most)
    return tensor.dimensions[1];
  tensor.refuse("has the shape ", list_of(tensor.dimensions), ", but must be a matrix of 1 to ", most,
                " columns");
}

}  // namespace

Sparsity read_sparsity(const Json& settings) {
  if (!settings) return Sparsity::none;
  settings["version"].require_version(kSparseLayoutVersion);
  return static_cast<Sparsity>(1 + settings["pattern"].choice(pattern_names()));
}

Json describe_sparsity(Sparsity sparsity) {
  return Json::parse(concat(R"({"version": )", kSparseLayoutVersion, R"(, "pattern": ")",
                            pattern_names().at(static_cast<int>(sparsity) - 1), "\"}"),
                     kSparsityKey);
}

Dimensions mask_dimensions(MatrixShape shape, MatrixFormat format) {
  const SparseCells cells = cells_of(format, shape.cols);
  return {shape.rows / cells.side, cells.count / 8};
}

StoredSparse::StoredSparse(const Safetensors& files, Sparsity sparsity, const std::string& name,
                           MatrixShape shape)
    : shape_(shape), kept_(&files.at(name + "_kept")), mask_(&files.at(name + "_mask")) {
  if (sparsity == Sparsity::none) kept_->refuse("is sparse, but config.json has no ", kSparsityKey);
  if (!can_be_sparse(shape))
    kept_->refuse("is sparse, which a matrix of ", list_of({shape.rows, shape.cols}), " cannot be");
  const bool nibbles = kept_->dtype == "U8";
  const int in_element = nibbles ? 2 : 1;
  format_ = sparse_format({nibbles ? DType::int4 : DType::bf16}, sparsity, shape.cols);
  if (sparsity == Sparsity::blocks)
    format_.kept = round_up(static_cast<int>(width_of_rows(*kept_, shape.cols / in_element)) * in_element,
                            kSparseBlockSide);
  require_form(*kept_, nibbles ? "U8" : "BF16", {shape.rows, format_.kept / in_element});
  require_form(*mask_, "U8", mask_dimensions(shape, format_));
  if (!nibbles) return;
  scales_ = &files.at(name + "_scale");
  const int chunks = shape.cols / kSparseChunk;
  const int64_t groups = width_of_rows(*scales_, chunks);
  if (chunks % groups != 0)
    scales_->refuse("must have one scale for each multiple of ", kSparseChunk, " columns");
  require_form(*scales_, "BF16", {shape.rows, groups});
  format_.group = static_cast<int>(shape.cols / groups);
}

// `mask` is the row's own.
std::vector<int> StoredSparse::columns_of(const std::byte* mask, int row) const {
  const SparseCells cells = cells_of(format_, shape_.cols);
  std::vector<int> columns;
  columns.reserve(format_.kept);
  int window_start = 0;
  int taken = 0;
  for (int first = 0; first < cells.count; first += 8) {
    for (auto bits = std::to_integer<unsigned>(mask[first / 8]); bits != 0; bits &= bits - 1) {
      const int cell = first + std::countr_zero(bits);
      if (cell < window_start || cell >= window_start + cells.window)
        mask_->refuse("breaks its pattern in row ", row);
      for (int at = 0; at < cells.side; ++at) columns.push_back(cell * cells.side + at);
      if (++taken < cells.kept) continue;
      taken = 0;
      window_start += cells.window;
    }
  }
  if (std::ssize(columns) != format_.kept) mask_->refuse("breaks its pattern in row ", row);
  return columns;
}

Matrix StoredSparse::read() const {
  const DType type = format_.type;
  Matrix matrix{shape_, format_, nullptr, {}};
  const std::byte zeros{type == DType::int4 ? uint8_t{0x88} : uint8_t{0}};
  const auto bytes = std::make_shared<std::vector<std::byte>>(shape_.rows * matrix.row_bytes(), zeros);
  matrix.data = {bytes, bytes->data()};
  const auto mask = mask_->data();
  const auto kept = kept_->data();
  const int side = cells_of(format_, shape_.cols).side;
  for (int first = 0; first < shape_.rows; first += side) {
    const std::vector<int> columns = columns_of(mask.get() + first / side * mask_->dimensions[1], first);
    for (int64_t row = first; row < first + side; ++row) {
      std::byte* target = bytes->data() + row * matrix.row_bytes();
      const std::byte* source = kept.get() + bytes_of(type, row * format_.kept);
      for (int64_t at = 0; at < std::ssize(columns); ++at)
        set_code(type, target, columns[at], code_at(type, source, at));
    }
  }
  matrix.scales.resize(static_cast<size_t>(shape_.rows) * matrix.groups());
  if (scales_ != nullptr)
    decode(DType::bf16, scales_->data().get(), std::ssize(matrix.scales), matrix.scales.data());
  return matrix;
}

}  // namespace hysparse
