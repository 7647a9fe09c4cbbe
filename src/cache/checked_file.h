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

// `label` says what a payload is for: only a reader with the same label accepts it. These throw
// std::exception.
constexpr int64_t kCheckedHeaderBytes = 32;
std::vector<std::byte> checked_header(const std::string& label, Bytes payload);
Bytes checked_payload(const std::string& label, Bytes header_and_payload);

void write_checked(const std::filesystem::path& path, const std::string& label, Bytes payload);
std::vector<std::byte> read_checked(const std::filesystem::path& path, const std::string& label);

// Of a file that a killed writer left behind.
constexpr const char* kUnfinishedExtension = ".hysparse-partial";

}  // namespace hysparse
