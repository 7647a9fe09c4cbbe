#include "engine/job.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.h"

namespace hysparse {
namespace {

// The first letter of a salt, in an engine that skips.
constexpr char kSkipped = 's';
constexpr char kFrozen = 'z';
constexpr char kInFull = 'f';

int32_t context_of(const Request& request, int32_t length) {
  if (!request.prompt_logprobs) return length;
  return request.scored_tokens > 0
             ? static_cast<int32_t>(std::max<int64_t>(1, length - request.scored_tokens))
             : 1;
}

Request entries_of(std::span<const Token> tokens, const std::string& salt) {
  return {
      .prompt = {tokens.begin(), tokens.end()}, .max_tokens = 0, .cache_salt = salt, .full_compute = true};
}

}  // namespace

Job::Job(Request request, std::shared_ptr<Channel> channel, const EngineInfo& engine, int32_t token_count)
    : tokens_(std::exchange(request.prompt, {})),
      request_(std::move(request)),
      channel_(std::move(channel)),
      sampler_(request_.sampling, tokens_),
      context_(context_of(request_, length())),
      scored_(context_ - 1),
      usage_{.prompt_tokens = length()} {
  // The last token is never run, so it needs no place in the context.
  request_.max_tokens =
      std::min(request_.max_tokens, std::min(engine.max_context, engine.cache_capacity) - length() + 1);
  request_.top_logprobs = std::min(request_.top_logprobs, token_count);
  message_ends_ = request_.stop_tokens;
  message_ends_.insert(message_ends_.end(), engine.eos_tokens.begin(), engine.eos_tokens.end());
  if (!request_.ignore_eos) request_.stop_tokens = message_ends_;
}

Job::Job(std::span<const Token> tokens, const std::string& salt, std::optional<SkipRecord> record,
         std::vector<Token> message_ends)
    : Job(entries_of(tokens, salt), std::make_shared<Channel>(std::make_shared<Doorbell>(), 0, nullptr),
          {.max_context = std::ssize(tokens), .cache_capacity = std::ssize(tokens)}, 0) {
  record_ = std::move(record);
  message_ends_ = std::move(message_ends);
}

bool Job::ends_message(int32_t position) const {
  return std::ranges::find(message_ends_, tokens_[position - 1]) != message_ends_.end();
}

int32_t Job::outputs_from() const {
  // Only a repair ends in a tile, whose rows must stay together in a step.
  return request_.prompt_logprobs && usage_.completion_tokens == 0 ? scored_ : tiles().start_of(length() - 1);
}

int32_t Job::reusable() const {
  if (record_ && record_->awaits_warmup) return 0;
  return std::min(shareable_, outputs_from() + 1 == length() ? length() : outputs_from());
}

bool Job::may_splice() const {
  return !request_.full_compute && usage_.fallback == Fallback::none &&
         (!admitted_ || usage_.spliced_tokens > 0);
}

void Job::follow(const Policy& policy) {
  if (policy.skips()) salt_.insert(0, 1, request_.full_compute ? kInFull : kSkipped);
  if (request_.full_compute) {
    usage_.fallback = Fallback::requested;
    return;
  }
  record_ = {.context = context_, .tiles = sparse_tiles(policy, context_)};
  shareable_ = stable_prefix(policy, context_);
}

void Job::freeze(std::vector<uint64_t> heads) {
  salt_ = kFrozen;
  for (const uint64_t bits : heads) salt_ += concat(bits, ' ');
  salt_ += request_.cache_salt;
  record()->frozen_heads = std::move(heads);
  record()->awaits_warmup = false;
}

void Job::fall_back(Fallback reason) {
  salt_ = kInFull + request_.cache_salt;
  usage_.fallback = reason;
  record_.reset();
  shareable_ = std::numeric_limits<int32_t>::max();
  admitted_ = usage_.completion_tokens > 0;
}

bool Job::can_draw() {
  if (!request_.masked || request_.max_tokens == 0) return true;
  if (masks_.empty()) masks_ = channel_->take_masks();
  return !masks_.empty();
}

std::optional<FinishReason> Job::ending() {
  if (!ending_) ending_ = channel_->ending(usage_.completion_tokens);
  return ending_;
}

void Job::note_reuse(std::vector<ReusedRange> reused) {
  // After pre-emption, it would count its own work.
  if (std::exchange(admitted_, true)) return;
  usage_.cached_tokens = usage_.spliced_tokens = 0;
  for (const ReusedRange& range : reused) {
    usage_.cached_tokens += range.end - range.first;
    usage_.spliced_tokens += range.spliced ? range.end - range.first : 0;
  }
  news_.reused = std::move(reused);
  // A step can take seconds, and its owner wants to show this at once.
  report_news();
}

void Job::add_draws(Segment& segment) const {
  for (int32_t position = std::max(segment.first_position, segment.demand->goal.outputs_from);
       position < segment.end(); ++position) {
    const bool last = position + 1 == length();
    segment.draws.push_back(last ? sampler_.draw() : Draw{.forced = tokens_[position + 1]});
    segment.draws.back().top_count = request_.top_logprobs;
    if (last) segment.steerings.push_back({sampler_.edits(), masks_.empty() ? Mask() : masks_.front()});
  }
}

int Job::most_guesses(int most) const {
  return static_cast<int>(std::min<int64_t>(most, request_.max_tokens - usage_.completion_tokens - 1));
}

void Job::expect(std::vector<Token> guesses) {
  // A stop token is never run.
  guesses.erase(std::ranges::find_first_of(guesses, request_.stop_tokens), guesses.end());
  guesses_ = std::move(guesses);
}

std::span<const Token> Job::guesses() const {
  return std::span(guesses_).first(request_.masked ? std::min(guesses_.size(), masks_.size() - 1)
                                                   : guesses_.size());
}

void Job::add_draws_after_guesses(Segment& segment, int count) const {
  Sampler ahead = sampler_;
  for (int index = 0; index < count; ++index) {
    ahead.record(guesses_[index]);
    segment.draws.emplace_back(ahead.draw()).top_count = request_.top_logprobs;
    segment.steerings.push_back({ahead.edits(), request_.masked ? masks_[index + 1] : Mask()});
  }
}

void Job::note_guesses(int checked, int right) {
  usage_.drafted_tokens += checked;
  usage_.accepted_tokens += right;
}

void Job::accept(int32_t position, std::vector<ScoredToken> results) {
  if (std::any_of(results.begin(), results.end(),
                  [](const ScoredToken& token) { return std::isnan(token.logprob); })) {
    fail(ErrorKind::checkpoint, "the model's logits are not finite; its weights may be damaged");
  }
  const double elapsed = std::chrono::duration<double>(Clock::now() - submitted_).count();
  if (usage_.completion_tokens == 0) usage_.prefill_seconds = elapsed;
  usage_.decode_seconds = elapsed - usage_.prefill_seconds;
  prefilled_ = std::clamp<int64_t>(position, prefilled_, usage_.prompt_tokens);

  if (position == length()) {
    if (request_.max_tokens > 0) add_output(news_.tokens.emplace_back(std::move(results.back())));
    if (!ending_ && usage_.completion_tokens == request_.max_tokens) ending_ = FinishReason::length;
    results.pop_back();
  }
  scored_ += static_cast<int32_t>(results.size());
  std::ranges::move(results, std::back_inserter(news_.prompt_logprobs));
}

void Job::report_news() {
  news_.prefilled_tokens = prefilled_;
  news_.usage = usage_;
  if (request_.masked && !news_.tokens.empty()) news_.guesses = guesses_;
  channel_->send(std::exchange(news_, {}));
}

void Job::add_output(const ScoredToken& token) {
  tokens_.push_back(token.id);
  ++usage_.completion_tokens;
  sampler_.record(token.id);
  guesses_.clear();
  masks_.clear();
  const auto& stops = request_.stop_tokens;
  if (std::find(stops.begin(), stops.end(), token.id) != stops.end()) ending_ = FinishReason::stop;
}

void Job::report(const Error& error) {
  if (!news_.tokens.empty()) report_news();
  channel_->send(error);
}

void Job::report_end(int64_t cache_bytes) {
  usage_.cache_bytes = cache_bytes;
  news_.finish_reason = ending_.value_or(FinishReason::cancelled);
  report_news();
}

}  // namespace hysparse
