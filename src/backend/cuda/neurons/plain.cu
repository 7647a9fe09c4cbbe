// The same FFN in f32 arithmetic, for f32 activations and for sizes that the tensor-core kernels do not take.
#include "backend/cuda/neurons/elements.cuh"
#include "backend/cuda/neurons/masks.cuh"
#include "backend/cuda/products/outputs.cuh"

namespace hysparse::cuda {
namespace {

// A warp takes one neuron of one row.
__global__ void project_neuron(const NeuronPass pass, Projection projection) {
  await_inputs();
  const int64_t at = thread_id() / 32;
  const int64_t row = at / pass.width();
  const int neuron = at % pass.width();
  if (row >= pass.input.rows) return;
  const auto product = [&](const NeuronMatrix& matrix) {
    float sum = 0;
    for (int col = lane_id(); col < matrix.hidden; col += 32)
      sum += neuron_element(matrix, neuron, col) *
             element_at(pass.input.data, pass.input.type, row * matrix.hidden + col);
    return sum_over_lanes<32>(sum);
  };
  auto* gates = static_cast<float*>(pass.gates.data);
  const bool only_gates = projection == Projection::gates;
  float value = 0;
  if (only_gates || keeps(pass, row, neuron)) {
    value = projection == Projection::ups ? gates[at] : product(pass.gate);
    if (!only_gates) value = gated(pass.activation, value, product(pass.up));
  }
  const Rows& target = only_gates ? pass.gates : pass.hidden;
  if (lane_id() == 0) store(target.data, target.type, at, value);
}

__global__ void project_down_element(const NeuronPass pass) {
  await_inputs();
  const int64_t row = thread_id() / pass.down.hidden;
  if (row >= pass.input.rows) return;
  float sum = 0;
  for (int neuron = 0; neuron < pass.width(); ++neuron) {
    if (!keeps(pass, row, neuron)) continue;
    sum += neuron_element(pass.down, neuron, thread_id() % pass.down.hidden) *
           element_at(pass.hidden.data, pass.hidden.type, row * pass.width() + neuron);
  }
  store(pass.output.data, pass.output.type, thread_id(), sum);
}

__global__ void gate_octets(const NeuronPass pass) {
  await_inputs();
  const int64_t row = blockIdx.x;
  const int first = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (first >= pass.width()) return;
  const int64_t at = row * pass.width() + first;
  const Floats<8> gates = load<8>(pass.gates.data, pass.gates.type, at);
  Floats<8> values = load<8>(pass.hidden.data, DType::bf16, at);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values.at[i] = keeps(pass, row, first + i) ? gated(pass.activation, gates.at[i], values.at[i]) : 0;
  store(pass.hidden.data, DType::bf16, at, values);
}

}  // namespace

void project_plainly(Context& context, const NeuronPass& pass, Projection projection) {
  launch(context, project_neuron, grid_for(int64_t{32} * pass.input.rows * pass.width()), pass, projection);
}

void project_down_plainly(Context& context, const NeuronPass& pass) {
  launch(context, project_down_element, grid_for(int64_t{pass.input.rows} * pass.down.hidden, 64), pass);
}

void gate_in_place(Context& context, const NeuronPass& pass) {
  constexpr int kGatingThreads = 256;
  launch(context, gate_octets,
         {dim3(pass.input.rows, ceil_div(pass.width(), 8 * kGatingThreads)), kGatingThreads}, pass);
}

}  // namespace hysparse::cuda
