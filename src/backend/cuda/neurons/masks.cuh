// From the rows' masks to a list of neurons. Each block of threads works out the part that it needs, which
// takes less time than a kernel that listed them for all.
#pragma once

#include "backend/cuda/elements.cuh"
#include "backend/cuda/neurons/pass.h"

namespace hysparse::cuda {

constexpr int kNoNeuron = -1;

__device__ inline bool keeps(const NeuronPass& pass, int64_t row, int neuron) {
  return pass.masks == nullptr || (pass.masks[row * pass.mask_words() + neuron / 32] >> neuron % 32 & 1) != 0;
}

// The neurons that any row keeps, in order. Those of each mask word fill a multiple of `run` places, a power
// of two, so that a run has one group of scales. All the threads of a block use it together.
class KeptNeurons {
 public:
  static constexpr int shared_words(const NeuronPass& pass) { return 33 * ceil_div(pass.mask_words(), 32); }

  // `awaited` says whether the kernel has called await_inputs, before which L1 may be stale.
  __device__ KeptNeurons(const NeuronPass& pass, int run, bool awaited, uint32_t* shared)
      : chunks_(ceil_div(pass.mask_words(), 32)), run_(run), words_(shared), sums_(shared + 32 * chunks_) {
    const int count = pass.mask_words();
#pragma unroll 2
    for (int index = threadIdx.x; index < 32 * chunks_; index += blockDim.x) {
      uint32_t word = 0;
      if (index < count && pass.masks == nullptr) {
        word = ~0U >> max(32 * index + 32 - pass.width(), 0);
      } else if (index < count) {
#pragma unroll
        for (int row = 0; row < kFewRows; ++row) {
          const uint32_t* source = pass.masks + row * count + index;
          if (row < pass.input.rows) word |= awaited ? *source : __ldcg(source);
        }
      }
      words_[index] = word;
      sums_[index / 32] = __reduce_add_sync(kAllLanes, places_of(word));
    }
    __syncthreads();
  }

  __device__ int places() const { return places_before(chunks_); }

  // Fills in the places from `first` on, of a list that held kNoNeuron before the constructor ran.
  __device__ void list(int first, int count, int32_t* neurons) const {
    for (int chunk = warp_id(); chunk < chunks_; chunk += warp_count()) {
      const int before = places_before(chunk) - first;
      if (before >= count || before + static_cast<int>(sums_[chunk]) <= 0) continue;
      const uint32_t own = words_[32 * chunk + lane_id()];
      const int end = before + running_sum(places_of(own));
      const int start = end - places_of(own);
      for (uint32_t lanes = __ballot_sync(kAllLanes, own != 0 && end > 0 && start < count); lanes != 0;
           lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const uint32_t word = __shfl_sync(kAllLanes, own, lane);
        const int place = __shfl_sync(kAllLanes, start, lane) + __popc(word & ((1U << lane_id()) - 1));
        if ((word >> lane_id() & 1) != 0 && place >= 0 && place < count)
          neurons[place] = (32 * chunk + lane) * 32 + lane_id();
      }
    }
    __syncthreads();
  }

 private:
  __device__ int places_of(uint32_t word) const { return (__popc(word) + run_ - 1) & -run_; }

  __device__ int places_before(int chunk) const {
    int sum = 0;
    for (int i = lane_id(); i < chunk; i += 32) sum += sums_[i];
    return __reduce_add_sync(kAllLanes, sum);
  }

  int chunks_;
  int run_;
  uint32_t* words_;
  uint32_t* sums_;
};

}  // namespace hysparse::cuda
