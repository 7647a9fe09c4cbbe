// Times every GPU operation but attention, on random data, and prints a JSON line for each case. Unless a
// name says otherwise, shapes are those of the paper's HySparse2. Usage: product_bench [hopper|portable
// [PART_OF_A_CASE_NAME]]
#include <array>
#include <numeric>

#include "kernel_bench.h"

namespace hysparse {
namespace {

constexpr int kHidden = 2048;
constexpr int kHeads = 64 * 256;
constexpr int kExpertWidth = 512;
constexpr int kStreams = 4;
constexpr int kChunk = 16384;
constexpr RoutingPlan kRouting{512, 10};
constexpr double kDistinctBytes = 512e6;  // ten times an H100's L2

MatrixFormat format_of(DType type, int cols) {
  return {type, type == DType::bf16 ? 0 : type == DType::int4 ? 128 : cols};
}

// One case's memory, and the calls that it times.
class Case {
 public:
  explicit Case(Backend& backend) : backend_(backend), inputs_(backend) {}

  // Several calls take turns if one alone would find its weights in L2.
  std::vector<std::function<void()>> calls;
  double flops = 0;
  double bytes = 0;

  void linear(int rows, MatrixShape shape, DType type) {
    const Rows input = activations(rows, shape.cols);
    const Rows output = activations(rows, shape.rows);
    flops = 2.0 * rows * static_cast<double>(shape.elements());
    bytes = size_of(shape, type) + 2.0 * rows * (shape.rows + shape.cols);
    for (int i = 0; i < turns(); ++i) {
      const std::array products{Product{weight(shape, type), nullptr, output}};
      calls.emplace_back([=, this] { backend_.linear({input, products}); });
    }
  }

  void dense(int rows, int hidden, int width) {
    const FeedForward op{.input = activations(rows, hidden),
                         .dense = gated(hidden, width, 1, DType::bf16),
                         .output = activations(rows, hidden)};
    flops = 6.0 * rows * hidden * width;
    bytes = 6.0 * hidden * width + 4.0 * rows * hidden;
    calls = {[=, this] { backend_.feed_forward(op); }};
  }

  // Choices are random, or else give every expert equally many rows.
  void experts(int rows, DType type, bool even) {
    const int choices = rows * kRouting.chosen;
    FeedForward op{.input = activations(rows, kHidden),
                   .experts = gated(kHidden, kExpertWidth, kRouting.experts, type),
                   .chosen = kRouting.chosen,
                   .chosen_weights = floats(choices),
                   .output = activations(rows, kHidden)};
    flops = 6.0 * choices * kHidden * kExpertWidth;
    bytes = size_of({3 * kExpertWidth, kHidden, std::min(choices, kRouting.experts)}, type) +
            4.0 * rows * kHidden;
    std::vector<int32_t> order(kRouting.experts);
    std::iota(order.begin(), order.end(), 0);
    std::mt19937 random(1);
    for (int i = 0; i < turns(); ++i) {
      std::vector<int32_t> chosen;
      for (int row = 0; row < rows; ++row) {
        if (even) {
          std::rotate(order.begin(), order.begin() + kRouting.chosen, order.end());
        } else {
          std::shuffle(order.begin(), order.end(), random);
        }
        chosen.insert(chosen.end(), order.begin(), order.begin() + kRouting.chosen);
      }
      op.chosen_experts = inputs_.put(chosen);
      calls.emplace_back([=, this] { backend_.feed_forward(op); });
    }
  }

  void route(int rows) {
    const Route op{activations(rows, kHidden),
                   weight({kRouting.experts, kHidden}, DType::bf16),
                   floats(kRouting.experts),
                   kRouting,
                   inputs_.put(std::vector<int32_t>(static_cast<size_t>(rows) * kRouting.chosen)),
                   floats(rows * kRouting.chosen)};
    flops = 2.0 * rows * kHidden * kRouting.experts;
    bytes = 2.0 * kHidden * (rows + kRouting.experts);
    calls = {[=, this] { backend_.route(op); }};
  }

  void mix_norm(int rows, int streams, int hidden) {
    const MixNorm op{.streams = inputs_.normal(DType::f32, rows, streams * hidden),
                     .stream_count = streams,
                     .update = activations(rows, hidden),
                     .shares = floats(rows * streams),
                     .mix_weight = streams > 1 ? floats(2 * streams * streams * hidden) : nullptr,
                     .mix_bias = floats(2 * streams),
                     .norm_weight = floats(hidden),
                     .output = activations(rows, hidden)};
    bytes = (8.0 * streams + 4) * rows * hidden;
    calls = {[=, this] { backend_.mix_norm(op); }};
  }

  void rotate(int rows) {
    constexpr int kRotated = 64;
    const Rows queries = activations(rows, kHeads);
    const RotateStore op{{queries, 256, nullptr, inputs_.normal(DType::f32, rows, kRotated)}, queries};
    bytes = 4.0 * rows * 64 * kRotated;
    calls = {[=, this] { backend_.rotate_store(op); }};
  }

  void sample(Draw draw) {
    constexpr int kVocabulary = 151936;
    const Sample op{
        inputs_.normal(DType::f32, 1, kVocabulary), 0, kVocabulary, inputs_.put(std::vector{draw}),
        inputs_.put(std::vector<Alternative>(1)),   1};
    bytes = 4.0 * kVocabulary;
    calls = {[=, this] { backend_.sample(op); }};
  }

 private:
  // Without the scales, which makes bandwidths slightly low.
  static double size_of(MatrixShape shape, DType type) {
    return static_cast<double>(bytes_of(type, shape.elements()));
  }
  int turns() const { return static_cast<int>(std::ceil(kDistinctBytes / bytes)); }
  Rows activations(int rows, int cols) { return inputs_.normal(DType::bf16, rows, cols); }
  float* floats(int count) { return inputs_.normal(DType::f32, 1, count).as<float>(); }

  const Weight* weight(MatrixShape shape, DType type, WeightUse use = WeightUse::product) {
    const float deviation = 1 / std::sqrt(static_cast<float>(shape.cols));
    weights_.push_back(
        backend_.random_weight(shape, format_of(type, shape.cols), use, deviation, weights_.size()));
    return weights_.back().get();
  }

  GatedWeights gated(int hidden, int width, int count, DType type) {
    return {weight({2 * width, hidden, count}, type, WeightUse::gate_up),
            weight({hidden, width, count}, type)};
  }

  Backend& backend_;
  Inputs inputs_;
  std::vector<std::unique_ptr<Weight>> weights_;
};

void run_cases(const BackendOptions& options, const std::string& kernels, const std::string& filter) {
  auto backend = open_backend(Device::cuda, options);
  const auto run = [&](const std::string& name, const std::function<void(Case&)>& prepare) {
    if (name.find(filter) == std::string::npos) return;
    Case test(*backend);
    prepare(test);
    const double ms = milliseconds(*backend, [&] {
      for (const auto& call : test.calls) call();
    });
    print_result(name, kernels, ms / static_cast<double>(test.calls.size()), test.flops, test.bytes);
  };
  const auto projections = [&](int rows, DType type, const std::string& variant) {
    run(concat("queries ", rows, variant), [&](Case& test) { test.linear(rows, {kHeads, kHidden}, type); });
    run(concat("output ", rows, variant), [&](Case& test) { test.linear(rows, {kHidden, kHeads}, type); });
  };
  if (filter.empty()) {
    const DeviceLimits limits = backend->measure_limits();
    print_result("copy of 1 GB", "cuda", 2e12 / limits.bytes_per_second, 0, 2e9);
    print_result("cuBLAS, 1 TFLOP", "cuda", 1e15 / limits.flops_per_second, 1e12, 0);
  }
  for (const DType type : {DType::bf16, DType::fp8, DType::int8, DType::int4}) {
    const std::string variant = type == DType::bf16 ? "" : concat(", ", name_of(type));
    run("head 1" + variant, [&](Case& test) { test.linear(1, {151936, 4096}, type); });
    projections(1, type, variant);
    run("experts 512 x 320" + variant, [&](Case& test) { test.experts(kChunk, type, true); });
    if (type == DType::int8) continue;
    for (const int rows : {8, 16, 32, 1525, kChunk}) projections(rows, type, variant);
    for (const int rows : {1, 8, kChunk})
      run(concat("random experts ", rows, variant), [&](Case& test) { test.experts(rows, type, false); });
  }
  run("Qwen3-8B FFN 8192", [](Case& test) { test.dense(8192, 4096, 12288); });
  for (const int rows : {1, kChunk}) {
    run(concat("route ", rows), [&](Case& test) { test.route(rows); });
    run(concat("mix and norm ", rows), [&](Case& test) { test.mix_norm(rows, kStreams, kHidden); });
    run(concat("Qwen3-8B norm ", rows), [&](Case& test) { test.mix_norm(rows, 1, 4096); });
    run(concat("rotate ", rows), [&](Case& test) { test.rotate(rows); });
  }
  run("sample greedy", [](Case& test) { test.sample({}); });
  run("sample top-p", [](Case& test) { test.sample({.temperature = 0.7F, .top_p = 0.9F, .uniform = 0.5F}); });
  if (options.portable_kernels) return;
  backend = open_backend(Device::cuda, {.quantize_activations = true});
  projections(kChunk, DType::fp8, ", fp8 with fp8 activations");
}

}  // namespace
}  // namespace hysparse

int main(int count, char** arguments) {
  return hysparse::run_benchmark(count, arguments, hysparse::run_cases);
}
