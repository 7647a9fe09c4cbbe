#include "backend/cuda/attention/attention.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>
#include <vector>

#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/rows.h"
#include "base/integers.h"

namespace hysparse::cuda {

using namespace attention;

namespace {

// Selection takes as many rows at a time as fit in this, and at least one.
constexpr int64_t kSelectionBytes = int64_t{256} << 20;

// Hands out consecutive arrays. With no memory it only adds up their sizes.
class Carver {
 public:
  explicit Carver(void* memory = nullptr) : memory_(static_cast<std::byte*>(memory)) {}

  template <typename T>
  void take(T*& array, int64_t count) {
    array = memory_ == nullptr || count == 0 ? nullptr : reinterpret_cast<T*>(memory_ + bytes_);
    bytes_ += round_up<int64_t>(count * sizeof(T), 16);
  }
  int64_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  int64_t bytes_ = 0;
};

// The sizes of selection's arrays for one row and KV head.
class SelectionLayout {
 public:
  SelectionLayout(const Context& context, const AttendSelect& op)
      : group_(op.attend.queries.cols / op.attend.cache.key_dim / op.attend.cache.heads),
        tensor_cores_(kernel_for(context, op.attend) != Kernel::plain &&
                      op.attend.cache.key_dim <= kWidestScoredHead) {
    const int bound = op.attend.spans.context_bound;
    const int candidates = std::max(0, bound - op.plan.recent);
    Selecting& s = selecting_;
    s = {.plan = op.plan,
         .output = op.output,
         .budget = op.budget,
         .pooling = op.pooling,
         .blocks = op.plan.tokens / op.plan.block};
    const int strips = round_up(ceil_div(bound, kStripKeys), 4);  // the widest tile has four
    if (op.pooling.rows > 0) {
      strips_ = strips;
      s.best_bound = std::max(1, op.plan.tokens / kPooledBlock);
      s.shortlist_bound = round_up(strips / 2, 4);
      return;
    }
    s.best_bound = s.blocks;
    const int least = op.budget.wanted != nullptr ? op.budget.least : op.plan.tokens;
    if (s.blocks == 0 || candidates <= least) return;  // there is nothing to choose between
    s.segment = std::lcm(kStripKeys, op.plan.block);
    const bool ranked = tensor_cores_ && candidates / s.segment > s.blocks;
    strips_ = ranked ? strips : 0;
    s.scored_bound = round_up(ranked ? (s.blocks + 1) * s.segment : candidates, 4);
    s.block_bound = op.plan.block > 1 ? round_up(ceil_div(s.scored_bound, op.plan.block), 4) : 0;
    s.shortlist_bound = round_up(std::max(strips_, s.scored_bound) / 2, 4);
  }

  bool scores_on_tensor_cores() const { return tensor_cores_ && group_ <= kLargestScoredGroup; }

  Selecting carve(Carver& carver, int64_t units, Problem& p) const {
    Selecting s = selecting_;
    p.strips = strips_;
    carver.take(p.normalizers, units * group_);
    carver.take(p.maxima, units * strips_ * group_);
    carver.take(s.segment_scores, units * strips_);
    carver.take(s.best_segments, strips_ > 0 && s.pooling.rows == 0 ? units * s.blocks : 0);
    carver.take(s.token_scores, units * s.scored_bound);
    carver.take(s.block_scores, units * s.block_bound);
    carver.take(s.shortlist, units * s.shortlist_bound);
    carver.take(s.best_blocks, units * s.best_bound);
    return s;
  }

  int64_t bytes(int64_t units) const {
    Carver carver;
    Problem unused;
    carve(carver, units, unused);
    return carver.bytes();
  }

 private:
  int group_;
  bool tensor_cores_;
  int strips_ = 0;
  Selecting selecting_;
};

void carve_partials(Carver& carver, Problem& p) {
  const int64_t count = p.splits > 1 ? int64_t{p.end_row - p.first_row} * p.heads * p.splits : 0;
  carver.take(p.partial_outputs, count * p.partial_stride);
  carver.take(p.partial_normalizers, count);
  carver.take(p.partial_entropies, p.entropies != nullptr ? count : 0);
}

int64_t partial_bytes(Schedule schedule) {
  Carver carver;
  carve_partials(carver, schedule.problem);
  return carver.bytes();
}

void run(const Context& context, Schedule& schedule, Carver carver) {
  Problem& p = schedule.problem;
  carve_partials(carver, p);
  switch (schedule.kernel) {
    case Kernel::plain: launch_plain(context, p); break;
    case Kernel::portable: launch_portable(context, p); break;
    case Kernel::hopper: launch_hopper(context, p, schedule.tile); break;
  }
  if (p.splits > 1) launch_merge(context, p);
}

void run_and_select(const Context& context, Schedule& schedule, const SelectionLayout& layout,
                    Carver carver) {
  Problem& p = schedule.problem;
  const Selecting selecting = layout.carve(carver, int64_t{p.end_row - p.first_row} * p.cache.heads, p);
  run(context, schedule, carver);
  if (selecting.pooling.rows > 0) return launch_pooled_choice(context, p, selecting);
  if (selecting.best_segments != nullptr) launch_segment_choice(context, p, selecting);
  if (selecting.token_scores != nullptr)
    (layout.scores_on_tensor_cores() ? launch_scores : launch_plain_scores)(context, p, selecting);
  launch_token_choice(context, p, selecting);
}

// Whether it only makes the queries and the newest entries that the attention reads.
bool leads_to(const RotateStore& rotation, const Attend& op) {
  const auto fits = [&](const Heads& heads) {
    return heads.input.rows == op.queries.rows && heads.input.type == DType::bf16 &&
           heads.angles.cols % 16 == 0;
  };
  const bool queries =
      !rotation.queries.input || (fits(rotation.queries) && rotation.queries.dim == op.cache.key_dim &&
                                  rotation.query_output.data == op.queries.data);
  const bool entries = !rotation.keys.input || (fits(rotation.keys) && fits(rotation.values) &&
                                                rotation.cache.keys == op.cache.keys &&
                                                (op.selection.slots == nullptr || op.selection.tile == 1));
  return queries && entries;
}

}  // namespace

void attend(Context& context, const Attend& op, const RotateStore* rotation) {
  std::optional<Schedule> schedule;
  if (op.queries.rows > 0) schedule = schedule_rows(context, op, 0, op.queries.rows);
  const bool decodes = schedule && schedule->kernel != Kernel::plain &&
                       suits_decode(context, schedule->problem, schedule->most_keys);
  RotateStore fused;
  if (rotation != nullptr && decodes && leads_to(*rotation, op)) {
    fused = *rotation;
  } else if (rotation != nullptr) {
    rotate_store(context, *rotation);
  }
  if (!fused.queries.input)
    std::tie(fused.queries, fused.query_output) = std::pair(Heads{op.queries, op.cache.key_dim}, Rows());
  if (decodes) return launch_decode(context, schedule->problem, schedule->most_keys, fused);
  if (schedule) run(context, *schedule, Carver(context.scratch(partial_bytes(*schedule))));
}

void attend_select(Context& context, const AttendSelect& op) {
  if (op.rows == 0) return attend(context, op.attend);
  const SelectionLayout layout(context, op);
  const int kv_heads = op.attend.cache.heads;
  const int most_rows = static_cast<int>(std::max<int64_t>(1, kSelectionBytes / layout.bytes(kv_heads)));
  const int block_rows =
      round_up(ceil_div(op.rows, ceil_div(op.rows, most_rows)), std::max(1, op.pooling.rows));

  std::vector<Schedule> schedules;
  for (int row = 0; row < op.rows; row += block_rows)
    schedules.push_back(schedule_rows(context, op.attend, row, std::min(op.rows, row + block_rows)));
  if (op.rows < op.attend.queries.rows)
    schedules.push_back(schedule_rows(context, op.attend, op.rows, op.attend.queries.rows));
  int64_t bytes = 0;
  for (const Schedule& schedule : schedules) bytes = std::max(bytes, partial_bytes(schedule));
  const Carver carver(context.scratch(bytes + layout.bytes(int64_t{block_rows} * kv_heads)));

  for (Schedule& schedule : schedules) {
    if (schedule.problem.first_row < op.rows) {
      run_and_select(context, schedule, layout, carver);
    } else {
      run(context, schedule, carver);
    }
  }
}

}  // namespace hysparse::cuda
