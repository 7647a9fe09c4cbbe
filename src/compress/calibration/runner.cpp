#include "compress/calibration/runner.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <tuple>

#include "base/fail.h"
#include "checkpoint/policy_file.h"
#include "engine/validate.h"

namespace hysparse::calibration {
namespace {

constexpr int32_t kMostScored = 256;
constexpr int kTimedTokens = 16;
// The planted phrase, and how much of it is the cue.
constexpr int kPhraseTokens = 12;
constexpr int kCueTokens = 3;

// The passage with a phrase of its own tokens, shuffled, in its first half and again at its end.
std::vector<Token> with_planted_phrase(const Passage& passage, uint64_t seed) {
  std::vector<Token> distinct = passage.tokens;
  std::ranges::sort(distinct);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  std::vector<Token> tokens = passage.tokens;
  tokens.resize(tokens.size() - kPhraseTokens);
  const int32_t context = context_of(passage);
  const size_t place = context / 8 + random_bits(seed, kPhraseTokens) % (context * 3 / 8);
  for (int i = 0; i < kPhraseTokens; ++i) {
    tokens[place + i] = distinct[random_bits(seed, i) % distinct.size()];
    tokens.push_back(tokens[place + i]);
  }
  return tokens;
}

// Equal for policies under which a prompt gets the same entries.
std::string prompt_salt(Policy policy, const Passage& first) {
  if (policy.selection && !policy.selection->prefill) policy.selection.reset();
  if (policy.ffn && !policy.ffn->prefill) policy.ffn.reset();
  return concat(&first, policy_text({policy}));
}

// The caches' memory is all taken at once, so some must be left for the operations' scratch.
EngineOptions within_free_memory(const LoadedModel& loaded) {
  EngineOptions options = loaded.options;
  options.memory_bytes = std::min(options.memory_bytes, loaded.backend->free_bytes() / 2);
  return options;
}

}  // namespace

int32_t context_of(const Passage& passage) {
  const auto length = static_cast<int32_t>(passage.tokens.size());
  return length - std::min(kMostScored, length / 4);
}

const Passage& longest_of(std::span<const Passage> passages) {
  return *std::ranges::max_element(passages, {}, context_of);
}

Runner::Runner(const EngineOptions& options, const Policy& layout)
    : loaded_(options, ModelPart::whole, nullptr, &layout),
      batch_(*loaded_.backend, loaded_.description.plan, loaded_.weights, within_free_memory(loaded_), 0,
             layout) {
  loaded_.info.cache_capacity = batch_.capacity();
  batch_.reserve_all();
}

bool Runner::serves(const Policy& policy) const {
  const auto layout = [&](const Policy& each) {
    std::vector<int> windows;
    const Plan plan = freezing_plan(loaded_.description.plan, each);
    for (const CachePlan& cache : plan.caches) windows.push_back(cache.recent);
    return each.ffn && each.ffn->skips_neurons()
               ? std::tuple(windows, each.ffn->group_size, each.ffn->predictor)
               : std::tuple(windows, 0, std::string());
  };
  return layout(policy) == layout(loaded_.policy);
}

std::vector<Update> Runner::run(Request request, std::span<const Token> prompt, const std::string& salt) {
  request.prompt.assign(prompt.begin(), prompt.end());
  request.cache_salt = salt;
  validate(request, loaded_.info, batch_.bytes_per_token());
  const int32_t token_count = loaded_.options.token_count;
  const auto channel = std::make_shared<Channel>(std::make_shared<Doorbell>(), token_count, nullptr);
  batch_.add(std::make_shared<Job>(std::move(request), channel, loaded_.info, token_count));
  std::vector<Update> updates;
  while (updates.empty() || !updates.back().finish_reason) {
    batch_.step();
    if (std::optional<Update> update = channel->next(std::chrono::milliseconds(0)))
      updates.push_back(std::move(*update));
  }
  return updates;
}

std::vector<double> Runner::reply(std::span<const Token> prompt, int tokens, const std::string& salt) {
  Request request;
  request.max_tokens = tokens;
  request.ignore_eos = true;
  std::vector<double> seconds;
  for (const Update& update : run(request, prompt, salt)) {
    if (!update.tokens.empty()) seconds.push_back(update.usage.prefill_seconds + update.usage.decode_seconds);
  }
  std::adjacent_difference(seconds.begin(), seconds.end(), seconds.begin());
  return seconds;
}

std::vector<ScoredToken> Runner::score(std::span<const Token> tokens, int32_t context,
                                       const std::string& salt) {
  Request request;
  request.max_tokens = 0;
  request.top_logprobs = 1;
  request.prompt_logprobs = true;
  request.scored_tokens = std::ssize(tokens) - context;
  Update all;
  for (Update& update : run(request, tokens, salt)) merge(all, std::move(update));
  return all.prompt_logprobs;
}

Trial Runner::measure(const Policy& policy, std::span<const Passage> passages) {
  batch_.follow(policy, "");
  const std::string salt = prompt_salt(policy, passages.front());
  const bool timed = first_token_seconds_.contains(salt);
  const Passage& longest = longest_of(passages);
  Mean logprob;
  Mean retrieved;
  std::vector<double> token_seconds;
  for (const Passage& passage : passages) {
    const std::vector<Token> tokens = with_planted_phrase(passage, &passage - passages.data());
    const int32_t context = context_of(passage);
    if (!timed || &passage == &longest) {
      const std::vector<double> seconds =
          reply(std::span(tokens).first(context), &passage == &longest ? 1 + kTimedTokens : 1, salt);
      if (!timed) first_token_seconds_[salt] += seconds.front() / static_cast<double>(passages.size());
      token_seconds.insert(token_seconds.end(), seconds.begin() + 1, seconds.end());
    }
    const std::vector<ScoredToken> scored = score(tokens, context, salt);
    const std::span scores(scored);
    for (const ScoredToken& token : scores.first(scores.size() - kPhraseTokens)) logprob.add(token.logprob);
    for (const ScoredToken& token : scores.last(kPhraseTokens - kCueTokens))
      retrieved.add(token.top.front().id == token.id ? 1 : 0);
  }
  std::ranges::sort(token_seconds);
  return {.perplexity = std::exp(-logprob.value()),
          .retrieval = retrieved.value(),
          .first_token_seconds = first_token_seconds_[salt],
          .token_seconds = token_seconds.at(token_seconds.size() / 2)};
}

}  // namespace hysparse::calibration
