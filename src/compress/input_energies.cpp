#include "compress/input_energies.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "checkpoint/stored_matrix.h"
#include "compress/forwarding_backend.h"
#include "engine/loop.h"

namespace hysparse {
namespace {

using EnergySums = std::map<uint64_t, std::vector<double>>;

constexpr int64_t kLongestPassage = 2048;

uint64_t hash_of(const Matrix& matrix) {
  const std::string_view bytes(reinterpret_cast<const char*>(matrix.data.get()),
                               matrix.shape.rows * matrix.row_bytes());
  return random_bits(std::hash<std::string_view>()(bytes), matrix.shape.cols);
}

// Adds up the inputs of the products that pass through it.
class EnergyMeter final : public ForwardingBackend {
 public:
  EnergyMeter(std::unique_ptr<Backend> inner, EnergySums& sums)
      : ForwardingBackend(std::move(inner)), sums_(sums) {}

  std::unique_ptr<Weight> prepare(const Matrix& matrix, WeightUse use) override {
    std::unique_ptr<Weight> weight = ForwardingBackend::prepare(matrix, use);
    if (matrix.shape.count > 1) return weight;
    if (use == WeightUse::product) hashes_[weight.get()] = hash_of(matrix);
    if (use != WeightUse::gate_up) return weight;
    const MatrixShape half{matrix.shape.rows / 2, matrix.shape.cols};
    halves_[weight.get()] = {prepare(rows_of(matrix, 0, half), WeightUse::product),
                             prepare(rows_of(matrix, half.rows, half), WeightUse::product)};
    return weight;
  }

  void linear(const Linear& op) override {
    for (const Product& product : op.products) add(product.weight, op.input.slice(0, product.output.rows));
    ForwardingBackend::linear(op);
  }

  // The hidden values never leave the operation, so they are computed once more.
  void feed_forward(const FeedForward& op) override {
    if (op.dense) {
      const int width = op.dense.down->shape().cols;
      const int64_t bytes = bytes_of(DType::f32, int64_t{op.input.rows} * width);
      const std::array memory{allocate(bytes), allocate(bytes)};
      const Rows hidden{memory[0].get(), op.input.type, op.input.rows, width};
      const Rows ups{memory[1].get(), DType::f32, op.input.rows, width};
      const auto& [gate, up] = halves_.at(op.dense.gate_up);
      linear({op.input, std::array{Product{gate.get(), nullptr, hidden}, Product{up.get(), nullptr, ups}}});
      gate_rows({hidden, ups, op.activation, hidden});
      add(op.dense.down, hidden);
    }
    ForwardingBackend::feed_forward(op);
  }

 private:
  void add(const Weight* weight, const Rows& input) {
    const auto hash = hashes_.find(weight);
    if (hash == hashes_.end()) return;
    std::vector<std::byte> bytes(bytes_of(input.type, int64_t{input.rows} * input.cols));
    download(bytes.data(), input.data, std::ssize(bytes));
    const Rows copy{bytes.data(), input.type, input.rows, input.cols};
    std::vector<double>& sums = sums_[hash->second];
    sums.resize(input.cols);
    std::vector<float> values(input.cols);
    for (int row = 0; row < input.rows; ++row) {
      decode(input.type, copy.row(row), input.cols, values.data());
      for (int col = 0; col < input.cols; ++col) sums[col] += double{values[col]} * values[col];
    }
  }

  EnergySums& sums_;
  std::map<const Weight*, uint64_t> hashes_;
  std::map<const Weight*, std::array<std::unique_ptr<Weight>, 2>> halves_;
};

}  // namespace

InputEnergies::InputEnergies(const EngineOptions& options, const std::vector<std::vector<Token>>& samples,
                             const QuantizeProgress& progress) {
  int64_t total = 0;
  for (const std::vector<Token>& sample : samples) total += std::ssize(sample);
  if (total == 0) fail(ErrorKind::invalid_argument, "pruning needs a sample of at least one token");
  Loop loop({.model = options.model,
             .device = options.device,
             .dtype = options.dtype,
             .prefill = Prefill::all,
             .reuse = Reuse::off,
             .rope_scaling = options.rope_scaling,
             .threads = options.threads},
            std::make_unique<EnergyMeter>(open_backend(options.device, backend_options(options)), sums_));
  const int64_t passage = std::clamp<int64_t>(loop.info().max_context - 1, 1, kLongestPassage);
  int64_t done = 0;
  for (const std::vector<Token>& sample : samples) {
    for (auto first = sample.begin(); first != sample.end();) {
      const auto end = first + std::min<int64_t>(passage, sample.end() - first);
      const auto channel = loop.submit({.prompt = {first, end}, .max_tokens = 1});
      while (!channel->next(std::nullopt).value_or(Update()).finish_reason) {
      }
      done += end - first;
      first = end;
      if (progress) progress(done, total);
    }
  }
}

std::vector<float> InputEnergies::of(const Matrix& matrix) const {
  const auto found = sums_.find(hash_of(matrix));
  return found == sums_.end() ? std::vector<float>()
                              : std::vector<float>(found->second.begin(), found->second.end());
}

}  // namespace hysparse
