#include "checkpoint/stored_fp4.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace hysparse {
namespace {

StoredMatrix open_mxfp4(const StoredTensor& values, const StoredTensor& exponents, MatrixShape shape) {
  exponents.require("U8", {shape.count, shape.rows, shape.cols / kMxfp4Group});
  const MatrixFormat format{DType::fp4, kMxfp4Group};
  return {format, [&values, &exponents, shape, format] {
            Matrix matrix{shape, format, values.data(), std::vector<float>(exponents.bytes)};
            const auto data = exponents.data();
            const auto* bytes = reinterpret_cast<const uint8_t*>(data.get());
            std::transform(bytes, bytes + exponents.bytes, matrix.scales.begin(), power_of_two);
            return matrix;
          }};
}

StoredMatrix open_nvfp4(const Safetensors& files, const std::string& name, const StoredTensor& values,
                        MatrixShape shape) {
  const StoredTensor& subscales = files.at(name + "_scale");
  subscales.require("F8_E4M3", {shape.count, shape.rows, shape.cols / kNvfp4Block});
  const bool multiplies = files.has(name + "_scale_2");
  const StoredTensor& scale = files.at(name + (multiplies ? "_scale_2" : "_global_scale"));
  scale.require("F32", {shape.count});
  const MatrixFormat format{.type = DType::fp4, .group = shape.cols, .subgroup = kNvfp4Block};
  return {format, [&values, &subscales, &scale, shape, format, multiplies] {
            Matrix matrix{shape, format, values.data()};
            for (const float each : scale.floats())
              matrix.scales.insert(matrix.scales.end(), shape.rows, multiplies ? each : 1 / each);
            matrix.subscales.resize(subscales.bytes);
            std::memcpy(matrix.subscales.data(), subscales.data().get(), subscales.bytes);
            return shape.cols % (2 * kNvfp4Block) == 0 ? matrix : convert_matrix(matrix, {});
          }};
}

}  // namespace

float power_of_two(uint8_t biased_exponent) {
  return std::max(std::bit_cast<float>(uint32_t{biased_exponent} << 23), 0x1p-127F);
}

bool has_mxfp4_blocks(const Safetensors& files, const std::string& name) {
  return name.find(".experts.") != std::string::npos && files.has(name + "_blocks");
}

std::optional<StoredMatrix> open_fp4(const Safetensors& files, const std::string& name, MatrixShape shape) {
  const bool blocks = has_mxfp4_blocks(files, name);
  const StoredTensor& values = files.at(blocks                        ? name + "_blocks"
                                        : files.has(name + "_packed") ? name + "_packed"
                                                                      : name);
  if (!blocks && (values.dtype != "U8" || !files.has(name + "_scale"))) return std::nullopt;
  const StoredTensor& scales = files.at(name + (blocks ? "_scales" : "_scale"));
  const int group = blocks || scales.dtype == "U8" ? kMxfp4Group : kNvfp4Block;
  if (shape.cols % group != 0) values.refuse("cannot hold rows of ", shape.cols, " weights");
  values.require(
      "U8", {shape.count, shape.rows, blocks ? shape.cols / group : 1, (blocks ? group : shape.cols) / 2});
  return group == kMxfp4Group ? open_mxfp4(values, scales, shape) : open_nvfp4(files, name, values, shape);
}

}  // namespace hysparse
