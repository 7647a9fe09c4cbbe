#include "checkpoint/safetensors.h"

#include <bit>
#include <cstring>

namespace hysparse {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are used in place");

// 0 for a type that is never read, and whose size therefore does not matter.
int64_t element_bytes(const std::string& dtype) {
  if (dtype == "I64") return 8;
  if (dtype == "F32" || dtype == "I32") return 4;
  if (dtype == "F16" || dtype == "BF16") return 2;
  return dtype == "F8_E4M3" || dtype == "I8" || dtype == "U8" ? 1 : 0;
}

StoredTensor read_entry(const std::string& name, const Json& entry,
                        const std::shared_ptr<const MappedFile>& file, int64_t data_start) {
  StoredTensor tensor{name, entry["dtype"].text(), {}, file};
  const std::vector<Json> offsets = entry["data_offsets"].items();
  if (offsets.size() != 2) entry["data_offsets"].refuse("must be a start and an end");
  const int64_t begin = offsets[0].integer(0, INT64_MAX);
  const int64_t end = offsets[1].integer(begin, INT64_MAX);
  if (end > std::ssize(file->text()) - data_start) tensor.refuse("is cut off; the file is incomplete");
  tensor.offset = data_start + begin;
  tensor.bytes = end - begin;

  int64_t needed = element_bytes(tensor.dtype);
  for (const Json& dimension : entry["shape"].items()) {
    tensor.dimensions.push_back(dimension.integer(0, INT32_MAX));
    if (__builtin_mul_overflow(needed, tensor.dimensions.back(), &needed))
      tensor.refuse("is impossibly large");
  }
  if (element_bytes(tensor.dtype) != 0 && needed != tensor.bytes) {
    tensor.refuse("has ", tensor.bytes, " bytes, but its shape and type need ", needed);
  }
  return tensor;
}

StoredTensors read_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view text = file->text();
  uint64_t header_size = 0;
  constexpr size_t kPrefix = sizeof header_size;
  constexpr uint64_t kLargestHeader = 100'000'000;  // the format's own limit
  if (text.size() >= kPrefix) std::memcpy(&header_size, text.data(), kPrefix);
  if (header_size == 0 || header_size > kLargestHeader || header_size > text.size() - kPrefix) {
    fail(ErrorKind::checkpoint, path.string(), " is cut off, or is not a safetensors file");
  }
  const Json header = Json::parse(text.substr(kPrefix, header_size), "the header of " + path.string());
  StoredTensors tensors;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    tensors[name] = read_entry(name, header[name], file, static_cast<int64_t>(kPrefix + header_size));
  }
  return tensors;
}

StoredTensors read_shards(const std::filesystem::path& index) {
  const Json places = Json::load(index)["weight_map"];
  std::map<std::string, StoredTensors> shards;
  StoredTensors tensors;
  for (const std::string& name : places.keys()) {
    const std::string shard = places[name].text();
    if (shard.find('/') != std::string::npos || printable(shard) != shard) {
      places[name].refuse("must be the plain name of a file in the same folder");
    }
    const std::filesystem::path path = index.parent_path() / shard;
    if (!shards.contains(shard)) shards[shard] = read_file(path);
    auto entry = shards[shard].extract(name);
    if (!entry) fail(ErrorKind::checkpoint, path.string(), ": tensor ", printable(name), " is missing");
    tensors.insert(std::move(entry));
  }
  return tensors;
}

}  // namespace

Safetensors::Safetensors(const std::filesystem::path& folder) {
  const std::filesystem::path single = folder / "model.safetensors";
  const std::filesystem::path index = folder / "model.safetensors.index.json";
  std::error_code ignored;
  const bool sharded = !exists(single, ignored) && exists(index, ignored);
  listing_ = sharded ? index : single;
  tensors_ = sharded ? read_shards(index) : read_file(single);
}

Safetensors Safetensors::single_file(const std::filesystem::path& path) {
  Safetensors file;
  file.listing_ = path;
  file.tensors_ = read_file(path);
  return file;
}

void Safetensors::add_file(const std::string& name) {
  for (const auto& [key, tensor] : read_file(listing_.parent_path() / name))
    tensors_[concat(name, "/", key)] = tensor;
}

const StoredTensor& Safetensors::at(const std::string& name) const {
  if (!has(name)) fail(ErrorKind::checkpoint, listing_.string(), ": tensor ", name, " is missing");
  return tensors_.at(name);
}

}  // namespace hysparse
