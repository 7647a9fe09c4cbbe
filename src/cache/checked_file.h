// Files that are written whole or not at all, and are checked before use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace hysparse {

using Bytes = std::span<const std::byte>;

// 128 bits of hash, in hexadecimal, of `earlier` and then `bytes`.
std::string chain_hash(const std::string& earlier, Bytes bytes);

// `label` says what the file is for: only a reader with the same label accepts it. Both throw std::exception.
void write_checked(const std::filesystem::path& path, const std::string& label, Bytes payload);
std::vector<std::byte> read_checked(const std::filesystem::path& path, const std::string& label);

// Of a file that a killed writer left behind.
constexpr const char* kUnfinishedExtension = ".hysparse-partial";

}  // namespace hysparse
