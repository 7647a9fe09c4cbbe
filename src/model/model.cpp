#include "model/model.h"

#include "model/forward.h"

namespace hysparse {
namespace {

// Of all that the operations' arguments depend on when every row is a sequence's output.
uint64_t decode_key(const Step& step, const CacheStorage& storage) {
  uint64_t key = random_bits(storage.version(), reinterpret_cast<uintptr_t>(step.tokens));
  for (const int value : {step.output_rows, step.context_bound, step.result_stride})
    key = random_bits(key, value);
  return key;
}

}  // namespace

std::vector<std::vector<ScoredToken>> Model::run(std::span<const Segment> segments,
                                                 const CacheStorage& storage) {
  const Step step = builder_.build(segments);
  const auto forward = [&] {
    Forward(backend_, plan_, weights_, workspace_, storage, step).run(token_count_);
  };
  if (step.total_rows() == std::ssize(segments) && step.output_rows == step.total_rows()) {
    backend_.run_repeatable(decode_key(step, storage), forward);
  } else {
    forward();
  }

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
