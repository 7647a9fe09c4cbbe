#include "backend/cpu/indexer.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/ranking.h"

namespace hysparse::cpu {

void Indexer::run(const Index& op) {
  for (const Span& span : op.spans.host) {
    const int rows = std::min(span.rows, op.queries.rows - span.first_row);
    if (rows <= 0) continue;
    const std::span slots(span.growing_slots, span.first_position + rows);
    if (op.plan.fills_pool && std::ssize(slots) > op.plan.pool_tokens()) summarise(op, slots);
    pool_.run(rows, [&](int index, int worker) {
      const int64_t row = span.first_row + index;
      op.output.counts[row * op.cache.heads] =
          select(op, row, slots.first(span.first_position + index + 1), workers_[worker]);
    });
  }
}

void Indexer::summarise(const Index& op, std::span<const int32_t> slots) {
  const Rows keys{op.unrounded.keys, op.unrounded.type, 0, op.cache.key_dim};
  const int size = op.plan.group;
  groups_.resize(slots.size() / size);
  std::iota(groups_.begin(), groups_.end(), 0);
  summaries_.reserve(std::ssize(groups_) * keys.cols);
  pool_.for_rows(static_cast<int>(groups_.size()), int64_t{size} * keys.cols, [&](int64_t group, int worker) {
    const std::span sum(summaries_.data() + group * keys.cols, keys.cols);
    float* key = workers_[worker].scratch.reserve(keys.cols);
    std::ranges::fill(sum, 0.0F);
    for (const int32_t slot : slots.subspan(group * size, size)) {
      decode(keys.type, keys.row(slot), keys.cols, key);
      kernels_.add_scaled(key, 1, keys.cols, sum.data());
    }
    for (float& value : sum) value /= static_cast<float>(size);
    round_to_nvfp4(sum);
  });
}

void Indexer::fill_pool(const Index& op, int length, int32_t* pool, Worker& worker) const {
  const CacheView summaries{.keys = summaries_.data(), .heads = 1, .key_dim = op.cache.key_dim};
  const int groups = ceil_div(length, op.plan.group);
  worker.scores.assign(groups, 0);
  kernels_.match_keys(worker.queries.data(), op.plan.heads,
                      {&summaries, 0, groups_.data(), length / op.plan.group}, worker.scores.data(),
                      worker.scratch);
  find_best(worker.scores.data(), groups, op.plan.pool_groups, worker.best);
  std::ranges::sort(worker.best);
  std::ranges::copy(worker.best, pool);
}

int Indexer::select(const Index& op, int64_t row, std::span<const int32_t> slots, Worker& worker) const {
  const IndexPlan& plan = op.plan;
  const auto length = static_cast<int>(slots.size());
  int32_t* const output = op.output.slots + row * op.cache.heads * op.output.capacity;
  if (length <= plan.capacity()) return static_cast<int>(std::ranges::copy(slots, output).out - output);

  const auto* queries = static_cast<const float*>(op.queries.row(row));
  worker.queries.assign(queries, queries + int64_t{plan.heads} * op.cache.key_dim);
  round_to_nvfp4(worker.queries);
  std::vector<int32_t>& candidates = worker.candidates;
  candidates.clear();
  const auto consider = [&](int first, int end) {
    for (int position = std::max(first, plan.leading); position < std::min(end, length - plan.recent);
         ++position)
      candidates.push_back(slots[position]);
  };
  if (length > plan.pool_tokens()) {
    const std::span pool(op.pool + row * plan.pool_groups, plan.pool_groups);
    if (plan.fills_pool) fill_pool(op, length, pool.data(), worker);
    for (const int32_t group : pool) consider(group * plan.group, (group + 1) * plan.group);
  } else {
    consider(0, length);
  }
  const auto count = static_cast<int>(candidates.size());
  worker.scores.resize(count);
  kernels_.match_keys(worker.queries.data(), plan.heads, {&op.cache, 0, candidates.data(), count},
                      worker.scores.data(), worker.scratch);
  find_best(worker.scores.data(), count, plan.tokens, worker.best);
  std::ranges::sort(worker.best);

  int32_t* next = std::ranges::copy(slots.first(plan.leading), output).out;
  for (const int32_t best : worker.best) *next++ = candidates[best];
  return static_cast<int>(std::ranges::copy(slots.last(plan.recent), next).out - output);
}

}  // namespace hysparse::cpu
