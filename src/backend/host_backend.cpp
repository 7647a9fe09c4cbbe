#include "backend/host_backend.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "base/fail.h"

namespace hysparse {

int64_t HostBackend::free_bytes() const {
  int64_t available = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (int64_t kilobytes = 0; word == "MemAvailable:" && meminfo >> kilobytes) available = kilobytes * 1024;
  }
  // A container's limit is not in meminfo.
  if (int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit)
    return std::min(available, limit);
  return available;
}

Buffer HostBackend::allocate(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  void* memory = std::aligned_alloc(kAlignment, round_up(std::max<int64_t>(bytes, 1), kAlignment));
  if (memory == nullptr) fail(ErrorKind::out_of_memory, "out of memory: cannot allocate ", bytes, " bytes");
  return {static_cast<std::byte*>(memory), [](std::byte* pointer) { std::free(pointer); }};
}

void HostBackend::copy(void* target, const void* source, int64_t bytes) {
  if (bytes > 0) std::memcpy(target, source, bytes);
}

}  // namespace hysparse
