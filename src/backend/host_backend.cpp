#include "backend/host_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "backend/host_memory.h"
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

int64_t HostBackend::free_bytes() const { return free_host_bytes(); }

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
