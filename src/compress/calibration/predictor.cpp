// The best predictor of a rank keeps the main directions of the gate's outputs on real inputs. Subspace
// iteration finds them.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/policy_file.h"
#include "checkpoint/stored_matrix.h"
#include "compress/calibration/fitting.h"
#include "compress/safetensors_writer.h"

namespace hysparse::calibration {
namespace {

constexpr int kSubspaceRounds = 2;

void orthonormalize(Floats& basis) {
  const auto dot = [](std::span<const float> a, std::span<const float> b) {
    return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0F);
  };
  for (int index = 0; index < basis.rows(); ++index) {
    const std::span<float> row = basis.row(index);
    const float before = dot(row, row);
    for (int earlier = 0; earlier < index; ++earlier) {
      const std::span<const float> other = basis.row(earlier);
      const float along = dot(row, other);
      for (size_t i = 0; i < row.size(); ++i) row[i] -= along * other[i];
    }
    // With too few inputs for the rank, only rounding is left of a row.
    const float after = dot(row, row);
    const float factor = after > 1e-10F * before ? 1 / std::sqrt(after) : 0;
    for (float& value : row) value *= factor;
  }
}

GatePredictor fit_predictor(Backend& backend, const Floats& inputs, const Floats& gate, int rank) {
  const Floats outputs = product(backend, inputs, gate);
  const Floats by_neuron = outputs.transposed();
  Floats mixtures{inputs.rows(), floats_of(random_matrix({rank, inputs.rows()}, {}, 1, 1))};
  Floats basis;
  for (int round = 0; round < kSubspaceRounds; ++round) {
    if (round > 0) mixtures = product(backend, basis, outputs);
    basis = product(backend, mixtures, by_neuron);
    orthonormalize(basis);
  }
  return {product(backend, basis, gate.transposed()).matrix(DType::bf16),
          basis.transposed().matrix(DType::bf16)};
}

}  // namespace

void write_predictors(const Observation& seen, const Plan& plan, const Checkpoint& checkpoint,
                      Backend& backend, const std::filesystem::path& path) {
  const int rank = round_up(ceil_div(plan.hidden, 8), 32);
  const std::vector<TensorSpec> tensors = tensors_of(plan);
  std::vector<SafetensorsWriter::Entry> entries{{"version", "F32", {1}, sizeof(float)}};
  std::map<int, TensorSpec> gates;
  for (int layer = 0; layer < plan.layer_count(); ++layer) {
    const FfnPlan ffn = plan.layers[layer].ffn();
    const std::string name =
        concat(layer_prefix(layer), "mlp.", ffn.routed() ? "shared_expert." : "", "gate_proj.weight");
    const auto gate = std::ranges::find(tensors, name, &TensorSpec::name);
    if (gate == tensors.end() || seen.layers[layer].ffn_inputs.rows() == 0) continue;
    gates[layer] = *gate;
    for (const auto& [part, rows, cols] :
         {std::tuple{"first", rank, plan.hidden}, {"second", ffn.dense_width, rank}})
      entries.push_back({concat("layers.", layer, ".", part),
                         "BF16",
                         {rows, cols},
                         bytes_of(DType::bf16, int64_t{rows} * cols)});
  }
  SafetensorsWriter file(path, entries);
  const float version = kPolicyVersion;
  file.write("version", &version);
  for (const auto& [layer, gate] : gates) {
    const GatePredictor predictor = fit_predictor(backend, seen.layers[layer].ffn_inputs,
                                                  {plan.hidden, floats_of(checkpoint.read(gate))}, rank);
    file.write(concat("layers.", layer, ".first"), predictor.first.data.get());
    file.write(concat("layers.", layer, ".second"), predictor.second.data.get());
  }
}

}  // namespace hysparse::calibration
