// Residual blocks, and what models do with the rows that they look up: sums, a gate and a convolution.
#include "backend/reference/reference.h"
#include "backend/reference/vectors.h"

namespace hysparse {

using namespace reference;

void ReferenceBackend::mix_blocks(const MixBlocks& op) {
  const int hidden = op.output.cols;
  for (int row = 0; row < op.output.rows; ++row) {
    const auto block = [&](int64_t index) {
      return load(DType::f32, op.blocks.row(row), index * hidden, hidden);
    };
    if (op.update) {
      Vector sum = load(op.update, row);
      if (!op.opens) add_scaled(sum, 1, block(op.target));
      store(DType::f32, op.blocks.row(row), int64_t{op.target} * hidden, sum);
    }
    Vector logits(op.count);
    for (int index = 0; index < op.count; ++index)
      logits[index] = dot(rms(block(index), op.epsilon), op.query);
    const Vector shares = softmax(logits);
    Vector mixed(hidden);
    for (int index = 0; index < op.count; ++index) add_scaled(mixed, shares[index], block(index));
    store(op.output, row, rms(mixed, op.epsilon));
  }
}

void ReferenceBackend::add_update(const AddUpdate& op) {
  for (int row = 0; row < op.sums.rows; ++row) {
    Vector sums = op.opens ? Vector(op.sums.cols) : load(op.sums, row);
    if (op.update) add_scaled(sums, 1, times(rms(load(op.update, row), op.epsilon), op.update_norm));
    for (double& sum : sums) sum *= op.scale != nullptr ? *op.scale : 1;
    store(op.sums, row, sums);
    if (op.copy) store(op.copy, row, sums);
  }
}

void ReferenceBackend::gate_by_match(const GateByMatch& op) {
  for (int row = 0; row < op.values.rows; ++row) {
    const double match =
        dot(rms(load(op.queries, row), op.epsilon), rms(load(op.keys, row), op.epsilon).data()) /
        std::sqrt(op.keys.cols);
    Vector gated(op.values.cols);
    add_scaled(gated, sigmoid(std::copysign(std::sqrt(std::fabs(match) + 1e-6), match)),
               load(op.values, row));
    store(op.values, row, gated);
  }
}

void ReferenceBackend::convolve(const Convolve& op) {
  const int cols = op.output.cols;
  for (const Span& span : op.spans.host) {
    const auto entry = [&](const void* entries, int position) {
      return load(op.cache.type, entries, int64_t{span.window_slots[position - span.window_start]} * cols,
                  cols);
    };
    for (int position = span.first_position; position < span.first_position + span.rows; ++position) {
      Vector sums(cols);
      for (int back = 0; back < op.taps && back * op.dilation <= position - span.window_start; ++back) {
        const Vector key = entry(op.cache.keys, position - back * op.dilation);
        for (int col = 0; col < cols; ++col)
          sums[col] += op.weight[(col + 1) * op.taps - 1 - back] * key[col];
      }
      Vector output = entry(op.cache.values, position);
      for (int col = 0; col < cols; ++col) output[col] += sums[col] * sigmoid(sums[col]);
      store(op.output, span.first_row + position - span.first_position, output);
    }
  }
}

}  // namespace hysparse
