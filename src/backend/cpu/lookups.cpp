// Residual blocks, and what models do with the rows that they look up: gates and a convolution.
#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/rows.h"

namespace hysparse::cpu {

void CpuBackend::mix_blocks(const MixBlocks& op) {
  const int hidden = op.output.cols;
  pool_.for_rows(op.output.rows, int64_t{op.count} * hidden, [&](int row, int worker) {
    const auto block = [&](int64_t index) { return row_of(op.blocks, row) + index * hidden; };
    if (op.update && op.opens) std::copy_n(row_of(op.update, row), hidden, block(op.target));
    if (op.update && !op.opens) kernels_.add_scaled(row_of(op.update, row), 1, hidden, block(op.target));

    float* shares = workers_[worker].floats.reserve(op.count);
    kernels_.dots({op.query, hidden, 1}, {block(0), hidden, op.count}, hidden, shares);
    for (int index = 0; index < op.count; ++index) {
      shares[index] *= inverse_rms(kernels_, block(index), hidden, op.epsilon);
    }
    const float mass = kernels_.exponentials(shares, kernels_.maximum(shares, op.count), 1, op.count, shares);
    float* output = row_of(op.output, row);
    std::fill_n(output, hidden, 0.0F);
    for (int index = 0; index < op.count; ++index) {
      kernels_.add_scaled(block(index), shares[index] / mass, hidden, output);
    }
    kernels_.scale(output, inverse_rms(kernels_, output, hidden, op.epsilon), nullptr, hidden, output);
  });
}

void CpuBackend::add_update(const AddUpdate& op) {
  const int cols = op.sums.cols;
  pool_.for_rows(op.sums.rows, cols, [&](int row, int worker) {
    float* sums = row_of(op.sums, row);
    if (op.opens) std::fill_n(sums, cols, 0.0F);
    if (op.update) {
      const float* update = row_of(op.update, row);
      float* normed = workers_[worker].floats.reserve(cols);
      kernels_.scale(update, inverse_rms(kernels_, update, cols, op.epsilon), op.update_norm, cols, normed);
      kernels_.add_scaled(normed, 1, cols, sums);
    }
    if (op.scale != nullptr) kernels_.scale(sums, *op.scale, nullptr, cols, sums);
    if (op.copy) std::copy_n(sums, cols, row_of(op.copy, row));
  });
}

void CpuBackend::gate_rows(const GateRows& op) {
  pool_.for_rows(op.output.rows, op.output.cols, [&](int row, int) {
    float tile[2 * kPanelWidth] = {};
    for (int at = 0; at < op.output.cols; at += kPanelWidth) {
      const int width = std::min(kPanelWidth, op.output.cols - at);
      std::copy_n(row_of(op.gates, row) + at, width, tile);
      std::copy_n(row_of(op.values, row) + at, width, tile + kPanelWidth);
      kernels_.activate(op.activation, 1, tile);
      std::copy_n(tile, width, row_of(op.output, row) + at);
    }
  });
}

void CpuBackend::gate_by_match(const GateByMatch& op) {
  const int cols = op.keys.cols;
  pool_.for_rows(op.values.rows, cols, [&](int row, int) {
    const float* query = row_of(op.queries, row);
    const float* key = row_of(op.keys, row);
    float match = 0;
    kernels_.dots({query, cols, 1}, {key, cols, 1}, cols, &match);
    match *= inverse_rms(kernels_, query, cols, op.epsilon) * inverse_rms(kernels_, key, cols, op.epsilon) /
             std::sqrt(static_cast<float>(cols));
    float gate = std::copysign(std::sqrt(std::fabs(match) + 1e-6F), match);
    kernels_.sigmoid(&gate, 1, &gate);
    kernels_.scale(row_of(op.values, row), gate, nullptr, op.values.cols, row_of(op.values, row));
  });
}

void CpuBackend::convolve(const Convolve& op) {
  const int cols = op.output.cols;
  for (const Span& span : op.spans.host) {
    const auto read = [&](void* entries, int position, float* target) {
      const Rows all{entries, op.cache.type, 0, cols};
      decode(all.type, all.row(span.window_slots[position - span.window_start]), cols, target);
    };
    pool_.for_rows(span.rows, int64_t{op.taps} * cols, [&](int offset, int worker) {
      const int position = span.first_position + offset;
      float* sums = workers_[worker].floats.reserve(int64_t{2} * cols);
      float* entry = sums + cols;
      std::fill_n(sums, cols, 0.0F);
      for (int back = 0; back < op.taps && back * op.dilation <= position - span.window_start; ++back) {
        read(op.cache.keys, position - back * op.dilation, entry);
        for (int col = 0; col < cols; ++col)
          sums[col] += op.weight[(col + 1) * op.taps - 1 - back] * entry[col];
      }
      kernels_.sigmoid(sums, cols, entry);
      float* output = row_of(op.output, span.first_row + offset);
      read(op.cache.values, position, output);
      for (int col = 0; col < cols; ++col) output[col] += sums[col] * entry[col];
    });
  }
}

}  // namespace hysparse::cpu
