#include "compress/sparse_tensors.h"

#include "checkpoint/stored_sparse.h"

namespace hysparse {

std::vector<SafetensorsWriter::Entry> sparse_entries_of(const NewWeight& weight) {
  const MatrixFormat format = weight.format;
  const int64_t rows = weight.shape.rows;
  const int64_t row_bytes = bytes_of(format.type, format.kept);
  const Dimensions mask = mask_dimensions(weight.shape, format);
  const SafetensorsWriter::Entry mask_entry{weight.name + "_mask", "U8", mask, mask[0] * mask[1]};
  if (!format.quantized())
    return {mask_entry, {weight.name + "_kept", "BF16", {rows, format.kept}, rows * row_bytes}};
  return {mask_entry,
          {weight.name + "_kept", "U8", {rows, row_bytes}, rows * row_bytes},
          scales_entry_of(weight)};
}

void write_sparse_weight(SafetensorsWriter& writer, const NewWeight& weight, const Matrix& matrix) {
  const MatrixFormat format = weight.format;
  const int side = cells_of(format, weight.shape.cols).side;
  const Dimensions dimensions = mask_dimensions(weight.shape, format);
  std::vector<std::byte> mask(dimensions[0] * dimensions[1]);
  std::vector<std::byte> kept(bytes_of(format.type, int64_t{weight.shape.rows} * format.kept));
  int64_t next = 0;
  for (int first = 0; first < weight.shape.rows; first += side) {
    const std::vector<int> columns = kept_columns(matrix, first);
    std::byte* bits = &mask[first / side * dimensions[1]];
    for (const int col : columns) bits[col / side / 8] |= std::byte{1} << col / side % 8;
    for (int row = first; row < first + side; ++row) {
      const std::byte* source = matrix.row(row);
      for (const int col : columns)
        set_code(format.type, kept.data(), next++, code_at(format.type, source, col));
    }
  }
  writer.write(weight.name + "_mask", mask.data());
  writer.write(weight.name + "_kept", kept.data());
  if (format.quantized()) write_scales(writer, weight, matrix);
}

}  // namespace hysparse
