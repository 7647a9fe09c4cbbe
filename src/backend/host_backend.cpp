#include "backend/host_backend.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "base/fail.h"

namespace hysparse {
namespace {

class HostRegion final : public Region {
 public:
  explicit HostRegion(int64_t most_bytes)
      : size_(std::max<int64_t>(most_bytes, 1)),
        data_(mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (data_ == MAP_FAILED)
      fail(ErrorKind::out_of_memory, "out of memory: cannot reserve ", size_, " bytes");
  }
  HostRegion(const HostRegion&) = delete;
  HostRegion& operator=(const HostRegion&) = delete;
  ~HostRegion() override { munmap(data_, size_); }

  std::byte* data() const override { return static_cast<std::byte*>(data_); }
  void extend(int64_t bytes) override {
    if (mprotect(data_, std::min(bytes, size_), PROT_READ | PROT_WRITE) != 0)
      fail(ErrorKind::out_of_memory, "out of memory: cannot allocate ", bytes, " bytes");
  }

 private:
  int64_t size_;
  void* data_;
};

}  // namespace

int64_t HostBackend::free_bytes() const {
  int64_t available = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (int64_t kilobytes = 0; word == "MemAvailable:" && meminfo >> kilobytes) available = kilobytes * 1024;
  }
  // Caches reserve their addresses at once, so under `ulimit -v` they must leave some to the rest of the
  // process.
  rlimit addresses{};
  int64_t mapped_pages = 0;
  if (getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur != RLIM_INFINITY &&
      std::ifstream("/proc/self/statm") >> mapped_pages) {
    const int64_t unused = static_cast<int64_t>(addresses.rlim_cur) - mapped_pages * sysconf(_SC_PAGESIZE);
    available = std::clamp<int64_t>(unused / 2, 0, available);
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

std::unique_ptr<Region> HostBackend::reserve(int64_t most_bytes) {
  return std::make_unique<HostRegion>(most_bytes);
}

void HostBackend::copy(void* target, const void* source, int64_t bytes) {
  if (bytes > 0) std::memcpy(target, source, bytes);
}

}  // namespace hysparse
