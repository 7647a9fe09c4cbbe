#include <algorithm>

#include "backend/cuda/elements.cuh"
#include "backend/cuda/rows.h"

namespace hysparse::cuda {
namespace {

__global__ void compute_angles(Angles op) {
  await_inputs();
  const int pairs = op.output.cols / 2;
  const int64_t row = thread_id() / pairs;
  const int pair = thread_id() % pairs;
  if (row >= op.output.rows) return;
  double sine;
  double cosine;
  sincospi(op.positions[row] * op.frequencies[pair] * std::numbers::inv_pi, &sine, &cosine);
  float* output = static_cast<float*>(op.output.data) + row * op.output.cols;
  const double amplitude = op.amplitude * (1 + op.growth.gain * log1pf(op.positions[row] / op.growth.period));
  output[pair] = amplitude * cosine;
  output[pairs + pair] = amplitude * sine;
}

// Turns the dimensions from d and from d + pairs on.
template <int kSize>
__device__ void rotate(Floats<kSize>& x, Floats<kSize>& y, const float* angles, int d, int pairs) {
  const auto cosines = load<kSize>(angles, d);
  const auto sines = load<kSize>(angles, d + pairs);
  const auto x_sines = x * sines;
  x = x * cosines;
  add_scaled(x, -1, y * sines);
  y = y * cosines;
  add_scaled(y, 1, x_sines);
}

// Heads of one kind, and where they go.
struct HeadJob {
  Heads heads;
  void* target = nullptr;
  DType type = DType::f32;
  const int32_t* slots = nullptr;       // null if rows keep their places
  const int32_t* head_pages = nullptr;  // if the cache is in head pages
  int end = 0;                          // its blocks of threads end here
};

struct HeadJobs {
  HeadJob at[5];
  CacheView cache;
  int team = 0;  // the lanes that share a head
  float epsilon = 0;
};

template <int kSize>
__global__ void finish_heads(const __grid_constant__ HeadJobs jobs) {
  int which = 0;
  while (blockIdx.x >= jobs.at[which].end) ++which;
  const HeadJob& job = jobs.at[which];
  const Heads& heads = job.heads;
  const Rows& input = heads.input;
  const int member = threadIdx.x % jobs.team;
  const int stride = jobs.team * kSize;
  const int first_block = which > 0 ? jobs.at[which - 1].end : 0;
  const uint32_t head = (blockIdx.x - first_block) * (blockDim.x / jobs.team) + threadIdx.x / jobs.team;
  const uint32_t row_heads = input.cols / heads.dim;
  const int64_t row = head / row_heads;
  const int row_head = head - row * row_heads;
  const int64_t source = int64_t{head} * heads.dim;
  const bool active = row < input.rows;
  await_inputs();
  const int64_t slot = !active ? kNoSlot : job.slots != nullptr ? job.slots[row] : row;
  const int64_t entry = slot == kNoSlot             ? kNoSlot
                        : job.head_pages != nullptr ? jobs.cache.entry_in(job.head_pages, slot, row_head)
                                                    : slot * row_heads + row_head;

  const bool normalized = heads.norm_weight != nullptr;
  float factor = 1;
  if (normalized) {
    float squares = 0;
    for (int d = member * kSize; active && d < heads.dim; d += stride) {
      const auto values = load<kSize>(input.data, input.type, source + d);
      squares = dot(values, values, squares);
    }
    for (int step = 1; step < jobs.team; step *= 2) squares += __shfl_xor_sync(kAllLanes, squares, step);
    factor = rsqrtf(squares / heads.dim + jobs.epsilon);
  }
  if (entry < 0) return;
  const int64_t target = entry * heads.dim;
  const auto read = [&](int d) {
    const auto values = load<kSize>(input.data, input.type, source + d);
    return normalized ? values * factor * load<kSize>(heads.norm_weight, d) : values;
  };
  const int pairs = heads.angles.data != nullptr ? heads.angles.cols / 2 : 0;
  const float* angles = static_cast<const float*>(heads.angles.data) + row * 2 * pairs;
  for (int d = member * kSize; d < pairs; d += stride) {
    auto x = read(d);
    auto y = read(d + pairs);
    rotate(x, y, angles, d, pairs);
    store(job.target, job.type, target + d, x);
    store(job.target, job.type, target + d + pairs, y);
  }
  if (job.target == input.data && !normalized) return;
  for (int d = 2 * pairs + member * kSize; d < heads.dim; d += stride)
    store(job.target, job.type, target + d, read(d));
}

template <int kSize>
__device__ Floats<kSize> load_entry(const void* data, DType type, int64_t index) {
  if (type != DType::fp8) return load<kSize>(data, type, index);
  Floats<kSize> values;
#pragma unroll
  for (int i = 0; i < kSize; ++i) values.at[i] = element_at(data, DType::fp8, index + i);
  return values;
}

constexpr int kMovingLanes = 8;  // that share a head

template <int kSize>
__global__ void move_heads(const __grid_constant__ MoveEntries op) {
  const CacheView& cache = op.cache;
  const int64_t index = thread_id() / kMovingLanes / cache.heads;
  const int head = thread_id() / kMovingLanes % cache.heads;
  const int first = threadIdx.x % kMovingLanes * kSize;
  constexpr int kStride = kMovingLanes * kSize;
  await_inputs();
  if (index >= op.count) return;
  const int64_t from = cache.entry(op.from[index], head);
  const int64_t to = cache.entry(op.to[index], head);
  if (from < 0 || to < 0) return;
  const int pairs = op.angles.data != nullptr ? op.angles.cols / 2 : 0;
  for (int d = first; d < pairs; d += kStride) {
    auto x = load_entry<kSize>(cache.keys, cache.type, from * cache.key_dim + d);
    auto y = load_entry<kSize>(cache.keys, cache.type, from * cache.key_dim + d + pairs);
    rotate(x, y, static_cast<const float*>(op.angles.data), d, pairs);
    store(cache.keys, cache.type, to * cache.key_dim + d, x);
    store(cache.keys, cache.type, to * cache.key_dim + d + pairs, y);
  }
  const auto copy = [&](void* entries, int begin, int dim) {
    for (int d = begin + first; from != to && d < dim; d += kStride)
      store(entries, cache.type, to * dim + d, load_entry<kSize>(entries, cache.type, from * dim + d));
  };
  copy(cache.keys, 2 * pairs, cache.key_dim);
  copy(cache.values, 0, cache.value_dim);
}

}  // namespace

void move_entries(Context& context, const MoveEntries& op) {
  const bool wide = op.cache.key_dim % 8 == 0 && op.cache.value_dim % 8 == 0 && op.angles.cols % 16 == 0;
  launch(context, wide ? move_heads<8> : move_heads<1>,
         grid_for(int64_t{op.count} * op.cache.heads * kMovingLanes), op);
}

void angles(Context& context, const Angles& op) {
  launch(context, compute_angles, grid_for(int64_t{op.output.rows} * op.output.cols / 2), op);
}

void rotate_store(Context& context, const RotateStore& op) {
  constexpr int kThreads = 128;
  constexpr int kFewRows = 64;
  const CacheView& cache = op.cache;
  const auto recent = [&](const Heads& heads) { return op.recent_slots != nullptr ? heads : Heads(); };
  // Few rows want the shortest chain of loads; many want no idle lanes.
  HeadJobs jobs{
      .at = {{op.queries, op.query_output.data, op.query_output.type},
             {op.keys, cache.keys, cache.type, op.slots, cache.head_pages},
             {op.values, cache.values, cache.type, op.slots, cache.head_pages},
             {recent(op.keys), cache.keys, cache.type, op.recent_slots, cache.recent_head_pages},
             {recent(op.values), cache.values, cache.type, op.recent_slots, cache.recent_head_pages}},
      .cache = cache,
      .team = std::max(op.queries.input.rows, op.keys.input.rows) <= kFewRows ? 32 : 4,
      .epsilon = op.epsilon};
  int blocks = 0;
  bool wide = true;
  for (HeadJob& job : jobs.at) {
    const Heads& heads = job.heads;
    const bool unchanged = job.target == heads.input.data && !heads.angles && heads.norm_weight == nullptr;
    if (heads.input && !unchanged) {
      blocks += ceil_div(heads.input.rows * (heads.input.cols / heads.dim), kThreads / jobs.team);
      wide = wide && heads.dim % 8 == 0 && heads.angles.cols % 16 == 0;
    }
    job.end = blocks;
  }
  launch(context, wide ? finish_heads<8> : finish_heads<1>, {dim3(blocks), kThreads}, jobs);
}

}  // namespace hysparse::cuda
