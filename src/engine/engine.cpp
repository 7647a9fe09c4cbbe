#include "hysparse/engine.h"

#include "engine/loop.h"

namespace hysparse {

Generation::Generation(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

Generation::~Generation() {
  if (channel_) channel_->cancel();
}

Update Generation::next() { return channel_->next(std::nullopt).value_or(Update()); }

std::optional<Update> Generation::next(std::chrono::milliseconds timeout) { return channel_->next(timeout); }

Update Generation::wait() {
  Update all;
  while (!all.finish_reason) merge(all, next());
  return all;
}

void Generation::allow(Mask mask, std::vector<Mask> after_guesses) {
  after_guesses.insert(after_guesses.begin(), std::move(mask));
  channel_->allow(std::move(after_guesses));
}
void Generation::finish_at(int64_t completion_tokens) { channel_->finish_at(completion_tokens); }
void Generation::cancel() { channel_->cancel(); }

std::optional<std::vector<Positions>> Generation::missing(std::chrono::milliseconds timeout) {
  return channel_->inbox() != nullptr ? channel_->inbox()->missing(timeout) : std::vector<Positions>();
}

void Generation::supply(int32_t first, std::span<const std::byte> pages) { channel_->supply(first, pages); }
void Generation::stop_waiting() { channel_->stop_waiting(); }

Engine::Engine(const EngineOptions& options) : loop_(std::make_unique<Loop>(options)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

Generation Engine::submit(Request request) { return Generation(loop_->submit(std::move(request))); }
const EngineInfo& Engine::info() const { return loop_->info(); }
EngineStats Engine::stats() const { return loop_->stats(); }

}  // namespace hysparse
