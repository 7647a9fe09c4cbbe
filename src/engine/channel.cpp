#include "engine/channel.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/fail.h"
#include "base/integers.h"

namespace hysparse {

void Doorbell::ring() {
  const std::lock_guard lock(mutex_);
  rung_ = true;
  changed_.notify_one();
}

void Doorbell::wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return rung_; });
  rung_ = false;
}

bool Doorbell::wait_for(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return rung_; });
  return std::exchange(rung_, false);
}

void merge(Update& all, Update&& more) {
  std::move(more.prompt_logprobs.begin(), more.prompt_logprobs.end(),
            std::back_inserter(all.prompt_logprobs));
  if (!more.tokens.empty()) all.guesses = std::move(more.guesses);
  std::move(more.tokens.begin(), more.tokens.end(), std::back_inserter(all.tokens));
  if (!more.reused.empty()) all.reused = std::move(more.reused);
  all.prefilled_tokens = more.prefilled_tokens;
  all.finish_reason = more.finish_reason;
  all.usage = more.usage;
}

std::optional<Update> Channel::next(std::optional<std::chrono::milliseconds> timeout) {
  std::unique_lock lock(mutex_);
  const auto ready = [&] { return has_news_ || error_ || unread_.finish_reason; };
  if (!timeout) {
    changed_.wait(lock, ready);
  } else if (!changed_.wait_for(lock, *timeout, ready)) {
    return std::nullopt;
  }
  if (error_ && !has_news_) throw Error(*error_);
  has_news_ = false;
  return Update{unread_.prefilled_tokens,
                std::exchange(unread_.prompt_logprobs, {}),
                std::exchange(unread_.tokens, {}),
                unread_.finish_reason,
                unread_.usage,
                std::exchange(unread_.guesses, {}),
                std::exchange(unread_.reused, {})};
}

template <typename Change>
void Channel::instruct(Change change) {
  {
    const std::lock_guard lock(mutex_);
    change();
  }
  doorbell_->ring();
}

void Channel::allow(std::vector<Mask> masks) {
  for (Mask& mask : masks) {
    mask.resize(ceil_div(token_count_, 32));
    if (token_count_ % 32 != 0) mask.back() &= (1U << (token_count_ % 32)) - 1;
    if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; }))
      fail(ErrorKind::invalid_argument, "the mask allows no token of the vocabulary");
  }
  instruct([&] { masks_ = std::move(masks); });
}

void Channel::finish_at(int64_t completion_tokens) {
  instruct([&] { token_limit_ = completion_tokens; });
}

void Channel::cancel() {
  instruct([&] { cancelled_ = true; });
}

void Channel::supply(int32_t first, Bytes pages) {
  if (!inbox_) fail(ErrorKind::invalid_argument, "the request awaits no pages");
  inbox_->supply(first, pages);
  doorbell_->ring();
}

void Channel::stop_waiting() {
  if (inbox_) inbox_->close();
  doorbell_->ring();
}

void Channel::send(Update update) {
  if (inbox_ && update.finish_reason) inbox_->close();
  const std::lock_guard lock(mutex_);
  merge(unread_, std::move(update));
  has_news_ = true;
  changed_.notify_all();
}

void Channel::send(const Error& error) {
  if (inbox_) inbox_->close();
  const std::lock_guard lock(mutex_);
  error_ = error;
  changed_.notify_all();
}

std::optional<FinishReason> Channel::ending(int64_t completion_tokens) {
  const std::lock_guard lock(mutex_);
  if (completion_tokens >= token_limit_) return FinishReason::stop;
  return cancelled_ ? std::optional(FinishReason::cancelled) : std::nullopt;
}

std::vector<Mask> Channel::take_masks() {
  const std::lock_guard lock(mutex_);
  return std::exchange(masks_, {});
}

}  // namespace hysparse
