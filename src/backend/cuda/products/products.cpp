#include "backend/cuda/products/products.h"

#include <algorithm>
#include <array>
#include <vector>

#include "backend/cuda/experts.h"
#include "backend/cuda/neurons/feed_forward.h"
#include "backend/cuda/neurons/weight.h"
#include "backend/cuda/rows.h"

namespace hysparse::cuda {
namespace {

bool suits_thin(const Multiplication& product) {
  return product.weight.packed && product.grouping.batches == nullptr && product.output.rows <= kThinRows;
}

// Whether the dense kernel would fill at least one `part` of the GPU.
bool is_large(const Context& context, const Multiplication& product, int part = 1) {
  constexpr int64_t kOutputsForEachSm = 128 * 256;
  const WeightView& weight = product.weight;
  return context.hopper && product.grouping.batches == nullptr && weight.rows % 4 == 0 &&
         product.output.rows * part >= 1024 &&
         int64_t{product.output.rows} * weight.rows * part >= kOutputsForEachSm * context.sm_count;
}

bool aligned(const Rows& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % 256 == 0 && rows.cols % 16 == 0;
}

// An array in a Layout whose memory is not yet known.
struct Planned {
  Rows rows;
  int64_t offset;

  Planned(Layout& layout, DType type, int count, int cols)
      : rows{nullptr, type, count, cols}, offset(layout.add(bytes_of(type, int64_t{count} * cols))) {}
  Rows in(void* memory) const { return {at_offset<void>(memory, offset), rows.type, rows.rows, rows.cols}; }
};

int width_of(const GatedWeights& weights) { return weights ? weights.down->shape().cols : 0; }

}  // namespace

// Unpacking the weights must cost little beside the product, and their copy must be of modest size.
bool Products::suits_blas(const Multiplication& product) const {
  const WeightView& weight = product.weight;
  return product.grouping.batches == nullptr && !weight.gated &&
         product.activation != Activation::relu_squared && product.bias == nullptr &&
         product.output.rows >= 1024 && weight.rows >= 1024 && weight.cols >= 1024 &&
         int64_t{weight.rows} * weight.cols <= int64_t{1} << 27 && aligned(product.input) &&
         aligned(product.output);
}

void Products::multiply_by_blas(const Multiplication& product) {
  const WeightView& weight = product.weight;
  const Rows unpacked{context_.workspace(bytes_of(DType::bf16, int64_t{weight.rows} * weight.cols)),
                      DType::bf16, weight.rows, weight.cols};
  unpack(context_, weight, unpacked.data);
  blas_.multiply(context_, product.input.slice(0, product.output.rows), unpacked, product.output);
}

bool Products::suits_rounding(const Multiplication& product) const {
  const WeightView& weight = product.weight;
  return quantize_activations_ && weight.packed && weight.type == DType::fp8 &&
         weight.group_scales == nullptr && weight.cols % 16 == 0 && is_large(context_, product, 2);
}

void Products::multiply_rounded(std::span<const Multiplication> products) {
  if (products.empty()) return;
  int rows = 0;
  for (const Multiplication& product : products) rows = std::max(rows, product.output.rows);
  const Rows input = products.front().input.slice(0, rows);
  Layout layout;
  const Planned rounded(layout, DType::fp8, rows, input.cols);
  const Planned scales(layout, DType::f32, rows, 1);
  void* memory = context_.workspace(layout.bytes());
  round_rows(context_, input, rounded.in(memory), scales.in(memory).as<float>());
  for (Multiplication product : products) {
    product.input = rounded.in(memory);
    product.input_scales = scales.in(memory).as<float>();
    multiply_dense(context_, product);
  }
}

void Products::multiply(const Multiplication& product) {
  if (product.output.rows == 0) return;
  if (!product.weight.packed) {
    multiply_plain(context_, product);
  } else if (suits_thin(product)) {
    multiply_thin(context_, {&product, 1});
  } else if (suits_rounding(product)) {
    multiply_rounded({&product, 1});
  } else if (product.weight.type == DType::bf16 && is_large(context_, product)) {
    multiply_dense(context_, product);
  } else if (suits_blas(product)) {
    multiply_by_blas(product);
  } else {
    multiply_tiled(context_, product);
  }
}

void Products::linear(const Linear& op) {
  sparse_.linear(op);
  std::vector<Multiplication> thin;
  std::vector<Multiplication> rounded;
  for (const Product& part : op.products) {
    if (sparse_view_of(part.weight) != nullptr) continue;
    const Multiplication product{view_of(part.weight), op.input, part.output, part.bias};
    if (part.output.rows > 0 && suits_thin(product)) {
      thin.push_back(product);
    } else if (suits_rounding(product)) {
      rounded.push_back(product);
    } else {
      multiply(product);
    }
  }
  multiply_thin(context_, thin);
  multiply_rounded(rounded);
}

void Products::route(const Route& op) {
  Layout layout;
  const Planned planned(layout, DType::f32, op.input.rows, op.plan.experts);
  const Rows logits = planned.in(context_.scratch(layout.bytes()));
  multiply({view_of(op.router), op.input, logits});
  choose_experts(context_, op, logits);
}

void Products::feed_forward(const FeedForward& op) {
  if (op.input.rows == 0) return;
  const bool by_neuron = neurons_of(op.dense.down) != nullptr;
  if (by_neuron) feed_forward_by_neuron(context_, *this, op);
  const DType type = op.input.type;
  const int choices = op.experts ? op.input.rows * op.chosen : 0;
  Layout layout;
  const Planned dense_hidden(layout, type, op.input.rows, by_neuron ? 0 : width_of(op.dense));
  const Planned expert_hidden(layout, type, choices, width_of(op.experts));
  const Planned expert_output(layout, type, choices, op.output.cols);
  const ExpertSorter sorter(layout, op, batch_rows(context_));
  void* memory = context_.scratch(layout.bytes());

  if (op.experts && !by_neuron && !has_sparse_part(op.dense) && suits_thin_experts(context_, op)) {
    feed_forward_thin(context_, op, dense_hidden.in(memory), expert_hidden.in(memory));
    return;
  }
  const auto run = [&](const GatedWeights& weights, const Rows& hidden, const Rows& output,
                       const Groupings& groupings) {
    if (sparse_view_of(weights.gate_up) != nullptr) {
      sparse_.linear({op.input, std::array{Product{weights.gate_up, nullptr, hidden}}}, op.activation);
    } else {
      multiply({view_of(weights.gate_up), op.input, hidden, weights.gate_up_bias, op.activation,
                groupings.gate_up});
    }
    if (sparse_view_of(weights.down) != nullptr)
      return sparse_.linear({hidden, std::array{Product{weights.down, nullptr, output}}});
    multiply({view_of(weights.down), hidden, output, weights.down_bias, {}, groupings.down});
  };
  if (op.dense && !by_neuron) run(op.dense, dense_hidden.in(memory), op.output, {});
  if (op.experts) {
    run(op.experts, expert_hidden.in(memory), expert_output.in(memory), sorter.sort(context_, memory));
    sorter.combine(context_, memory, expert_output.in(memory));
  }
}

}  // namespace hysparse::cuda
