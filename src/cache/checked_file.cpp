#include "cache/checked_file.h"

#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <array>
#include <cstring>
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
static_assert(sizeof(Header) == kCheckedHeaderBytes);

uint64_t hash_of(const std::string& text) { return XXH3_64bits(text.data(), text.size()); }

}  // namespace

std::string chain_hash(const std::string& earlier, Bytes bytes) {
  const XXH128_hash_t own = XXH3_128bits(bytes.data(), bytes.size());
  const std::string both = earlier + ' ' + std::to_string(own.high64) + ' ' + std::to_string(own.low64);
  const XXH128_hash_t hash = XXH3_128bits(both.data(), both.size());
  return concat(std::hex, std::setfill('0'), std::setw(16), hash.high64, std::setw(16), hash.low64);
}

std::vector<std::byte> checked_header(const std::string& label, Bytes payload) {
  const Header header{.label = hash_of(label), .checksum = XXH3_64bits(payload.data(), payload.size())};
  const Bytes bytes = std::as_bytes(std::span(&header, 1));
  return {bytes.begin(), bytes.end()};
}

Bytes checked_payload(const std::string& label, Bytes header_and_payload) {
  Header header{.magic = {}};
  if (header_and_payload.size() >= sizeof header)
    std::memcpy(&header, header_and_payload.data(), sizeof header);
  if (header.magic != kMagic) throw std::runtime_error("it is damaged or not a cache file");
  if (header.version != kVersion) throw std::runtime_error(concat("its format version is ", header.version));
  const Bytes payload = header_and_payload.subspan(sizeof header);
  if (XXH3_64bits(payload.data(), payload.size()) != header.checksum)
    throw std::runtime_error("it is damaged");
  if (header.label != hash_of(label)) throw std::runtime_error("it belongs to other weights or settings");
  return payload;
}

void write_checked(const std::filesystem::path& path, const std::string& label, Bytes payload) {
  const std::vector<std::byte> header = checked_header(label, payload);
  const std::filesystem::path unfinished = concat(path.string(), '.', getpid(), kUnfinishedExtension);
  std::ofstream file(unfinished, std::ios::binary);
  // Prompts can be read back from these files.
  if (file)
    std::filesystem::permissions(unfinished,
                                 std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
  file.write(reinterpret_cast<const char*>(header.data()), std::ssize(header));
  file.write(reinterpret_cast<const char*>(payload.data()), std::ssize(payload));
  file.close();
  if (!file) {
    const int cause = errno;
    std::filesystem::remove(unfinished);
    throw std::system_error(cause, std::generic_category());
  }
  std::filesystem::rename(unfinished, path);
}

std::vector<std::byte> read_checked(const std::filesystem::path& path, const std::string& label) {
  std::vector<std::byte> bytes(std::filesystem::file_size(path));
  if (!std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes)))
    throw std::runtime_error("it cannot be read");
  const Bytes payload = checked_payload(label, bytes);
  return {payload.begin(), payload.end()};
}

}  // namespace hysparse
