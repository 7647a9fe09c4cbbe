#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/batch.h"
#include "engine/loaded_model.h"

namespace hysparse::calibration {

// Runs one request at a time on the caller's thread, under one policy after another.
class Runner {
 public:
  // It serves the policies whose FFN weights and caches lie as those of `layout` do. Its caches take at most
  // `most_bytes`, and no more than so many tokens need.
  Runner(const LoadedModel& loaded, ModelWeights weights, const Policy& layout, int64_t tokens,
         int64_t most_bytes);

  void attach(Hooks& hooks) { batch_.attach(hooks); }
  // Later requests need other salts, unless their prompts get equal entries.
  void follow(const Policy& policy, const std::string& trace = "") { batch_.follow(policy, trace); }

  // Starts a request for so many tokens.
  void begin(std::span<const Token> prompt, int tokens, const std::string& salt);
  // Returns the seconds that it took.
  double step();
  const Update& so_far() const { return so_far_; }
  void finish();

  // The tokens after the first `context`.
  std::vector<ScoredToken> score(std::span<const Token> tokens, int32_t context, const std::string& salt);

 private:
  void submit(Request request, std::span<const Token> prompt, const std::string& salt);

  Backend& backend_;
  EngineInfo info_;
  int32_t token_count_;
  Batch batch_;
  std::shared_ptr<Channel> channel_;
  Update so_far_;
};

// What caches take for so many tokens, with some to spare.
int64_t bytes_for(const LoadedModel& loaded, int64_t tokens);

}  // namespace hysparse::calibration
