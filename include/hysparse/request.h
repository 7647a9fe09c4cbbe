#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace hysparse {

using Token = int32_t;
using Mask = std::vector<uint32_t>;  // has the tokens whose bit is set: bit `id % 32` of word `id / 32`

constexpr int kMaxTopLogprobs = 128;

// Applied in this order: penalties and biases, the mask, temperature, top-k, top-p, min-p.
struct Sampling {
  float temperature = 0;  // 0: greedy
  int top_k = 0;          // 0: no limit
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  // divides the logits of tokens in the prompt or the output
  float presence_penalty = 0;    // subtracted from tokens in the output
  float frequency_penalty = 0;   // subtracted for each time that a token is in the output
  std::map<Token, float> logit_bias;
  std::optional<uint64_t> seed;
};

struct Request {
  std::vector<Token> prompt;
  int64_t max_tokens = 256;  // generation also ends where the context does
  Sampling sampling;
  std::vector<Token> stop_tokens;  // besides the model's end-of-sequence tokens
  bool ignore_eos = false;
  int top_logprobs = 0;  // alternatives reported for each token
  bool prompt_logprobs = false;
  bool masked = false;        // each token waits for Generation::allow
  std::string cache_salt;     // requests share caches only if this is equal
  bool awaits_pages = false;  // prefill waits for Generation::supply
  // If not 0, `prompt_logprobs` covers only the prompt's last so many tokens. A skipping policy treats the
  // tokens that are scored as generated ones.
  int64_t scored_tokens = 0;
  bool full_compute = false;  // ignore the engine's skipping policy, and take nothing spliced
};

struct Alternative {
  Token id = 0;
  float logprob = 0;
};

// Log-probabilities are the model's own, before anything in Sampling.
struct ScoredToken {
  Token id = 0;
  float logprob = 0;
  std::vector<Alternative> top;  // most likely first
};

enum class FinishReason { stop, length, cancelled };

// Why a request got full compute from an engine with a skipping policy.
enum class Fallback { none, requested, low_confidence, out_of_range };

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t cached_tokens = 0;  // prompt tokens whose cache entries came from earlier requests
  int64_t cache_bytes = 0;    // of this request's context
  double prefill_seconds = 0;
  double decode_seconds = 0;
  int64_t drafted_tokens = 0;   // guesses that were checked...
  int64_t accepted_tokens = 0;  // ...and were right
  Fallback fallback = Fallback::none;
  int64_t spliced_tokens = 0;  // of the cached ones, those whose entries are approximate
};

// Positions of a prompt whose cache entries came from earlier requests.
struct ReusedRange {
  int32_t first = 0;
  int32_t end = 0;
  bool spliced = false;  // approximate, unlike the others
};

// What happened to a request since the last update.
struct Update {
  int64_t prefilled_tokens = 0;              // of the prompt, in all
  std::vector<ScoredToken> prompt_logprobs;  // the next ones, from the prompt's second token by default
  std::vector<ScoredToken> tokens;           // the next ones; a stop token is the last of them
  std::optional<FinishReason> finish_reason;
  Usage usage;                      // so far
  std::vector<Token> guesses;       // at what follows `tokens`, if the request is masked
  std::vector<ReusedRange> reused;  // in order, in the first update
};

}  // namespace hysparse
