#include "compress/calibration/runner.h"

#include <algorithm>
#include <chrono>

#include "engine/validate.h"
#include "plan/cost.h"

namespace hysparse::calibration {
namespace {

constexpr int kLargestDefaultChunk = 16384;

EngineOptions with_memory(EngineOptions options, int64_t bytes) {
  options.memory_bytes = bytes;
  return options;
}

}  // namespace

int64_t bytes_for(const LoadedModel& loaded, int64_t tokens) {
  const Plan& plan = loaded.description.plan;
  const DType type = cache_type_for(loaded.options, loaded.backend->traits().cache_type);
  // A policy's frozen heads keep windows beside what grows, and take it in head pages.
  const int64_t bytes =
      growing_entry_bytes(plan, type) * (tokens + tokens / 4 + 2048) +
      window_entry_bytes(plan, type) * 4 *
          (std::max(loaded.options.chunk_size, kLargestDefaultChunk) + longest_window(plan));
  return plan.recurrent.empty() ? bytes : bytes * 3 / 2 + 6 * recurrent_bytes(plan);  // states get a third
}

Runner::Runner(const LoadedModel& loaded, ModelWeights weights, const Policy& layout, int64_t tokens,
               int64_t most_bytes)
    : backend_(*loaded.backend),
      info_(loaded.info),
      token_count_(loaded.options.token_count),
      batch_(*loaded.backend, loaded.description.plan, std::move(weights),
             with_memory(loaded.options, std::min(most_bytes, bytes_for(loaded, tokens))), 0, layout) {
  info_.cache_capacity = batch_.capacity();
  batch_.reserve_all();
}

void Runner::submit(Request request, std::span<const Token> prompt, const std::string& salt) {
  request.prompt.assign(prompt.begin(), prompt.end());
  request.cache_salt = salt;
  validate(request, info_, batch_.bytes_per_token());
  channel_ = std::make_shared<Channel>(std::make_shared<Doorbell>(), token_count_, nullptr);
  batch_.add(std::make_shared<Job>(std::move(request), channel_, info_, token_count_));
  so_far_ = {};
}

void Runner::begin(std::span<const Token> prompt, int tokens, const std::string& salt) {
  Request request;
  request.max_tokens = tokens;
  request.ignore_eos = true;
  submit(request, prompt, salt);
}

double Runner::step() {
  const auto started = std::chrono::steady_clock::now();
  batch_.step();
  backend_.synchronize();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
  if (std::optional<Update> update = channel_->next(std::chrono::milliseconds(0)))
    merge(so_far_, std::move(*update));
  return taken.count();
}

void Runner::finish() {
  while (!so_far_.finish_reason) step();
}

std::vector<ScoredToken> Runner::score(std::span<const Token> tokens, int32_t context,
                                       const std::string& salt) {
  Request request;
  request.max_tokens = 0;
  request.prompt_logprobs = true;
  request.scored_tokens = std::ssize(tokens) - context;
  submit(request, tokens, salt);
  finish();
  return so_far_.prompt_logprobs;
}

}  // namespace hysparse::calibration
