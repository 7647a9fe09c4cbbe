#include "cache/checked_file.h"

#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <array>
#include <fstream>
#include <iomanip>
#include <stdexcept>

#include "base/fail.h"

namespace hysparse {
namespace {

constexpr std::array<char, 8> kMagic{'h', 'y', 's', 'p', 'a', 'r', 's', 'e'};
constexpr uint64_t kVersion = 1;

struct Header {
  std::array<char, 8> magic = kMagic;
  uint64_t version = kVersion;
  uint64_t label = 0;
  uint64_t checksum = 0;
};

uint64_t hash_of(const std::string& text) { return XXH3_64bits(text.data(), text.size()); }

}  // namespace

std::string chain_hash(const std::string& earlier, Bytes bytes) {
  const XXH128_hash_t own = XXH3_128bits(bytes.data(), bytes.size());
  const std::string both = earlier + ' ' + std::to_string(own.high64) + ' ' + std::to_string(own.low64);
  const XXH128_hash_t hash = XXH3_128bits(both.data(), both.size());
  return concat(std::hex, std::setfill('0'), std::setw(16), hash.high64, std::setw(16), hash.low64);
}

void write_checked(const std::filesystem::path& path, const std::string& label, Bytes payload) {
  const Header header{.label = hash_of(label), .checksum = XXH3_64bits(payload.data(), payload.size())};
  const std::filesystem::path unfinished = concat(path.string(), '.', getpid(), kUnfinishedExtension);
  std::ofstream file(unfinished, std::ios::binary);
  // Prompts can be read back from these files.
  if (file)
    std::filesystem::permissions(unfinished,
                                 std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
  file.write(reinterpret_cast<const char*>(&header), sizeof header);
  file.write(reinterpret_cast<const char*>(payload.data()), std::ssize(payload));
  file.close();
  if (!file) {
    std::filesystem::remove(unfinished);
    throw std::runtime_error("it cannot be written");
  }
  std::filesystem::rename(unfinished, path);
}

std::vector<std::byte> read_checked(const std::filesystem::path& path, const std::string& label) {
  std::ifstream file(path, std::ios::binary);
  Header header;
  if (!file.read(reinterpret_cast<char*>(&header), sizeof header) || header.magic != kMagic) {
    throw std::runtime_error("it is damaged or not a cache file");
  }
  if (header.version != kVersion) throw std::runtime_error(concat("its format version is ", header.version));
  if (header.label != hash_of(label)) throw std::runtime_error("it belongs to other weights or settings");
  std::vector<std::byte> payload(std::filesystem::file_size(path) - sizeof header);
  if (!file.read(reinterpret_cast<char*>(payload.data()), std::ssize(payload)) ||
      XXH3_64bits(payload.data(), payload.size()) != header.checksum) {
    throw std::runtime_error("it is damaged");
  }
  return payload;
}

}  // namespace hysparse
