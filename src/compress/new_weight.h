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

inline void write_in_bf16(SafetensorsWriter& writer, const std::string& name, std::span<const float> values) {
  std::vector<uint16_t> encoded(values.size());
  encode(DType::bf16, values.data(), std::ssize(values), encoded.data());
  writer.write(name, encoded.data());
}

inline void write_scales(SafetensorsWriter& writer, const NewWeight& weight, const Matrix& matrix) {
  write_in_bf16(writer, weight.name + "_scale", matrix.scales);
}

}  // namespace hysparse
