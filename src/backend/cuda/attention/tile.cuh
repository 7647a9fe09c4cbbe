// Tiles of bf16 rows in shared memory, and the gathers that fill them.
#pragma once

#include "backend/cuda/attention/work.cuh"

namespace hysparse::cuda::attention {

// Rows in global memory, each known by a number.
struct Source {
  const std::byte* base;
  uint32_t stride;
  bool fp8;
};

constexpr int kNoRow = -1;  // gathers as zeros, since a slot out of use may hold NaN

// A cache's rows from one column on.
__device__ inline Source cache_source(const Problem& p, const void* data, int dim, int column) {
  const bool fp8 = p.cache.type == DType::fp8;
  const uint32_t bytes = fp8 ? 1 : 2;
  return {static_cast<const std::byte*>(data) + column * bytes, heads_in_row(p.cache) * dim * bytes, fp8};
}

__device__ inline int first_column(const Problem& p, int kv_head, int dim) {
  return p.cache.head_pages != nullptr ? 0 : kv_head * dim;
}

__device__ inline int key_column(const Problem& p, const Work& work) {
  return first_column(p, work.kv_head, p.cache.key_dim);
}

__device__ inline int value_column(const Problem& p, const Work& work) {
  return first_column(p, work.kv_head, p.cache.value_dim) + work.first_value;
}

__device__ inline Source key_source(const Problem& p, const Work& work) {
  return cache_source(p, p.cache.keys, p.cache.key_dim, key_column(p, work));
}

__device__ inline Source value_source(const Problem& p, const Work& work) {
  return cache_source(p, p.cache.values, p.cache.value_dim, value_column(p, work));
}

__device__ inline Source query_source(const Problem& p) {
  return {static_cast<const std::byte*>(p.queries), static_cast<uint32_t>(p.cache.key_dim) * 2, false};
}

__device__ inline int query_number(const Problem& p, const Work& work, int index) {
  const Pair pair = pair_at(p, work, index);
  return pair.valid ? pair.row * p.heads + pair.head : kNoRow;
}

__device__ inline int slot_of(const Problem& p, const Work& work, int key) {
  return key < work.end_key ? *slot_address(p, work, key) : kNoRow;
}

// The cache's row for a key, given what `slot_of` gave.
__device__ inline int cache_row(const Problem& p, const Work& work, int key, int slot) {
  return p.cache.head_pages == nullptr || slot == kNoRow ? slot : entry_in_head_pages(p, work, key, slot);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline void copy_or_zero(uint32_t target, const void* source, bool copy) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(copy ? 16 : 0)
               : "memory");
}

// Waits for the copies that the warp has started.
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
}

// Two of a word's four E4M3 values, as bf16. Moving the bits leaves the exponent 120 short, subnormals too.
template <int kHalf>
__device__ uint32_t widen_pair(uint32_t word) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kHalf == 0 ? 0x9180 : 0xb3a2));
  pair = (pair << 4) & 0x87f087f0;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7b807b80), "r"(0x80008000));
  return pair;
}

__device__ inline void store_widened(uint32_t address, uint32_t low, uint32_t high) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(widen_pair<0>(low)),
               "r"(widen_pair<1>(low)), "r"(widen_pair<0>(high)), "r"(widen_pair<1>(high))
               : "memory");
}

__device__ inline uint4 load_shared(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// Panels of 64 columns, whose 16-byte chunks are swizzled as wgmma and the copy engine expect, which also
// spares ldmatrix any bank conflict. Four warps fill a tile, a quarter of the rows each.
template <int kRows, int kDim>
struct Tile {
  static constexpr int kPanels = kDim / 64;
  static constexpr int kPanelBytes = kRows * 128;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static constexpr int kWarpRows = kRows / 4;

  uint32_t base;

  __device__ static int first_warp_row() { return threadIdx.x / 32 % 4 * kWarpRows; }
  // The row whose number this lane passes to `gather`.
  __device__ static int lane_row() { return first_warp_row() + lane_id() % kWarpRows; }

  __device__ uint32_t chunk(int row, int index) const {
    return base + index / 8 * kPanelBytes + row * 128 + ((index ^ row) & 7) * 16;
  }

  // Where the warp's rows of a panel begin.
  __device__ uint32_t warp_part(int panel) const {
    return base + panel * kPanelBytes + first_warp_row() * 128;
  }

  // Starts copying the warp's rows. Until `widen`, FP8 rows lie packed in the first half of each part: copies
  // that scatter a 32-byte sector in shared memory run at a fraction of the speed.
  __device__ void gather(const Source& source, int number) const {
    if (source.fp8) {
      gather_with<4>(source, number);
    } else {
      gather_with<8>(source, number);
    }
  }

  // Converts the warp's rows in place, once all its lanes' copies are done.
  __device__ void widen() const {
    constexpr int kPanelPieces = kWarpRows / 8;
    constexpr int kPieces = kPanels * kPanelPieces;
    constexpr int kBatch = 4;  // whole panels, which are read before any of them is overwritten
    const uint32_t source = warp_part(0) + lane_id() * 16;
    const uint32_t targets[2] = {chunk(first_warp_row() + lane_id() / 4, lane_id() % 4 * 2),
                                 chunk(first_warp_row() + lane_id() / 4, lane_id() % 4 * 2 + 1)};
#pragma unroll
    for (int first = 0; first < kPieces; first += kBatch) {
      uint4 pieces[kBatch];
#pragma unroll
      for (int i = first; i < min(kPieces, first + kBatch); ++i)
        pieces[i - first] = load_shared(source + i / kPanelPieces * kPanelBytes + i % kPanelPieces * 512);
      __syncwarp();
#pragma unroll
      for (int i = first; i < min(kPieces, first + kBatch); ++i) {
        const int offset = i / kPanelPieces * kPanelBytes + i % kPanelPieces * 1024;
        store_widened(targets[0] + offset, pieces[i - first].x, pieces[i - first].y);
        store_widened(targets[1] + offset, pieces[i - first].z, pieces[i - first].w);
      }
    }
  }

 private:
  template <int kRowLanes>
  __device__ void gather_with(const Source& source, int number) const {
    constexpr int kStepRows = 32 / kRowLanes;
    constexpr int kSteps = kWarpRows / kStepRows;
    const int piece = lane_id() % kRowLanes;
    const int row = lane_id() / kRowLanes;
    int numbers[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      numbers[step] = __shfl_sync(kAllLanes, number, step * kStepRows + row);
    const std::byte* data = source.base + piece * 16;
    const uint32_t first =
        kRowLanes == 8 ? chunk(first_warp_row() + row, piece) : warp_part(0) + lane_id() * 16;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // Four rows on, the swizzle differs in one bit.
      const uint32_t target = (kRowLanes == 8 ? first ^ step % 2 * 64 : first) + step * 512;
      const std::byte* from = data + uint64_t{static_cast<uint32_t>(max(numbers[step], 0))} * source.stride;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        copy_or_zero(target + panel * kPanelBytes, from + panel * kRowLanes * 16, numbers[step] != kNoRow);
    }
  }
};

}  // namespace hysparse::cuda::attention
