#pragma once

#include <chrono>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/channel.h"
#include "engine/sampler.h"
#include "hysparse/engine.h"
#include "model/step.h"

namespace hysparse {

// A request's tokens, and all else about it that survives pre-emption. It knows nothing of caches.
class Job {
 public:
  Job(Request request, std::shared_ptr<Channel> channel, const EngineInfo& engine, int32_t token_count);
  // One that nobody waits for. It only computes these tokens' entries, with no splicing.
  Job(std::span<const Token> tokens, const std::string& salt, std::optional<SkipRecord> record,
      std::vector<Token> message_ends);

  const std::vector<Token>& tokens() const { return tokens_; }  // the prompt, then the output
  int32_t length() const { return static_cast<int32_t>(tokens_.size()); }
  int32_t prompt_length() const { return static_cast<int32_t>(usage_.prompt_tokens); }
  const std::vector<Token>& message_ends() const { return message_ends_; }
  // Whether the token before this position is one with which chat templates end a message.
  bool ends_message(int32_t position) const;
  const std::string& salt() const { return salt_; }
  // The first position whose logits are still wanted.
  int32_t outputs_from() const;
  // The tokens whose entries it can take from others. Rows that are to be scored run in any case.
  int32_t reusable() const;
  // The tokens whose entries others can take from it.
  int32_t shareable() const { return shareable_; }
  // Whether it may take approximate entries. One that began without any does not take them on its return.
  bool may_splice() const;
  bool masked() const { return request_.masked; }
  // Whether the last row may run: a masked request must have its mask.
  bool can_draw();

  PageInbox* inbox() const { return channel_->inbox(); }
  bool awaits_pages() const { return inbox() != nullptr && inbox()->open(); }

  // The tokens that count as its prompt: scored ones count as generated.
  int32_t context() const { return context_; }
  // Unless it asked for full compute. Its caches then never mix with those of requests that did.
  void follow(const Policy& policy);
  // Nor do they mix with those of requests that froze other heads.
  void freeze(std::vector<uint64_t> heads);
  void fall_back(Fallback reason);
  SkipRecord* record() { return record_ ? &*record_ : nullptr; }  // null with full compute
  Tiles tiles() const { return record_ ? record_->tiles : Tiles(); }

  // Why it has ended or is to end, if so.
  std::optional<FinishReason> ending();

  void note_reuse(std::vector<ReusedRange> reused);
  void add_draws(Segment& segment) const;
  const Sampler& sampler() const { return sampler_; }
  // How many guesses its next step could use, up to `most`.
  int most_guesses(int most) const;
  // Gives it guesses at its next tokens.
  void expect(std::vector<Token> guesses);
  // Those that a step can check: a masked request must have the mask that follows each.
  std::span<const Token> guesses() const;
  void add_draws_after_guesses(Segment& segment, int count) const;
  void note_guesses(int checked, int right);
  // Takes the results of a segment that ends at `position`.
  void accept(int32_t position, std::vector<ScoredToken> results);
  // Tells the owner what it has accepted, and what it expects.
  void report_news();
  void report_end(int64_t cache_bytes);
  void report(const Error& error);

 private:
  using Clock = std::chrono::steady_clock;

  void add_output(const ScoredToken& token);

  std::vector<Token> tokens_;
  Request request_;
  std::string salt_ = request_.cache_salt;
  std::shared_ptr<Channel> channel_;
  Sampler sampler_;
  std::vector<Token> guesses_;
  std::vector<Mask> masks_;  // for the next token, and after each guess
  Update news_;
  std::vector<Token> message_ends_;
  int32_t context_;
  int32_t scored_;  // the position whose logits score the next token of the prompt
  std::optional<SkipRecord> record_;
  int32_t shareable_ = std::numeric_limits<int32_t>::max();
  int64_t prefilled_ = 0;
  Usage usage_;
  bool admitted_ = false;
  Clock::time_point submitted_ = Clock::now();
  std::optional<FinishReason> ending_;
};

}  // namespace hysparse
