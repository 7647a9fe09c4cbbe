// The warpgroups that fill the Hopper kernel's tiles. They go in the order that consumers read: the keys of
// one tile, then the values of the tile before it.
#pragma once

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
      : p_(p), maps_(maps), rings_(rings), warp_(__shfl_sync(kAllLanes, threadIdx.x / 32 % 4, 0)) {}

  __device__ __forceinline__ void run() {
    announce();
    rings_.each_work(p_, [&](const Work& work) {
      if (work.first_key < work.end_key) {
        load_item(work);
      } else {
        announce();
      }
    });
    await_copies();
  }

 private:
  static constexpr int kKeys = Rings::kKeys;
  using Queries = typename Rings::Queries::Buffer;

  // Locates the next item for everyone, while there is time. Its queries can already travel as far as L2.
  __device__ __forceinline__ void announce() {
    const uint32_t use = announced_++;
    if (item_of_turn(use) >= p_.items) return;
    const Work work = locate<Rings::kRows, kKeys>(p_, item_of_turn(use));
    // Every thread waits: a loop in a branch would cost the whole loader its uniform registers.
    rings_.works.await_room(use);
    if (threadIdx.x % 128 == 0) {
      rings_.works.buffer(use).work() = work;
      rings_.works.filled(use).arrive();
    }
    const int key = work.first_key + threadIdx.x % 128 * 2;
    if (key < work.end_key) asm volatile("prefetch.global.L2 [%0];" ::"l"(slot_address(p_, work, key)));
    const int query = query_number(p_, work, Queries::lane_row());
    if (work.first_key < work.end_key && query != kNoRow && lane_id() < Queries::kWarpRows) {
      const std::byte* row = query_source(p_).base + int64_t{query} * Rings::kKeyDim * 2;
#pragma unroll
      for (int line = 0; line < Queries::kPanels; ++line)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + line * 128));
    }
    __syncwarp();
  }

  // The queries' one buffer is free only when the last item's keys are, so other loads go ahead of it.
  __device__ __forceinline__ void load_item(const Work work) {
    const int tiles = work.tiles<kKeys>();
    const int query_step = items_ == 0 ? 0 : min(Rings::kStages - 2, tiles);
    int key = work.first_key + Rings::Keys::Buffer::lane_row();
    int next_slot = slot_of(p_, work, key + kKeys);
    int last_row = kNoRow;
    int row = cache_row(p_, work, key, slot_of(p_, work, key));
    for (int step = 0; step <= tiles; ++step) {
      // A row's number can take two loads in turn, so they start two tiles and one tile ahead.
      key += kKeys;
      const int next_row = cache_row(p_, work, key, next_slot);
      next_slot = slot_of(p_, work, key + kKeys);
      if (step < tiles)
        load(rings_.keys, tiles_ + step, maps_.keys, key_source(p_, work), key_column(p_, work), row);
      if (step > 0)
        load(rings_.values, tiles_ + step - 1, maps_.values, value_source(p_, work), value_column(p_, work),
             last_row);
      if (step == query_step) load_queries(work);
      if (step == min(Rings::kStages - 1, tiles)) announce();
      last_row = row;
      row = next_row;
    }
    tiles_ += tiles;
  }

  __device__ __forceinline__ void load_queries(const Work& work) {
    const int query = query_number(p_, work, Queries::lane_row());
    rings_.queries.await_room(items_);
    rings_.queries.buffer(items_).gather(query_source(p_), query);
    rings_.queries.filled(items_++).arrive_after_copies();
  }

  // A warp whose rows are consecutive hands them to the copy engine. Any other gathers them.
  template <typename Ring>
  __device__ __forceinline__ void load(Ring ring, uint32_t use, const CUtensorMap& map, const Source& source,
                                       int column, int row) {
    using Buffer = typename Ring::Buffer;
    constexpr int kDim = Buffer::kPanels * 64;
    const Buffer buffer = ring.buffer(use);
    const Barrier arrival = source.fp8 ? ring.landed(use) : ring.filled(use);
    const int first_row = __shfl_sync(kAllLanes, row, 0);
    const bool run = __all_sync(kAllLanes, row != kNoRow && row == first_row + lane_id() % Buffer::kWarpRows);
    ring.await_room(use);
    if (!run) {
      buffer.gather(source, row);
      arrival.arrive_after_copies();
    } else if (elected()) {
      arrival.arrive_expecting(Buffer::kWarpRows * (source.fp8 ? kDim : 2 * kDim));
#pragma unroll
      for (int panel = 0; panel < Buffer::kPanels; ++panel) {
        copy_box(buffer.chunk(warp_ * Buffer::kWarpRows, panel * 8), map, first_row, column + panel * 64,
                 arrival);
      }
    }
    __syncwarp();
  }

  const Problem& p_;
  const CacheMaps& maps_;
  const Rings rings_;
  const int warp_;
  uint32_t announced_ = 0;
  uint32_t items_ = 0;  // that had keys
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
