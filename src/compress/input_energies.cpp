#include "compress/input_energies.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "compress/calibration/floats.h"
#include "engine/loop.h"

namespace hysparse {
namespace {

using EnergySums = std::map<std::string, std::vector<double>>;

constexpr int64_t kLongestPassage = 2048;

// Adds up the inputs of products.
class EnergyMeter final : public Hooks {
 public:
  EnergyMeter(const Checkpoint& checkpoint, EnergySums& sums)
      : checkpoint_(checkpoint), tensors_(tensors_of(checkpoint.plan())), sums_(sums) {}

  using Hooks::after;

  void after(Pass& pass, const Linear& op) override {
    for (const Product& product : op.products)
      add(pass.backend, pass.weights.name_of(product.weight), op.input.slice(0, product.output.rows));
  }

  // The hidden values never leave the operation, so they are computed once more.
  void after(Pass& pass, const FeedForward& op) override {
    if (!op.dense) return;
    Backend& backend = pass.backend;
    const std::string& down = pass.weights.name_of(op.dense.down);
    const auto beside = [&](const char* name) { return down.substr(0, down.rfind("down")) + name; };
    const calibration::HeldRows hidden(backend, op.input.type, op.input.rows, op.dense.down->shape().cols);
    const calibration::HeldRows ups(backend, DType::f32, hidden.rows, hidden.cols);
    std::vector<Product> products;
    for (const auto& [name, output] : {std::pair<std::string, Rows>{beside("gate_proj.weight"), hidden},
                                       {beside("up_proj.weight"), ups}}) {
      std::unique_ptr<Weight>& half = halves_[name];
      if (!half)
        half = backend.prepare(checkpoint_.read(*std::ranges::find(tensors_, name, &TensorSpec::name)),
                               WeightUse::product);
      products.push_back({half.get(), nullptr, output});
      add(backend, name, op.input);
    }
    backend.linear({op.input, products});
    backend.gate_rows({hidden, ups, op.activation, hidden});
    add(backend, down, hidden);
  }

 private:
  void add(Backend& backend, const std::string& name, const Rows& input) {
    const calibration::Floats inputs = calibration::download_floats(backend, input);
    std::vector<double>& sums = sums_[name];
    sums.resize(input.cols);
    for (int row = 0; row < input.rows; ++row) {
      for (int col = 0; col < input.cols; ++col) sums[col] += std::pow(inputs.row(row)[col], 2);
    }
  }

  const Checkpoint& checkpoint_;
  std::vector<TensorSpec> tensors_;
  EnergySums& sums_;
  std::map<std::string, std::unique_ptr<Weight>> halves_;
};

}  // namespace

InputEnergies::InputEnergies(const EngineOptions& options, const Checkpoint& checkpoint,
                             const std::vector<std::vector<Token>>& samples,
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
             .threads = options.threads});
  EnergyMeter meter(checkpoint, sums_);  // after the loop, since its weights must go before the back end
  loop.attach(meter);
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

std::vector<float> InputEnergies::of(const std::string& tensor) const {
  const auto found = sums_.find(tensor);
  return found == sums_.end() ? std::vector<float>()
                              : std::vector<float>(found->second.begin(), found->second.end());
}

}  // namespace hysparse
