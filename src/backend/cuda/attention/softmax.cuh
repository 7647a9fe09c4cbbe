// The running softmax of a tile's rows, in the register layout that mma.sync and wgmma share: a lane holds
// rows lane / 4 and 8 more of its warp's 16, and element i of a fragment is in row i / 2 % 2 of those two, at
// column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "backend/cuda/attention/output.cuh"
#include "backend/cuda/attention/tile.cuh"

namespace hysparse::cuda::attention {

// Without kSkipping, the problem has no entropies and no frozen heads.
template <int kKeys, int kValueDim, bool kSkipping = true>
class Softmax {
 public:
  float scores[kKeys / 2];
  uint32_t weights[kKeys / 4];  // pairs of bf16: the left operand of the product with the values
  float output[kValueDim / 2];

  __device__ __forceinline__ Softmax(const Problem& p, const Work& work, int first_warp_row)
      : row_(first_warp_row + lane_id() / 4), window_(kSkipping ? work.window : p.window) {
#pragma unroll
    for (float& element : output) element = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Pair pair = pair_at(p, work, row_ + 8 * r);
      maximum_[r] = kNoMaximum;
      total_[r] = moment_[r] = 0;
      last_key_[r] = pair.last_key;
      // Read now and used last, which hides their latency.
      sink_[r] = sink_of(p, work, pair);
      if (p.gates != nullptr && !p.element_gates)
        gate_[r] = static_cast<const __nv_bfloat16*>(p.gates)[pair.row * p.heads + pair.head];
    }
    const Pair pair = pair_at(p, work, row_ + lane_id() % 2 * 8);
    const int unit = (pair.row - p.first_row) * p.cache.heads + work.kv_head;
    maxima_offset_ = pair.valid ? (unit * p.strips + lane_id() / 2 % 2) * p.group + pair.member : -1;
  }

  // Turns the scores of the keys from `first_key` into weights, still in `scores`.
  template <bool kSquared = false>
  __device__ __forceinline__ void weigh(const Problem& p, int first_key) {
    mask(p, first_key);
    float best[2];
    find_best(p, first_key, best);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float raised = kSquared ? 0 : best[r] > maximum_[r] + kSlack ? best[r] : maximum_[r];
      decay_[r] = fast_exp2(maximum_[r] - raised);
      moment_[r] = shift_moment(moment_[r], total_[r], maximum_[r] - raised);
      maximum_[r] = raised;
      total_[r] *= decay_[r];
    }
    if (kSkipping && !kSquared && p.entropies != nullptr) return weigh_for_entropy(p);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const float maximum = maximum_[i / 2 % 2];
      scores[i] = kSquared ? squared_weight(scores[i] * p.scale, maximum)
                           : fast_exp2(fmaf(scores[i], p.scale, -maximum));
      total_[i / 2 % 2] += scores[i];
    }
  }

  __device__ float lane_total() const { return total_[0] + total_[1]; }

  // Brings the output to the new maximum. After the first tile, that seldom moves.
  __device__ __forceinline__ void rescale() {
    if (__all_sync(kAllLanes, decay_[0] == 1 && decay_[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kValueDim / 2; ++i) output[i] *= decay_[i / 2 % 2];
  }

  __device__ __forceinline__ void pack() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights[i] = pack_pair(scores[2 * i], scores[2 * i + 1]);
  }

  __device__ __forceinline__ void store(const Problem& p, const Work& work, uint32_t staging) {
    const Pair pairs[2] = {pair_at(p, work, row_), pair_at(p, work, row_ + 8)};
    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      total_[r] = sum_over_lanes<4>(total_[r]);
      if (kSkipping && p.entropies != nullptr) {
        const float moment = sum_over_lanes<4>(moment_[r]);
        if (pairs[r].valid && lane_id() % 4 == 0)
          store_entropy(p, work, pairs[r], sink_[r], maximum_[r], total_[r], moment);
      }
      factors[r] = close_softmax(sink_[r], maximum_[r], total_[r]);
      if (pairs[r].valid && lane_id() % 4 == 0) store_normalizer(p, work, pairs[r], maximum_[r], total_[r]);
      if (p.splits == 1 && p.gates != nullptr && !p.element_gates)
        factors[r] *= gate_of(__bfloat162float(gate_[r]));
    }
#pragma unroll
    for (int i = 0; i < kValueDim / 2; ++i) output[i] *= factors[i / 2 % 2];

    if (p.splits > 1) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        if (pairs[r].valid && total_[r] != 0) store_partial(partial_output(p, work, pairs[r]), r);
      return;
    }
    const auto first_of = [&](const Pair& pair) {
      return (int64_t{pair.row} * p.heads + pair.head) * p.cache.value_dim + work.first_value;
    };
    const int64_t firsts[2] = {first_of(pairs[0]), first_of(pairs[1])};
    if (p.element_gates)
      combine(p.gates, firsts, pairs, [](float value, float logit) { return value * gate_of(logit); });
    if (p.accumulate)
      combine(p.output, firsts, pairs, [](float value, float before) { return value + before; });
#pragma unroll
    for (int r = 0; r < 2; ++r)
      store_row(static_cast<__nv_bfloat16*>(p.output) + firsts[r], pairs[r].valid, r, staging);
  }

 private:
  // Weights may reach 2^kSlack before the maximum is raised. Floats are as precise there as below one.
  static constexpr float kSlack = 6;

  __device__ __forceinline__ void weigh_for_entropy(const Problem& p) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const int r = i / 2 % 2;
      const float logarithm = fmaf(scores[i], p.scale, -maximum_[r]);
      scores[i] = fast_exp2(logarithm);
      total_[r] += scores[i];
      moment_[r] = add_moment(moment_[r], scores[i], logarithm);
    }
  }

  __device__ __forceinline__ void mask(const Problem& p, int first_key) {
    const bool whole =
        first_key + kKeys - 1 <= last_key_[0] && first_key >= window_start(window_, last_key_[1]);
    if (__all_sync(kAllLanes, whole)) return;
    const int key = first_key + lane_id() % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int kept = p.frozen.first - key;
      const int low = window_start(window_, last_key_[r]) - key;
      const int high = last_key_[r] - key;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if ((column < low && (!kSkipping || column >= kept)) || column > high)
          scores[i / 2 * 4 + 2 * r + i % 2] = -INFINITY;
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
      for (int strip = 0; strip + 1 < kStrips; strip += 2) {
        // Each of a row's four lanes ends up with one of two rows and two strips.
        const float score = fold<2>(fold<1>(strips[0][strip], strips[1][strip]),
                                    fold<1>(strips[0][strip + 1], strips[1][strip + 1]));
        const int index = maxima_offset_ + (static_cast<unsigned>(first_key) / kStripKeys + strip) * p.group;
        if (maxima_offset_ >= 0) p.maxima[index] = score * p.scale;
      }
      if constexpr (kStrips == 1) {
        const float half = fold<1>(strips[0][0], strips[1][0]);
        const float score = fold<2>(half, half);
        const int index = maxima_offset_ + static_cast<unsigned>(first_key) / kStripKeys * p.group;
        if (maxima_offset_ >= 0 && lane_id() % 4 < 2) p.maxima[index] = score * p.scale;
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int strip = 1; strip < kStrips; ++strip) strips[r][0] = fmaxf(strips[r][0], strips[r][strip]);
      best[r] = max_over_lanes<4>(strips[r][0]) * p.scale;
    }
  }

  // Of two lanes, the lower gets the maximum of their `low`s, and the upper that of their `high`s.
  template <int kDistance>
  __device__ static float fold(float low, float high) {
    const bool upper = (lane_id() & kDistance) != 0;
    return fmaxf(upper ? high : low, __shfl_xor_sync(kAllLanes, upper ? low : high, kDistance));
  }

  __device__ __forceinline__ void store_partial(float* row, int r) const {
    float2* target = reinterpret_cast<float2*>(row) + lane_id() % 4;
#pragma unroll
    for (int j = 0; j < kValueDim / 8; ++j)
      target[4 * j] = {output[4 * j + 2 * r], output[4 * j + 2 * r + 1]};
  }

  // Updates the output from an array of its shape.
  template <typename Update>
  __device__ __forceinline__ void combine(const void* array, const int64_t (&firsts)[2],
                                          const Pair (&pairs)[2], Update update) {
#pragma unroll
    for (int i = 0; i < kValueDim / 2; i += 2) {
      const int r = i / 2 % 2;
      const uint32_t* words = static_cast<const uint32_t*>(array) + firsts[r] / 2 + lane_id() % 4;
      const float2 other = unpack_pair(pairs[r].valid ? words[i / 4 * 4] : 0);
      output[i] = update(output[i], other.x);
      output[i + 1] = update(output[i + 1], other.y);
    }
  }

  // Eight rows of 32 columns pass through `staging` at a time, swizzled against bank conflicts.
  __device__ __forceinline__ void store_row(__nv_bfloat16* row, bool valid, int r, uint32_t staging) const {
    uint4 pieces[kValueDim / 32];
    const auto piece = [&](int index) { return staging + lane_id() / 4 * 64 + (index ^ lane_id() / 8) * 16; };
#pragma unroll
    for (int j = 0; j < kValueDim / 8; j += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* two = output + 4 * (j + i) + 2 * r;
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(piece(i) + lane_id() % 4 * 4),
                     "r"(pack_pair(two[0], two[1]))
                     : "memory");
      }
      __syncwarp();
      pieces[j / 4] = load_shared(piece(lane_id() % 4));
      __syncwarp();
    }
    if (!valid) return;
#pragma unroll
    for (int j = 0; j < kValueDim / 32; ++j) reinterpret_cast<uint4*>(row)[4 * j + lane_id() % 4] = pieces[j];
  }

  int row_;
  int window_;
  int last_key_[2];
  int maxima_offset_;
  float maximum_[2];
  float total_[2];   // of this lane's columns
  float moment_[2];  // likewise
  float decay_[2];
  float sink_[2];
  __nv_bfloat16 gate_[2];
};

}  // namespace hysparse::cuda::attention
