// A policy at work on one back end.
#pragma once

#include <fstream>
#include <optional>
#include <span>
#include <vector>

#include "model/pass.h"
#include "model/sparse_prefill.h"
#include "plan/policy.h"

namespace hysparse {

// What one layer of a step did, for the trace.
struct LayerTrace {
  Mean left;  // each row counts 1 if it had left before the layer
  Mean frozen_heads, skipped_keys, skipped_neurons, skipped_experts, entropy, confidence;
};

// What lasts from one step to the next.
class Skipping {
 public:
  // The plan and the workspace must outlive it. The policy is one that `fit_policy` returned.
  Skipping(Backend& backend, const Plan& plan, Policy fitted, const Workspace& workspace, int chunk_rows,
           const std::string& trace_path);

  const Policy policy;

  bool selects(Phase phase) const { return policy.selection && phase == Phase::generated; }
  bool thins_ffn(Phase phase) const {
    return policy.ffn && (phase == Phase::generated || (phase == Phase::prompt && policy.ffn->prefill));
  }
  // Whether rows may check guesses. What a wrong one measured would count towards a fallback, or in the
  // trace.
  bool allows_guesses() const { return !tracing() && !(policy.depth && policy.depth->decode); }
  bool tracing() const { return trace_.is_open(); }
  int most_rows(Phase phase) const { return selects(phase) ? selecting_rows_ : chunk_rows_; }
  // For each row, if the segment selects a share of its context.
  std::vector<float> tokens_wanted(const Segment& segment) const;
  const std::vector<int64_t>& depths() const { return depths_; }

 private:
  friend class SkippingStep;

  void lay_out_memory(const Workspace& workspace);
  void write_trace(Phase phase, int rows, std::span<const LayerTrace> layers);

  Backend& backend_;
  const Plan& plan_;
  Plan selecting_plan_;
  int chunk_rows_;
  int selecting_rows_ = 0;
  std::vector<const int32_t*> selection_heads_;  // for each layer
  std::vector<Buffer> buffers_;

  // For each row of a step.
  float* entropies_ = nullptr;
  Progress* progress_ = nullptr;
  int32_t* words_ = nullptr;  // an order of rows, or counts of skipped neurons
  SelectionView selection_;
  std::optional<SparsePrefill> prefill_;  // its lists lie where those of `selection_` do

  std::vector<int64_t> depths_;
  std::ofstream trace_;
  int64_t steps_ = 0;
};

// The decisions within one step.
class SkippingStep final : public Hooks {
 public:
  SkippingStep(Skipping& skipping, std::span<const Segment> segments, Step& step);

  const Plan& plan() const { return shared_.selects(phase_) ? shared_.selecting_plan_ : shared_.plan_; }

  using Hooks::after;
  bool replayable() const override;
  int most_ffn_rows(int rows) const override;
  void before(Pass& pass, Attend& op) override { adjust(pass.layer, op); }
  void before(Pass& pass, AttendSelect& op) override;
  bool instead(Pass& pass, const Attend& op) override;
  void before(Pass& pass, Route& op) override;
  void before(Pass& pass, FeedForward& op, int first_row) override;
  void after(Pass& pass, const FeedForward& op) override;
  // Measures, and lets rows leave. Their later stages in the step shrink.
  void after_layer(Pass& pass) override;
  // Brings the output rows back to the front.
  void after_layers(Pass& pass) override;

  // Counts the depths, and writes the trace.
  void finish();

 private:
  const Policy& policy() const { return shared_.policy; }
  void adjust(int layer, Attend& op) const;
  // The row's record, if its request's tiles choose their keys in this layer.
  const SkipRecord* sparse_record(int layer, int row) const;
  bool measures(int layer) const;
  bool watches_range(int layer) const;
  int skipped_groups(int layer) const;
  Rows entropies(int layer) const;
  SkipRecord& record_of(int row) const { return *segments_[step_.origins[order_[row]].segment].record; }
  int32_t position_of(int row) const { return step_.origins[order_[row]].position; }
  template <typename T>
  std::vector<T> download(const T* source, int64_t count) const;

  void note_warmup(int layer);
  void note_trace(int layer, std::span<const Progress> progress, const SelectionView& selection);

  // In skipping_depth.cpp.
  bool leaves(int layer, int row, std::span<const Progress> progress);
  // True if any row changed its place.
  bool let_rows_leave(const Pass& pass, std::span<const Progress> progress);
  bool permute(const Pass& pass, const std::vector<int32_t>& order);
  bool outputs_moved() const;

  Skipping& shared_;
  Backend& backend_;
  std::span<const Segment> segments_;
  Step& step_;
  Phase phase_;
  bool any_may_leave_ = false;
  std::vector<Stages<int>> demanded_;  // the step's rows, had none left
  std::vector<int32_t> order_;         // where each row stood at first
  int left_ = 0;
  std::vector<LayerTrace> trace_;
};

template <typename T>
std::vector<T> SkippingStep::download(const T* source, int64_t count) const {
  std::vector<T> values(count);
  if (count > 0) backend_.download(values.data(), source, count * static_cast<int64_t>(sizeof(T)));
  return values;
}

}  // namespace hysparse
