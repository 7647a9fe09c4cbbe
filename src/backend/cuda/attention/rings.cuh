// The Hopper kernel's shared memory: rings of buffers that pass from one warpgroup to the next.
#pragma once

#include <algorithm>

#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/hopper.cuh"

namespace hysparse::cuda::attention {

constexpr int kSharedBytes = 227 << 10;  // the most that a block may have

// Items come longest first, so every other round is dealt backwards, which evens out the blocks' work.
__device__ inline int item_of_turn(uint32_t turn) {
  return turn * gridDim.x + (turn % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
}

// Buffers are used in turn. A use is known by how many came before it.
template <typename BufferType, int kStages>
struct Ring {
  using Buffer = BufferType;
  static constexpr int kBytes = kStages * Buffer::kBytes;
  static constexpr int kBarrierBytes = kStages * 32;

  uint32_t base;
  uint32_t barriers;

  __device__ Buffer buffer(uint32_t use) const { return {base + use % kStages * Buffer::kBytes}; }
  // FP8 has arrived, but is not yet widened.
  __device__ Barrier landed(uint32_t use) const { return {barriers + use % kStages * 32}; }
  __device__ Barrier filled(uint32_t use) const { return {landed(use).address + 8}; }
  __device__ Barrier drained(uint32_t use) const { return {landed(use).address + 16}; }
  __device__ void await_landing(uint32_t use) const { landed(use).await(use / kStages); }
  __device__ void await_data(uint32_t use) const { filled(use).await(use / kStages); }
  __device__ void await_room(uint32_t use) const { drained(use).await(use / kStages - 1); }
  __device__ void release(uint32_t use) const { drained(use).arrive_for_warp(); }

  __device__ void init(int writers, int readers) const {
    for (int stage = 0; stage < kStages; ++stage) {
      landed(stage).init(128);
      filled(stage).init(writers);
      drained(stage).init(readers);
    }
  }
};

struct WorkBuffer {
  static constexpr int kBytes = sizeof(Work);

  uint32_t base;

  __device__ Work& work() const { return *static_cast<Work*>(__cvta_shared_to_generic(base)); }
};

template <int kKeyDimension, int kValueDimension, int kTileRows, int kTileKeys>
struct Rings {
  static constexpr int kKeyDim = kKeyDimension;
  static constexpr int kValueDim = kValueDimension;
  static constexpr int kRows = kTileRows;
  static constexpr int kKeys = kTileKeys;
  static constexpr int kConsumers = kRows / 64;
  static constexpr int kAllStagingBytes = 4 * kConsumers * kStagingBytes;
  static constexpr int kSpareBytes = kSharedBytes - 1024 - kAllStagingBytes - 2 * kRows * kKeyDim;
  static constexpr int kStages = std::min(4, kSpareBytes / (2 * kKeys * (kKeyDim + kValueDim)));
  using Queries = Ring<Tile<kRows, kKeyDim>, 1>;
  using Keys = Ring<Tile<kKeys, kKeyDim>, kStages>;
  using Values = Ring<Tile<kKeys, kValueDim>, kStages>;
  using Works = Ring<WorkBuffer, 4>;
  static constexpr int kBufferBytes = Queries::kBytes + Keys::kBytes + Values::kBytes + Works::kBytes;
  static constexpr int kStagingOffset =
      kBufferBytes + Queries::kBarrierBytes + 2 * Keys::kBarrierBytes + Works::kBarrierBytes;
  static constexpr int kBytes = kStagingOffset + kAllStagingBytes;
  static_assert(kStages >= 2 && kStagingOffset % 16 == 0 && kBytes <= kSharedBytes);

  Queries queries;
  Keys keys;
  Values values;
  Works works;  // the loader locates each item

  __device__ explicit Rings(uint32_t base)
      : queries{base, base + kBufferBytes},
        keys{base + Queries::kBytes, queries.barriers + Queries::kBarrierBytes},
        values{keys.base + Keys::kBytes, keys.barriers + Keys::kBarrierBytes},
        works{values.base + Values::kBytes, values.barriers + Values::kBarrierBytes} {}

  __device__ uint32_t staging(int warp) const { return queries.base + kStagingOffset + warp * kStagingBytes; }

  // Every loading thread signals a tile, but only one thread of each widening or reading warp.
  __device__ void init(bool fp8) const {
    queries.init(128, 4 * kConsumers);
    keys.init(fp8 ? 4 : 128, 4 * kConsumers);
    values.init(fp8 ? 4 : 128, 4 * kConsumers);
    works.init(1, 4 * (fp8 ? 4 : kConsumers + 1));
  }

  template <typename Visit>
  __device__ __forceinline__ void each_work(const Problem& p, Visit visit) const {
    for (uint32_t use = 0; item_of_turn(use) < p.items; ++use) {
      works.await_data(use);
      visit(works.buffer(use).work());
      __syncwarp();
      works.release(use);
    }
  }
};

}  // namespace hysparse::cuda::attention
