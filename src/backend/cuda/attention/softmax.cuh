// The running softmax of a tile's rows, in the register layout that mma.sync and wgmma share: a lane holds
// rows lane / 4 and 8 more of its warp's 16, and element i of a fragment is in row i / 2 % 2 of those two, at
// column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "backend/cuda/attention/output.cuh"

namespace hysparse::cuda::attention {

template <int kKeys, int kValueDim>
class Softmax {
 public:
  float scores[kKeys / 2];
  uint32_t weights[kKeys / 4];  // pairs of bf16: the left operand of the product with the values
  float output[kValueDim / 2];

  __device__ __forceinline__ Softmax(const Problem& p, const Work& work, int first_warp_row)
      : row_(first_warp_row + lane_id() / 4) {
#pragma unroll
    for (float& element : output) element = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Pair pair = pair_at(p, work, row_ + 8 * r);
      maximum_[r] = kNoMaximum;
      total_[r] = 0;
      last_key_[r] = pair.last_key;
      const int unit = (pair.row - p.first_row) * p.cache.heads + work.kv_head;
      maxima_offset_[r] = p.maxima != nullptr && pair.valid && lane_id() % 4 == 0
                              ? unit * p.strips * p.group + pair.member
                              : -1;
      // Read now and used last, which hides their latency.
      sink_[r] = sink_of(p, work, pair);
      if (p.gates != nullptr && !p.element_gates)
        gate_[r] = static_cast<const __nv_bfloat16*>(p.gates)[pair.row * p.heads + pair.head];
    }
  }

  // Turns the scores of the keys from `first_key` into weights, still in `scores`.
  template <bool kSquared = false>
  __device__ __forceinline__ void weigh(const Problem& p, int first_key) {
    mask(p, first_key);
    float best[2];
    find_best(p, first_key, best);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float raised = fmaxf(maximum_[r], kSquared ? 0 : best[r]);
      decay_[r] = fast_exp2(maximum_[r] - raised);
      maximum_[r] = raised;
      total_[r] *= decay_[r];
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const float maximum = maximum_[i / 2 % 2];
      scores[i] = kSquared ? squared_weight(scores[i] * p.scale, maximum)
                           : fast_exp2(fmaf(scores[i], p.scale, -maximum));
      total_[i / 2 % 2] += scores[i];
    }
  }

  __device__ float lane_total() const { return total_[0] + total_[1]; }

  // Brings the output to the new maximum. Deep in a long context, that has seldom moved.
  __device__ __forceinline__ void rescale() {
    if (__all_sync(kAllLanes, decay_[0] == 1 && decay_[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kValueDim / 2; ++i) output[i] *= decay_[i / 2 % 2];
  }

  __device__ __forceinline__ void pack() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights[i] = pack_pair(scores[2 * i], scores[2 * i + 1]);
  }

  __device__ __forceinline__ void store(const Problem& p, const Work& work) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Pair pair = pair_at(p, work, row_ + 8 * r);
      float total = sum_over_lanes<4>(total_[r]);
      const float factor = close_softmax(sink_[r], maximum_[r], total);
      if (pair.valid && lane_id() % 4 == 0) store_normalizer(p, work, pair, maximum_[r], total);
      if (p.splits == 1) {
        store_row(p, pair, r, factor);
      } else if (pair.valid && total != 0) {
        float2* target = reinterpret_cast<float2*>(partial_output(p, work, pair)) + lane_id() % 4;
#pragma unroll
        for (int j = 0; j < kValueDim / 8; ++j)
          target[4 * j] = {output[4 * j + 2 * r] * factor, output[4 * j + 2 * r + 1] * factor};
      }
    }
  }

 private:
  __device__ __forceinline__ void mask(const Problem& p, int first_key) {
    const bool whole = first_key + kKeys - 1 <= last_key_[0] && first_key >= first_visible(p, last_key_[1]);
    if (__all_sync(kAllLanes, whole)) return;
    const int key = first_key + lane_id() % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int low = first_visible(p, last_key_[r]) - key;
      const int high = last_key_[r] - key;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < low || column > high) scores[i / 2 * 4 + 2 * r + i % 2] = -INFINITY;
      }
    }
  }

  // The best score of each row. Also records the best in each strip, if selection wants it.
  __device__ __forceinline__ void find_best(const Problem& p, int first_key, float (&best)[2]) const {
    constexpr int kStrips = kKeys / kStripKeys;
    float strips[2][kStrips];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      float& strip = strips[i / 2 % 2][i / (kStripKeys / 2)];
      strip = i % (kStripKeys / 2) < 4 && i % 2 == 0 ? scores[i] : fmaxf(strip, scores[i]);
    }
    if (p.maxima != nullptr) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const float score = max_over_lanes<4>(strips[i % 2][i / 2]) * p.scale;
        if (maxima_offset_[i % 2] >= 0)
          p.maxima[maxima_offset_[i % 2] +
                   (static_cast<unsigned>(first_key) / kStripKeys + i / 2) * p.group] = score;
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int strip = 1; strip < kStrips; ++strip) strips[r][0] = fmaxf(strips[r][0], strips[r][strip]);
      best[r] = max_over_lanes<4>(strips[r][0]) * p.scale;
    }
  }

  __device__ __forceinline__ void store_row(const Problem& p, const Pair& pair, int r, float factor) {
    const int64_t first_word = (int64_t{pair.row} * p.heads + pair.head) * (kValueDim / 2);
    uint32_t* target = static_cast<uint32_t*>(p.output) + first_word;
    const int quad_lane = lane_id() % 4;
    if (p.gates != nullptr && !p.element_gates) factor *= gate_of(__bfloat162float(gate_[r]));
    if (p.element_gates) {
      const uint32_t* gates = static_cast<const uint32_t*>(p.gates) + first_word + quad_lane;
#pragma unroll
      for (int j = 0; j < kValueDim / 8; ++j) {
        const float2 logits = unpack_pair(gates[4 * j]);
        output[4 * j + 2 * r] *= gate_of(logits.x);
        output[4 * j + 2 * r + 1] *= gate_of(logits.y);
      }
    }
    uint32_t words[kValueDim / 8] = {};
    if (p.accumulate && pair.valid) {
#pragma unroll
      for (int j = 0; j < kValueDim / 8; ++j) words[j] = target[4 * j + quad_lane];
    }
#pragma unroll
    for (int j = 0; j < kValueDim / 8; ++j) {
      const float2 before = unpack_pair(words[j]);
      words[j] = pack_pair(fmaf(output[4 * j + 2 * r], factor, before.x),
                           fmaf(output[4 * j + 2 * r + 1], factor, before.y));
    }
    // The row's four lanes transpose each four words, so that each can store 16 bytes.
#pragma unroll
    for (int j = 0; j < kValueDim / 8; j += 4) {
      uint32_t* w = words + j;
      trade<1>(w[0], w[1]);
      trade<1>(w[2], w[3]);
      trade<2>(w[0], w[2]);
      trade<2>(w[1], w[3]);
      if (pair.valid) reinterpret_cast<uint4*>(target)[j + quad_lane] = {w[0], w[1], w[2], w[3]};
    }
  }

  // Swaps the lower lane's `high` with the upper lane's `low`.
  template <int kDistance>
  __device__ static void trade(uint32_t& low, uint32_t& high) {
    const bool upper = (lane_id() & kDistance) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, kDistance);
    low = upper ? received : low;
    high = upper ? high : received;
  }

  int row_;
  int last_key_[2];
  int maxima_offset_[2];
  float maximum_[2];
  float total_[2];  // of this lane's columns
  float decay_[2];
  float sink_[2];
  __nv_bfloat16 gate_[2];
};

}  // namespace hysparse::cuda::attention
