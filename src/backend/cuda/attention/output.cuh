// How every kernel ends a softmax, and where it leaves the result.
#pragma once

#include "backend/cuda/attention/work.cuh"

namespace hysparse::cuda::attention {

// The first split takes the sink, as one more key that has no value.
__device__ inline float sink_of(const Problem& p, const Work& work, const Pair& pair) {
  return p.sinks != nullptr && work.split == 0 ? p.sinks[pair.head] : -INFINITY;
}

// Entropy comes from a third running sum, the moment: each weight times its logarithm.
__device__ inline float add_moment(float moment, float weight, float logarithm) {
  return fmaf(weight, fmaxf(logarithm, kNoMaximum), moment);  // a masked key's logarithm is infinite
}

// The moment once all logarithms have moved by `shift`.
__device__ inline float shift_moment(float moment, float total, float shift) {
  return fmaf(shift, total, moment) * fast_exp2(shift);
}

// Takes the sums before `close_softmax`. With several splits, the row's entry gets only the divisor for now.
__device__ inline void store_entropy(const Problem& p, const Work& work, const Pair& pair, float sink,
                                     float maximum, float total, float moment) {
  if (work.first_value > 0) return;
  const float raised = fmaxf(maximum, sink * kLog2e);
  const float sink_weight = fast_exp2(sink * kLog2e - raised);
  moment = add_moment(shift_moment(moment, total, maximum - raised), sink_weight, sink * kLog2e - raised);
  total = total * fast_exp2(maximum - raised) + sink_weight;
  const float bits = total == 0 ? 0 : __log2f(total) - __fdividef(moment, total);
  const int hidden = max(0, window_start(work.window, pair.last_key) - p.frozen.first);
  const float divisor = __log2f(max(2, pair.last_key + 1 - hidden));
  if (p.splits > 1) p.partial_entropies[local_index(p, pair) * p.splits + work.split] = bits;
  if (work.split == 0)
    p.entropies[int64_t{pair.row} * p.heads + pair.head] = p.splits > 1 ? divisor : __fdividef(bits, divisor);
}

// Completes a softmax with its sink, and returns what the weighted sum of values must be multiplied by.
__device__ inline float close_softmax(float sink, float& maximum, float& total) {
  const float raised = fmaxf(maximum, sink * kLog2e);
  const float decay = fast_exp2(maximum - raised);
  maximum = raised;
  total = total * decay + fast_exp2(sink * kLog2e - raised);
  return total == 0 ? 0 : __fdividef(decay, total);
}

// A split that saw nothing has a normaliser of minus infinity, and need not write its output.
__device__ inline void store_normalizer(const Problem& p, const Work& work, const Pair& pair, float maximum,
                                        float total) {
  float* target = p.splits > 1 ? p.partial_normalizers : p.normalizers;
  if (target == nullptr || work.first_value > 0) return;
  target[local_index(p, pair) * p.splits + work.split] =
      p.squared && p.splits == 1 ? 0 : maximum + log2f(total);
}

__device__ inline float* partial_output(const Problem& p, const Work& work, const Pair& pair) {
  return p.partial_outputs + (local_index(p, pair) * p.splits + work.split) * p.partial_stride +
         work.first_value;
}

// Gates and stores one element. `head` counts the heads of all rows.
__device__ inline void store_output(const Problem& p, int64_t head, int d, float value) {
  const int64_t index = head * p.cache.value_dim + d;
  if (p.gates != nullptr) value *= gate_of(element_at(p.gates, p.type, p.element_gates ? index : head));
  if (p.accumulate) value += element_at(p.output, p.type, index);
  if (p.type == DType::f32) {
    static_cast<float*>(p.output)[index] = value;
  } else {
    static_cast<__nv_bfloat16*>(p.output)[index] = __float2bfloat16(value);
  }
}

}  // namespace hysparse::cuda::attention
