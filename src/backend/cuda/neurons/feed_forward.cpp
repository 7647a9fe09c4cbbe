#include "backend/cuda/neurons/feed_forward.h"

#include <algorithm>
#include <array>

#include "backend/cuda/neurons/pass.h"

namespace hysparse::cuda {
namespace {

enum class NeuronKernels { plain, few_rows, blas };

// Up to here, reading quantised weights again for every few rows beats expanding them.
constexpr int kMostRereadingRows = 32;
constexpr int kMostUndividedRows = 2048;

NeuronKernels kernels_for(const NeuronMatrix& down, int rows) {
  if (!down.tensor_cores) return NeuronKernels::plain;
  return rows <= (down.type == DType::bf16 ? kFewRows : kMostRereadingRows) ? NeuronKernels::few_rows
                                                                            : NeuronKernels::blas;
}

// Many rows go in parts, so that their gates and hidden values take no more memory than the hidden values of
// an FFN that cannot skip.
int rows_in_pass(NeuronKernels kernels, int rows, bool skips) {
  if (kernels == NeuronKernels::few_rows) return std::min(rows, kFewRows);
  return rows <= kMostUndividedRows ? rows : round_up(ceil_div(rows, skips ? 4 : 2), 8);
}

class NeuronRunner {
 public:
  NeuronRunner(Context& context, Products& products, NeuronKernels kernels)
      : context_(context), products_(products), kernels_(kernels) {}

  // `coded` has room for the predictor's first product.
  void run(const NeuronPass& pass, const NeuronSkipping& rule, const Rows& coded) {
    const bool from_gates = rule.group > 0 && rule.predictor_first == nullptr;
    if (from_gates) {
      project(pass, Projection::gates);
    } else if (rule.group > 0) {
      products_.linear({pass.input, std::array{Product{rule.predictor_first, nullptr, coded}}});
      products_.linear({coded, std::array{Product{rule.predictor_second, nullptr, pass.gates}}});
    }
    if (rule.group > 0) choose_neurons(context_, pass, rule);
    project(pass, from_gates ? Projection::ups : Projection::neurons);
    switch (kernels_) {
      case NeuronKernels::plain: return project_down_plainly(context_, pass);
      case NeuronKernels::few_rows: return project_down_few(context_, pass);
      case NeuronKernels::blas: return multiply(pass.hidden, pass.down, pass.output);
    }
  }

 private:
  void project(const NeuronPass& pass, Projection projection) {
    if (kernels_ == NeuronKernels::plain) return project_plainly(context_, pass, projection);
    if (kernels_ == NeuronKernels::few_rows) return project_few(context_, pass, projection);
    if (projection != Projection::ups) multiply(pass.input, pass.gate, pass.gates);
    if (projection == Projection::gates) return;
    multiply(pass.input, pass.up, pass.hidden);
    gate_in_place(context_, pass);
  }

  void multiply(const Rows& input, const NeuronMatrix& matrix, const Rows& output) {
    Rows weights{matrix.data, DType::bf16, matrix.neurons, matrix.hidden};
    if (matrix.type != DType::bf16) {
      weights.data = context_.workspace(bytes_of(DType::bf16, int64_t{matrix.neurons} * matrix.hidden));
      expand_neurons(context_, matrix, weights.data);
    }
    products_.blas().multiply(context_, input, weights, output, matrix.down);
  }

  Context& context_;
  Products& products_;
  NeuronKernels kernels_;
};

}  // namespace

void feed_forward_by_neuron(Context& context, Products& products, const FeedForward& op) {
  const NeuronMatrix& gate_up = *neurons_of(op.dense.gate_up);
  NeuronPass pass{gate_up.gate(), gate_up.up(), *neurons_of(op.dense.down), op.activation};
  const bool skips = op.skipping.group > 0;
  const NeuronKernels kernels = kernels_for(pass.down, op.input.rows);
  const int most = rows_in_pass(kernels, op.input.rows, skips);
  const DType type = op.input.type;
  const DType gate_type = skips ? DType::f32 : type;
  const int rank = op.skipping.predictor_first != nullptr ? op.skipping.predictor_first->shape().rows : 0;
  Layout layout;
  const int64_t gates = layout.add(bytes_of(gate_type, int64_t{most} * pass.width()));
  const int64_t hidden = layout.add(bytes_of(type, int64_t{most} * pass.width()));
  const int64_t coded = layout.add(bytes_of(type, int64_t{most} * rank));
  const int64_t masks = layout.add(skips ? int64_t{4} * most * pass.mask_words() : 0);
  void* memory = context.scratch(layout.bytes());
  pass.group = op.skipping.group;
  if (skips) pass.masks = at_offset<uint32_t>(memory, masks);

  NeuronRunner runner(context, products, kernels);
  for (int first = 0; first < op.input.rows; first += most) {
    const int rows = std::min(most, op.input.rows - first);
    pass.input = op.input.slice(first, rows);
    pass.gates = {at_offset<void>(memory, gates), gate_type, rows, pass.width()};
    pass.hidden = {at_offset<void>(memory, hidden), type, rows, pass.width()};
    pass.output = op.output.slice(first, rows);
    NeuronSkipping rule = op.skipping;
    if (rule.skipped != nullptr) rule.skipped += first;
    runner.run(pass, rule, {at_offset<void>(memory, coded), type, rows, rank});
  }
}

}  // namespace hysparse::cuda
