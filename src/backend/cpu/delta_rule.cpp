#include <algorithm>
#include <array>
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/rows.h"

namespace hysparse::cpu {
namespace {

// The input at this place in a scan. Those before its start are in the state, or zeros.
const float* input_at(const DeltaRule& op, const Scan& scan, int index, const float* zeros) {
  if (index >= 0) return row_of(op.inputs, op.scans.rows[scan.first + index]);
  const float* state = op.states.at(scan.source);
  return state != nullptr ? state + op.shape.state_elements() + int64_t{index} * op.inputs.cols : zeros;
}

// A row's queries, keys and values, and then a beta and a decay for each head.
void prepare_row(const Kernels& kernels, const DeltaRule& op, const Scan& scan, int index, const float* zeros,
                 float* row) {
  const DeltaRulePlan& shape = op.shape;
  std::array<const float*, DeltaRulePlan::kMostTaps> inputs{};
  for (int tap = 0; tap < shape.taps; ++tap)
    inputs[tap] = input_at(op, scan, index - shape.taps + 1 + tap, zeros);
  kernels.convolve_silu(inputs.data(), op.convolution, shape.taps, shape.channels(), row);
  for (int head = 0; head < 2 * shape.key_heads; ++head) {
    float* values = row + int64_t{head} * shape.key_dim;
    const float squares = kernels.sum_of_squares(values, shape.key_dim) + DeltaRule::kLengthEpsilon;
    const float wanted = head < shape.key_heads ? static_cast<float>(shape.key_dim) : 1;
    kernels.scale(values, 1 / std::sqrt(squares * wanted), nullptr, shape.key_dim, values);
  }
  const float* rates = row_of(op.rates, op.scans.rows[scan.first + index]);
  float* betas = row + shape.channels();
  kernels.sigmoid(rates, shape.value_heads, betas);
  for (int head = 0; head < shape.value_heads; ++head) {
    const float a = rates[shape.value_heads + head] + op.step_biases[head];
    const float exponent =
        std::exp(op.log_rates[head]) * (std::max(a, 0.0F) + std::log1p(std::exp(-std::fabs(a))));
    constexpr float kForgotten = 40;  // any smaller decay would make slow subnormals
    betas[shape.value_heads + head] = exponent > kForgotten ? 0 : std::exp(-exponent);
  }
}

}  // namespace

void CpuBackend::delta_rule(const DeltaRule& op) {
  const DeltaRulePlan& shape = op.shape;
  const int channels = shape.channels();
  // An odd number of cache lines, so that a head's rows do not all meet in one set of the cache.
  const int64_t stride = round_up(channels + 2 * shape.value_heads, 32) + 16;
  float* zeros = hidden_.reserve((op.inputs.rows + 1) * stride);
  std::fill_n(zeros, channels, 0.0F);
  const auto row_at = [&](int ordered) { return zeros + (ordered + 1) * stride; };
  pool_.for_rows(op.inputs.rows, int64_t{shape.taps} * channels, [&](int ordered, int) {
    const Scan& scan = *(std::ranges::upper_bound(op.scans.host, ordered, {}, &Scan::first) - 1);
    prepare_row(kernels_, op, scan, ordered - scan.first, zeros, row_at(ordered));
    for (const Stop& stop : std::span(scan.stops, scan.stop_count)) {
      for (int back = 1; stop.rows == ordered - scan.first + 1 && back < shape.taps; ++back) {
        std::copy_n(input_at(op, scan, stop.rows - back, zeros), channels,
                    op.states.at(stop.slot) + shape.state_elements() - int64_t{back} * channels);
      }
    }
  });

  const auto values_of = [&](int ordered, int64_t head) {
    return row_at(ordered) + 2 * int64_t{shape.key_width()} + head * shape.value_dim;
  };
  pool_.run(static_cast<int>(op.scans.host.size()) * shape.value_heads, [&](int task, int) {
    const Scan& scan = op.scans.host[task / shape.value_heads];
    const int head = task % shape.value_heads;
    const int64_t matrix = int64_t{head} * shape.key_dim * shape.value_dim;
    const float* source = scan.source != kNoSlot ? op.states.at(scan.source) + matrix : nullptr;
    int done = 0;
    for (const Stop& stop : std::span(scan.stops, scan.stop_count)) {
      const float* row = row_at(scan.first + done);
      const float* queries = row + int64_t{head / (shape.value_heads / shape.key_heads)} * shape.key_dim;
      float* target = op.states.at(stop.slot) + matrix;
      kernels_.delta_rule({.queries = queries,
                           .keys = queries + shape.key_width(),
                           .values = values_of(scan.first + done, head),
                           .betas = row + channels + head,
                           .decays = row + channels + shape.value_heads + head,
                           .stride = stride,
                           .rows = stop.rows - done,
                           .key_dim = shape.key_dim,
                           .value_dim = shape.value_dim,
                           .source = source,
                           .target = target});
      source = target;
      done = stop.rows;
    }
  });

  pool_.for_rows(op.inputs.rows, int64_t{2} * shape.value_width(), [&](int ordered, int) {
    const int row = op.scans.rows[ordered];
    if (row >= op.output.rows) return;
    float* output = row_of(op.output, row);
    std::copy_n(row_of(op.gates, row), op.output.cols, output);
    kernels_.activate_all(Activation::silu, op.output.cols, output);
    for (int head = 0; head < shape.value_heads; ++head, output += shape.value_dim) {
      float* values = values_of(ordered, head);
      kernels_.scale(values, inverse_rms(kernels_, values, shape.value_dim, op.epsilon), op.norm,
                     shape.value_dim, values);
      kernels_.scale(values, 1, output, shape.value_dim, output);
    }
  });
}

}  // namespace hysparse::cpu
