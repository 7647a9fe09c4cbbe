#include "compress/mixture_tensors.h"

#include "checkpoint/stored_mixture.h"

namespace hysparse {

std::vector<SafetensorsWriter::Entry> mixture_entries_of(const NewWeight& weight) {
  const auto bytes = [&](const char* ending, const char* dtype, int64_t in_row) {
    return SafetensorsWriter::Entry{
        weight.name + ending, dtype, {weight.shape.rows, in_row}, weight.shape.rows * in_row};
  };
  const int64_t subgroups = weight.shape.cols / weight.format.subgroup;
  std::vector entries{scales_entry_of(weight), bytes("_subscale", "I8", subgroups),
                      bytes("_codes", "U8", bytes_of(weight.format.type, weight.shape.cols))};
  if (weight.format.offsets == Offsets::added) {
    entries.emplace_back(scales_entry_of(weight)).name = weight.name + "_offset";
    entries.push_back(bytes("_suboffset", "I8", subgroups));
  }
  return entries;
}

void write_mixture_weight(SafetensorsWriter& writer, const NewWeight& weight, const Matrix& matrix) {
  write_scales(writer, weight, matrix);
  writer.write(weight.name + "_subscale", matrix.subscales.data());
  writer.write(weight.name + "_codes", matrix.data.get());
  if (weight.format.offsets != Offsets::added) return;
  write_in_bf16(writer, weight.name + "_offset", matrix.offsets);
  writer.write(weight.name + "_suboffset", matrix.suboffsets.data());
}

Json describe_mixture() {
  return Json::parse(
      concat(R"({"quant_method": ")", kMixtureMethod, R"(", "version": )", kMixtureVersion, "}"),
      "the new quantization_config");
}

}  // namespace hysparse
