#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "backend/operations.h"
#include "backend/views.h"
#include "hysparse/cost.h"
#include "hysparse/options.h"

namespace hysparse {

// Memory of a back end, aligned to 256 bytes. It must not outlive the back end.
using Buffer = std::shared_ptr<std::byte>;

// The same, for addresses that take memory only as far as they are extended, so that growing moves nothing.
class Region {
 public:
  virtual ~Region() = default;

  virtual std::byte* data() const = 0;
  virtual void extend(int64_t bytes) = 0;
};

struct BackendOptions {
  Precision precision = Precision::automatic;
  int threads = 0;
  bool portable_kernels = false;
  bool quantize_activations = false;
};

struct BackendTraits {
  Device device = Device::reference;
  std::string name;  // of the hardware
  DType activation_type = DType::f32;
  DType cache_type = DType::f32;
  int chunk_rows = 0;   // the size of step at which it is most efficient
  double row_cost = 0;  // about what a further row adds to a dense model's step of one
};

// The operations of a forward pass. They run in order, perhaps after the call returns; `download` waits.
// One thread at a time uses a back end, though not always the same one.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendTraits& traits() const = 0;
  virtual int64_t free_bytes() const = 0;
  virtual DeviceLimits measure_limits() = 0;

  virtual Buffer allocate(int64_t bytes) = 0;
  virtual std::unique_ptr<Region> reserve(int64_t most_bytes) = 0;
  // The host's memory may be reused as soon as this returns.
  virtual void upload(void* target, const void* host, int64_t bytes) = 0;
  virtual void download(void* host, const void* source, int64_t bytes) = 0;
  virtual void copy(void* target, const void* source, int64_t bytes) = 0;
  virtual void synchronize() {}

  virtual std::unique_ptr<Weight> prepare(const Matrix& matrix, WeightUse use) = 0;
  virtual std::unique_ptr<Weight> random_weight(MatrixShape shape, MatrixFormat format, WeightUse use,
                                                float deviation, uint64_t seed) {
    return prepare(random_matrix(shape, format, deviation, seed), use);
  }

  // Runs the operations that `step` calls. The caller promises that steps with equal keys pass equal
  // arguments, so a back end may record one and replay it.
  virtual void run_repeatable(uint64_t /*key*/, const std::function<void()>& step) { step(); }

  virtual void embed(const Embed& op) = 0;
  virtual void mix_norm(const MixNorm& op) = 0;
  virtual void mix_blocks(const MixBlocks& op) = 0;
  virtual void add_update(const AddUpdate& op) = 0;
  virtual void measure_update(const MeasureUpdate& op) = 0;
  virtual void permute_rows(const PermuteRows& op) = 0;
  virtual void gate_rows(const GateRows& op) = 0;
  virtual void gate_by_match(const GateByMatch& op) = 0;
  virtual void convolve(const Convolve& op) = 0;
  virtual void delta_rule(const DeltaRule& op) = 0;
  virtual void scale_columns(const ScaleColumns& op) = 0;
  virtual void move_columns(const MoveColumns& op) = 0;
  virtual void linear(const Linear& op) = 0;
  virtual void angles(const Angles& op) = 0;
  virtual void rotate_store(const RotateStore& op) = 0;
  virtual void round_entries(const RoundEntries& op) = 0;
  virtual void move_entries(const MoveEntries& op) = 0;
  virtual void attend(const Attend& op) = 0;
  virtual void attend_select(const AttendSelect& op) = 0;
  virtual void index(const Index& op) = 0;
  virtual void route(const Route& op) = 0;
  virtual void feed_forward(const FeedForward& op) = 0;
  virtual void sample(const Sample& op) = 0;
};

// `cpu` and `cuda` are modules beside the library, so that neither's dependencies burden the other's users.
// If `automatic` passes over CUDA, `why_not_cuda` gets the reason.
std::unique_ptr<Backend> open_backend(Device device, const BackendOptions& options,
                                      std::string* why_not_cuda = nullptr);

}  // namespace hysparse

// What a module exports. The caller owns the result. Throws Error if the hardware is not there.
extern "C" HYSPARSE_API hysparse::Backend* hysparse_create_backend(const hysparse::BackendOptions& options);
