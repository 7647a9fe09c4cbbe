// Turns the number of an item of work into its rows and keys, from the spans on the device.
#pragma once

#include "backend/cuda/attention/problem.h"
#include "backend/cuda/lanes.cuh"

namespace hysparse::cuda::attention {

// Keys are numbered by position, or by their place in a selection.
struct Work {
  const int32_t* slots;  // of each key
  int first_key;
  int end_key;
  int kv_head;
  int split;
  int row;         // pairs of a token and a head count from this row...
  int last_key;    // ...which sees no later key than this
  int first_pair;  // within that row
  int pairs;

  template <int kKeys>
  __device__ int tiles() const {
    return ceil_div(max(end_key - first_key, 0), kKeys);
  }
};

// One row of a tile.
struct Pair {
  bool valid;  // else it pads the tile, and repeats the last pair
  int row;
  int member;  // of its group
  int head;
  int last_key;
};

__device__ inline Pair pair_at(const Problem& p, const Work& work, int index) {
  const unsigned pair = work.first_pair + min(index, work.pairs - 1);
  const int token = uint64_t{pair} * p.group_inverse >> 31;
  const int member = pair - token * p.group;
  return {index < work.pairs, work.row + token, member, work.kv_head * p.group + member,
          work.last_key + token};
}

// Where the pair stands among the problem's own rows and heads.
__device__ inline int64_t local_index(const Problem& p, const Pair& pair) {
  return int64_t{pair.row - p.first_row} * p.heads + pair.head;
}

__device__ inline int first_visible(const Problem& p, int last_key) {
  return p.window == 0 ? 0 : max(0, last_key + 1 - p.window);
}

// Each token has a selection of its own, so it shares no tile with another.
template <int kRows>
__device__ void locate_selected(const Problem& p, unsigned tile, Work& work) {
  const unsigned token_tiles = ceil_div(p.group, kRows);
  work.row = p.first_row + tile / token_tiles;
  work.first_pair = tile % token_tiles * kRows;
  work.pairs = min(kRows, p.group - work.first_pair);
  const int64_t index = int64_t{work.row} * p.cache.heads + work.kv_head;
  work.slots = p.selection.slots + index * p.selection.capacity;
  work.end_key = p.selection.counts[index];
  work.first_key = 0;
  work.last_key = work.end_key - 1;
}

// Each lane counts the tiles of one span.
template <int kRows>
__device__ void locate_in_spans(const Problem& p, int tile, Work& work) {
  for (int index = lane_id();; index += 32) {
    const Span span = index < p.span_count ? p.spans[index] : Span{};
    const int row = max(span.first_row, p.first_row);
    const int pairs = max(0, min(span.first_row + span.rows, p.end_row) - row) * p.group;
    const int tiles = ceil_div(pairs, kRows);
    const int end_tile = running_sum(tiles);
    const unsigned reached = __ballot_sync(kAllLanes, tile < end_tile);
    if (reached == 0) {
      tile -= __shfl_sync(kAllLanes, end_tile, 31);
      continue;
    }
    const auto owners = [&](auto value) { return __shfl_sync(kAllLanes, value, __ffs(reached) - 1); };
    const int32_t* slots = p.window == 0 ? span.growing_slots : span.window_slots - span.window_start;
    work.slots = reinterpret_cast<const int32_t*>(owners(reinterpret_cast<uint64_t>(slots)));
    const unsigned skipped = (tile - owners(end_tile - tiles)) * kRows;
    const int tokens = skipped / p.group;
    work.row = owners(row) + tokens;
    work.last_key = owners(span.first_position + row - span.first_row) + tokens;
    work.first_pair = skipped - tokens * p.group;
    work.pairs = min(kRows, owners(pairs) - static_cast<int>(skipped));
    work.first_key = first_visible(p, pair_at(p, work, 0).last_key);
    work.end_key = pair_at(p, work, kRows - 1).last_key + 1;
    return;
  }
}

// A whole warp calls this.
template <int kRows, int kKeys>
__device__ Work locate(const Problem& p, unsigned item) {
  Work work;
  work.split = item % p.splits;
  item /= p.splits;
  work.kv_head = item / p.row_tiles;
  const int tile = p.row_tiles - 1 - item % p.row_tiles;  // later rows have more keys, so they go first
  if (p.selection.slots != nullptr) {
    locate_selected<kRows>(p, tile, work);
  } else {
    locate_in_spans<kRows>(p, tile, work);
  }
  if (p.splits > 1) {
    const int keys = max(ceil_div(work.tiles<kKeys>(), p.splits), p.least_split_tiles) * kKeys;
    work.first_key += work.split * keys;
    work.end_key = min(work.end_key, work.first_key + keys);
  }
  return work;
}

}  // namespace hysparse::cuda::attention
