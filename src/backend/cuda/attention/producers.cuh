// The warpgroups that fill the Hopper kernel's tiles. They go in the order that consumers read: the keys of
// one tile, then the values of the tile before it.
#pragma once

#include <cuda.h>

#include "backend/cuda/attention/rings.cuh"

namespace hysparse::cuda::attention {

// A cache as the copy engine sees it: boxes of one warp's rows of one panel.
struct CacheMaps {
  CUtensorMap keys;
  CUtensorMap values;
};

template <typename Rings>
class Loader {
 public:
  __device__ Loader(const Problem& p, const CacheMaps& maps, Rings rings)
      : p_(p), maps_(maps), rings_(rings) {}

  __device__ __forceinline__ void run() {
    for (uint32_t use = 0; blockIdx.x + use * gridDim.x < p_.items; ++use) {
      const Work work = locate<Rings::kRows, kKeys>(p_, blockIdx.x + use * gridDim.x);
      if (threadIdx.x % 128 == 0) {
        rings_.works.await_room(use);
        rings_.works.buffer(use).work() = work;
        rings_.works.filled(use).arrive();
      }
      __syncwarp();
      if (work.first_key < work.end_key) load_item(work);
    }
    await_copies();
  }

 private:
  static constexpr int kKeys = Rings::kKeys;

  __device__ __forceinline__ void load_item(const Work& work) {
    const int lane_row = Rings::Keys::Buffer::lane_row();
    int slot = slot_of(work, work.first_key + lane_row);
    int next_slot = slot_of(work, work.first_key + kKeys + lane_row);
    const int query = query_number(p_, work, Rings::Queries::Buffer::lane_row());
    prefetch_query(query);
    load(rings_.keys, tiles_, maps_.keys, p_.cache.keys, slot, work.kv_head);
    rings_.queries.await_room(items_);
    rings_.queries.buffer(items_).gather(query_source(p_), query);
    rings_.queries.filled(items_++).arrive_after_copies();
    for (int key = work.first_key + kKeys; key - kKeys < work.end_key; key += kKeys, ++tiles_) {
      const int later_slot = slot_of(work, key + kKeys + lane_row);
      if (key < work.end_key)
        load(rings_.keys, tiles_ + 1, maps_.keys, p_.cache.keys, next_slot, work.kv_head);
      load(rings_.values, tiles_, maps_.values, p_.cache.values, slot, work.kv_head);
      slot = next_slot;
      next_slot = later_slot;
    }
  }

  // A warp whose slots are consecutive hands its rows to the copy engine. Any other gathers them.
  template <typename Ring>
  __device__ __forceinline__ void load(Ring ring, uint32_t use, const CUtensorMap& map, const void* data,
                                       int slot, int kv_head) {
    using Buffer = typename Ring::Buffer;
    constexpr int kDim = Buffer::kPanels * 64;
    const Buffer buffer = ring.buffer(use);
    const Source source = cache_source(p_, data, kDim, kv_head);
    const Barrier arrival = source.fp8 ? ring.landed(use) : ring.filled(use);
    const int first_slot = __shfl_sync(kAllLanes, slot, 0);
    const bool run =
        __all_sync(kAllLanes, slot != kNoRow && slot == first_slot + lane_id() % Buffer::kWarpRows);
    ring.await_room(use);
    if (!run) {
      buffer.gather(source, slot);
    } else if (lane_id() == 0) {
      arrival.expect_bytes(Buffer::kWarpRows * (source.fp8 ? kDim : 2 * kDim));
#pragma unroll
      for (int panel = 0; panel < Buffer::kPanels; ++panel) {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%2, %3}], [%4];" ::"r"(buffer.warp_part(panel)),
            "l"(&map), "r"(kv_head * kDim + panel * 64), "r"(first_slot), "r"(arrival.address)
            : "memory");
      }
    }
    __syncwarp();
    arrival.arrive_after_copies();
  }

  // The buffer is still in use, but the queries can already travel as far as L2.
  __device__ void prefetch_query(int number) const {
    if (number == kNoRow || lane_id() >= Rings::Queries::Buffer::kWarpRows) return;
    const std::byte* row = query_source(p_).base + int64_t{number} * Rings::kKeyDim * 2;
#pragma unroll
    for (int line = 0; line < Rings::kKeyDim / 64; ++line)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + line * 128));
  }

  const Problem& p_;
  const CacheMaps& maps_;
  const Rings rings_;
  uint32_t items_ = 0;
  uint32_t tiles_ = 0;
};

template <typename Ring>
__device__ __forceinline__ void widen_buffer(Ring ring, uint32_t use) {
  ring.await_landing(use);
  ring.buffer(use).widen();
  publish_stores();
  __syncwarp();
  ring.filled(use).arrive_for_warp();
}

template <typename Rings>
__device__ __forceinline__ void widen_tiles(const Problem& p, Rings rings, bool keys, bool values) {
  uint32_t first = 0;
  rings.each_work(p, [&](const Work& work) {
    const uint32_t end = first + work.tiles<Rings::kKeys>();
    for (uint32_t use = first; use <= end; ++use) {
      if (keys && use < end) widen_buffer(rings.keys, use);
      if (values && use > first) widen_buffer(rings.values, use - 1);
    }
    first = end;
  });
}

}  // namespace hysparse::cuda::attention
