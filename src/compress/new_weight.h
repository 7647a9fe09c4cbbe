#pragma once

#include <string>
#include <vector>

#include "base/matrix.h"
#include "compress/safetensors_writer.h"

namespace hysparse {

// A matrix of the checkpoint that is being written.
struct NewWeight {
  std::string name;  // ends in ".weight"
  MatrixShape shape;
  MatrixFormat format;
};

// Every layout keeps a quantised weight's scales in the same way.
inline SafetensorsWriter::Entry scales_entry_of(const NewWeight& weight) {
  const int64_t groups = weight.shape.cols / weight.format.group;
  return {weight.name + "_scale", "BF16", {weight.shape.rows, groups}, weight.shape.rows * groups * 2};
}

inline void write_scales(SafetensorsWriter& writer, const NewWeight& weight, const Matrix& matrix) {
  std::vector<uint16_t> scales(matrix.scales.size());
  encode(DType::bf16, matrix.scales.data(), std::ssize(scales), scales.data());
  writer.write(weight.name + "_scale", scales.data());
}

}  // namespace hysparse
