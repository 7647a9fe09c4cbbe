// The module's entry point.
#include "backend/backend.h"

#include <algorithm>
#include <chrono>
#include <optional>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/delta_rule/delta_rule.h"
#include "backend/cuda/graphs.h"
#include "backend/cuda/indexer/indexer.h"
#include "backend/cuda/products/products.h"
#include "backend/cuda/region.h"
#include "backend/cuda/rows.h"
#include "backend/streamed.h"

namespace hysparse::cuda {
namespace {

constexpr int kChunkRows = 16384;

class CudaBackend final : public Backend, public Streamed {
 public:
  explicit CudaBackend(const BackendOptions& options)
      : context_(options), graphs_(context_), products_(context_, options.quantize_activations) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0));
    const DType type = options.precision == Precision::f32 ? DType::f32 : DType::bf16;
    traits_ = {Device::cuda, properties.name, type, type, kChunkRows, 0.03};
  }

  ~CudaBackend() override { context_.stream = own_stream_; }

  void borrow_stream(void* stream) override { context_.stream = static_cast<cudaStream_t>(stream); }

  const BackendTraits& traits() const override { return traits_; }

  int64_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total));
    return static_cast<int64_t>(free);
  }

  DeviceLimits measure_limits() override {
    constexpr int kSide = 8192;
    constexpr int64_t kCopyBytes = int64_t{1} << 29;  // enough for the two factors too
    const DType type = traits_.activation_type;
    const Buffer source = allocate(kCopyBytes);
    const Buffer target = allocate(kCopyBytes);
    fill_random(context_, source.get(), type, kCopyBytes, 1, 1);
    const Rows factors{source.get(), type, 2 * kSide, kSide};
    const double copying =
        best_seconds([&] { copy_by_kernel(context_, target.get(), source.get(), kCopyBytes); });
    const double multiplying = best_seconds([&] {
      products_.blas().multiply(context_, factors.slice(0, kSide), factors.slice(kSide, kSide),
                                {target.get(), type, kSide, kSide});
    });
    return {2.0 * kSide * kSide * kSide / multiplying, 2.0 * kCopyBytes / copying};
  }

  Buffer allocate(int64_t bytes) override { return allocate_device(bytes); }
  std::unique_ptr<Region> reserve(int64_t most_bytes) override {
    return reserve_device(context_, most_bytes);
  }
  // CUDA has taken its own copy of pageable memory by the time that the call returns.
  void upload(void* target, const void* host, int64_t bytes) override {
    transfer(target, host, bytes, cudaMemcpyHostToDevice);
  }
  void download(void* host, const void* source, int64_t bytes) override {
    transfer(host, source, bytes, cudaMemcpyDeviceToHost);
    synchronize();
  }
  void copy(void* target, const void* source, int64_t bytes) override {
    transfer(target, source, bytes, cudaMemcpyDeviceToDevice);
  }
  void synchronize() override { check(cudaStreamSynchronize(settled().stream)); }

  std::unique_ptr<Weight> prepare(const Matrix& matrix, WeightUse use) override {
    if (leaves_out_zeros(matrix.format, use))
      return products_.sparse().prepare(traits_.activation_type, matrix, use);
    return prepare_weight(context_, traits_.activation_type, matrix, use);
  }
  std::unique_ptr<Weight> random_weight(MatrixShape shape, MatrixFormat format, WeightUse use,
                                        float deviation, uint64_t seed) override {
    return make_random_weight(context_, traits_.activation_type, shape, format, use, deviation, seed);
  }

  void run_repeatable(uint64_t key, const std::function<void()>& step) override {
    settled();
    graphs_.run(key, [&] {
      step();
      settled();
    });
  }

  void embed(const Embed& op) override { cuda::embed(settled(), op); }
  void mix_norm(const MixNorm& op) override { cuda::mix_norm(settled(), op); }
  void mix_blocks(const MixBlocks& op) override { cuda::mix_blocks(settled(), op); }
  void add_update(const AddUpdate& op) override { cuda::add_update(settled(), op); }
  void measure_update(const MeasureUpdate& op) override { cuda::measure_update(settled(), op); }
  void permute_rows(const PermuteRows& op) override {
    cuda::permute_rows(settled(), op);
    context_.just_selected = true;
  }
  void gate_rows(const GateRows& op) override { cuda::gate_rows(settled(), op); }
  void gate_by_match(const GateByMatch& op) override { cuda::gate_by_match(settled(), op); }
  void convolve(const Convolve& op) override { cuda::convolve(settled(), op); }
  void delta_rule(const DeltaRule& op) override { cuda::delta_rule(settled(), op); }
  void scale_columns(const ScaleColumns& op) override { cuda::scale_columns(settled(), op); }
  void move_columns(const MoveColumns& op) override { cuda::move_columns(settled(), op); }
  void linear(const Linear& op) override {
    settled();
    products_.linear(op);
    context_.just_selected = context_.just_selected && op.input.rows == 0;
  }
  void angles(const Angles& op) override { cuda::angles(settled(), op); }
  void rotate_store(const RotateStore& op) override {
    settled();
    rotation_ = op;
  }
  void round_entries(const RoundEntries& op) override { cuda::round_entries(settled(), op); }
  void move_entries(const MoveEntries& op) override { cuda::move_entries(settled(), op); }
  void attend(const Attend& op) override {
    const std::optional<RotateStore> rotation = std::exchange(rotation_, std::nullopt);
    cuda::attend(context_, op, rotation ? &*rotation : nullptr);
  }
  void attend_select(const AttendSelect& op) override {
    cuda::attend_select(settled(), op);
    context_.just_selected = true;
  }
  void index(const Index& op) override {
    cuda::index(settled(), op);
    context_.just_selected = true;
  }
  void route(const Route& op) override {
    settled();
    products_.route(op);
  }
  void feed_forward(const FeedForward& op) override {
    settled();
    products_.feed_forward(op);
  }
  void sample(const Sample& op) override { cuda::sample(settled(), op); }

 private:
  // A rotation is kept back, since attention can often do it in its own launch. Anything else runs it first.
  Context& settled() {
    if (const auto rotation = std::exchange(rotation_, std::nullopt)) cuda::rotate_store(context_, *rotation);
    return context_;
  }

  void transfer(void* target, const void* source, int64_t bytes, cudaMemcpyKind kind) {
    if (bytes > 0) check(cudaMemcpyAsync(target, source, bytes, kind, settled().stream));
  }

  double best_seconds(const std::function<void()>& work) {
    constexpr int kTrials = 6;  // an idle GPU takes the first few to raise its clocks
    constexpr int kRepeats = 10;
    std::chrono::duration<double> best = std::chrono::hours(1);
    for (int trial = 0; trial < kTrials; ++trial) {
      synchronize();
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < kRepeats; ++i) work();
      synchronize();
      best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
    }
    return best.count() / kRepeats;
  }

  Context context_;
  cudaStream_t own_stream_ = context_.stream;
  Graphs graphs_;
  Products products_;
  std::optional<RotateStore> rotation_;
  BackendTraits traits_;
};

}  // namespace
}  // namespace hysparse::cuda

hysparse::Backend* hysparse_create_backend(const hysparse::BackendOptions& options) {
  return new hysparse::cuda::CudaBackend(options);
}
