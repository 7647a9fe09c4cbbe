#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/cpu/attention.h"
#include "backend/cpu/indexer.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/neuron_ffn.h"
#include "backend/cpu/packed_weight.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/products.h"
#include "backend/cpu/sparse_products.h"
#include "backend/host_backend.h"

namespace hysparse::cpu {

class CpuBackend final : public HostBackend {
 public:
  explicit CpuBackend(const BackendOptions& options);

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
  void attend(const Attend& op) override { attention_.run({.attend = op}); }
  void attend_select(const AttendSelect& op) override { attention_.run(op); }
  void index(const Index& op) override { indexer_.run(op); }
  void route(const Route& op) override;
  void feed_forward(const FeedForward& op) override;
  void sample(const Sample& op) override;

 private:
  struct alignas(64) Worker {
    Scratch<float> floats;
    std::vector<int32_t> order;
  };

  void group_by_expert(const FeedForward& op);

  const Kernels kernels_;
  Pool pool_;
  BackendTraits traits_;
  WeightArena arena_;
  Products products_;
  NeuronFfn neuron_ffn_;
  SparseProducts sparse_{kernels_, pool_};
  Attention attention_;
  Indexer indexer_{kernels_, pool_};
  std::vector<Worker> workers_;
  std::vector<ProductJob> jobs_;

  // Each choice of an expert has a place, and an expert's places are consecutive.
  std::vector<int32_t> expert_starts_;
  std::vector<int32_t> row_of_place_;
  std::vector<int32_t> place_of_choice_;
  Scratch<float> hidden_;
  Scratch<float> expert_outputs_;
};

}  // namespace hysparse::cpu
