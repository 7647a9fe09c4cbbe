#include "base/rearranging.h"

#include <algorithm>
#include <numeric>

#include "base/codes.h"

namespace hysparse {
namespace {

// Calls visit(an array of `source`, the same of `target`, its entries in a row).
template <typename Visit>
void for_each_factor(const Matrix& source, Matrix& target, Visit visit) {
  const auto offer = [&](auto member, int64_t in_row) {
    if (!(source.*member).empty()) visit(source.*member, target.*member, in_row);
  };
  offer(&Matrix::scales, source.groups());
  offer(&Matrix::offsets, source.groups());
  offer(&Matrix::subscales, source.subgroups());
  offer(&Matrix::suboffsets, source.subgroups());
}

void copy_rows(const Matrix& source, int64_t from, int64_t rows, Matrix& target, std::byte* data,
               int64_t to) {
  std::copy_n(source.row(from), rows * source.row_bytes(), data + to * source.row_bytes());
  for_each_factor(source, target, [&](const auto& old, auto& fresh, int64_t in_row) {
    std::copy_n(old.begin() + from * in_row, rows * in_row, fresh.begin() + to * in_row);
  });
}

bool has_float_subscales(MatrixFormat format) { return format.type == DType::fp4 && format.subgroup != 0; }

MatrixFormat common_format(MatrixFormat one, MatrixFormat other) {
  if (one == other) return one;
  const auto is_integral = [](MatrixFormat format) {
    return format.quantized() && format.type != DType::fp8 && !has_float_subscales(format) &&
           format.group % kCodeBlock == 0;
  };
  if (!is_integral(one) || !is_integral(other)) return {};
  MatrixFormat both{bits_of(one.type) > bits_of(other.type) ? one.type : other.type,
                    std::gcd(one.group, other.group)};
  both.subgroup = std::gcd(one.subgroup, other.subgroup);
  both.offsets = std::max(one.offsets, other.offsets);
  if (both.offsets == Offsets::zero_points && both.subgroup != 0) both.offsets = Offsets::added;
  if (has_table(one.type) || has_table(other.type)) {
    if (one.type != other.type || (one.type == DType::fp4 && both.subgroup != 0)) both.type = DType::int8;
  }
  return both;
}

// With groups that end wherever a run of `width` columns does; floats if there are none such.
Matrix in_runs_of(const Matrix& matrix, int width) {
  MatrixFormat format = matrix.format;
  if (!format.quantized()) return matrix;
  format.group = std::gcd(format.group, width);
  return widen_matrix(matrix,
                      format.group % kCodeBlock == 0 && matrix.order.empty() ? format : MatrixFormat{});
}

void widen_codes(const Matrix& source, int64_t row, MatrixFormat format, std::byte* target) {
  const MatrixFormat old = source.format;
  const bool drops_zero_points = old.offsets == Offsets::zero_points && format.offsets == Offsets::none;
  if (old.type == format.type && !drops_zero_points) {
    std::copy_n(source.row(row), source.row_bytes(), target);
    return;
  }
  std::vector<uint8_t> codes(source.shape.cols);
  unpack_codes(old.type, source.row(row), source.shape.cols, codes.data());
  const int shift = old.offsets == Offsets::added ? 0 : centre_of(format.type) - centre_of(old.type);
  for (int col = 0; col < source.shape.cols; ++col) {
    int code = codes[col];
    if (has_table(old.type)) code = int{(old.type == DType::fp4 ? kDoubledFp4 : kNonlinear4)[code]};
    if (drops_zero_points) code -= static_cast<int>(source.offsets[row * source.groups() + col / old.group]);
    codes[col] = static_cast<uint8_t>(code + shift);
  }
  pack_codes(format.type, codes.data(), source.shape.cols, target);
}

void widen_factors(const Matrix& source, int64_t row, Matrix& target) {
  const MatrixFormat old = source.format;
  const MatrixFormat format = target.format;
  const auto subgroup_at = [&](int col) { return row * source.subgroups() + col / old.subgroup; };
  for (int col = 0; col < source.shape.cols; col += format.group) {
    const int64_t from = row * source.groups() + col / old.group;
    const int64_t to = row * target.groups() + col / format.group;
    float scale = source.scales[from] * (old.type == DType::fp4 && format.type != DType::fp4 ? 0.5F : 1);
    if (old.subgroup != 0 && format.subgroup == 0)
      scale *= static_cast<float>(source.subscales[subgroup_at(col)]);
    target.scales[to] = scale;
    if (format.offsets == Offsets::none) continue;
    const float offset = old.offsets != Offsets::none ? source.offsets[from] : 0;
    target.offsets[to] = format.offsets == Offsets::added && old.offsets != Offsets::added
                             ? -(offset + static_cast<float>(centre_of(format.type))) * scale
                             : offset;
  }
  for (int col = 0; format.subgroup != 0 && col < source.shape.cols; col += format.subgroup) {
    const int64_t to = row * target.subgroups() + col / format.subgroup;
    target.subscales[to] = old.subgroup != 0 ? source.subscales[subgroup_at(col)] : int8_t{1};
    if (format.offsets != Offsets::added) continue;
    target.suboffsets[to] =
        source.suboffsets.empty() ? target.subscales[to] : source.suboffsets[subgroup_at(col)];
  }
}

}  // namespace

Matrix rows_of(const Matrix& matrix, int64_t first, MatrixShape shape) {
  Matrix part{.shape = shape,
              .format = matrix.format,
              .data = {matrix.data, matrix.row(first)},
              .order = matrix.order};
  for_each_factor(matrix, part, [&](const auto& all, auto& own, int64_t in_row) {
    own.assign(all.begin() + first * in_row, all.begin() + (first + shape.total_rows()) * in_row);
  });
  return part;
}

Matrix gather_rows(const Matrix& matrix, MatrixShape shape, const IndexMap& source_of) {
  Matrix gathered{.shape = shape, .format = matrix.format, .order = matrix.order};
  std::byte* data = gathered.allocate();
  for (int64_t row = 0; row < shape.total_rows(); ++row)
    copy_rows(matrix, source_of(row), 1, gathered, data, row);
  return gathered;
}

Matrix stack_rows(std::span<const Matrix> parts, MatrixShape shape) {
  Matrix stacked{shape, parts.front().format};
  for (const Matrix& part : parts)
    stacked.format =
        part.order == parts.front().order ? common_format(stacked.format, part.format) : MatrixFormat{};
  if (stacked.format.quantized()) stacked.order = parts.front().order;
  std::byte* data = stacked.allocate();
  int64_t row = 0;
  for (const Matrix& part : parts) {
    copy_rows(widen_matrix(part, stacked.format), 0, part.shape.total_rows(), stacked, data, row);
    row += part.shape.total_rows();
  }
  return stacked;
}

Matrix split_rows(const Matrix& matrix, MatrixShape shape) {
  Matrix split = in_runs_of(matrix, shape.cols);
  split.shape = shape;
  return split;
}

Matrix gather_columns(const Matrix& matrix, int width, const IndexMap& source_of) {
  const int runs = matrix.shape.cols / width;
  const MatrixShape pieces{static_cast<int>(matrix.shape.total_rows()), width, runs};
  Matrix gathered = gather_rows(split_rows(matrix, pieces), pieces, [&](int64_t piece) {
    return piece - piece % runs + source_of(piece % runs);
  });
  gathered.shape = matrix.shape;
  return gathered;
}

std::optional<MatrixFormat> simple_format_for(MatrixFormat format) {
  if (format.simple()) return format;
  const bool fits =
      format.offsets == Offsets::none || (format.offsets == Offsets::zero_points && bits_of(format.type) < 8);
  if (!fits || format.subgroup % kCodeBlock != 0 || has_float_subscales(format)) return std::nullopt;
  return MatrixFormat{DType::int8, format.subgroup != 0 ? format.subgroup : format.group};
}

Matrix widen_matrix(const Matrix& source, MatrixFormat format) {
  if (source.format == format || !format.quantized()) return convert_matrix(source, format);
  Matrix target{.shape = source.shape, .format = format, .order = source.order};
  std::byte* data = target.allocate();
  for (int64_t row = 0; row < source.shape.total_rows(); ++row) {
    widen_codes(source, row, format, data + row * target.row_bytes());
    widen_factors(source, row, target);
  }
  return target;
}

}  // namespace hysparse
