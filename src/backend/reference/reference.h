#pragma once

#include "backend/host_backend.h"

namespace hysparse {

// Every operation in plain loops and f64: the definition that the other back ends are tested against.
class ReferenceBackend : public HostBackend {
 public:
  explicit ReferenceBackend(const BackendOptions& options);

  const BackendTraits& traits() const override { return traits_; }
  DeviceLimits measure_limits() override;
  std::unique_ptr<Weight> prepare(const Matrix& matrix, WeightUse use) override;

  void embed(const Embed& op) override;
  void mix_norm(const MixNorm& op) override;
  void mix_blocks(const MixBlocks& op) override;
  void add_update(const AddUpdate& op) override;
  void measure_update(const MeasureUpdate& op) override;
  void permute_rows(const PermuteRows& op) override;
  void gate_rows(const GateRows& op) override;
  void gate_by_match(const GateByMatch& op) override;
  void convolve(const Convolve& op) override;
  void delta_rule(const DeltaRule& op) override;
  void scale_columns(const ScaleColumns& op) override;
  void move_columns(const MoveColumns& op) override;
  void linear(const Linear& op) override;
  void angles(const Angles& op) override;
  void rotate_store(const RotateStore& op) override;
  void round_entries(const RoundEntries& op) override;
  void move_entries(const MoveEntries& op) override;
  void attend(const Attend& op) override;
  void attend_select(const AttendSelect& op) override;
  void index(const Index& op) override;
  void route(const Route& op) override;
  void feed_forward(const FeedForward& op) override;
  void sample(const Sample& op) override;

 private:
  BackendTraits traits_;
};

}  // namespace hysparse
