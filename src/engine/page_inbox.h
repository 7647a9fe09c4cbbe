#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "cache/page_format.h"
#include "hysparse/engine.h"

namespace hysparse {

// Where the owner of a request learns which entries it lacks, and leaves them for the loop. Thread-safe.
class PageInbox {
 public:
  struct Delivery {
    Positions positions;
    std::vector<std::byte> entries;
  };

  PageInbox(PageFormat format, std::vector<Token> prompt) : format_(format), prompt_(std::move(prompt)) {}

  // For the owner.
  std::optional<std::vector<Positions>> missing(std::chrono::milliseconds timeout);
  void supply(int32_t first, Bytes pages);

  // For the loop.
  void ask(std::vector<Positions> missing);
  std::vector<Delivery> collect();

  // For both. What was supplied before can still be collected.
  void close();
  bool open() const;

 private:
  const PageFormat format_;
  const std::vector<Token> prompt_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::vector<Positions>> missing_;
  std::vector<Delivery> deliveries_;
  bool open_ = true;
};

}  // namespace hysparse
