#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/batch.h"
#include "engine/loaded_model.h"
#include "hysparse/calibrate.h"

namespace hysparse::calibration {

// A passage's last tokens are scored, after all the others are read as a prompt.
int32_t context_of(const Passage& passage);
const Passage& longest_of(std::span<const Passage> passages);

// A loaded model that runs one request at a time on the caller's thread, under one policy after another.
class Runner {
 public:
  // It serves the policies whose FFN weights and caches lie as those of `layout` do. The options must limit
  // the memory.
  Runner(const EngineOptions& options, const Policy& layout);

  const LoadedModel& model() const { return loaded_; }
  void attach(Hooks& hooks) { batch_.attach(hooks); }
  bool serves(const Policy& policy) const;

  // Returns the seconds to the first token, and then between each token and the next.
  std::vector<double> reply(std::span<const Token> prompt, int tokens, const std::string& salt = "");
  // The tokens after the first `context`, each with the model's first choice.
  std::vector<ScoredToken> score(std::span<const Token> tokens, int32_t context,
                                 const std::string& salt = "");

  // Sets the trial's perplexity, retrieval and times.
  Trial measure(const Policy& policy, std::span<const Passage> passages);

 private:
  std::vector<Update> run(Request request, std::span<const Token> prompt, const std::string& salt);

  LoadedModel loaded_;
  Batch batch_;
  std::map<std::string, double> first_token_seconds_;  // by salt, since a cached prompt cannot be timed again
};

}  // namespace hysparse::calibration
