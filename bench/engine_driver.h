// What the benchmarks of the whole engine share.
#pragma once

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/integers.h"
#include "hysparse/engine.h"

namespace hysparse {

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <typename Enum>
Enum choose(const std::string& value, const std::vector<std::string>& names) {
  const auto found = std::find(names.begin(), names.end(), value);
  if (found == names.end()) throw std::invalid_argument("unknown value " + value);
  return static_cast<Enum>(found - names.begin());
}

inline void set(EngineOptions& options, const std::string& key, const std::string& value) {
  const std::vector<std::string> formats{"none", "fp8", "int8", "int4"};
  if (key == "device")
    options.device = choose<Device>(value, {"auto", "cpu", "cuda", "reference"});
  else if (key == "dtype")
    options.dtype = choose<Precision>(value, {"auto", "f32", "bf16"});
  else if (key == "prefill")
    options.prefill = choose<Prefill>(value, {"demand", "exit", "all"});
  else if (key == "reuse")
    options.reuse = choose<Reuse>(value, {"off", "prefix", "full", "splice"});
  else if (key == "speculation")
    options.speculation = choose<Speculation>(value, {"on", "off", "always"});
  else if (key == "kv")
    options.kv_dtype = choose<CachePrecision>(value, {"auto", "fp8"});
  else if (key == "dense")
    options.quantize.dense = choose<Quantization>(value, formats);
  else if (key == "experts")
    options.quantize.experts = choose<Quantization>(value, formats);
  else if (key == "group")
    options.quantize.group_size = std::stoi(value);
  else if (key == "activations")
    options.quantize_activations = value == "1";
  else if (key == "portable")
    options.portable_kernels = value == "1";
  else if (key == "rope")
    options.rope_scaling = value;
  else if (key == "threads")
    options.threads = std::stoi(value);
  else if (key == "context")
    options.max_context = std::stoll(value);
  else if (key == "chunk")
    options.chunk_size = std::stoi(value);
  else
    throw std::invalid_argument("unknown setting " + key);
}

// An engine that is given random tokens.
class EngineDriver {
 public:
  explicit EngineDriver(const EngineOptions& options) : engine_(options) {}

  Engine& engine() { return engine_; }

  std::vector<Token> fresh(int64_t length) {
    std::vector<Token> tokens(length);
    for (Token& token : tokens)
      token = static_cast<Token>(random_bits(1, ++drawn_) % engine_.info().vocab_size);
    return tokens;
  }

  double first_token(const std::vector<Token>& prompt, bool full_compute = false) {
    const double started = now();
    Generation generation = engine_.submit({.prompt = prompt, .max_tokens = 1, .full_compute = full_compute});
    while (generation.next().tokens.empty()) {
    }
    return now() - started;
  }

  // Sampled, since greedy sequences of a random model repeat one token and so take the same experts.
  Generation start_decoding(const std::vector<Token>& prompt) {
    return engine_.submit({.prompt = prompt,
                           .max_tokens = 1 << 20,
                           .sampling = {.temperature = 1, .seed = ++drawn_},
                           .ignore_eos = true});
  }

  static void await_tokens(Generation& generation, int64_t count) {
    for (Update update; update.usage.completion_tokens < count; update = generation.next()) {
      if (update.finish_reason) throw std::runtime_error("the context is full");
    }
  }

  static void stop(std::vector<Generation>& generations) {
    for (Generation& generation : generations) generation.cancel();
    for (Generation& generation : generations) generation.wait();
  }

  // How many more tokens went through each number of layers.
  std::vector<int64_t> depths_since(const std::vector<int64_t>& before) const {
    std::vector<int64_t> depths = engine_.stats().skipping.depths;
    for (size_t depth = 0; depth < before.size(); ++depth) depths[depth] -= before[depth];
    return depths;
  }

  struct Decoding {
    double step_seconds = 0;
    double running = 0;
    std::vector<int64_t> depths;  // of the timed tokens
  };

  Decoding decode_together(const std::vector<std::vector<Token>>& prompts, int64_t steps) {
    constexpr int64_t kWarmUp = 8;
    std::vector<Generation> generations;
    for (const auto& prompt : prompts) generations.push_back(start_decoding(prompt));
    for (Generation& generation : generations) await_tokens(generation, kWarmUp);
    // Once all are decoding, every step gives each of them one token.
    const Usage before = generations.back().next().usage;
    const std::vector<int64_t> depths = engine_.stats().skipping.depths;
    Usage after = before;
    while (after.completion_tokens < before.completion_tokens + steps)
      after = generations.back().next().usage;
    const auto running = static_cast<double>(engine_.stats().running);
    stop(generations);
    return {(after.decode_seconds - before.decode_seconds) /
                static_cast<double>(after.completion_tokens - before.completion_tokens),
            running, depths_since(depths)};
  }

 private:
  Engine engine_;
  uint64_t drawn_ = 0;
};

}  // namespace hysparse
