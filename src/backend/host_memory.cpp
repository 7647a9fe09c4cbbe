#include "backend/host_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

namespace hysparse {
namespace {

namespace fs = std::filesystem;

// The number after `key`, or with no key the file's first word.
std::optional<int64_t> number_in(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  if (int64_t number = 0; file >> number) return number;
  return std::nullopt;
}

// The names that one version of control groups gives to things.
struct ControlFiles {
  const char* mount;
  const char* controller;  // as /proc/self/cgroup has it
  const char* limit;
  const char* usage;
  std::string prefix;  // of the keys of memory.stat
};

// A limit on any group above the process's own holds too. Cached files count as used, but give way.
int64_t free_in_groups(const fs::path& root, const ControlFiles& names, int64_t own_bytes) {
  fs::path group;
  std::ifstream listing(root / "proc/self/cgroup");
  for (std::string line; std::getline(listing, line);) {
    if (const size_t at = line.find(names.controller); at != std::string::npos)
      group = line.substr(line.find('/', at) + 1);
  }
  int64_t least = std::numeric_limits<int64_t>::max();
  for (bool top = false; !top; group = group.parent_path()) {
    top = group.empty();
    const fs::path folder = root / names.mount / group;
    const std::optional<int64_t> limit = number_in(folder / names.limit);
    if (!limit) continue;
    int64_t used = number_in(folder / names.usage).value_or(0);
    for (const char* key : {"active_file", "inactive_file"})
      used -= number_in(folder / "memory.stat", names.prefix + key).value_or(0);
    least = std::min(least, *limit - std::max(used, own_bytes));
  }
  return least;
}

}  // namespace

int64_t free_host_bytes(const fs::path& root) {
  constexpr int64_t kKilobyte = 1024;
  const int64_t page = sysconf(_SC_PAGESIZE);
  int64_t available =
      number_in(root / "proc/meminfo", "MemAvailable:").value_or(sysconf(_SC_PHYS_PAGES) * page / kKilobyte) *
      kKilobyte;
  // Caches reserve their addresses at once, so under `ulimit -v` they must leave some to the rest of the
  // process.
  if (rlimit addresses{}; getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur != RLIM_INFINITY) {
    const int64_t mapped = number_in(root / "proc/self/statm").value_or(0) * page;
    available = std::min(available, (static_cast<int64_t>(addresses.rlim_cur) - mapped) / 2);
  }
  const int64_t own = number_in(root / "proc/self/status", "RssAnon:").value_or(0) * kKilobyte;
  for (const ControlFiles& names : {ControlFiles{"sys/fs/cgroup", "::/", "memory.max", "memory.current", ""},
                                    ControlFiles{"sys/fs/cgroup/memory", "memory:/", "memory.limit_in_bytes",
                                                 "memory.usage_in_bytes", "total_"}}) {
    available = std::min(available, free_in_groups(root, names, own));
  }
  return std::max<int64_t>(0, available);
}

}  // namespace hysparse
