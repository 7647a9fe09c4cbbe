#include "compress/safetensors_writer.h"

#include <algorithm>
#include <cerrno>
#include <numeric>

#include "base/integers.h"

namespace hysparse {

SafetensorsWriter::SafetensorsWriter(std::filesystem::path path, std::vector<Entry> entries)
    : path_(std::move(path)), file_(path_, std::ios::binary) {
  // The format allows no gaps, so only this order keeps every tensor aligned.
  constexpr int64_t kAlignment = 64;
  std::ranges::stable_sort(entries, std::greater(),
                           [](const Entry& entry) { return std::gcd(entry.bytes, int64_t{kAlignment}); });
  std::string header = R"({"__metadata__":{"format":"pt"})";
  for (const Entry& entry : entries) {
    header += concat(",", Json::string(entry.name).dump(), R"(:{"dtype":)", Json::string(entry.dtype).dump(),
                     R"(,"shape":)", list_of(entry.dimensions), R"(,"data_offsets":)",
                     list_of({total_bytes_, total_bytes_ + entry.bytes}), "}");
    places_[entry.name] = {total_bytes_, entry.bytes};
    total_bytes_ += entry.bytes;
  }
  header += "}";
  constexpr int64_t kPrefix = sizeof(int64_t);
  data_start_ = round_up(kPrefix + std::ssize(header), kAlignment);
  const int64_t header_size = data_start_ - kPrefix;
  header.resize(header_size, ' ');
  put(0, &header_size, kPrefix);
  put(kPrefix, header.data(), header_size);
}

void SafetensorsWriter::write(const std::string& name, const void* data) {
  const Place place = places_.at(name);
  put(data_start_ + place.offset, data, place.bytes);
  written_bytes_ += place.bytes;
}

void SafetensorsWriter::put(int64_t offset, const void* data, int64_t bytes) {
  if (file_.seekp(offset).write(static_cast<const char*>(data), bytes).flush()) return;
  throw std::filesystem::filesystem_error("cannot write", path_, {errno, std::generic_category()});
}

}  // namespace hysparse
