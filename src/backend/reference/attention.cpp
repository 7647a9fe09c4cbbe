#include "backend/reference/reference.h"
#include "backend/reference/vectors.h"

namespace hysparse {

using namespace reference;

namespace {

// The query heads of one row that share a KV head.
struct Group {
  const Span& span;
  int64_t row;
  int position;
  int kv_head;
  int first_head;
  int end_head;
};

template <typename Visit>
void for_each_group(const Attend& op, int rows, Visit visit) {
  const int size = op.queries.cols / op.cache.key_dim / op.cache.heads;
  for (const Span& span : op.spans.host) {
    for (int i = 0; i < span.rows && span.first_row + i < rows; ++i) {
      for (int kv = 0; kv < op.cache.heads; ++kv) {
        visit(Group{span, span.first_row + i, span.first_position + i, kv, kv * size, (kv + 1) * size});
      }
    }
  }
}

std::span<const int32_t> slots_read(const Attend& op, const Group& group) {
  if (op.selection.slots != nullptr) {
    const int64_t index = group.row * op.cache.heads + group.kv_head;
    return {op.selection.slots + index * op.selection.capacity,
            static_cast<size_t>(op.selection.counts[index])};
  }
  if (op.window == 0) return {group.span.growing_slots, static_cast<size_t>(group.position) + 1};
  const int first = std::max(0, group.position - op.window + 1);
  return {group.span.window_slots + (first - group.span.window_start),
          static_cast<size_t>(group.position + 1 - first)};
}

// One for each slot read.
Vector scores_of(const Attend& op, const Group& group, int64_t head) {
  const CacheView& cache = op.cache;
  const Vector query = load(op.queries.type, op.queries.row(group.row), head * cache.key_dim, cache.key_dim);
  Vector logits;
  for (const int64_t slot : slots_read(op, group)) {
    const Vector key =
        load(cache.type, cache.keys, (slot * cache.heads + group.kv_head) * cache.key_dim, cache.key_dim);
    logits.push_back(dot(query, key.data()) * op.scale);
  }
  return logits;
}

// One for each slot read, and then the sink's.
Vector probabilities(const Attend& op, const Group& group, int64_t head) {
  Vector logits = scores_of(op, group, head);
  if (op.squared) {
    for (double& logit : logits) logit = 2 * std::log(std::max(logit, 0.0));
  }
  if (op.sinks != nullptr) logits.push_back(op.sinks[head]);
  return softmax(logits);
}

void attend_head(const Attend& op, const Group& group, int64_t head) {
  const CacheView& cache = op.cache;
  const int dim = cache.value_dim;
  const Vector weights = probabilities(op, group, head);
  Vector output(dim);
  auto weight = weights.begin();
  for (const int64_t slot : slots_read(op, group)) {
    add_scaled(output, *weight++,
               load(cache.type, cache.values, (slot * cache.heads + group.kv_head) * dim, dim));
  }
  if (op.gates) {
    const int width = op.gates.cols == op.output.cols ? dim : 1;
    const Vector gates = load(op.gates.type, op.gates.row(group.row), head * width, width);
    for (int d = 0; d < dim; ++d) output[d] *= sigmoid(gates[d % width]);
  }
  if (op.accumulate) add_scaled(output, 1, load(op.output.type, op.output.row(group.row), head * dim, dim));
  store(op.output.type, op.output.row(group.row), head * dim, output);
}

void select(const AttendSelect& op, const Group& group) {
  const int block = op.plan.block;
  const int candidates = std::max(0, group.position + 1 - op.plan.recent);
  Vector scores(ceil_div(candidates, block), -HUGE_VAL);
  for (int head = group.first_head; head < group.end_head; ++head) {
    const Vector weights = (op.attend.squared ? scores_of : probabilities)(op.attend, group, head);
    for (int j = 0; j < candidates; ++j) scores[j / block] = std::max(scores[j / block], weights[j]);
  }
  std::vector<int> best = ranking(scores);
  best.resize(std::min<size_t>(best.size(), op.plan.tokens / block));

  const int64_t index = group.row * op.attend.cache.heads + group.kv_head;
  int32_t* slots = op.output.slots + index * op.output.capacity;
  int count = 0;
  for (const int b : best) {
    for (int j = b * block; j < std::min(candidates, (b + 1) * block); ++j)
      slots[count++] = group.span.growing_slots[j];
  }
  for (int j = candidates; j <= group.position; ++j) slots[count++] = group.span.growing_slots[j];
  op.output.counts[index] = count;
}

}  // namespace

void ReferenceBackend::attend(const Attend& op) {
  for_each_group(op, op.queries.rows, [&](const Group& group) {
    for (int head = group.first_head; head < group.end_head; ++head) attend_head(op, group, head);
  });
}

void ReferenceBackend::attend_select(const AttendSelect& op) {
  attend(op.attend);
  for_each_group(op.attend, op.rows, [&](const Group& group) { select(op, group); });
}

}  // namespace hysparse
