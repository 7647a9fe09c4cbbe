#include "backend/reference/reference.h"
#include "backend/reference/vectors.h"

namespace hysparse {

using namespace reference;

namespace {

Vector in_nvfp4(const Vector& vector) {
  std::vector<float> values(vector.begin(), vector.end());
  round_to_nvfp4(values);
  return {values.begin(), values.end()};
}

Vector first_key(const CacheView& cache, int32_t slot) {
  return load(cache.type, cache.keys, cache.entry(slot, 0) * cache.key_dim, cache.key_dim);
}

double match(const Vector& queries, const Vector& key) {
  double score = 0;
  for (size_t first = 0; first < queries.size(); first += key.size())
    score += std::max(dot(key, &queries[first]), 0.0);
  return score;
}

void fill_pool(const Index& op, const Vector& queries, std::span<const int32_t> slots, int32_t* pool) {
  const size_t size = op.plan.group;
  Vector scores(ceil_div(slots.size(), size));
  for (size_t group = 0; group < slots.size() / size; ++group) {
    Vector sum(op.cache.key_dim);
    for (const int32_t slot : slots.subspan(group * size, size))
      add_scaled(sum, 1, first_key(op.unrounded, slot));
    for (double& value : sum) value /= op.plan.group;
    scores[group] = match(queries, in_nvfp4(sum));
  }
  std::copy_n(ranking(scores).begin(), op.plan.pool_groups, pool);
  std::sort(pool, pool + op.plan.pool_groups);
}

void index_row(const Index& op, int64_t row, std::span<const int32_t> slots) {
  const IndexPlan& plan = op.plan;
  const auto length = static_cast<int>(slots.size());
  const Vector queries =
      in_nvfp4(load(op.queries.type, op.queries.row(row), 0, plan.heads * op.cache.key_dim));
  int32_t* pool = op.pool + row * plan.pool_groups;
  const bool pooled = length > plan.pool_tokens();
  if (pooled && plan.fills_pool) fill_pool(op, queries, slots, pool);

  Vector scores(length, -HUGE_VAL);
  for (int position = 0; position < length; ++position) {
    if (length <= plan.capacity() || position < plan.leading || position >= length - plan.recent) {
      scores[position] = HUGE_VAL;
    } else if (!pooled || std::binary_search(pool, pool + plan.pool_groups, position / plan.group)) {
      scores[position] = match(queries, first_key(op.cache, slots[position]));
    }
  }
  int32_t& count = op.output.counts[row * op.cache.heads] = 0;
  for (const int position : ranking(scores)) {
    if (count < plan.capacity() && scores[position] != -HUGE_VAL)
      op.output.slots[row * op.cache.heads * op.output.capacity + count++] = slots[position];
  }
}

}  // namespace

void ReferenceBackend::round_entries(const RoundEntries& op) {
  const CacheView& cache = op.cache;
  for (const int32_t slot : std::span(op.slots, op.count)) {
    if (slot == kNoSlot) continue;
    if (op.unrounded.keys != nullptr)
      store({op.unrounded.keys, cache.type, 0, cache.key_dim}, slot, first_key(cache, slot));
    for (const Rows& entries : {Rows{cache.keys, cache.type, 0, cache.heads * cache.key_dim},
                                Rows{cache.values, cache.type, 0, cache.heads * cache.value_dim}})
      store(entries, slot, in_nvfp4(load(entries, slot)));
  }
}

void ReferenceBackend::index(const Index& op) {
  for (const Span& span : op.spans.host) {
    for (int i = 0; i < span.rows && span.first_row + i < op.queries.rows; ++i)
      index_row(op, span.first_row + i, std::span(span.growing_slots, span.first_position + i + 1));
  }
}

}  // namespace hysparse
