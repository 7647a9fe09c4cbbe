// What the step loop and a request's owner share. Everything here is thread-safe.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/page_inbox.h"
#include "hysparse/error.h"
#include "hysparse/request.h"

namespace hysparse {

// Wakes the loop when it has nothing to do. A ring is remembered until the next wait.
class Doorbell {
 public:
  void ring();
  void wait();
  // False if it did not ring in time.
  bool wait_for(std::chrono::milliseconds timeout);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool rung_ = false;
};

// Adds a later update to an earlier one.
void merge(Update& all, Update&& more);

class Channel {
 public:
  Channel(std::shared_ptr<Doorbell> doorbell, int32_t token_count, std::unique_ptr<PageInbox> inbox)
      : doorbell_(std::move(doorbell)), token_count_(token_count), inbox_(std::move(inbox)) {}

  // Null unless the request awaits pages.
  PageInbox* inbox() const { return inbox_.get(); }

  // For the owner.
  std::optional<Update> next(std::optional<std::chrono::milliseconds> timeout);
  void allow(std::vector<Mask> masks);
  void finish_at(int64_t completion_tokens);
  void cancel();
  void supply(int32_t first, Bytes pages);
  void stop_waiting();

  // For the loop.
  void send(Update update);
  void send(const Error& error);
  // Why the owner wants no more than this many tokens, if so.
  std::optional<FinishReason> ending(int64_t completion_tokens);
  // Empty if the owner has allowed nothing since the last call.
  std::vector<Mask> take_masks();

 private:
  template <typename Change>
  void instruct(Change change);

  std::shared_ptr<Doorbell> doorbell_;
  int32_t token_count_;
  std::unique_ptr<PageInbox> inbox_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Update unread_;
  bool has_news_ = false;
  std::optional<Error> error_;
  bool cancelled_ = false;
  int64_t token_limit_ = std::numeric_limits<int64_t>::max();
  std::vector<Mask> masks_;
};

}  // namespace hysparse
