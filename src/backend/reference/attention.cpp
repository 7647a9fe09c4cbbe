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
        const int row = span.first_row + i;
        const int position =
            op.spans.positions != nullptr ? op.spans.positions[row] : span.first_position + i;
        visit(Group{span, row, position, kv, kv * size, (kv + 1) * size});
      }
    }
  }
}

std::vector<int64_t> entries_read(const Attend& op, const Group& group) {
  const CacheView& cache = op.cache;
  const int head = group.kv_head;
  std::vector<int64_t> entries;
  if (op.selection.slots != nullptr) {
    const int rows = op.selection.rows_per_list();
    const int64_t index =
        group.row / rows * cache.heads + (op.selection_heads != nullptr ? op.selection_heads[head] : head);
    for (int i = 0; i < op.selection.counts[index] - (rows - 1 - group.row % rows); ++i)
      entries.push_back(cache.entry(op.selection.slots[index * op.selection.capacity + i], head));
    return entries;
  }
  const Span& span = group.span;
  const auto window_slot = [&](int position) { return span.window_slots[position - span.window_start]; };
  const bool frozen = op.frozen.recent > 0 && (span.frozen_heads[op.frozen.layer] >> head & 1) != 0;
  for (int position = 0; position <= group.position; ++position) {
    const int age = group.position - position;
    if (op.window > 0) {
      if (age < op.window && position >= span.window_start)
        entries.push_back(cache.entry(window_slot(position), head));
    } else if (!frozen || position < op.frozen.first) {
      entries.push_back(cache.entry(span.growing_slots[position], head));
    } else if (age < op.frozen.recent &&
               (cache.recent_head_pages == nullptr || position >= span.window_start)) {
      entries.push_back(cache.recent_head_pages != nullptr
                            ? cache.entry_in(cache.recent_head_pages, window_slot(position), head)
                            : cache.entry(span.growing_slots[position], head));
    }
  }
  return entries;
}

// One for each entry read.
Vector scores_of(const Attend& op, const Group& group, int64_t head) {
  const CacheView& cache = op.cache;
  const Vector query = load(op.queries.type, op.queries.row(group.row), head * cache.key_dim, cache.key_dim);
  std::vector<float> key(cache.key_dim);
  Vector logits;
  for (const int64_t entry : entries_read(op, group)) {
    const Rows keys{cache.keys, cache.type, 0, cache.key_dim};
    decode(keys.type, keys.row(entry), keys.cols, key.data());
    logits.push_back(dot(query, key.data()) * op.scale);
  }
  return logits;
}

// One for each entry read, and then the sink's.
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
  const std::vector<int64_t> entries = entries_read(op, group);
  if (op.entropies) {
    double entropy = 0;
    for (const double weight : weights) entropy -= weight > 0 ? weight * std::log(weight) : 0;
    store(DType::f32, op.entropies.row(group.row), head,
          {entropy / std::log(std::max<size_t>(entries.size(), 2))});
  }
  Vector output(dim);
  std::vector<float> value(dim);
  for (size_t i = 0; i < entries.size(); ++i) {
    const Rows values{cache.values, cache.type, 0, dim};
    decode(values.type, values.row(entries[i]), dim, value.data());
    for (int d = 0; d < dim; ++d) output[d] += weights[i] * value[d];
  }
  if (op.gates) {
    const int width = op.gates.cols == op.output.cols ? dim : 1;
    const Vector gates = load(op.gates.type, op.gates.row(group.row), head * width, width);
    for (int d = 0; d < dim; ++d) output[d] *= sigmoid(gates[d % width]);
  }
  if (op.accumulate) add_scaled(output, 1, load(op.output.type, op.output.row(group.row), head * dim, dim));
  store(op.output.type, op.output.row(group.row), head * dim, output);
}

int blocks_taken(const AttendSelect& op, const Group& group) {
  const SelectionBudget& budget = op.budget;
  if (budget.wanted == nullptr) return op.plan.tokens / op.plan.block;
  double wanted = budget.wanted[group.row];
  if (budget.entropy_weight != 0) {
    const Vector entropies = load(DType::f32, op.attend.entropies.row(group.row), group.first_head,
                                  group.end_head - group.first_head);
    wanted *= 1 + budget.entropy_weight * (2 * mean(entropies) - 1);
  }
  return static_cast<int>(std::clamp<double>(std::round(wanted), budget.least, op.plan.tokens));
}

void select(const AttendSelect& op, const Group& group) {
  const int block = op.plan.block;
  const int candidates = std::max(0, group.position + 1 - op.plan.recent);
  Vector scores(ceil_div(candidates, block), -HUGE_VAL);
  for (int head = group.first_head; head < group.end_head; ++head) {
    const Vector weights = (op.attend.squared ? scores_of : probabilities)(op.attend, group, head);
    for (int j = 0; j < candidates; ++j) scores[j / block] = std::max(scores[j / block], weights[j]);
  }
  std::fill_n(scores.begin(), std::min(op.budget.leading, candidates), HUGE_VAL);
  const size_t taken = std::min<size_t>(scores.size(), blocks_taken(op, group));
  if (block > 1 && taken > 0) {
    const double last = scores[ranking(scores)[taken - 1]];
    std::ranges::replace_if(
        scores,
        [&](double score) {
          return std::fabs(op.attend.squared ? score - last : std::log(score / last)) <= kBlockTie;
        },
        last);
  }
  std::vector<int> best = ranking(scores);
  best.resize(taken);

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

// The group is that of the list's first row.
void select_pooled(const AttendSelect& op, const Group& first) {
  const int blocks = std::max(0, first.position + 1 - op.plan.recent) / kPooledBlock;
  Vector scores(blocks);
  for_each_group(op.attend, op.rows, [&](const Group& group) {
    if (group.row / op.pooling.rows != first.row / op.pooling.rows) return;
    if (!op.pooling.heads && group.kv_head != first.kv_head) return;
    for (int head = group.first_head; head < group.end_head; ++head) {
      const Vector weights = probabilities(op.attend, group, head);
      for (size_t block = 0; block < scores.size(); ++block)
        scores[block] += std::ranges::max(std::span(weights).subspan(block * kPooledBlock, kPooledBlock));
    }
  });
  if (blocks > 0) scores.front() = HUGE_VAL;
  std::vector<int> best = ranking(scores);
  best.resize(std::min(blocks, std::max(1, blocks_taken(op, first) / kPooledBlock)));
  std::ranges::sort(best);

  const int64_t index = first.row / op.pooling.rows * op.attend.cache.heads + first.kv_head;
  int32_t* const slots = op.output.slots + index * op.output.capacity;
  const auto slot_at = [&](int position) { return first.span.growing_slots + position; };
  int32_t* next = slots;
  for (const int block : best) next = std::copy_n(slot_at(block * kPooledBlock), kPooledBlock, next);
  next = std::copy(slot_at(blocks * kPooledBlock), slot_at(first.position + op.output.tile), next);
  op.output.counts[index] = static_cast<int32_t>(next - slots);
}

}  // namespace

void ReferenceBackend::attend(const Attend& op) {
  for_each_group(op, op.queries.rows, [&](const Group& group) {
    for (int head = group.first_head; head < group.end_head; ++head) attend_head(op, group, head);
  });
}

void ReferenceBackend::attend_select(const AttendSelect& op) {
  attend(op.attend);
  for_each_group(op.attend, op.rows, [&](const Group& group) {
    if (op.pooling.rows == 0) return select(op, group);
    if (group.row % op.pooling.rows == 0) select_pooled(op, group);
  });
}

}  // namespace hysparse
