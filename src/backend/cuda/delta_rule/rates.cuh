#pragma once

#include "backend/cuda/delta_rule/delta_rule.h"
#include "backend/cuda/elements.cuh"

namespace hysparse::cuda {

__device__ inline float silu_of(float x) { return x * gate_of(x); }

struct DeltaRates {
  float beta = 0;
  float log2_decay = 0;
};

__device__ inline DeltaRates rates_of(const DeltaRule& op, int64_t row, int head) {
  const float* rates = static_cast<const float*>(op.rates.data) + row * op.rates.cols;
  const float a = rates[op.shape.value_heads + head] + op.step_biases[head];
  const float step = fmaxf(a, 0) + log1pf(expf(-fabsf(a)));
  return {gate_of(rates[head]), -expf(op.log_rates[head]) * step * attention::kLog2e};
}

}  // namespace hysparse::cuda
