#include "model/workspace.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace hysparse {
namespace {

constexpr int64_t kScratchAlignment = 256;
constexpr int64_t kMostScratchArrays = 20;  // of one sublayer

}  // namespace

Rows Scratch::take(int rows, int cols, DType type) {
  const int64_t bytes = round_up(bytes_of(type, int64_t{rows} * cols), kScratchAlignment);
  if (bytes > left_) throw std::logic_error("a sublayer takes more scratch than it says");
  left_ -= bytes;
  return {cols > 0 ? std::exchange(next_, next_ + bytes) : nullptr, type, rows, cols};
}

Workspace::Workspace(Backend& backend, const Plan& plan, const ModelWeights& weights, int chunk_rows) {
  const auto bytes = [&](int64_t count) { return buffers_.emplace_back(backend.allocate(count)).get(); };
  const auto rows_of = [&](int64_t cols, DType type) {
    return Activations{bytes(bytes_of(type, chunk_rows * cols)), type};
  };
  const DType type = backend.traits().activation_type;
  int64_t row_scratch = weights.input->scratch_bytes(type);
  for (const auto& layer : weights.layers) {
    for (const auto& sublayer : layer) row_scratch = std::max(row_scratch, sublayer->scratch_bytes(type));
  }
  int64_t for_extras = 0;
  for (const auto& [weight, extras] : weights.extras) {
    const int64_t ordered = extras.order != nullptr ? bytes_of(type, weight->shape().cols) : 0;
    const int64_t added = extras.down != nullptr ? extras.down->shape().rows + weight->shape().rows : 0;
    for_extras = std::max(for_extras, ordered + bytes_of(DType::f32, added));
  }
  row_scratch += for_extras;
  int64_t lists = 0;
  int64_t selected = 0;
  int64_t pooled = 0;
  for (const LayerPlan& layer : plan.layers) {
    const auto* attention = layer.find<AttentionPlan>();
    if (attention == nullptr || attention->selected() == 0) continue;
    lists = std::max<int64_t>(lists, attention->cache(plan).heads);
    selected = std::max<int64_t>(selected, attention->selected());
    if (attention->index) pooled = attention->index->pool_groups;
  }

  streams = rows_of(int64_t{plan.streams} * plan.hidden, DType::f32);
  shares = rows_of(plan.streams, DType::f32);
  normed = rows_of(plan.hidden, type);
  update = rows_of(plan.hidden, type);
  embedded = rows_of(plan.find<LayerInputPlan>() != nullptr ? plan.hidden : 0, type);
  for (const Rotation& rotation : plan.rotations)
    angles.push_back(rows_of(2 * std::ssize(rotation.frequencies), DType::f32));
  selection.slots = static_cast<int32_t*>(rows_of(lists * selected, DType::f32).data);
  selection.counts = static_cast<int32_t*>(rows_of(lists, DType::f32).data);
  pool = static_cast<int32_t*>(rows_of(pooled, DType::f32).data);
  const int64_t scratch_bytes = chunk_rows * row_scratch + kMostScratchArrays * kScratchAlignment;
  scratch = {bytes(scratch_bytes), scratch_bytes, type};
  logit_rows = std::min(chunk_rows, std::max(64, chunk_rows / 64));
  logits = {bytes(bytes_of(DType::f32, int64_t{logit_rows} * plan.vocab_size)), DType::f32};
  results = reinterpret_cast<Alternative*>(
      bytes(int64_t{chunk_rows} * (1 + kMaxTopLogprobs) * int64_t{sizeof(Alternative)}));
}

}  // namespace hysparse
