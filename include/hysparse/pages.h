// Prefill in one process, and decode in another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "hysparse/engine.h"

namespace hysparse {

// The cache entries of some positions of one prompt, in the form of a cache directory's blocks.
struct Pages {
  Positions positions;
  std::vector<std::byte> bytes;
};

// The part of a model that every token of a prompt passes through. It keeps nothing between prompts, and one
// thread at a time may use it.
class HYSPARSE_API Prefiller {
 public:
  // Only an engine with the same weights and settings accepts its pages.
  explicit Prefiller(const EngineOptions& options);
  ~Prefiller();

  int64_t weight_bytes() const;

  // Starts on the entries of `tokens`, which is a prompt or its start, from position `first` on.
  void begin(std::vector<Token> tokens, int32_t first);

  // Computes the next few megabytes of them. Nothing once all are done.
  std::optional<Pages> next();

 private:
  class Worker;
  std::unique_ptr<Worker> worker_;
};

}  // namespace hysparse
