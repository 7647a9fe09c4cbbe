// What the attention kernels take, and the launch of each. Scores and normalisers are in units of log2.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "backend/cuda/context.h"
#include "backend/operations.h"

namespace hysparse::cuda::attention {

// For selection, attention records each head's best score in every strip of this many positions.
constexpr int kStripKeys = 32;

// A tile's sums for more columns than this would not fit in registers. Wider values take several items, each
// of which scores the keys anew.
constexpr int kMostValueColumns = 256;

// Shared memory through which each warp turns its output into 16-byte pieces.
constexpr int kStagingBytes = 512;

// A kernel's tile. Its rows are pairs of a token and a query head, which all share one KV head.
struct TileShape {
  int rows = 0;
  int keys = 0;
};

// Attention for the rows [first_row, end_row) of an operation.
struct Problem {
  const void* queries = nullptr;
  void* output = nullptr;
  const void* gates = nullptr;
  const float* sinks = nullptr;
  const Span* spans = nullptr;
  const int32_t* positions = nullptr;  // null if they follow from the spans
  CacheView cache;
  SelectionView selection;
  const int32_t* selection_heads = nullptr;
  FrozenReads frozen;
  float* entropies = nullptr;
  DType type = DType::f32;  // of the queries, gates and output
  int span_count = 0;
  int tallest_span = 0;
  int first_row = 0;
  int end_row = 0;
  int heads = 0;
  int group = 0;               // query heads for each KV head
  uint32_t group_inverse = 0;  // 2^31 / group, rounded up
  int window = 0;
  float scale = 0;
  bool element_gates = false;
  bool accumulate = false;
  bool squared = false;  // as in Attend; `normalizers` are then zero, so that selection ranks plain scores

  // An item of work is a KV head, a tile of rows, a split of that tile's keys, and a part of the values.
  int row_tiles = 0;
  int splits = 1;
  int least_split_tiles = 1;  // a short context leaves its last splits empty
  int value_parts = 1;
  int items = 0;

  // Rows below count from `first_row`.
  float* partial_outputs = nullptr;      // [row, head, split, partial_stride], if there are several splits
  float* partial_normalizers = nullptr;  // [row, head, split]
  float* partial_entropies = nullptr;    // the same, in bits
  int partial_stride = 0;
  float* normalizers = nullptr;  // [row, head]: log2 of the softmax's denominator; optional
  float* maxima = nullptr;       // [row, KV head, strip, head of the group]: the best score; optional
  int strips = 0;
};

// Selection for a problem's rows. Arrays have a stride for each row and KV head.
struct Selecting {
  SelectionPlan plan;
  SelectionView output;
  SelectionBudget budget;
  Pooling pooling;
  int blocks = 0;            // the most to choose
  int segment = kStripKeys;  // positions that are ranked together first: whole strips, and whole blocks
  float* segment_scores = nullptr;   // stride Problem::strips
  int32_t* best_segments = nullptr;  // stride `blocks`, ascending; null if every candidate is scored
  float* token_scores = nullptr;     // stride `scored_bound`
  int scored_bound = 0;
  float* block_scores = nullptr;  // stride `block_bound`, if blocks have several tokens
  int block_bound = 0;
  float* shortlist = nullptr;  // stride `shortlist_bound`
  int shortlist_bound = 0;
  int32_t* best_blocks = nullptr;  // stride `best_bound`
  int best_bound = 0;
};

// Tiles are filled from a cache's rows: its slots, or the entries of its head pages.
constexpr int heads_in_row(const CacheView& cache) { return cache.head_pages != nullptr ? 1 : cache.heads; }

template <int kValue>
using Size = std::integral_constant<int, kValue>;

// Calls `visit` with an item's columns of keys and values as constants, if tensor-core kernels are built for
// them.
template <typename Visit>
bool with_head_sizes(const CacheView& cache, Visit visit) {
  const auto matches = [&](auto key_dim, auto value_dim) {
    if (cache.key_dim != key_dim || cache.value_dim != value_dim) return false;
    visit(key_dim, Size<std::min(value_dim(), kMostValueColumns)>{});
    return true;
  };
  return matches(Size<64>{}, Size<64>{}) || matches(Size<128>{}, Size<128>{}) ||
         matches(Size<192>{}, Size<128>{}) || matches(Size<256>{}, Size<256>{}) ||
         matches(Size<512>{}, Size<512>{});
}

constexpr TileShape kPlainTile{1, 32};
void launch_plain(const Context& context, const Problem& problem);
void launch_plain_scores(const Context& context, const Problem& problem, const Selecting& selecting);

constexpr TileShape kPortableTile{64, 64};
constexpr int portable_bytes(int key_dim, int value_dim) {
  return 2 * (kPortableTile.rows * key_dim + kPortableTile.keys * (key_dim + value_dim)) + 4 * kStagingBytes;
}
void launch_portable(const Context& context, const Problem& problem);

// Heads of 512 leave shared memory for only one small shape.
constexpr TileShape narrow_tile(int key_dim) { return {64, key_dim <= 256 ? 64 : 32}; }
constexpr TileShape wide_tile(int key_dim) {
  return key_dim <= 256 ? TileShape{128, key_dim <= 192 ? 128 : 64} : narrow_tile(key_dim);
}
void launch_hopper(const Context& context, const Problem& problem, TileShape tile);

// One row of each sequence and few keys. The launch also does what there is of the `rotation`, which names
// the queries.
bool suits_decode(const Context& context, const Problem& problem, int most_keys);
void launch_decode(Context& context, const Problem& problem, int most_keys, const RotateStore& rotation);

void launch_merge(const Context& context, const Problem& problem);

constexpr int kLargestScoredGroup = 128;
constexpr int kWidestScoredHead = 256;
void launch_scores(const Context& context, const Problem& problem, const Selecting& selecting);

void launch_segment_choice(const Context& context, const Problem& problem, const Selecting& selecting);
void launch_pooled_choice(const Context& context, const Problem& problem, const Selecting& selecting);
void launch_token_choice(const Context& context, const Problem& problem, const Selecting& selecting);

}  // namespace hysparse::cuda::attention
