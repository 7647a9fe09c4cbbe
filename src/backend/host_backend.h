#pragma once

#include "backend/backend.h"

namespace hysparse {

// The memory half of a back end that computes in the host's own memory.
class HostBackend : public Backend {
 public:
  int64_t free_bytes() const override;
  Buffer allocate(int64_t bytes) override;
  std::unique_ptr<Region> reserve(int64_t most_bytes) override;
  void upload(void* target, const void* host, int64_t bytes) override { copy(target, host, bytes); }
  void download(void* host, const void* source, int64_t bytes) override { copy(host, source, bytes); }
  void copy(void* target, const void* source, int64_t bytes) override;
};

}  // namespace hysparse
