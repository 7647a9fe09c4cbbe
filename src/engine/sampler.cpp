#include "engine/sampler.h"

#include <random>

namespace hysparse {

Sampler::Sampler(const Sampling& settings, std::span<const Token> prompt)
    : settings_(settings), seed_(random_bits(settings.seed ? *settings.seed : std::random_device()(), 0)) {
  for (const auto& [token, bias] : settings.logit_bias) edit_for(token).offset = bias;
  if (settings.repetition_penalty == 1) return;
  for (const Token token : prompt) edit_for(token).divisor = settings.repetition_penalty;
}

Draw Sampler::draw() const {
  // Below this, dividing by the temperature could overflow, and only exact ties would still be drawn.
  constexpr float kGreedyBelow = 1e-6F;
  return {.temperature = settings_.temperature < kGreedyBelow ? 0 : settings_.temperature,
          .top_k = settings_.top_k,
          .top_p = settings_.top_p,
          .min_p = settings_.min_p,
          .uniform = random_unit(seed_, drawn_)};
}

std::vector<LogitEdit> Sampler::edits() const {
  std::vector<LogitEdit> edits;
  edits.reserve(edits_.size());
  for (const auto& entry : edits_) edits.push_back(entry.second);
  return edits;
}

void Sampler::record(Token token) {
  ++drawn_;
  if (settings_.repetition_penalty == 1 && settings_.presence_penalty == 0 &&
      settings_.frequency_penalty == 0)
    return;
  LogitEdit& edit = edit_for(token);
  edit.divisor = settings_.repetition_penalty;
  edit.offset -=
      settings_.frequency_penalty + (in_output_.insert(token).second ? settings_.presence_penalty : 0);
}

LogitEdit& Sampler::edit_for(Token token) {
  return edits_.try_emplace(token, LogitEdit{token}).first->second;
}

}  // namespace hysparse
