#include "model/step.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <tuple>
#include <utility>

#include "plan/lookups.h"

namespace hysparse {
namespace {

constexpr size_t kAlignment = 16;

// Rows of one segment that take part in the same stages: the first `depth` of them.
struct Run {
  size_t segment = 0;
  int32_t begin = 0;
  int32_t end = 0;
  size_t depth = 0;
};

std::vector<Run> runs_by_depth(std::span<const Segment> segments) {
  std::vector<Run> runs;
  for (size_t index = 0; index < segments.size(); ++index) {
    const Segment& segment = segments[index];
    int32_t begin = segment.first_position;
    size_t depth = 0;
    const auto next_stage = [&](int32_t first) {
      const int32_t end = std::min(first, segment.end());
      if (end > begin) runs.push_back({index, std::exchange(begin, end), end, depth});
      ++depth;
    };
    for (const Stages<int32_t>& layer : segment.demand->layers) {
      for (const int32_t first : {layer.input, layer.window, layer.query}) next_stage(first);
    }
    next_stage(segment.demand->goal.outputs_from);
    next_stage(segment.end());
  }
  std::stable_sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) { return a.depth > b.depth; });
  return runs;
}

void count_rows(const std::vector<Run>& runs, size_t layers, Step& step) {
  const auto rows_in_stage = [&](size_t stage) {
    int rows = 0;
    for (const Run& run : runs) rows += run.depth > stage ? run.end - run.begin : 0;
    return rows;
  };
  for (size_t layer = 0; layer < layers; ++layer) {
    step.rows.push_back(
        {rows_in_stage(3 * layer), rows_in_stage(3 * layer + 1), rows_in_stage(3 * layer + 2)});
  }
  step.output_rows = rows_in_stage(3 * layers);
}

template <typename T, typename Source>
void append(std::vector<T>& target, const Source& source, int32_t first, int32_t count) {
  target.insert(target.end(), source.begin() + first, source.begin() + first + count);
}

// For the span last added.
void add_origins(const Run& run, const Segment& segment, Step& step) {
  for (int32_t position = run.begin; position < run.end; ++position) {
    const int32_t row = position - segment.first_position;
    step.origins.push_back(
        {static_cast<int32_t>(run.segment), static_cast<int32_t>(step.original_spans.size()), position,
         segment.store_slots[row],
         segment.window_slots.empty() ? kNoSlot : segment.window_slots[position - segment.window_start],
         segment.tokens_wanted.empty() ? 0 : segment.tokens_wanted[row]});
  }
  step.original_spans.push_back(step.host_spans.back());
}

}  // namespace

Spans Step::spans_of(int row_count) const {
  const auto end = std::partition_point(host_spans.begin(), host_spans.end(),
                                        [&](const Span& span) { return span.first_row < row_count; });
  return {spans, {host_spans.begin(), end}, context_bound, has_gaps ? positions : nullptr};
}

void rearrange(Backend& backend, Step& step, std::span<const int32_t> order, int survivors) {
  const auto overwrite = [&]<typename T>(const T* target, const std::vector<T>& values) {
    if (target == nullptr || values.empty()) return;
    backend.upload(const_cast<T*>(target), values.data(), static_cast<int64_t>(values.size() * sizeof(T)));
  };
  const auto move = [&]<typename T>(const T* target, T RowOrigin::*field) {
    std::vector<T> values;
    for (const int32_t row : order) values.push_back(step.origins[row].*field);
    overwrite(target, values);
  };
  if (!std::ranges::is_sorted(order)) {
    step.has_gaps = true;
    move(step.positions, &RowOrigin::position);
    move(step.growing_slots, &RowOrigin::growing_slot);
    move(step.window_slots, &RowOrigin::window_slot);
    move(step.tokens_wanted, &RowOrigin::tokens_wanted);
  }
  step.host_spans.clear();
  for (int32_t row = 0, current = -1; row < survivors; ++row) {
    const RowOrigin& origin = step.origins[order[row]];
    if (std::exchange(current, origin.span) != origin.span) {
      Span& span = step.host_spans.emplace_back(step.original_spans[origin.span]);
      std::tie(span.first_row, span.rows, span.first_position) = std::tuple(row, 0, origin.position);
    }
    ++step.host_spans.back().rows;
  }
  overwrite(step.spans, step.host_spans);
}

// Arrays with an element for each row go at the front. What they point to follows, and is staged first.
void StepBuilder::begin(std::span<const Segment> segments, size_t span_count) {
  size_t fixed_bytes = span_count * sizeof(Span) + segments.size() * sizeof(Scan) + 10 * kAlignment;
  size_t varying_bytes = 0;
  for (const Segment& segment : segments) {
    fixed_bytes +=
        (6 + lookups_per_token(plan_)) * segment.tokens.size_bytes() + segment.draws.size() * sizeof(Draw);
    varying_bytes += std::span(segment.window_slots).size_bytes() + plan_.layers.size() * sizeof(uint64_t) +
                     std::span(segment.stops).size_bytes() + 3 * kAlignment;
    for (const auto& [edits, mask] : segment.steerings)
      varying_bytes += std::span(edits).size_bytes() + std::span(mask).size_bytes() + 2 * kAlignment;
  }
  next_ = round_up(fixed_bytes, kAlignment);
  host_.resize(next_ + varying_bytes);
  if (host_.size() > capacity_) {
    device_ = backend_.allocate(2 * std::ssize(host_));
    capacity_ = 2 * host_.size();
  }
}

template <typename T>
const T* StepBuilder::stage(const std::vector<T>& values) {
  if (values.empty()) return nullptr;
  const size_t offset = next_;
  std::memcpy(&host_[offset], values.data(), values.size() * sizeof(T));
  next_ += round_up(values.size() * sizeof(T), kAlignment);
  return reinterpret_cast<const T*>(device_.get() + offset);
}

std::vector<int32_t> StepBuilder::add_scans(std::span<const Segment> segments, Step& step) {
  if (plan_.recurrent.empty()) return {};
  std::vector<int32_t> order(segments.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int32_t index) { return segments[index].tokens.size(); });
  std::vector<int32_t> firsts(segments.size());
  int32_t first = 0;
  for (const int32_t index : order) {
    const Segment& segment = segments[index];
    step.host_scans.push_back({first, segment.end() - segment.first_position, segment.state,
                               static_cast<int32_t>(segment.stops.size()), stage(segment.stops)});
    firsts[index] = std::exchange(first, first + step.host_scans.back().rows);
  }
  return firsts;
}

Step StepBuilder::build(std::span<const Segment> segments) {
  const std::vector<Run> runs = runs_by_depth(segments);
  Step step;
  count_rows(runs, segments.front().demand->layers.size(), step);
  begin(segments, runs.size());

  // The sort is stable, so the output rows come first in the segments' order.
  std::vector<const int32_t*> window_tables;
  std::vector<const uint64_t*> frozen_heads;
  std::vector<Draw> draws;
  for (const Segment& segment : segments) {
    frozen_heads.push_back(segment.record != nullptr ? stage(segment.record->frozen_heads) : nullptr);
    window_tables.push_back(stage(segment.window_slots));
    step.context_bound =
        std::max(step.context_bound, static_cast<int32_t>(std::bit_ceil<uint32_t>(segment.end())));
    if (segment.draws.empty()) continue;
    draws.insert(draws.end(), segment.draws.begin(), segment.draws.end());
    auto draw = draws.end() - std::ssize(segment.steerings);
    for (const auto& [edits, mask] : segment.steerings) {
      draw->edit_count = static_cast<int32_t>(edits.size());
      draw->edits = stage(edits);
      draw++->mask = stage(mask);
    }
    step.result_stride = std::max(step.result_stride, 1 + draws.back().top_count);
  }

  const std::vector<int32_t> scan_firsts = add_scans(segments, step);
  std::vector<int32_t> scanned_rows(scan_firsts.empty() ? 0 : step.total_rows());
  std::vector<Token> tokens;
  std::vector<int32_t> lookups;
  std::vector<int32_t> positions;
  std::vector<int32_t> growing_slots;
  std::vector<int32_t> window_slots;
  std::vector<float> tokens_wanted;
  for (const Run& run : runs) {
    const Segment& segment = segments[run.segment];
    const int32_t count = run.end - run.begin;
    step.host_spans.push_back({static_cast<int32_t>(tokens.size()), count, run.begin, segment.window_start,
                               segment.growing_slots, window_tables[run.segment], frozen_heads[run.segment]});
    if (!scanned_rows.empty()) {
      const auto first = scanned_rows.begin() + scan_firsts[run.segment] + run.begin - segment.first_position;
      std::iota(first, first + count, step.host_spans.back().first_row);
    }
    if (segment.record != nullptr) add_origins(run, segment, step);
    if (!segment.tokens_wanted.empty())
      append(tokens_wanted, segment.tokens_wanted, run.begin - segment.first_position, count);
    append(tokens, segment.tokens, run.begin - segment.first_position, count);
    append(growing_slots, segment.store_slots, run.begin - segment.first_position, count);
    if (!segment.window_slots.empty())
      append(window_slots, segment.window_slots, run.begin - segment.window_start, count);
    for (int32_t position = run.begin; position < run.end; ++position) positions.push_back(position);
    add_ngram_rows(plan_, std::bind_front(&Segment::token_at, &segment), run.begin, run.end, lookups);
  }
  add_layer_input_rows(plan_, tokens, lookups);
  next_ = 0;
  step.tokens = stage(tokens);
  step.lookups = stage(lookups);
  step.positions = stage(positions);
  step.growing_slots = stage(growing_slots);
  step.window_slots = stage(window_slots);
  step.tokens_wanted = stage(tokens_wanted);
  step.spans = stage(step.host_spans);
  step.scans = stage(step.host_scans);
  step.scanned_rows = stage(scanned_rows);
  step.draws = stage(draws);
  backend_.upload(device_.get(), host_.data(), std::ssize(host_));
  return step;
}

}  // namespace hysparse
