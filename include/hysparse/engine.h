#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hysparse/error.h"
#include "hysparse/options.h"
#include "hysparse/request.h"

namespace hysparse {

class Channel;
class Loop;

// From `first` up to, but not including, `end`.
struct Positions {
  int32_t first = 0;
  int32_t end = 0;
};

// A request under way. Its methods may be called from any thread. Destroying it cancels the request.
class HYSPARSE_API Generation {
 public:
  Generation(Generation&&) noexcept = default;
  Generation& operator=(Generation&&) = delete;
  ~Generation();

  // Waits for news. After an update with a finish reason there is no more. Throws if the request failed.
  Update next();
  std::optional<Update> next(std::chrono::milliseconds timeout);

  // Waits for the end, and returns all that `next` has not.
  Update wait();

  // For a masked request: the next token is one of the mask's. To let the step check the update's `guesses`,
  // also give the masks that would follow the first guess, the first two, and so on, as far as they are
  // allowed.
  void allow(Mask mask, std::vector<Mask> after_guesses = {});

  // Ends the request, with the reason `stop`, once it has this many tokens.
  void finish_at(int64_t completion_tokens);

  // For a request that awaits pages: the ranges of its prompt that no cache holds. Nothing until it
  // starts.
  std::optional<std::vector<Positions>> missing(std::chrono::milliseconds timeout);

  // Gives it a Prefiller's pages, in any order. It goes on once it has them all. Throws if they are damaged,
  // or of other tokens, weights or settings.
  void supply(int32_t first, std::span<const std::byte> pages);

  // Has it compute what is still missing itself.
  void stop_waiting();

  // Ends the request after the current step. What was computed stays cached.
  void cancel();

 private:
  friend class Engine;
  explicit Generation(std::shared_ptr<Channel> channel);
  std::shared_ptr<Channel> channel_;
};

struct EngineInfo {
  Device device = Device::automatic;
  std::string device_name;
  Precision dtype = Precision::automatic;
  Reuse reuse = Reuse::off;  // what this model gets
  int32_t vocab_size = 0;
  int64_t max_context = 0;
  int64_t cache_capacity = 0;  // tokens that fit in memory, over all requests
  int64_t weight_bytes = 0;
  std::vector<Token> eos_tokens;
  // Tokens that a Prefiller must run before a piece of a prompt. Nothing if it must run them all.
  std::optional<int32_t> overlap;
  std::string why_not_cuda;  // if Device::automatic chose the CPU
};

// What a skipping policy has done so far.
struct SkippingStats {
  std::vector<int64_t> depths;  // element n: the tokens that went through n layers; empty without a policy
  int64_t requested_fallbacks = 0;
  int64_t low_confidence_fallbacks = 0;
  int64_t out_of_range_fallbacks = 0;
  bool drifting = false;  // many recent requests were unlike the calibration's data
};

struct EngineStats {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t cache_tokens = 0;  // held in memory now
  int64_t preemptions = 0;
  SkippingStats skipping;
  int64_t awaiting_repair = 0;  // spliced contexts that are yet to be read again
  // Without Reuse::splice: the tokens that it would have kept of the first prompt where that was much.
  int64_t missed_splice = 0;
};

// A loaded model, and a thread that runs its requests in batches. Thread-safe.
class HYSPARSE_API Engine {
 public:
  explicit Engine(const EngineOptions& options);
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();  // cancels what is running

  // Checks the request and queues it.
  Generation submit(Request request);

  const EngineInfo& info() const;
  EngineStats stats() const;

 private:
  std::unique_ptr<Loop> loop_;
};

}  // namespace hysparse
