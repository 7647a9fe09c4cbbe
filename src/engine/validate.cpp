#include "engine/validate.h"

#include <limits>

#include "base/units.h"

namespace hysparse {
namespace {

constexpr double kAny = std::numeric_limits<double>::max();

void require_within(const char* name, double value, double least, double most = kAny) {
  if (value >= least && value <= most) return;
  if (most == kAny)
    fail(ErrorKind::invalid_argument, name, " must be a number of at least ", least, ", not ", value);
  fail(ErrorKind::invalid_argument, name, " must be between ", least, " and ", most, ", not ", value);
}

void require_token(const char* where, Token token, int32_t vocab_size) {
  if (token >= 0 && token < vocab_size) return;
  fail(ErrorKind::invalid_argument, "token id ", token, " in ", where, " is outside the vocabulary of ",
       vocab_size);
}

}  // namespace

void validate(const EngineOptions& options) {
  require_within("threads", options.threads, 0, 1024);
  require_within("chunk_size", options.chunk_size, 0, 131072);
  require_within("max_batch", options.max_batch, 1, 4096);
  require_within("max_queue", options.max_queue, 0);
  require_within("max_context", static_cast<double>(options.max_context), 0);
  require_within("memory", static_cast<double>(options.memory_bytes), 0);
  require_within("splice_seam", options.splice_seam, 0, 1 << 20);
  require_within("splice_tail", options.splice_tail, 0, 1 << 20);
  if (options.random_weights && !options.lora.empty())
    fail(ErrorKind::invalid_argument, "an adapter cannot be applied to random weights");
  if (!options.student.empty() && !options.rope_scaling.empty())
    fail(ErrorKind::invalid_argument, "a student's global layers do not rotate, so it takes no RoPE scaling");
  require_within("token_count", options.token_count, 0);
  require_within("the cache directory's size", static_cast<double>(options.cache_dir_bytes), 0);
}

void validate(const Request& request, const EngineInfo& engine, int64_t bytes_per_token) {
  const int64_t length = std::ssize(request.prompt);
  if (length == 0) fail(ErrorKind::invalid_argument, "the prompt is empty");
  if (length > engine.max_context) {
    fail(ErrorKind::context_length, "prompt is too long: ", length, " tokens > ", engine.max_context,
         " maximum");
  }
  if (length > engine.cache_capacity) {
    fail(ErrorKind::out_of_memory, "out of memory: a prompt of ", length, " tokens needs ",
         readable_bytes(length * bytes_per_token), " of cache, and there is room for ", engine.cache_capacity,
         " tokens (", readable_bytes(engine.cache_capacity * bytes_per_token), ")");
  }
  for (const Token token : request.prompt) require_token("the prompt", token, engine.vocab_size);
  for (const Token token : request.stop_tokens) require_token("stop_tokens", token, engine.vocab_size);
  const Sampling& sampling = request.sampling;
  for (const auto& [token, bias] : sampling.logit_bias) {
    require_token("logit_bias", token, engine.vocab_size);
    require_within("logit_bias", bias, -1e4, 1e4);
  }
  require_within("max_tokens", static_cast<double>(request.max_tokens), 0);
  require_within("scored_tokens", static_cast<double>(request.scored_tokens), 0);
  require_within("logprobs", request.top_logprobs, 0, kMaxTopLogprobs);
  require_within("temperature", sampling.temperature, 0);
  require_within("top_k", sampling.top_k, 0);
  require_within("top_p", sampling.top_p, 0, 1);
  require_within("min_p", sampling.min_p, 0, 1);
  require_within("repetition_penalty", sampling.repetition_penalty, 1e-3, 1e3);
  require_within("presence_penalty", sampling.presence_penalty, -1e4, 1e4);
  require_within("frequency_penalty", sampling.frequency_penalty, -1e4, 1e4);
}

}  // namespace hysparse
