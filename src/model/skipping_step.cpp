// What a step asks of each operation under a policy, and what it notes of the results.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "model/skipping.h"

namespace hysparse {

SkippingStep::SkippingStep(Skipping& skipping, std::span<const Segment> segments, Step& step)
    : shared_(skipping),
      backend_(skipping.backend_),
      segments_(segments),
      step_(step),
      phase_(segments.front().phase),
      demanded_(step.rows),
      order_(step.total_rows()),
      trace_(skipping.tracing() ? step.rows.size() : 0) {
  std::iota(order_.begin(), order_.end(), 0);
  for (int row = 0; row < step.total_rows() && !any_may_leave_; ++row)
    any_may_leave_ = may_leave(policy(), record_of(row).context, position_of(row));
}

bool SkippingStep::replayable() const {
  return phase_ == Phase::generated && !any_may_leave_ && !shared_.tracing();
}

int SkippingStep::most_ffn_rows(int rows) const {
  return left_ > 0 && policy().bucket_size > 0 ? std::min(rows, policy().bucket_size) : rows;
}

bool SkippingStep::watches_range(int layer) const {
  return phase_ != Phase::generated && policy().range && policy().range->layer == layer;
}

bool SkippingStep::measures(int layer) const {
  return (shared_.tracing() && is_ordinary(shared_.plan_)) || watches_range(layer) ||
         (any_may_leave_ && policy().depth->checks_after(layer + 1));
}

Rows SkippingStep::entropies(int layer) const {
  return {shared_.entropies_, DType::f32, step_.rows[layer].query,
          shared_.plan_.layers[layer].attention().heads};
}

void SkippingStep::adjust(int layer, Attend& op) const {
  const bool anchor = shared_.selects(phase_) && plan().layers[layer].attention().selection;
  if (phase_ == Phase::warmup || measures(layer) || (anchor && policy().selection->entropy_weight > 0))
    op.entropies = entropies(layer);
  if (op.selection.slots != nullptr) {
    op.selection_heads = shared_.selection_heads_[layer];
  } else if (policy().heads && phase_ != Phase::warmup && op.window == 0 && !anchor) {
    op.frozen = {layer, policy().heads->first_tokens, policy().heads->recent_tokens};
  }
}

void SkippingStep::before(Pass& /*pass*/, AttendSelect& op) {
  if (!shared_.selects(phase_)) return;
  const SelectionPolicy& selection = *policy().selection;
  op.output = shared_.selection_;
  op.budget = {step_.tokens_wanted, selection.keys.min_tokens, selection.entropy_weight, kSinkTokens};
  if (selection.pooled) op.pooling = {1, true};
}

const SkipRecord* SkippingStep::sparse_record(int layer, int row) const {
  const SkipRecord& record = record_of(row);
  const bool frozen = !record.frozen_heads.empty() && record.frozen_heads[layer] != 0;
  return phase_ == Phase::prompt && !frozen && prefills_sparsely(shared_.plan_, policy(), layer) ? &record
                                                                                                 : nullptr;
}

bool SkippingStep::instead(Pass& pass, const Attend& op) {
  if (phase_ != Phase::prompt || !shared_.prefill_ || !prefills_sparsely(shared_.plan_, policy(), pass.layer))
    return false;
  std::vector<const SkipRecord*> records;
  for (const Span& span : op.spans.host) records.push_back(sparse_record(pass.layer, span.first_row));
  shared_.prefill_->attend(op, records);
  return true;
}

void SkippingStep::before(Pass& /*pass*/, Route& op) {
  if (shared_.thins_ffn(phase_)) op.kept_mass = policy().ffn->expert_mass;
}

void SkippingStep::before(Pass& pass, FeedForward& op, int first_row) {
  const int layer = pass.layer;
  const int most = skipped_groups(layer);
  if (most == 0 || !op.dense) return;
  const FfnPolicy& ffn = *policy().ffn;
  op.skipping = {ffn.group_size,
                 value_for(ffn.thresholds, layer, kAnyScore),
                 most,
                 pass.weights.predictors[layer].first,
                 pass.weights.predictors[layer].second,
                 shared_.tracing() ? shared_.words_ + first_row : nullptr};
}

void SkippingStep::after(Pass& pass, const FeedForward& op) {
  if (!shared_.tracing()) return;
  LayerTrace& trace = trace_[pass.layer];
  const NeuronSkipping& skipping = op.skipping;
  for (const double groups : download(skipping.skipped, skipping.skipped != nullptr ? op.input.rows : 0))
    trace.skipped_neurons.add(groups * skipping.group / op.dense.down->shape().cols);
  for (const int32_t expert : download(op.chosen_experts, int64_t{op.input.rows} * op.chosen))
    trace.skipped_experts.add(expert == kNoExpert ? 1 : 0);
}

int SkippingStep::skipped_groups(int layer) const {
  return shared_.thins_ffn(phase_) ? policy().ffn->most_groups_skipped(shared_.plan_, layer) : 0;
}

void SkippingStep::note_warmup(int layer) {
  const Rows rows = entropies(layer);
  const std::vector<float> values = download(rows.as<float>(), int64_t{rows.rows} * rows.cols);
  for (int row = 0; row < rows.rows; ++row) {
    // The first token has only itself to attend to.
    if (position_of(row) == 0) continue;
    auto& layers = record_of(row).warmup_entropies;
    layers.resize(demanded_.size());
    layers[layer].resize(rows.cols);
    for (int head = 0; head < rows.cols; ++head) layers[layer][head].add(values[row * rows.cols + head]);
  }
}

void SkippingStep::note_trace(int layer, std::span<const Progress> progress, const SelectionView& selection) {
  LayerTrace& trace = trace_[layer];
  const LayerPlan& plan = this->plan().layers[layer];
  if (plan.reads().empty()) return;
  const int rows = step_.rows[layer].query;
  const int kv_heads = shared_.plan_.cache_of(plan).heads;
  for (const Progress& row : progress) {
    trace.entropy.add(row.entropy);
    if (policy().depth)
      trace.confidence.add(std::exp(-policy().depth->estimate_after(layer + 1)(row.entropy, row.change)));
  }
  Attend read{.window = shared_.plan_.cache_of(plan).window,
              .selection = plan.reads().front().sparse ? selection : SelectionView()};
  adjust(layer, read);
  for (int row = 0; read.frozen.recent > 0 && row < rows; ++row)
    trace.frozen_heads.add(static_cast<double>(std::popcount(record_of(row).frozen_heads[layer])) / kv_heads);
  for (int row = 0; policy().prefill && row < rows; ++row) {
    const SkipRecord* record = sparse_record(layer, row);
    if (record == nullptr) continue;
    const int32_t first = record->tiles.start_of(position_of(row));
    const int unread = record->tiles.holds(first)
                           ? first + kTileRows - keys_of_tile(policy().prefill->keys, record->context, first)
                           : 0;
    trace.skipped_keys.add(unread / (position_of(row) + 1.0));
  }
  if (read.selection.slots != nullptr) {
    const std::vector<int32_t> counts = download(selection.counts, int64_t{rows} * kv_heads);
    for (int list = 0; list < std::ssize(counts); ++list)
      trace.skipped_keys.add(1 - counts[list] / (position_of(list / kv_heads) + 1.0));
  }
}

void SkippingStep::after_layer(Pass& pass) {
  const Plan& plan = shared_.plan_;
  const int layer = pass.layer;
  const int rows = step_.rows[layer].query;
  if (phase_ == Phase::warmup) note_warmup(layer);
  const bool measured = measures(layer);
  const bool may_exit = any_may_leave_ && layer + 1 < plan.layer_count() &&
                        (policy().depth->checks_after(layer + 1) || layer + 1 == policy().depth->max_layers);
  const bool last = layer + 1 == plan.layer_count() && outputs_moved();
  if (measured || may_exit || last) {
    const Residual::Update update = pass.residual.take_update();
    const MeasureUpdate op{pass.residual.streams(rows),
                           update.rows,
                           update.norm,
                           plan.norm_epsilon,
                           measured ? entropies(layer) : Rows(),
                           measured ? shared_.progress_ : nullptr};
    backend_.measure_update(op);
    pass.after(op);
  }
  const std::vector<Progress> progress =
      measured ? download(shared_.progress_, rows) : std::vector<Progress>();
  if (shared_.tracing()) note_trace(layer, progress, pass.selection);
  for (int row = 0; watches_range(layer) && row < rows; ++row) {
    // The first token's update can be hundreds of times any other's.
    if (position_of(row) == 0) continue;
    record_of(row).entropy.add(progress[row].entropy);
    record_of(row).change.add(progress[row].change);
  }
  if (may_exit && let_rows_leave(pass, progress)) pass.find_angles();
}

void SkippingStep::finish() {
  shared_.depths_.back() += step_.total_rows() - left_;
  if (!shared_.tracing()) return;
  for (size_t layer = 0; layer < trace_.size(); ++layer) {
    const int demanded = demanded_[layer].query;
    trace_[layer].left = {static_cast<double>(demanded - step_.rows[layer].query), demanded};
  }
  shared_.write_trace(phase_, step_.total_rows(), trace_);
}

}  // namespace hysparse
