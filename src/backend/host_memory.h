#pragma once

#include <cstdint>
#include <filesystem>

namespace hysparse {

// What this process can still take, within the machine, its containers and its own limits. /proc and /sys are
// looked for under `root`.
int64_t free_host_bytes(const std::filesystem::path& root = "/");

}  // namespace hysparse
