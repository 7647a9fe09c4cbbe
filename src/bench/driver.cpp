#include "bench/driver.h"

#include <algorithm>
#include <chrono>

#include "base/fail.h"
#include "base/integers.h"

namespace hysparse::bench {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values.at(values.size() / 2) + values.at((values.size() - 1) / 2)) / 2;
}

Usage next_tokens(Generation& generation) {
  for (;;) {
    const Update update = generation.next();
    if (update.finish_reason)
      fail(ErrorKind::context_length, "a decoding sequence reached the end of its context");
    if (!update.tokens.empty()) return update.usage;
  }
}

Driver::Driver(const EngineOptions& options, int64_t longest) : engine_(options) {
  if (longest > info().max_context)
    fail(ErrorKind::context_length, "this needs a context of ", longest, " tokens, and the limit is ",
         info().max_context);
  // A GPU sizes its scratch memory for a whole step.
  const int64_t length = info().device == Device::cuda ? std::min<int64_t>(longest, 20000)
                                                       : std::min<int64_t>(longest / 2 + 1, 600);
  const Request request{.prompt = fresh(length), .max_tokens = 4, .ignore_eos = true, .cache_salt = "warm"};
  engine_.submit(request).wait();
}

int64_t Driver::between(int64_t least, int64_t most) {
  return least + static_cast<int64_t>(random_bits(1, ++drawn_) % (most - least + 1));
}

Prompt Driver::fresh(int64_t length) {
  Prompt tokens(length);
  for (Token& token : tokens) token = static_cast<Token>(between(0, info().vocab_size - 1));
  return tokens;
}

Prompt Driver::edited(Prompt prompt, int64_t place, int64_t removed, int64_t added) {
  const Prompt tokens = fresh(added);
  const auto end = prompt.begin() + std::min<int64_t>(place + removed, std::ssize(prompt));
  prompt.insert(prompt.erase(prompt.begin() + place, end), tokens.begin(), tokens.end());
  return prompt;
}

void Driver::count_depths_since(const std::vector<int64_t>& before) {
  depths_ = engine_.stats().skipping.depths;
  for (size_t depth = 0; depth < before.size(); ++depth) depths_[depth] -= before[depth];
}

Driver::Timing Driver::first_token(const Prompt& prompt, bool full_compute) {
  const std::vector<int64_t> before = engine_.stats().skipping.depths;
  const double started = now();
  Generation generation = engine_.submit({.prompt = prompt, .max_tokens = 1, .full_compute = full_compute});
  while (generation.next().tokens.empty()) {
  }
  const double seconds = now() - started;
  const Usage usage = generation.wait().usage;
  count_depths_since(before);
  return {seconds, usage};
}

// Sampled, since greedy sequences of a random model repeat one token and so take the same experts.
std::vector<Generation> Driver::start_decoding(std::span<const Prompt> prompts) {
  std::vector<Generation> generations;
  for (const Prompt& prompt : prompts) {
    Request request{.prompt = prompt, .max_tokens = 1 << 20, .ignore_eos = true};
    request.sampling.temperature = 1;
    request.sampling.seed = ++drawn_;
    generations.push_back(engine_.submit(std::move(request)));
  }
  for (Generation& generation : generations) {
    while (next_tokens(generation).completion_tokens < kWarmUpSteps) {
    }
  }
  return generations;
}

void Driver::stop(std::span<Generation> generations) {
  for (Generation& generation : generations) generation.cancel();
  for (Generation& generation : generations) generation.wait();
}

double Driver::decode_together(std::span<const Prompt> prompts, int steps) {
  std::vector<Generation> generations = start_decoding(prompts);
  const Usage first = next_tokens(generations.back());
  const std::vector<int64_t> before = engine_.stats().skipping.depths;
  Usage last = first;
  for (bool ended = false; !ended && last.completion_tokens < first.completion_tokens + steps;) {
    const Update update = generations.back().next();
    ended = update.finish_reason.has_value();
    last = update.usage;
  }
  stop(generations);
  count_depths_since(before);
  return (last.decode_seconds - first.decode_seconds) /
         static_cast<double>(last.completion_tokens - first.completion_tokens);
}

}  // namespace hysparse::bench
