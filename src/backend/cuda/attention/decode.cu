// Attention of one row of each sequence over few keys, where the wait for each load counts for more than
// bandwidth. One launch finishes the queries, stores the new entry, attends and merges the splits. Keys and
// values go straight into registers, as the left operands, and eight heads are the right one.
#include "backend/cuda/attention/output.cuh"
#include "backend/cuda/mma.cuh"
#include "backend/cuda/products/blocks.cuh"

namespace hysparse::cuda::attention {
namespace {

constexpr int kDecodeWarps = 8;
constexpr int kDecodeHeads = 8;
constexpr int kDecodeKeys = 16;  // that a warp takes at a time
constexpr int kTeamLanes = 16;   // that finish a head

constexpr int kPrefetchBytes = 64;

// Into L2, which is safe before `await_inputs`.
__device__ void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The grid is [split, item, row]. An item is a KV head, eight of its query heads, and a part of the values.
struct Decoding {
  Problem p;
  RotateStore rotation;  // what is still to be done of it
  int head_parts = 0;
  bool awaits_selection = false;
  uint32_t* counters =
      nullptr;  // for each row and item: of splits that are done, and of readers of the queries
};

struct KeyRange {
  const int32_t* slots;
  int count;

  __device__ int slot_for(int tile) const {
    return slots[min(tile * kDecodeKeys + lane_id() % kDecodeKeys, count - 1)];
  }
};

__device__ KeyRange keys_of(const Problem& p, int row, int kv_head) {
  if (p.selection.slots != nullptr) {
    const int64_t list =
        row * p.cache.heads + (p.selection_heads != nullptr ? p.selection_heads[kv_head] : kv_head);
    return {p.selection.slots + list * p.selection.capacity, p.selection.counts[list]};
  }
  const Span span = p.spans[row];
  if (p.window == 0) return {span.growing_slots, span.first_position + 1};
  const int first = max(span.window_start, window_start(p.window, span.first_position));
  return {span.window_slots + first - span.window_start, span.first_position + 1 - first};
}

template <bool kFp8>
__device__ __forceinline__ uint4 load_eight(const void* entries, int64_t index) {
  if constexpr (!kFp8) {
    return *reinterpret_cast<const uint4*>(static_cast<const __nv_bfloat16*>(entries) + index);
  } else {
    const uint2 bytes = *reinterpret_cast<const uint2*>(static_cast<const std::byte*>(entries) + index);
    const uint32_t low = __byte_perm(bytes.x, 0, 0x3120);
    const uint32_t high = __byte_perm(bytes.y, 0, 0x3120);
    return {decode_pair<DType::fp8>(low, 0), decode_pair<DType::fp8>(low, 1),
            decode_pair<DType::fp8>(high, 0), decode_pair<DType::fp8>(high, 1)};
  }
}

// A team normalises and rotates one head, and stores it at `target`, if that is not null. Whole warps call
// this.
template <int kDim>
__device__ __forceinline__ void finish_head(const Heads& heads, int row, int head, float epsilon,
                                            void* target, DType type) {
  constexpr int kRounds = ceil_div(kDim, 8 * kTeamLanes);
  const int64_t origin = int64_t{row} * heads.input.cols + head * heads.dim;
  const int pairs = heads.angles.data != nullptr ? heads.angles.cols / 2 : 0;
  const auto weighted = [&](const Floats<8>& values, int d) {
    return heads.norm_weight != nullptr ? values * load<8>(heads.norm_weight, d) : values;
  };
  Floats<8> results[kRounds];
  float squares = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int d = 8 * (round * kTeamLanes + threadIdx.x % kTeamLanes);
    results[round] = {};
    if (target == nullptr || d >= heads.dim) continue;
    const Floats<8> own = load<8>(heads.input.data, DType::bf16, origin + d);
    squares = dot(own, own, squares);
    results[round] = weighted(own, d);
    if (d >= 2 * pairs) continue;
    const int other = d < pairs ? d + pairs : d - pairs;
    const float* angles =
        static_cast<const float*>(heads.angles.data) + int64_t{row} * 2 * pairs + min(d, other);
    results[round] = results[round] * load<8>(angles, 0);
    add_scaled(
        results[round], d < pairs ? -1 : 1,
        weighted(load<8>(heads.input.data, DType::bf16, origin + other), other) * load<8>(angles, pairs));
  }
  squares = sum_over_lanes<kTeamLanes>(squares);
  const float factor = heads.norm_weight != nullptr ? rsqrtf(squares / heads.dim + epsilon) : 1;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int d = 8 * (round * kTeamLanes + threadIdx.x % kTeamLanes);
    if (target != nullptr && d < heads.dim) store(target, type, d, results[round] * factor);
  }
}

// Of one head: the values' sums for four dimensions.
struct Partial {
  Floats<4> sums{};
  float maximum = kNoMaximum;
  float total = 0;

  __device__ void add(const Floats<4>& more, float2 softmax) {
    const float raised = fmaxf(maximum, softmax.x);
    const float decay = fast_exp2(maximum - raised);
    const float weight = fast_exp2(softmax.x - raised);
    sums = sums * decay;
    add_scaled(sums, weight, more);
    total = total * decay + softmax.y * weight;
    maximum = raised;
  }
};

// A warp's softmax. Lane 4 g + t has heads 2 t and 2 t + 1, and of every 64 dimensions the eight from 8 g on.
template <int kKeyDim, int kValueDim, bool kFp8>
struct WarpSoftmax {
  float sums[kValueDim / 16][4] = {};
  float maxima[2] = {kNoMaximum, kNoMaximum};
  float totals[2] = {};

  // `entry` is that of the key with the lane's number, of which the first `count` are real.
  __device__ __forceinline__ void add_tile(const Problem& p, const __nv_bfloat16* queries, int64_t entry,
                                           int count, int first_value) {
    const int g = lane_id() / 4;
    const int t = lane_id() % 4;
    uint4 keys[kKeyDim / 32][2];
    uint4 values[kValueDim / 64][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t origin = __shfl_sync(kAllLanes, entry, g + 8 * half) * kKeyDim + 8 * t;
#pragma unroll
      for (int i = 0; i < kKeyDim / 32; ++i) keys[i][half] = load_eight<kFp8>(p.cache.keys, origin + 32 * i);
    }
    const auto load_values = [&] {
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        const int64_t origin =
            __shfl_sync(kAllLanes, entry, 2 * t + key % 2 + key / 2 * 8) * p.cache.value_dim;
#pragma unroll
        for (int i = 0; i < kValueDim / 64; ++i)
          values[i][key] = load_eight<kFp8>(p.cache.values, origin + first_value + 64 * i + 8 * g);
      }
    };
    if (kKeyDim <= 128 || kFp8) load_values();
    float scores[4] = {};
#pragma unroll
    for (int i = 0; i < kKeyDim / 32; ++i) {
      const uint4 query = *reinterpret_cast<const uint4*>(queries + 32 * i + 8 * t);
      const uint32_t right[4] = {query.x, query.y, query.z, query.w};
      const uint32_t left[8] = {keys[i][0].x, keys[i][1].x, keys[i][0].y, keys[i][1].y,
                                keys[i][0].z, keys[i][1].z, keys[i][0].w, keys[i][1].w};
      multiply_add(scores, left, right);
      multiply_add(scores, left + 4, right + 2);
    }
    if (kKeyDim > 128 && !kFp8) load_values();
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = g + i / 2 * 8 < count ? scores[i] * p.scale : -INFINITY;
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float raised = fmaxf(maxima[head], fmaxf(scores[head], scores[head + 2]));
#pragma unroll
      for (int step = 4; step < 32; step *= 2)
        raised = fmaxf(raised, __shfl_xor_sync(kAllLanes, raised, step));
      const float decay = fast_exp2(maxima[head] - raised);
      maxima[head] = raised;
      scores[head] = fast_exp2(scores[head] - raised);
      scores[head + 2] = fast_exp2(scores[head + 2] - raised);
      totals[head] = totals[head] * decay + scores[head] + scores[head + 2];
#pragma unroll
      for (int i = 0; i < kValueDim / 8; ++i) sums[i / 2][i % 2 * 2 + head] *= decay;
    }
    uint32_t weights[2] = {pack_pair(scores[0], scores[1]), pack_pair(scores[2], scores[3])};
#pragma unroll
    for (uint32_t& pair : weights) asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
#pragma unroll
    for (int i = 0; i < kValueDim / 16; ++i) {
      uint32_t left[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto word = [&](const uint4& words) {
          return i % 4 == 0 ? words.x : i % 4 == 1 ? words.y : i % 4 == 2 ? words.z : words.w;
        };
        left[j] = __byte_perm(word(values[i / 4][j / 2 * 2]), word(values[i / 4][j / 2 * 2 + 1]),
                              j % 2 == 0 ? 0x5410 : 0x7632);
      }
      multiply_add(sums[i], left, weights);
    }
  }

  // For each head: the sums, then the maximum and the total.
  __device__ __forceinline__ void leave(float (*target)[kValueDim + 4]) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float* own = target[lane_id() % 4 * 2 + head];
#pragma unroll
      for (int step = 4; step < 32; step *= 2) totals[head] += __shfl_xor_sync(kAllLanes, totals[head], step);
      if (lane_id() < 4) *reinterpret_cast<float2*>(own + kValueDim) = {maxima[head], totals[head]};
#pragma unroll
      for (int i = 0; i < kValueDim / 16; i += 2) {
        *reinterpret_cast<float4*>(own + i / 4 * 64 + lane_id() / 4 * 8 + i % 4 * 2) = {
            sums[i][head], sums[i][head + 2], sums[i + 1][head], sums[i + 1][head + 2]};
      }
    }
  }
};

// True in the block that arrives last, which then sees what the others wrote before.
__device__ bool arrives_last(uint32_t* counter, int blocks) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0) {
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
    last = before == blocks - 1;
  }
  __syncthreads();
  return last;
}

template <int kKeyDim, int kValueDim, bool kFp8>
__global__ void __launch_bounds__(32 * kDecodeWarps, 2)
    decode_kernel(const __grid_constant__ Decoding decoding) {
  constexpr int kStride = kValueDim + 4;
  constexpr int kElementBytes = kFp8 ? 1 : 2;
  __shared__ __align__(16) __nv_bfloat16 queries[kDecodeHeads][kKeyDim + 32];
  __shared__ __align__(16) float of_warps[kDecodeWarps][kDecodeHeads][kStride];
  __shared__ bool last_reader;
  const Problem& p = decoding.p;
  const RotateStore& rotation = decoding.rotation;
  const int row = blockIdx.z;
  const int part = blockIdx.y % p.value_parts;
  const int kv_head = blockIdx.y / p.value_parts / decoding.head_parts;
  const int first_of_group = blockIdx.y / p.value_parts % decoding.head_parts * kDecodeHeads;
  const int heads = min(kDecodeHeads, p.group - first_of_group);
  const int first_head = kv_head * p.group + first_of_group;
  const int item = row * gridDim.y + blockIdx.y;
  const auto entry_at = [&](int slot) { return int64_t{slot} * p.cache.heads + kv_head; };
  const auto prefetch_entry = [&](int slot) {
    const bool is_key = lane_id() < kDecodeKeys;
    const auto* first =
        static_cast<const std::byte*>(is_key ? p.cache.keys : p.cache.values) +
        (is_key ? entry_at(slot) * kKeyDim : entry_at(slot) * p.cache.value_dim + part * kValueDim) *
            kElementBytes;
    for (int byte = 0; byte < (is_key ? kKeyDim : kValueDim) * kElementBytes; byte += kPrefetchBytes)
      prefetch(first + byte);
  };

  const int team = threadIdx.x / kTeamLanes;
  const Heads& own_heads = team < kDecodeHeads    ? rotation.queries
                           : team == kDecodeHeads ? rotation.keys
                                                  : rotation.values;
  const int store_slot = rotation.keys.input.data != nullptr ? rotation.slots[row] : kNoSlot;
  for (int d = threadIdx.x % kTeamLanes * 8; d < own_heads.dim; d += 8 * kTeamLanes) {
    if (own_heads.norm_weight != nullptr) prefetch(own_heads.norm_weight + d);
    if (d < own_heads.angles.cols)
      prefetch(static_cast<const float*>(own_heads.angles.data) + row * own_heads.angles.cols + d);
  }
  const float sink = p.sinks != nullptr && warp_id() < heads ? p.sinks[first_head + warp_id()] : -INFINITY;
  // A step's tables are uploaded before it starts, but a selection may come from the kernel before.
  if (decoding.awaits_selection) await_inputs();
  const KeyRange range = keys_of(p, row, kv_head);
  const int tiles = ceil_div(range.count, kDecodeKeys);
  const int splits = max(1, min(static_cast<int>(gridDim.x), ceil_div(tiles, kDecodeWarps)));
  const int stride = splits * kDecodeWarps;
  int tile = blockIdx.x < splits ? blockIdx.x * kDecodeWarps + warp_id() : tiles;
  int slot = tile < tiles ? range.slot_for(tile) : 0;
  int next_slot = tile + stride < tiles ? range.slot_for(tile + stride) : 0;
  if (tile < tiles) prefetch_entry(slot);
  if (!decoding.awaits_selection) await_inputs();
  if (blockIdx.x >= splits) return;

  // Every block that reads the new entry first stores it.
  const bool stores = store_slot != kNoSlot && blockIdx.x == (tiles - 1) / kDecodeWarps % splits;
  void* target = team < heads ? queries[team] : nullptr;
  if (stores && team == kDecodeHeads)
    target = static_cast<std::byte*>(p.cache.keys) + entry_at(store_slot) * kKeyDim * kElementBytes;
  if (stores && team == kDecodeHeads + 1)
    target =
        static_cast<std::byte*>(p.cache.values) + entry_at(store_slot) * p.cache.value_dim * kElementBytes;
  finish_head<kKeyDim>(own_heads, row, team < kDecodeHeads ? first_head + team : kv_head, rotation.epsilon,
                       target, team < kDecodeHeads || !kFp8 ? DType::bf16 : DType::fp8);
  __syncthreads();
  // The queries may be finished in place, so only their last reader writes them.
  const uint32_t readers = splits * p.value_parts;
  const bool counts = threadIdx.x == 0 && rotation.query_output.data != nullptr;
  const uint32_t ticket =
      counts ? atomicInc(decoding.counters + 2 * (item - part) + 1, readers - 1) : readers;

  WarpSoftmax<kKeyDim, kValueDim, kFp8> softmax;
#pragma unroll 1
  for (; tile < tiles; tile += stride) {
    if (tile + stride < tiles) prefetch_entry(next_slot);
    const int64_t entry = entry_at(slot);
    slot = next_slot;
    if (tile + 2 * stride < tiles) next_slot = range.slot_for(tile + 2 * stride);
    softmax.add_tile(p, queries[min(lane_id() / 4, heads - 1)], entry, range.count - tile * kDecodeKeys,
                     part * kValueDim);
  }
  softmax.leave(of_warps[warp_id()]);
  if (threadIdx.x == 0) last_reader = ticket == readers - 1;
  __syncthreads();

  // From here on a warp has a head, and a lane four dimensions.
  const int head = warp_id();
  const int d = 4 * lane_id();
  const bool active = head < heads && d < kValueDim;
  const int64_t row_head = int64_t{row} * p.heads + first_head + head;
  if (last_reader && head < heads && 2 * d < kKeyDim)
    static_cast<uint4*>(rotation.query_output.data)[row_head * kKeyDim / 8 + lane_id()] =
        reinterpret_cast<const uint4*>(queries[head])[lane_id()];
  Partial partial;
#pragma unroll
  for (int warp = 0; active && warp < kDecodeWarps; ++warp) {
    const float* own = of_warps[warp][head];
    partial.add(load<4>(own, d), {own[kValueDim], own[kValueDim + 1]});
  }
  if (splits > 1) {
    float* first = p.partial_outputs + (int64_t{item} * kDecodeHeads + head) * gridDim.x * kStride;
    if (active) store(first + blockIdx.x * kStride, DType::f32, d, partial.sums);
    if (active && d == 0)
      *reinterpret_cast<float2*>(first + blockIdx.x * kStride + kValueDim) = {partial.maximum, partial.total};
    if (!arrives_last(decoding.counters + 2 * item, splits)) return;
    partial = {};
    constexpr int kAtOnce = 12;
#pragma unroll 1
    for (int begin = 0; active && begin < splits; begin += kAtOnce) {
      float4 sums[kAtOnce];
      float2 softmaxes[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* own = first + min(begin + i, splits - 1) * kStride;
        sums[i] = __ldcg(reinterpret_cast<const float4*>(own + d));
        softmaxes[i] = __ldcg(reinterpret_cast<const float2*>(own + kValueDim));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (begin + i < splits) partial.add({sums[i].x, sums[i].y, sums[i].z, sums[i].w}, softmaxes[i]);
      }
    }
  }
  if (!active) return;
  Floats<4> output = partial.sums * close_softmax(sink, partial.maximum, partial.total);
  const int64_t index = row_head * p.cache.value_dim + part * kValueDim + d;
  if (p.gates != nullptr) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      output.at[i] *= gate_of(element_at(p.gates, DType::bf16, p.element_gates ? index + i : row_head));
  }
  if (p.accumulate) add_scaled(output, 1, load<4>(p.output, DType::bf16, index));
  store(p.output, DType::bf16, index, output);
}

constexpr int kWidestDecodedHead = 256;
constexpr int kDecodedValues = 128;

int items_of(const Problem& p) {
  return p.cache.heads * ceil_div(p.group, kDecodeHeads) * ceil_div(p.cache.value_dim, kDecodedValues);
}

}  // namespace

bool suits_decode(const Context& context, const Problem& p, int most_keys) {
  const int rows = p.end_row;
  const int64_t turns = int64_t{rows} * items_of(p) * ceil_div(most_keys, kDecodeKeys * kDecodeWarps);
  // Long runs of keys stream faster through the tiled kernels.
  const int turns_each = most_keys <= 4096 ? 16 : most_keys <= 16384 ? 8 : 0;
  return rows == p.span_count && p.cache.key_dim <= kWidestDecodedHead && p.cache.head_pages == nullptr &&
         !p.squared && p.entropies == nullptr && p.positions == nullptr && p.frozen.recent == 0 &&
         2 * rows * items_of(p) <= Context::kCounters && turns <= turns_each * context.sm_count;
}

void launch_decode(Context& context, const Problem& problem, int most_keys, const RotateStore& rotation) {
  constexpr int kMostSplits = 33;
  Decoding decoding{problem, rotation, ceil_div(problem.group, kDecodeHeads),
                    problem.selection.slots != nullptr && context.just_selected, context.counters()};
  Problem& p = decoding.p;
  p.value_parts = ceil_div(p.cache.value_dim, kDecodedValues);
  const int items = p.end_row * items_of(p);
  const int splits = std::max(1, std::min({ceil_div(most_keys, kDecodeKeys * kDecodeWarps),
                                           2 * context.sm_count / items, kMostSplits}));
  p.partial_outputs = static_cast<float*>(
      context.scratch(bytes_of(DType::f32, int64_t{items} * kDecodeHeads * splits * (kDecodedValues + 4))));
  with_head_sizes(p.cache, [&]<int kKeyDim, int kValueDim>(Size<kKeyDim>, Size<kValueDim>) {
    if constexpr (kKeyDim <= kWidestDecodedHead) {
      constexpr int kPart = std::min(kValueDim, kDecodedValues);
      launch(context,
             p.cache.type == DType::fp8 ? decode_kernel<kKeyDim, kPart, true>
                                        : decode_kernel<kKeyDim, kPart, false>,
             {dim3(splits, items_of(p), p.end_row), 32 * kDecodeWarps}, decoding);
    }
  });
}

}  // namespace hysparse::cuda::attention
