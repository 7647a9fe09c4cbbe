#pragma once

#include <functional>
#include <memory>
#include <type_traits>
#include <unordered_map>

#include "backend/cuda/context.h"

namespace hysparse::cuda {

// Steps that recur, as CUDA graphs. A step runs plainly the first time, which sizes the scratch memory, and
// is recorded the second.
class Graphs {
 public:
  explicit Graphs(Context& context) : context_(context) {}

  void run(uint64_t key, const std::function<void()>& step);

 private:
  using Executable = std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>;

  struct Entry {
    Executable graph;
    int scratch_version = 0;  // when it was recorded
    int64_t last_use = 0;
  };

  Executable record(const std::function<void()>& step);

  Context& context_;
  std::unordered_map<uint64_t, Entry> entries_;
  int64_t clock_ = 0;
};

}  // namespace hysparse::cuda
