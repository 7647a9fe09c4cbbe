// Turns the number of an item of work into its rows and keys, from the spans on the device.
#pragma once

#include "backend/cuda/attention/problem.h"
#include "backend/cuda/lanes.cuh"

namespace hysparse::cuda::attention {

// Keys are numbered by position, or by their place in a selection. A frozen head's leave out the positions
// between its first ones and the tile's recent ones.
struct alignas(16) Work {
  const int32_t* slots;        // of each key...
  const int32_t* later_slots;  // ...and of those after a frozen head's first
  int first_key;
  int end_key;
  int gap;     // the positions left out
  int window;  // if not 0, a row sees only this many last keys, and a frozen head's first
  int kv_head;
  int split;
  int first_value;  // of the columns that it sums
  int row;          // pairs of a token and a head count from this row...
  int last_key;     // ...which sees no later key than this
  int first_pair;   // within that row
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
  const int row = work.row + token;
  const int last_key = p.positions != nullptr ? p.positions[row] - work.gap : work.last_key + token;
  return {index < work.pairs, row, member, work.kv_head * p.group + member, last_key};
}

// Where the pair stands among the problem's own rows and heads.
__device__ inline int64_t local_index(const Problem& p, const Pair& pair) {
  return int64_t{pair.row - p.first_row} * p.heads + pair.head;
}

__device__ inline int window_start(int window, int last_key) {
  return window == 0 ? 0 : max(0, last_key + 1 - window);
}

__device__ inline const int32_t* slot_address(const Problem& p, const Work& work, int key) {
  return (key < p.frozen.first ? work.slots : work.later_slots) + key;
}

// For a cache in head pages. It grows, so only a frozen head has a window.
__device__ inline int entry_in_head_pages(const Problem& p, const Work& work, int key, int slot) {
  const bool recent = p.cache.recent_head_pages != nullptr && work.window != 0 && key >= p.frozen.first;
  return p.cache.entry_in(recent ? p.cache.recent_head_pages : p.cache.head_pages, slot, work.kv_head);
}

// A tile holds only rows that share a list.
template <int kRows>
__device__ void locate_selected(const Problem& p, unsigned tile, Work& work) {
  const unsigned rows = p.selection.rows_per_list();
  const unsigned list_tiles = ceil_div(rows * p.group, kRows);
  const unsigned list = p.first_row / rows + tile / list_tiles;
  const unsigned skipped = tile % list_tiles * kRows;
  const int tokens = uint64_t{skipped} * p.group_inverse >> 31;
  work.row = list * rows + tokens;
  work.first_pair = skipped - tokens * p.group;
  work.pairs = min(kRows, static_cast<int>(rows * p.group - skipped));
  const int64_t index = int64_t{list} * p.cache.heads +
                        (p.selection_heads != nullptr ? p.selection_heads[work.kv_head] : work.kv_head);
  work.later_slots = work.slots = p.selection.slots + index * p.selection.capacity;
  work.first_key = 0;
  work.last_key = p.selection.counts[index] - static_cast<int>(rows) + tokens;
  work.end_key = pair_at(p, work, kRows - 1).last_key + 1;
}

// Items are dealt out in turn, which is even only if the long ones come first: those of later rows, and of
// heads that are not frozen. Sets the item's head and split, and returns its tile.
__device__ inline int choose_head(const Problem& p, unsigned item, Work& work) {
  unsigned count = p.cache.heads;
  uint64_t heads = 0;
  if (p.frozen.recent > 0) {
    const uint64_t all = ~uint64_t{0} >> (64 - count);
    heads = all & ~p.spans[p.tallest_span].frozen_heads[p.frozen.layer];
    if (const unsigned long_items = __popcll(heads) * p.row_tiles * p.splits; item >= long_items) {
      item -= long_items;
      heads ^= all;
    }
    count = __popcll(heads);
  }
  work.kv_head = item % count;
  if (heads != 0) {
    for (int skipped = 0; skipped < work.kv_head; ++skipped) heads &= heads - 1;
    work.kv_head = __ffsll(heads) - 1;
  }
  item /= count;
  work.split = item % p.splits;
  return p.row_tiles - 1 - item / p.splits;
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
    const auto owners_array = [&]<typename T>(const T* array) {
      return reinterpret_cast<const T*>(owners(reinterpret_cast<uint64_t>(array)));
    };
    const int32_t* window_slots = span.window_slots - span.window_start;
    work.later_slots = work.slots = owners_array(p.window == 0 ? span.growing_slots : window_slots);
    const unsigned skipped = (tile - owners(end_tile - tiles)) * kRows;
    const int tokens = skipped / p.group;
    work.row = owners(row) + tokens;
    work.last_key = owners(span.first_position + row - span.first_row) + tokens;
    work.first_pair = skipped - tokens * p.group;
    work.pairs = min(kRows, owners(pairs) - static_cast<int>(skipped));
    const int position = pair_at(p, work, 0).last_key;
    const int cut = owners(span.window_start);
    work.first_key = p.window == 0 ? 0 : max(cut, window_start(p.window, position));
    if (p.frozen.recent > 0 && (owners_array(span.frozen_heads)[p.frozen.layer] >> work.kv_head & 1) != 0) {
      work.window = p.frozen.recent;
      const int recent =
          max(p.cache.recent_head_pages != nullptr ? cut : 0, window_start(work.window, position));
      work.gap = max(0, recent - p.frozen.first);
      work.last_key -= work.gap;
      work.later_slots =
          (p.cache.recent_head_pages != nullptr ? owners_array(window_slots) : work.slots) + work.gap;
    }
    work.end_key = pair_at(p, work, kRows - 1).last_key + 1;
    return;
  }
}

// A whole warp calls this.
template <int kRows, int kKeys>
__device__ Work locate(const Problem& p, unsigned item) {
  Work work;
  work.gap = 0;
  work.window = p.window;
  work.first_value = item % p.value_parts * kMostValueColumns;
  item /= p.value_parts;
  if (p.selection.slots != nullptr) {
    work.split = item % p.splits;
    item /= p.splits;
    work.kv_head = item / p.row_tiles;  // one head at a time, so that L2 holds more of what is selected
    locate_selected<kRows>(p, item % p.row_tiles, work);
  } else {
    locate_in_spans<kRows>(p, choose_head(p, item, work), work);
  }
  if (p.splits > 1) {
    // A frozen head's splits are as long as another's, so that few of them have work.
    const int tiles = work.tiles<kKeys>() + work.gap / kKeys;
    const int keys = max(ceil_div(tiles, p.splits), p.least_split_tiles) * kKeys;
    work.first_key += work.split * keys;
    work.end_key = min(work.end_key, work.first_key + keys);
  }
  return work;
}

}  // namespace hysparse::cuda::attention
