#include "model/sparse_prefill.h"

#include <algorithm>
#include <limits>

namespace hysparse {
namespace {

constexpr int kSamplesPerTile = kTileRows / kRowsPerSample;

// Of one tile: its lists, and their counts.
int64_t tile_words(int64_t kv_heads, const SelectionPlan& plan) {
  return kv_heads * (pooled_capacity(plan, kTileRows) + 1);
}

Span rows_between(Span span, int32_t first, int32_t end) {
  span.first_row += first - span.first_position;
  span.first_position = first;
  span.rows = end - first;
  return span;
}

}  // namespace

SparsePrefill::SparsePrefill(Backend& backend, const Plan& plan, const KeyBudget& keys, int chunk_rows,
                             int32_t* lists, int64_t list_words)
    : backend_(backend), keys_(keys), lists_(lists), list_words_(list_words) {
  int64_t width = 0;
  for (const LayerPlan& layer : plan.layers) {
    if (!layer.reads().empty())
      width = std::max(width, int64_t{layer.attention().heads} * plan.cache_of(layer).key.dim);
  }
  const int64_t samples = ceil_div(chunk_rows, kRowsPerSample);
  spans_ = backend.allocate(chunk_rows * int64_t{sizeof(Span)});
  sampled_span_ = backend.allocate(sizeof(Span));
  samples_ = backend.allocate(bytes_of(backend.traits().activation_type, samples * width));
  positions_ = backend.allocate(samples * int64_t{sizeof(int32_t)});
  wanted_ = backend.allocate(samples * int64_t{sizeof(float)});
}

int64_t SparsePrefill::least_words(const Plan& plan, const KeyBudget& keys) {
  return tile_words(std::ranges::max(plan.caches, {}, &CachePlan::heads).heads, keys.plan());
}

template <typename T>
const T* SparsePrefill::upload(const Buffer& target, const std::vector<T>& values) {
  backend_.upload(target.get(), values.data(), static_cast<int64_t>(std::span(values).size_bytes()));
  return reinterpret_cast<const T*>(target.get());
}

Attend SparsePrefill::part_of(const Attend& op, std::span<const Span> spans) {
  const int first = spans.front().first_row;
  const int rows = spans.back().first_row + spans.back().rows - first;
  host_spans_.assign(spans.begin(), spans.end());
  for (Span& span : host_spans_) span.first_row -= first;
  Attend part = op;
  part.spans = {upload(spans_, host_spans_), host_spans_, op.spans.context_bound};
  for (Rows* each : {&part.queries, &part.gates, &part.output, &part.entropies}) {
    if (*each) *each = each->slice(first, rows);
  }
  return part;
}

SelectionView SparsePrefill::select(const Attend& tiles, int32_t context) {
  const Span& span = tiles.spans.host.front();
  const int rows = span.rows / kRowsPerSample;
  std::vector<int32_t> positions;
  std::vector<float> wanted;
  SelectionPlan plan{0, 1, keys_.recent_tokens};
  for (int row = 0; row < rows; ++row) {
    const int tokens =
        tokens_selected(keys_, context, positions.emplace_back(span.first_position + row * kRowsPerSample));
    wanted.push_back(static_cast<float>(tokens));
    plan.tokens = std::max(plan.tokens, tokens);
  }
  const Rows& queries = tiles.queries;
  const Rows samples{samples_.get(), queries.type, rows, queries.cols};
  backend_.move_columns(
      {.input = {queries.data, queries.type, rows, kRowsPerSample * queries.cols}, .output = samples});

  const std::vector<Span> sampled{{0, rows, span.first_position, 0, span.growing_slots}};
  const int capacity = pooled_capacity(plan, kTileRows);
  const int64_t lists = int64_t{rows / kSamplesPerTile} * tiles.cache.heads;
  const SelectionView selection{lists_, lists_ + lists * capacity, capacity, kTileRows};
  backend_.attend_select(
      {.attend = {.queries = samples,
                  .spans = {upload(sampled_span_, sampled), sampled, span.first_position + span.rows,
                            upload(positions_, positions)},
                  .cache = tiles.cache,
                  .scale = tiles.scale,
                  .sinks = tiles.sinks,
                  .output = tiles.output.slice(0, rows)},  // nothing reads it before the tiles write theirs
       .plan = plan,
       .rows = rows,
       .output = selection,
       .budget = {upload(wanted_, wanted)},
       .pooling = {kSamplesPerTile}});
  return selection;
}

void SparsePrefill::attend(const Attend& op, std::span<const SkipRecord* const> records) {
  std::vector<Span> dense;
  const auto attend_dense = [&] {
    if (!dense.empty()) backend_.attend(part_of(op, dense));
    dense.clear();
  };
  for (size_t index = 0; index < records.size(); ++index) {
    const Span& span = op.spans.host[index];
    const SkipRecord* record = records[index];
    const int32_t end = span.first_position + span.rows;
    const Tiles tiles = (record != nullptr ? record->tiles : Tiles()).within(span.first_position, end);
    if (span.first_position < tiles.begin)
      dense.push_back(rows_between(span, span.first_position, tiles.begin));
    if (record == nullptr || tiles.begin == tiles.end) continue;
    attend_dense();
    // As if every tile were at an edge of the prompt, where it reads most.
    SelectionPlan widest = keys_.plan();
    widest.tokens = tokens_selected(keys_, std::numeric_limits<int32_t>::max(), tiles.end);
    const auto most_rows = static_cast<int32_t>(
        std::min<int64_t>(span.rows, list_words_ / tile_words(op.cache.heads, widest) * kTileRows));
    for (int32_t first = tiles.begin; first < tiles.end; first += most_rows) {
      const Span rows = rows_between(span, first, std::min(tiles.end, first + most_rows));
      Attend part = part_of(op, {&rows, 1});
      part.frozen = {};
      part.selection = select(part, record->context);
      backend_.attend(part);
    }
    if (tiles.end < end) dense.push_back(rows_between(span, tiles.end, end));
  }
  attend_dense();
}

}  // namespace hysparse
