#include "backend/cuda/indexer/indexer.h"

#include <algorithm>

namespace hysparse::cuda {

// Batches are as large as this lets them be, in the rows' arrays and again in the spans' summaries.
constexpr int64_t kIndexBytes = int64_t{128} << 20;

void index(Context& context, const Index& op) {
  const IndexPlan& plan = op.plan;
  const int bound = op.spans.context_bound;
  const bool fills = plan.fills_pool && bound > plan.pool_tokens();
  IndexBatch batch{.op = op, .type = op.queries.type, .most_groups = fills ? ceil_div(bound, plan.group) : 0};
  batch.stride = round_up(std::max(std::min(bound, plan.pool_tokens()), batch.most_groups), 4);
  const int64_t query_bytes = bytes_of(batch.type, plan.heads * op.cache.key_dim);
  const int64_t summary_bytes = bytes_of(batch.type, int64_t{batch.most_groups} * op.cache.key_dim);
  const auto fitting = [](int64_t bytes, int64_t most) {
    return static_cast<int>(std::max<int64_t>(std::min(kIndexBytes / std::max<int64_t>(bytes, 1), most), 1));
  };
  const int most_rows = fitting(query_bytes + 4 * (batch.stride + plan.tokens), op.queries.rows);
  const int most_spans = fitting(summary_bytes, std::ssize(op.spans.host));

  Layout layout;
  const int64_t queries = layout.add(most_rows * query_bytes);
  const int64_t summaries = layout.add(most_spans * summary_bytes);
  const int64_t scores = layout.add(int64_t{4} * most_rows * batch.stride);
  const int64_t best = layout.add(int64_t{4} * most_rows * plan.tokens);
  void* memory = context.scratch(layout.bytes());
  batch.queries = at_offset<void>(memory, queries);
  batch.summaries = at_offset<void>(memory, summaries);
  batch.scores = at_offset<float>(memory, scores);
  batch.best = at_offset<int32_t>(memory, best);

  const auto end_of = [&](int span) { return op.spans.host[span].first_row + op.spans.host[span].rows; };
  for (; batch.first_row < op.queries.rows; batch.first_row += batch.rows) {
    while (end_of(batch.first_span) <= batch.first_row) ++batch.first_span;
    const int end = std::min(batch.first_row + most_rows, op.queries.rows);
    batch.spans = 1;
    while (batch.spans < most_spans && end_of(batch.first_span + batch.spans - 1) < end) ++batch.spans;
    batch.rows = std::min(end, end_of(batch.first_span + batch.spans - 1)) - batch.first_row;
    round_queries(context, batch);
    if (fills) {
      summarise_groups(context, batch);
      fill_pools(context, batch);
    }
    select_from_pools(context, batch);
  }
}

}  // namespace hysparse::cuda
