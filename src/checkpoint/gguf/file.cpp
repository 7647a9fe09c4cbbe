#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "checkpoint/gguf/blocks.h"

namespace hysparse::gguf {
namespace {

constexpr std::string_view kMagic = "GGUF";
// Far above any model's, and low enough that a damaged count takes little time and memory.
constexpr uint64_t kLongestHeader = 64 << 20;
constexpr uint64_t kMostEntries = 1 << 16;
constexpr uint64_t kMostElements = 1 << 21;
constexpr uint64_t kMostDimensions = 4;

class HeaderReader {
 public:
  explicit HeaderReader(const std::filesystem::path& path) : file_(std::make_shared<const MappedFile>(path)) {
    if (!file_->text().starts_with(kMagic)) refuse("is not a GGUF file: it does not begin with \"GGUF\"");
    take(kMagic.size());
    const auto version = number<uint32_t>();
    if (version != 0 && (version & 0xffff) == 0) refuse("is a big-endian GGUF; take a little-endian one");
    if (version != 2 && version != 3)
      refuse("has GGUF version ", version, ", and only 2 and 3 are supported");
    const uint64_t tensor_count = count(number<uint64_t>(), kMostEntries, "tensors");
    for (uint64_t left = count(number<uint64_t>(), kMostEntries, "keys"); left > 0; --left) {
      const std::string key = text();
      if (settings.contains(key)) damaged("the key ", printable(key), " comes twice");
      settings[key] = value(number<uint32_t>());
    }
    for (uint64_t index = 0; index < tensor_count; ++index) tensors.push_back(tensor());
    place_tensors();
  }

  nlohmann::json settings = nlohmann::json::object();
  std::vector<StoredTensor> tensors;

 private:
  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(ErrorKind::checkpoint, file_->path().string(), " ", parts...);
  }
  template <typename... Parts>
  [[noreturn]] void damaged(const Parts&... parts) const {
    refuse("is damaged at byte ", at_, ": ", parts...);
  }

  std::string_view take(uint64_t size) {
    if (size > kLongestHeader - at_) damaged("its header would be over ", kLongestHeader >> 20, " MiB");
    if (size > file_->text().size() - at_) refuse("is cut off within its header; download it again");
    at_ += size;
    return file_->text().substr(at_ - size, size);
  }

  template <typename T>
  T number() {
    T result{};
    std::memcpy(&result, take(sizeof(T)).data(), sizeof(T));
    return result;
  }

  uint64_t count(uint64_t stated, uint64_t most, const char* what) const {
    if (stated > most) damaged("it claims ", stated, " ", what, ", and the limit is ", most);
    return stated;
  }

  std::string text() { return std::string(take(number<uint64_t>())); }

  nlohmann::json scalar(uint32_t type) {
    switch (type) {
      case 0: return number<uint8_t>();
      case 1: return number<int8_t>();
      case 2: return number<uint16_t>();
      case 3: return number<int16_t>();
      case 4: return number<uint32_t>();
      case 5: return number<int32_t>();
      case 6: return number<float>();
      case 7: return number<uint8_t>() != 0;
      case 8: return text();
      case 10: return number<uint64_t>();
      case 11: return number<int64_t>();
      case 12: return number<double>();
      default: damaged("no value has the type ", type);
    }
  }

  nlohmann::json value(uint32_t type) {
    constexpr uint32_t kArray = 9;
    if (type != kArray) return scalar(type);
    const auto element = number<uint32_t>();
    const uint64_t size = count(number<uint64_t>(), kMostElements, "elements in an array");
    elements_ = count(elements_ + size, kMostElements, "elements in its arrays");
    nlohmann::json list = nlohmann::json::array();
    for (uint64_t index = 0; index < size; ++index) list.push_back(scalar(element));
    return list;
  }

  StoredTensor tensor() {
    StoredTensor entry{.name = text(), .file = file_};
    int64_t elements = 1;
    for (uint64_t left = count(number<uint32_t>(), kMostDimensions, "dimensions"); left > 0; --left) {
      const auto size = static_cast<int64_t>(count(number<uint64_t>(), INT32_MAX, "elements in a dimension"));
      entry.dimensions.insert(entry.dimensions.begin(), size);
      if (__builtin_mul_overflow(elements, size, &elements) || elements > INT64_MAX / 8)
        entry.refuse("is impossibly large");
    }
    const auto id = number<uint32_t>();
    const BlockType* type = find_type(id);
    if (type == nullptr)
      entry.refuse("has the unknown type ", id,
                   ". Take a file in one of llama.cpp's usual types, such as Q4_K_M");
    if (entry.dimensions.empty()) entry.dimensions.push_back(1);
    if (entry.dimensions.back() % type->size != 0)
      entry.refuse("has rows that are not whole blocks of ", type->name);
    entry.dtype = type->name;
    entry.bytes = elements / type->size * type->bytes;
    entry.offset = static_cast<int64_t>(count(number<uint64_t>(), INT64_MAX / 4, "bytes before a tensor"));
    return entry;
  }

  void place_tensors() {
    const nlohmann::json stated = settings.value("general.alignment", nlohmann::json(32U));
    const uint64_t alignment = stated.is_number_unsigned() ? stated.get<uint64_t>() : 0;
    if (!std::has_single_bit(alignment) || alignment > kLongestHeader)
      damaged("general.alignment must be a power of two");
    std::ranges::stable_sort(tensors, {}, &StoredTensor::offset);
    int64_t end = 0;
    for (StoredTensor& entry : tensors) {
      // Tensors never overlap, so a model takes memory in proportion to its file.
      if (entry.offset != static_cast<int64_t>(round_up<uint64_t>(end, alignment)))
        entry.refuse("does not follow the one before it; the file is damaged");
      end = entry.offset + entry.bytes;
      entry.offset += static_cast<int64_t>(round_up(at_, alignment));
      if (entry.offset + entry.bytes > std::ssize(file_->text()))
        entry.refuse("is cut off; the file is incomplete, so download it again");
    }
  }

  std::shared_ptr<const MappedFile> file_;
  uint64_t at_ = 0;
  uint64_t elements_ = 0;
};

std::string part_suffix(int64_t index, int64_t count) {
  return concat("-", std::setfill('0'), std::setw(5), index + 1, "-of-", std::setw(5), count, ".gguf");
}

}  // namespace

bool is_gguf(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!is_regular_file(path, ignored)) return false;
  std::string start(kMagic.size(), ' ');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kMagic || path.extension() == ".gguf";
}

File::File(const std::filesystem::path& any_part) : path(any_part) {
  const auto add = [&](const std::filesystem::path& part) {
    HeaderReader header(part);
    for (const StoredTensor& tensor : header.tensors) {
      if (!tensors.emplace(tensor.name, tensor).second) tensor.refuse("comes twice");
    }
    return Json::adopt(std::move(header.settings), part.string());
  };
  settings = add(any_part);
  const Json given = settings;
  const int count = given["split.count"].count_or(0);
  if (count <= 1) return;
  const int64_t own = given["split.no"].integer(0, count - 1);
  const std::string name = any_part.string();
  if (!name.ends_with(part_suffix(own, count))) {
    fail(ErrorKind::checkpoint, name, " is part ", own + 1, " of ", count, ", so its name must end in ",
         part_suffix(own, count), " for the others to be found");
  }
  for (int index = 0; index < count; ++index) {
    if (index == own) continue;
    const std::filesystem::path part =
        name.substr(0, name.size() - part_suffix(own, count).size()) + part_suffix(index, count);
    if (std::error_code ignored; !exists(part, ignored))
      fail(ErrorKind::checkpoint, part.string(), " is missing; all ", count, " parts must be in one folder");
    const Json other = add(part);
    other["split.no"].integer(index, index);
    if (index == 0) std::tie(path, settings) = std::pair(part, other);
  }
  given["split.tensors.count"].integer(std::ssize(tensors), std::ssize(tensors));
}

}  // namespace hysparse::gguf
