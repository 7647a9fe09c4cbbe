#pragma once

#include <memory>

#include "backend/backend.h"

namespace hysparse {

// Passes every call on to another back end, so that a subclass can watch some. No step is ever replayed.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  const BackendTraits& traits() const override { return inner_->traits(); }
  int64_t free_bytes() const override { return inner_->free_bytes(); }
  DeviceLimits measure_limits() override { return inner_->measure_limits(); }

  Buffer allocate(int64_t bytes) override { return inner_->allocate(bytes); }
  std::unique_ptr<Region> reserve(int64_t most_bytes) override { return inner_->reserve(most_bytes); }
  void upload(void* target, const void* host, int64_t bytes) override { inner_->upload(target, host, bytes); }
  void download(void* host, const void* source, int64_t bytes) override {
    inner_->download(host, source, bytes);
  }
  void copy(void* target, const void* source, int64_t bytes) override { inner_->copy(target, source, bytes); }
  void synchronize() override { inner_->synchronize(); }

  std::unique_ptr<Weight> prepare(const Matrix& matrix, WeightUse use) override {
    return inner_->prepare(matrix, use);
  }

  void embed(const Embed& op) override { inner_->embed(op); }
  void mix_norm(const MixNorm& op) override { inner_->mix_norm(op); }
  void mix_blocks(const MixBlocks& op) override { inner_->mix_blocks(op); }
  void add_update(const AddUpdate& op) override { inner_->add_update(op); }
  void measure_update(const MeasureUpdate& op) override { inner_->measure_update(op); }
  void permute_rows(const PermuteRows& op) override { inner_->permute_rows(op); }
  void gate_rows(const GateRows& op) override { inner_->gate_rows(op); }
  void gate_by_match(const GateByMatch& op) override { inner_->gate_by_match(op); }
  void convolve(const Convolve& op) override { inner_->convolve(op); }
  void scale_columns(const ScaleColumns& op) override { inner_->scale_columns(op); }
  void linear(const Linear& op) override { inner_->linear(op); }
  void angles(const Angles& op) override { inner_->angles(op); }
  void rotate_store(const RotateStore& op) override { inner_->rotate_store(op); }
  void move_entries(const MoveEntries& op) override { inner_->move_entries(op); }
  void attend(const Attend& op) override { inner_->attend(op); }
  void attend_select(const AttendSelect& op) override { inner_->attend_select(op); }
  void route(const Route& op) override { inner_->route(op); }
  void feed_forward(const FeedForward& op) override { inner_->feed_forward(op); }
  void sample(const Sample& op) override { inner_->sample(op); }

 private:
  std::unique_ptr<Backend> inner_;
};

}  // namespace hysparse
