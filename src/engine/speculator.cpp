#include "engine/speculator.h"

#include <algorithm>
#include <utility>

namespace hysparse {
namespace {

// A second row is nearly free only while a step waits for memory, not for arithmetic. That ends at about this
// share of the step at which a back end is most efficient.
constexpr int kChunkRowsPerGuess = 256;

}  // namespace

Speculator::Speculator(Backend& backend, const DrafterPlan& plan, Model& model, int sequences, int chunk_rows,
                       int token_count)
    : chunk_rows_(chunk_rows),
      most_members_(std::min(sequences, std::max(2, backend.traits().chunk_rows / kChunkRowsPerGuess))),
      drafter_(backend, plan, model, chunk_rows, sequences, most_members_, token_count) {}

void Speculator::extend(std::span<Sequence* const> owners, std::span<Segment> segments) {
  int64_t spare_rows = chunk_rows_;
  for (const Segment& segment : segments) spare_rows -= std::ssize(segment.tokens);
  members_.clear();
  int output_rows = 0;
  for (size_t i = 0; i < owners.size(); ++i) {
    Sequence& sequence = *owners[i];
    const bool draws = segments[i].end() == sequence.job().length() && !segments[i].draws.empty();
    const std::optional<Token> guess = std::exchange(sequence.guessing().guess, std::nullopt);
    const int rows = guess && spare_rows > 0 && sequence.add_guess(*guess, segments[i]) ? 2 : 1;
    spare_rows -= rows - 1;
    output_rows += static_cast<int>(segments[i].draws.size());
    if (!draws) continue;
    members_.push_back({&sequence,
                        i,
                        sequence.job().length(),
                        {.first_row = output_rows - rows, .drawn = std::vector<Token>(rows)}});
  }
  if (std::ssize(members_) > most_members_) members_.clear();
}

void Speculator::observe(std::span<const std::vector<ScoredToken>> results) {
  for (Member& member : members_) {
    std::vector<Token>& drawn = member.input.drawn;
    std::ranges::transform(std::span(results[member.segment]).last(drawn.size()), drawn.begin(),
                           &ScoredToken::id);
  }
}

void Speculator::guess(std::span<Sequence* const> running) {
  std::vector<DraftInput> inputs;
  std::vector<Sequence*> guessers;
  for (Sequence* each : running) {
    Sequence& sequence = *each;
    const auto member = std::ranges::find(members_, &sequence, &Member::sequence);
    if (member == members_.end() || !sequence.job().can_use_guess()) continue;
    DraftInput& input = inputs.emplace_back(std::move(member->input));
    input.window = &sequence.guessing().window;
    input.kept = sequence.job().length() - member->length;
    // With the same random number and penalties, a good drafter also draws the same token.
    input.draw = sequence.job().sampler().draw();
    input.edits = sequence.job().sampler().edits();
    guessers.push_back(&sequence);
  }
  if (inputs.empty()) return;
  const std::vector<Token> guesses = drafter_.guess(inputs);
  for (size_t i = 0; i < guessers.size(); ++i) guessers[i]->guessing().guess = guesses[i];
}

}  // namespace hysparse
