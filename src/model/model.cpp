#include "model/model.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "model/pass.h"

namespace hysparse {
namespace {

// Of all that the operations' arguments depend on when every row is an output.
uint64_t decode_key(uint64_t owner, const Step& step, Phase phase) {
  uint64_t key = random_bits(scramble(owner), reinterpret_cast<uintptr_t>(step.tokens));
  for (const int value : {static_cast<int>(phase), step.output_rows, step.context_bound, step.result_stride})
    key = random_bits(key, value);
  for (const Span& span : step.host_spans) key = random_bits(key, span.rows);
  return key;
}

}  // namespace

uint64_t Model::new_step_owner() {
  static std::atomic<uint64_t> owners = 0;
  return ++owners;
}

void Model::follow(const Policy& policy, const std::string& trace_path) {
  step_owner_ = new_step_owner();
  skipping_.reset();
  if (policy.skips() || !trace_path.empty())
    skipping_.emplace(backend_, plan_, policy, workspace_, chunk_rows_, trace_path);
}

std::vector<std::vector<ScoredToken>> Model::run(std::span<const Segment> segments,
                                                 const CacheStorage& storage) {
  if (!skipping_) return run_together(segments, storage);
  const auto in_first_phase = [&](const Segment& segment) { return segment.phase == segments.front().phase; };
  int64_t rows = 0;
  for (const Segment& segment : segments) rows += std::ssize(segment.tokens);
  if (std::ranges::all_of(segments, in_first_phase) && rows <= skipping_->most_rows(segments.front().phase))
    return run_together(segments, storage);
  std::vector<std::vector<ScoredToken>> tokens(segments.size());
  std::vector<size_t> waiting(segments.size());
  std::iota(waiting.begin(), waiting.end(), 0);
  while (!waiting.empty()) {
    const Phase phase = segments[waiting.front()].phase;
    int64_t room = skipping_->most_rows(phase);
    std::vector<Segment> group;
    std::vector<size_t> members;
    std::erase_if(waiting, [&](size_t index) {
      if (segments[index].phase != phase || std::ssize(segments[index].tokens) > room) return false;
      room -= std::ssize(group.emplace_back(segments[index]).tokens);
      members.push_back(index);
      return true;
    });
    auto results = run_together(group, storage);
    for (size_t i = 0; i < members.size(); ++i) tokens[members[i]] = std::move(results[i]);
  }
  return tokens;
}

std::vector<std::vector<ScoredToken>> Model::run_together(std::span<const Segment> segments,
                                                          const CacheStorage& storage) {
  Step step = builder_.build(segments);
  const Phase phase = segments.front().phase;
  std::optional<SkippingStep> skipping;
  std::vector<Hooks*> hooks = hooks_;
  if (phase != Phase::exact) hooks.insert(hooks.begin(), &skipping.emplace(*skipping_, segments, step));
  const auto forward = [&] {
    Pass pass{backend_, skipping ? skipping->plan() : plan_, weights_, workspace_, storage, step, hooks};
    run_forward(pass, token_count_);
  };
  // Steps whose sequences differ in their rows have too many shapes to be worth recording.
  const size_t rows = segments.front().tokens.size();
  const auto is_alike = [&](const Segment& segment) { return segment.tokens.size() == rows; };
  if (std::cmp_less_equal(rows, most_decode_rows(plan_)) && std::ranges::all_of(segments, is_alike) &&
      step.output_rows == step.total_rows() && std::ranges::all_of(hooks, &Hooks::replayable)) {
    backend_.run_repeatable(decode_key(step_owner_, step, phase), forward);
  } else {
    forward();
  }
  if (skipping) skipping->finish();

  std::vector<Alternative> results(static_cast<size_t>(step.output_rows) * step.result_stride);
  if (results.empty()) {
    backend_.synchronize();
  } else {
    backend_.download(results.data(), workspace_.results,
                      static_cast<int64_t>(std::span(results).size_bytes()));
  }
  std::vector<std::vector<ScoredToken>> tokens(segments.size());
  auto result = results.begin();
  for (size_t index = 0; index < segments.size(); ++index) {
    for (const Draw& draw : segments[index].draws) {
      tokens[index].push_back({result->id, result->logprob, {result + 1, result + 1 + draw.top_count}});
      result += step.result_stride;
    }
  }
  return tokens;
}

}  // namespace hysparse
