// How rows leave a step. The survivors move to the front, in order, so later layers again work on the first
// rows. Those that left lie behind them with their state frozen, and still supply keys and values.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/skipping.h"

namespace hysparse {

bool SkippingStep::leaves(int layer, int row, std::span<const Progress> progress) {
  const DepthPolicy& depth = *policy().depth;
  SkipRecord& record = record_of(row);
  if (!may_leave(policy(), record.context, position_of(row))) return false;
  if (layer + 1 == depth.max_layers) return true;
  const float gain = depth.estimate_after(layer + 1)(progress[row].entropy, progress[row].change);
  if (!(gain < depth.least_gain)) return false;
  record.confidence.add(std::exp(-gain));
  return true;
}

bool SkippingStep::let_rows_leave(const Pass& pass, std::span<const Progress> progress) {
  const int layer = pass.layer;
  const SelectionView& selection = pass.selection;
  const int rows = step_.rows[layer].query;
  std::vector<int32_t> order;
  std::vector<int32_t> leavers;
  for (int row = 0; row < rows; ++row) (leaves(layer, row, progress) ? leavers : order).push_back(row);
  if (leavers.empty()) return false;
  const auto survivors = static_cast<int>(order.size());
  shared_.depths_[layer + 1] += rows - survivors;
  left_ += rows - survivors;

  order.insert(order.end(), leavers.begin(), leavers.end());
  const bool moved = permute(pass, order);
  if (moved && selection.slots != nullptr) {
    const int lists = shared_.plan_.cache_of(shared_.plan_.layers[policy().selection->anchors[0]]).heads;
    backend_.permute_rows({{selection.slots, DType::f32, rows, lists * selection.capacity}, shared_.words_});
    backend_.permute_rows({{selection.counts, DType::f32, rows, lists}, shared_.words_});
  }
  rearrange(backend_, step_, order_, survivors);
  for (size_t later = layer + 1; later < demanded_.size(); ++later) {
    // Some rows now store window entries that nothing reads, since the stages no longer nest.
    const int stored = demanded_[later].input > 0 ? step_.total_rows() : 0;
    const auto first = order_.begin();
    const auto end = std::lower_bound(first, first + survivors, demanded_[later].query);
    step_.rows[later] = {stored, stored, static_cast<int>(end - first)};
  }
  return moved;
}

// Of the first rows of the streams. The order stays in `words_`.
bool SkippingStep::permute(const Pass& pass, const std::vector<int32_t>& order) {
  if (std::ranges::is_sorted(order)) return false;
  const auto rows = static_cast<int>(order.size());
  backend_.upload(shared_.words_, order.data(), static_cast<int64_t>(std::span(order).size_bytes()));
  backend_.permute_rows({pass.residual.streams(rows), shared_.words_});
  const std::vector<int32_t> before = order_;
  for (int row = 0; row < rows; ++row) order_[row] = before[order[row]];
  return true;
}

bool SkippingStep::outputs_moved() const {
  for (int row = 0; row < step_.output_rows; ++row) {
    if (order_[row] != row) return true;
  }
  return false;
}

void SkippingStep::after_layers(Pass& pass) {
  if (!outputs_moved()) return;
  std::vector<int32_t> order(order_.size());
  for (size_t row = 0; row < order_.size(); ++row) order[order_[row]] = static_cast<int32_t>(row);
  permute(pass, order);
}

}  // namespace hysparse
