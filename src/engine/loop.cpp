#include "engine/loop.h"

#include <utility>

#include "base/fail.h"
#include "engine/validate.h"

namespace hysparse {
namespace {

// An agent whose tool answers at once should not have to wait for a repair's step.
constexpr std::chrono::milliseconds kPauseBeforeRepair{200};

}  // namespace

Loop::Loop(EngineOptions options, std::unique_ptr<Backend> backend)
    : loaded_(std::move(options), ModelPart::whole, std::move(backend)),
      batch_(*loaded_.backend, loaded_.description.plan, std::move(loaded_.weights), loaded_.options,
             loaded_.identity, loaded_.policy) {
  loaded_.info.reuse = batch_.reuse();
  loaded_.info.cache_capacity = batch_.capacity();
  thread_ = std::thread([this] { run(); });
}

Loop::~Loop() {
  stopping_ = true;
  doorbell_->ring();
  thread_.join();
}

std::shared_ptr<Channel> Loop::submit(Request request) {
  validate(request, info(), batch_.bytes_per_token());
  if (request.awaits_pages && !loaded_.options.accept_pages)
    fail(ErrorKind::invalid_argument, "a request can await pages only in an engine that accepts them");
  const PageFormat format{loaded_.identity, batch_.bytes_per_token()};
  auto inbox = request.awaits_pages && format.entry_bytes > 0
                   ? std::make_unique<PageInbox>(format, request.prompt)
                   : nullptr;
  auto channel = std::make_shared<Channel>(doorbell_, loaded_.options.token_count, std::move(inbox));
  auto job = std::make_shared<Job>(std::move(request), channel, info(), loaded_.options.token_count);
  {
    const std::lock_guard lock(mutex_);
    if (stats_.running + stats_.waiting >= int64_t{loaded_.options.max_queue} + batch_.sequence_limit()) {
      fail(ErrorKind::queue_full, "the queue is full: ", stats_.running + stats_.waiting,
           " requests are running or waiting");
    }
    arrivals_.push_back(std::move(job));
    ++stats_.waiting;
  }
  doorbell_->ring();
  return channel;
}

EngineStats Loop::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Loop::run() {
  // Returns whether any job had arrived.
  const auto exchange = [this] {
    const std::lock_guard lock(mutex_);
    const bool any = !arrivals_.empty();
    for (auto& job : std::exchange(arrivals_, {})) batch_.add(std::move(job));
    stats_ = batch_.stats();
    return any;
  };
  while (!stopping_) {
    const bool busy = batch_.step();
    if (exchange() || busy) continue;
    if (!batch_.could_repair()) {
      doorbell_->wait();
    } else if (!doorbell_->wait_for(kPauseBeforeRepair)) {
      batch_.start_repairing();
    }
  }
  exchange();
  batch_.cancel_all();
}

}  // namespace hysparse
