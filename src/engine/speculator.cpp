#include "engine/speculator.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace hysparse {
namespace {

// A further row costs what the back end says, and reads experts of its own. A drafter reads the head again.
GuessBudget assumed_budget(const Plan& plan, const BackendTraits& traits) {
  double all = 0;
  double experts = 0;
  double drafter = 0;
  for (const TensorSpec& tensor : tensors_of(plan)) {
    const bool is_head = tensor.name == head_name(plan);
    if (tensor.role == TensorRole::embedding && !is_head) continue;
    const double read = static_cast<double>(tensor.shape.rows) * tensor.shape.cols * tensor.chosen;
    const bool drafts = tensor.name.starts_with(kDrafterPrefix);
    all += drafts ? 0 : read;
    experts += !drafts && tensor.role == TensorRole::experts ? read : 0;
    drafter += drafts || is_head ? read : 0;
  }
  return {traits.row_cost + (1 - traits.row_cost) * experts / all / 2, drafter / all};
}

}  // namespace

Speculator::Speculator(const Shared& shared, Model& model, const EngineOptions& options,
                       const CacheLimits& limits, int chunk_rows)
    : mode_(options.speculation),
      rounds_coarsely_(shared.backend.traits().cache_type != DType::f32 ||
                       options.kv_dtype != CachePrecision::automatic || options.quantize_activations),
      chunk_rows_(chunk_rows),
      most_each_(most_decode_rows(shared.plan) - 1),
      // Each guess then takes a slot for its state, perhaps from a snapshot.
      most_in_step_(shared.plan.recurrent.empty() ? chunk_rows : limits.state_slots / 3),
      assumed_(assumed_budget(shared.plan, shared.backend.traits())) {
  if (shared.plan.drafter)
    drafter_.emplace(shared.backend, *shared.plan.drafter, model, chunk_rows, limits.sequences,
                     options.token_count);
}

void Speculator::extend(std::span<Sequence* const> owners, std::span<Segment> segments) {
  int spare_rows = chunk_rows_;
  for (const Segment& segment : segments) spare_rows -= static_cast<int>(segment.tokens.size());
  members_.clear();
  guesses_ = 0;
  only_decodes_ = std::ranges::all_of(owners, &Sequence::decoding);
  int output_rows = 0;
  for (size_t i = 0; i < owners.size(); ++i) {
    Sequence& sequence = *owners[i];
    const int32_t length = sequence.job().length();
    if (segments[i].end() == length && !segments[i].draws.empty())
      members_.push_back({&sequence, length, output_rows + static_cast<int>(segments[i].draws.size()) - 1});
    if (sequence.decoding()) guesses_ += sequence.add_guesses(segments[i], spare_rows - guesses_);
    output_rows += static_cast<int>(segments[i].draws.size());
  }
}

// A step's shape changes its rounding, so where a reply should be repeatable the clock must have no say.
const GuessBudget* Speculator::budget() const {
  if (mode_ == Speculation::always) return nullptr;
  const bool alone = members_.size() == 1;
  return rounds_coarsely_ && alone && members_.front().sequence->job().sampler().repeatable() ? &assumed_
                                                                                              : &measured_;
}

void Speculator::guess(std::span<Sequence* const> running, double step_seconds) {
  if (only_decodes_) {
    measured_.observe(static_cast<int>(members_.size()), guesses_, step_seconds);
  } else {
    measured_.forget_step_times();
  }
  std::erase_if(members_, [&](const Member& member) {
    return std::ranges::find(running, member.sequence) == running.end() || member.sequence->job().ending();
  });
  if (members_.empty()) return;
  std::vector<Proposal> proposals;
  for (const Member& member : members_) {
    Job& job = member.sequence->job();
    proposals.push_back(
        member.sequence->guessing().lookup.propose(job.tokens(), job.most_guesses(most_each_)));
  }
  if (drafter_) draft(proposals);

  std::vector<std::vector<double>> chances;
  for (Proposal& proposal : proposals) chances.push_back(std::move(proposal.chances));
  const std::vector<int> granted =
      budget() != nullptr ? budget()->grant(chances, most_in_step_) : std::vector<int>();
  for (size_t i = 0; i < members_.size(); ++i) {
    if (!granted.empty()) proposals[i].tokens.resize(granted[i]);
    members_[i].sequence->job().expect(std::move(proposals[i].tokens));
  }
}

// The drafter's guess replaces a proposal that is less likely.
void Speculator::draft(std::span<Proposal> proposals) {
  const auto sequences = static_cast<int>(members_.size());
  double acceptance = 0;
  std::vector<DraftInput> inputs;
  for (const Member& member : members_) {
    Guessing& guessing = member.sequence->guessing();
    const Job& job = member.sequence->job();
    const std::span drawn = std::span(job.tokens()).subspan(member.length);
    if (const std::optional<Token> last = std::exchange(guessing.drafted, std::nullopt)) {
      guessing.acceptance.add(*last == drawn.front());
    } else {
      guessing.acceptance.age();
    }
    acceptance += guessing.acceptance.rate() / sequences;
    // With the same random number and penalties, a good drafter also draws the same token.
    inputs.push_back(
        {&guessing.window, member.first_row, drawn, job.sampler().draw(), job.sampler().edits()});
  }
  if (budget() != nullptr && !budget()->worth_drafting(sequences, acceptance)) return;
  const auto started = std::chrono::steady_clock::now();
  const std::vector<Token> guesses = drafter_->guess(inputs);
  measured_.observe_draft(sequences,
                          std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  for (int i = 0; i < sequences; ++i) {
    Guessing& guessing = members_[i].sequence->guessing();
    guessing.drafted = guesses[i];
    const double chance = guessing.acceptance.rate();
    Proposal& proposal = proposals[i];
    if (members_[i].sequence->job().most_guesses(1) == 0) continue;
    if (!proposal.tokens.empty() && proposal.chances.front() >= chance) continue;
    if (proposal.tokens.empty() || proposal.tokens.front() != guesses[i]) proposal = {{guesses[i]}, {chance}};
    const double gain = chance / proposal.chances.front();
    for (double& each : proposal.chances) each *= gain;
  }
}

}  // namespace hysparse
