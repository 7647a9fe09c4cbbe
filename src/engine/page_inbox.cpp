#include "engine/page_inbox.h"

#include <utility>

namespace hysparse {

std::optional<std::vector<Positions>> PageInbox::missing(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return missing_ || !open_; });
  return open_ ? missing_ : std::vector<Positions>();
}

void PageInbox::supply(int32_t first, Bytes pages) {
  const Bytes entries = format_.unpack(prompt_, first, pages);
  const auto count = static_cast<int32_t>(std::ssize(entries) / format_.entry_bytes);
  Delivery delivery{{first, first + count}, {entries.begin(), entries.end()}};
  const std::lock_guard lock(mutex_);
  if (open_) deliveries_.push_back(std::move(delivery));
}

void PageInbox::ask(std::vector<Positions> missing) {
  const std::lock_guard lock(mutex_);
  missing_ = std::move(missing);
  changed_.notify_all();
}

std::vector<PageInbox::Delivery> PageInbox::collect() {
  const std::lock_guard lock(mutex_);
  return std::exchange(deliveries_, {});
}

void PageInbox::close() {
  const std::lock_guard lock(mutex_);
  open_ = false;
  changed_.notify_all();
}

bool PageInbox::open() const {
  const std::lock_guard lock(mutex_);
  return open_;
}

}  // namespace hysparse
