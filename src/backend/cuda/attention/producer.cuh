// The Hopper kernel's shared memory, and the warpgroup that fills it.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "backend/cuda/attention/hopper.cuh"

namespace hysparse::cuda::attention {

// Buffers that the producer fills in turn. A use is known by how many came before it.
template <typename TileType, int kStages>
struct Ring {
  using Buffer = TileType;
  static constexpr int kBytes = kStages * Buffer::kBytes;
  static constexpr int kBarrierBytes = kStages * 16;

  uint32_t base;
  uint32_t barriers;

  __device__ Buffer buffer(uint32_t use) const { return {base + use % kStages * Buffer::kBytes}; }
  __device__ Barrier filled(uint32_t use) const { return {barriers + use % kStages * 16}; }
  __device__ Barrier drained(uint32_t use) const { return {barriers + use % kStages * 16 + 8}; }
  __device__ void await_data(uint32_t use) const { filled(use).await(use / kStages); }
  __device__ void await_room(uint32_t use) const { drained(use).await(use / kStages - 1); }
  __device__ void release(uint32_t use) const { drained(use).arrive_for_warp(); }

  __device__ void init(int consumer_warps) const {
    for (int stage = 0; stage < kStages; ++stage) {
      filled(stage).init(128);
      drained(stage).init(consumer_warps);
    }
  }
};

template <int kKeyDimension, int kValueDimension, int kTileRows, int kTileKeys>
struct Rings {
  static constexpr int kKeyDim = kKeyDimension;
  static constexpr int kValueDim = kValueDimension;
  static constexpr int kRows = kTileRows;
  static constexpr int kKeys = kTileKeys;
  static constexpr int kConsumers = kRows / 64;
  static constexpr int kStages =
      std::min(4, ((224 << 10) - 2 * kRows * kKeyDim) / (2 * kKeys * (kKeyDim + kValueDim)));
  using Queries = Ring<Tile<kRows, kKeyDim>, 1>;
  using Keys = Ring<Tile<kKeys, kKeyDim>, kStages>;
  using Values = Ring<Tile<kKeys, kValueDim>, kStages>;
  static constexpr int kTileBytes = Queries::kBytes + Keys::kBytes + Values::kBytes;
  static constexpr int kBytes = kTileBytes + Queries::kBarrierBytes + 2 * Keys::kBarrierBytes;

  Queries queries;
  Keys keys;
  Values values;

  __device__ explicit Rings(uint32_t base)
      : queries{base, base + kTileBytes},
        keys{base + Queries::kBytes, queries.barriers + Queries::kBarrierBytes},
        values{keys.base + Keys::kBytes, keys.barriers + Keys::kBarrierBytes} {}
};

// A bf16 cache as the copy engine sees it: boxes of one warp's rows of one panel.
struct CacheMaps {
  CUtensorMap keys;
  CUtensorMap values;
};

// Loads in the order that consumers read: the keys of one tile, then the values of the tile before it.
template <typename Rings>
class Producer {
 public:
  __device__ Producer(const Problem& p, const CacheMaps& maps, Rings rings)
      : p_(p), maps_(maps), rings_(rings), fp8_(p.cache.type == DType::fp8) {}

  __device__ __forceinline__ void run() {
    uint32_t items = 0;
    for (int item = blockIdx.x; item < p_.items; item += gridDim.x) {
      const Work work = locate<Rings::kRows, kKeys>(p_, item);
      if (work.first_key >= work.end_key) continue;
      const int lane_row = Rings::Keys::Buffer::lane_row();
      int slot = slot_of(work, work.first_key + lane_row);
      const int query = query_number(p_, work, Rings::Queries::Buffer::lane_row());
      if (items == 0) {
        load_queries(items, query);
      } else {
        prefetch_query(query);
      }
      for (int key = work.first_key; key < work.end_key; key += kKeys) {
        const int next_slot = slot_of(work, key + kKeys + lane_row);
        step(slot, work.kv_head);
        if (items > 0 && key == work.first_key) load_queries(items, query);
        slot = next_slot;
      }
      ++items;
    }
    if (tiles_ > 0) finish();
  }

 private:
  static constexpr int kKeys = Rings::kKeys;
  // FP8 tiles are widened this many loads after they were asked for.
  static constexpr int kLag = Rings::kStages > 2 ? 2 : 1;

  __device__ __forceinline__ void step(int slot, int kv_head) {
    load(rings_.keys, tiles_, maps_.keys, p_.cache.keys, slot, kv_head);
    if (fp8_) {
      commit_copies();
      await_copies<kLag>();
      if (kLag == 1 && tiles_ >= 2) widen(rings_.values, tiles_ - 2);
      if (kLag == 2 && tiles_ >= 1) widen(rings_.keys, tiles_ - 1);
    }
    if (tiles_ >= 1) load_values();
    if (fp8_) {
      commit_copies();
      await_copies<kLag>();
      if (kLag == 1) widen(rings_.keys, tiles_);
      if (kLag == 2 && tiles_ >= 2) widen(rings_.values, tiles_ - 2);
    }
    last_slot_ = slot;
    last_head_ = kv_head;
    ++tiles_;
  }

  __device__ __forceinline__ void finish() {
    load_values();
    commit_copies();
    if (fp8_) {
      await_copies<1>();
      if (kLag == 2) widen(rings_.keys, tiles_ - 1);
      if (tiles_ >= 2) widen(rings_.values, tiles_ - 2);
    }
    await_copies<0>();
    if (fp8_) widen(rings_.values, tiles_ - 1);
  }

  __device__ __forceinline__ void load_values() {
    load(rings_.values, tiles_ - 1, maps_.values, p_.cache.values, last_slot_, last_head_);
  }

  // A warp whose slots are consecutive hands its rows to the copy engine. Any other gathers them.
  template <typename Ring>
  __device__ __forceinline__ void load(Ring ring, uint32_t use, const CUtensorMap& map, const void* data,
                                       int slot, int kv_head) {
    using Buffer = typename Ring::Buffer;
    constexpr int kDim = Buffer::kPanels * 64;
    const Buffer buffer = ring.buffer(use);
    const int first_slot = __shfl_sync(kAllLanes, slot, 0);
    const bool in_run = slot != kNoRow && slot == first_slot + lane_id() % Buffer::kWarpRows;
    ring.await_room(use);
    if (fp8_ || !__all_sync(kAllLanes, in_run)) {
      buffer.gather(cache_source(p_, data, kDim, kv_head), slot);
    } else if (lane_id() == 0) {
      ring.filled(use).expect_bytes(Buffer::kBytes / 4);
#pragma unroll
      for (int panel = 0; panel < Buffer::kPanels; ++panel) {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%2, %3}], [%4];" ::"r"(buffer.chunk(Buffer::first_warp_row(), panel * 8)),
            "l"(&map), "r"(kv_head * kDim + panel * 64), "r"(first_slot), "r"(ring.filled(use).address)
            : "memory");
      }
    }
    __syncwarp();
    if (!fp8_) ring.filled(use).arrive_after_copies();
  }

  template <typename Ring>
  __device__ __forceinline__ static void widen(Ring ring, uint32_t use) {
    ring.buffer(use).widen();
    publish_stores();
    ring.filled(use).arrive();
  }

  // The buffer is still in use, but the queries can already travel as far as L2.
  __device__ void prefetch_query(int number) const {
    if (number == kNoRow || lane_id() >= Rings::Queries::Buffer::kWarpRows) return;
    const std::byte* row = query_source(p_).base + int64_t{number} * Rings::kKeyDim * 2;
#pragma unroll
    for (int line = 0; line < Rings::kKeyDim / 64; ++line)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + line * 128));
  }

  __device__ __forceinline__ void load_queries(uint32_t use, int number) const {
    rings_.queries.await_room(use);
    rings_.queries.buffer(use).gather(query_source(p_), number);
    rings_.queries.filled(use).arrive_after_copies();
  }

  const Problem& p_;
  const CacheMaps& maps_;
  const Rings rings_;
  const bool fp8_;
  uint32_t tiles_ = 0;
  int last_slot_ = kNoRow;
  int last_head_ = 0;
};

}  // namespace hysparse::cuda::attention
