#include "backend/cuda/attention/schedule.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include "base/integers.h"

namespace hysparse::cuda::attention {
namespace {

constexpr int64_t kMostPartialBytes = int64_t{96} << 20;
constexpr int kMostSplits = 512;

Problem problem_of(const Attend& op, int first_row, int end_row) {
  Problem p;
  p.queries = op.queries.data;
  p.output = op.output.data;
  p.gates = op.gates.data;
  p.sinks = op.sinks;
  p.spans = op.spans.data;
  p.cache = op.cache;
  p.selection = op.selection;
  p.selection_heads = op.selection_heads;
  p.entropies = op.entropies.as<float>();
  p.type = op.queries.type;
  p.span_count = static_cast<int>(op.spans.host.size());
  p.tallest_span =
      static_cast<int>(std::ranges::max_element(op.spans.host, {}, &Span::rows) - op.spans.host.begin());
  p.first_row = first_row;
  p.end_row = end_row;
  p.heads = op.queries.cols / op.cache.key_dim;
  p.group = p.heads / op.cache.heads;
  p.group_inverse = ceil_div(uint32_t{1} << 31, p.group);
  if (op.selection.slots == nullptr) {
    p.window = op.window;
    p.positions = op.spans.positions;
    if (op.window == 0 && op.frozen.recent > 0) p.frozen = op.frozen;
  }
  p.scale = op.scale * std::numbers::log2e_v<float>;
  p.element_gates = op.gates && op.gates.cols == op.output.cols;
  p.accumulate = op.accumulate;
  p.squared = op.squared;
  p.partial_stride = round_up(op.cache.value_dim, 4);
  return p;
}

int count_row_tiles(const Attend& op, const Problem& p, int tile_rows) {
  if (const int rows = p.selection.rows_per_list(); p.selection.slots != nullptr)
    return (p.end_row - p.first_row) / rows * ceil_div(rows * p.group, tile_rows);
  int tiles = 0;
  for (const Span& span : op.spans.host) {
    const int rows = std::min(span.first_row + span.rows, p.end_row) - std::max(span.first_row, p.first_row);
    tiles += ceil_div(std::max(rows, 0) * p.group, tile_rows);
  }
  return tiles;
}

int most_keys(const Attend& op, const Problem& p, int tile_rows) {
  if (p.selection.slots != nullptr) return std::min(p.selection.capacity, op.spans.context_bound);
  if (p.window == 0) return op.spans.context_bound;
  const bool single_rows = p.end_row - p.first_row <= p.span_count;
  const int tokens = single_rows ? 1 : ceil_div(tile_rows, p.group);
  return static_cast<int>(std::min<int64_t>(int64_t{p.window} + tokens - 1, op.spans.context_bound));
}

// A wide tile halves the traffic of keys, but only pays if it is mostly full and there is work for every SM.
TileShape hopper_tile(const Context& context, const Attend& op, const Problem& p) {
  const TileShape wide = wide_tile(p.cache.key_dim);
  const TileShape narrow = narrow_tile(p.cache.key_dim);
  if ((p.entropies != nullptr || p.frozen.recent > 0) && !wide_tile_serves_skipping(p.cache.value_dim))
    return narrow;
  const int64_t narrow_tiles = count_row_tiles(op, p, narrow.rows);
  const int64_t wide_tiles = count_row_tiles(op, p, wide.rows);
  const int64_t key_tiles = ceil_div(most_keys(op, p, wide.rows), wide.keys);
  const bool full = 4 * wide_tiles <= 3 * narrow_tiles;
  return full && wide_tiles * p.cache.heads * key_tiles >= 4 * context.sm_count ? wide : narrow;
}

int resident_items(const Context& context, const Schedule& schedule) {
  switch (schedule.kernel) {
    case Kernel::plain: return 32 * context.sm_count;
    case Kernel::portable: return (schedule.problem.cache.key_dim <= 128 ? 3 : 2) * context.sm_count;
    case Kernel::hopper: break;
  }
  return context.sm_count;
}

// Costs are in the time of one tile of keys. Starting an item costs about two, and so does a merge.
int cheapest_splits(int64_t tiles, int key_tiles, int resident, int most) {
  int best = 1;
  int64_t least_cost = std::numeric_limits<int64_t>::max();
  for (int splits = 1; splits <= most; ++splits) {
    const int64_t overhead = splits == 1 ? 2 : 4;
    const int64_t cost = ceil_div(tiles * splits, resident) * (ceil_div(key_tiles, splits) + overhead);
    if (cost < least_cost) {
      least_cost = cost;
      best = splits;
    }
  }
  return best;
}

void split_keys(const Context& context, const Attend& op, Schedule& schedule) {
  Problem& p = schedule.problem;
  const int64_t tiles = int64_t{p.row_tiles} * p.cache.heads * p.value_parts;
  schedule.most_keys = most_keys(op, p, schedule.tile.rows);
  const int key_tiles = ceil_div(schedule.most_keys, schedule.tile.keys);
  const int resident = resident_items(context, schedule);
  const int64_t split_bytes = int64_t{p.end_row - p.first_row} * p.heads * (p.partial_stride + 1) * 4;
  const int most = static_cast<int>(
      std::max<int64_t>(1, std::min<int64_t>({kMostPartialBytes / split_bytes, kMostSplits, key_tiles})));
  p.splits = cheapest_splits(tiles, key_tiles, resident, most);

  // The launch cannot know how many heads are frozen. With twice the splits, half of the heads occupy the
  // GPU. More splits serve other shares as well, but pay only while they stay long.
  if (p.frozen.recent > 0) {
    constexpr int kLeastTiles = 4;
    constexpr int kAmpleTiles = 32;
    const int wanted = std::min(std::max(2 * p.splits, key_tiles / kAmpleTiles), key_tiles / kLeastTiles);
    p.splits = std::max(p.splits, std::min({wanted, most, resident / (p.row_tiles * p.value_parts)}));
  }

  // Nor can it know how long each sequence of a batch is. So that one long context among short ones
  // still spreads over the GPU, it gets many splits, and the short ones leave most of theirs empty.
  constexpr int kLongSplitTiles = 96;
  const int spread = std::min({key_tiles / kLongSplitTiles, most, resident});
  if (p.span_count > 1 && spread > p.splits) {
    p.splits = spread;
    p.least_split_tiles = 8;
  }
  p.items = static_cast<int>(tiles * p.splits);
}

}  // namespace

Kernel kernel_for(const Context& context, const Attend& op) {
  int bytes = 0;
  const auto measure = [&](int key_dim, int value_dim) { bytes = portable_bytes(key_dim, value_dim); };
  if (op.queries.type != DType::bf16 || !with_head_sizes(op.cache, measure)) return Kernel::plain;
  if (context.hopper && !op.squared) return Kernel::hopper;
  return bytes <= context.shared_bytes ? Kernel::portable : Kernel::plain;
}

Schedule schedule_rows(const Context& context, const Attend& op, int first_row, int end_row) {
  Schedule schedule{kernel_for(context, op), kPlainTile, problem_of(op, first_row, end_row)};
  if (schedule.kernel != Kernel::plain)
    schedule.problem.value_parts = ceil_div(op.cache.value_dim, kMostValueColumns);
  if (schedule.kernel == Kernel::portable) schedule.tile = kPortableTile;
  if (schedule.kernel == Kernel::hopper) schedule.tile = hopper_tile(context, op, schedule.problem);
  schedule.problem.row_tiles = count_row_tiles(op, schedule.problem, schedule.tile.rows);
  split_keys(context, op, schedule);
  return schedule;
}

}  // namespace hysparse::cuda::attention
