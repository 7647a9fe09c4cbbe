// The down projection of a few rows. A block of threads takes an even share of the neurons that stay, and
// each of its warps some columns. A second kernel adds the shares in a fixed order.
#include <algorithm>

#include "backend/cuda/mma.cuh"
#include "backend/cuda/neurons/elements.cuh"
#include "backend/cuda/neurons/masks.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kDownWarps = 8;
constexpr int kStepNeurons = 16;  // a lane has four of them
constexpr int kMostShare = 1024;  // neurons, which bounds the shared memory

// Each lane's words of one neuron.
constexpr int lane_words(DType type) { return type == DType::int4 ? 2 : 4; }
constexpr int lane_cols(DType type) { return lane_words(type) * 32 / bits_of(type); }
constexpr int steps_at_once(DType type) { return 8 / lane_words(type); }

struct DownShares {
  float* sums = nullptr;  // [share, row, hidden]
  int count = 0;
  int capacity = 0;  // places in a share's list: a multiple of what a warp takes at once
};

template <DType kType, bool kGrouped>
__global__ void __launch_bounds__(32 * kDownWarps, 2)
    project_down_share(const __grid_constant__ NeuronPass pass, const DownShares shares) {
  constexpr int kWords = lane_words(kType);
  constexpr int kCols = lane_cols(kType);
  constexpr int kAtOnce = steps_at_once(kType);
  constexpr int kPairsInWord = Fragment<kType>::kPairsInWord;
  extern __shared__ __align__(16) int32_t listed[];
  const NeuronMatrix& down = pass.down;
  const int rows = pass.input.rows;
  const int stride = shares.capacity + 16;  // so that rows fall in different banks
  auto* factors = reinterpret_cast<uint16_t*>(listed + shares.capacity);

  for (int i = threadIdx.x; i < shares.capacity; i += blockDim.x) listed[i] = kNoNeuron;
  // The masks are two kernels old. They are complete, since the kernel between has awaited them.
  const KeptNeurons kept(pass, kGrouped ? 4 : 1, false, reinterpret_cast<uint32_t*>(factors + rows * stride));
  const int runs = ceil_div(kept.places(), 4);
  const int first = 4 * (runs * blockIdx.y / shares.count);
  const int count = 4 * (runs * (blockIdx.y + 1) / shares.count) - first;
  kept.list(first, count, listed);

  const int col = (thread_id() / 4) * kCols;
  const bool inside = col < down.hidden;
  const std::byte* weights = down.data + col * bits_of(kType) / 8;
  const int own = lane_id() % 4 * 4;
  uint32_t words[kAtOnce][4][kWords];
  const auto fetch = [&](int step, int place) {
    const int4 four = *reinterpret_cast<const int4*>(listed + place + own);
    const int neurons[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      stream_words(words[step][i], weights + int64_t{neurons[i]} * down.row_bytes,
                   inside && neurons[i] != kNoNeuron);
  };
#pragma unroll
  for (int step = 0; step < kAtOnce; ++step) fetch(step, step * kStepNeurons);

  await_inputs();
  for (int place = threadIdx.x; place < round_up(count, kAtOnce * kStepNeurons); place += blockDim.x) {
    const int neuron = listed[place];
    const auto* hidden = static_cast<const uint16_t*>(pass.hidden.data) + neuron;
    uint16_t values[kFewRows];
#pragma unroll
    for (int row = 0; row < kFewRows; ++row)
      values[row] = row < rows && neuron != kNoNeuron ? hidden[row * pass.width()] : 0;
#pragma unroll
    for (int row = 0; row < kFewRows; ++row) {
      if (row < rows) factors[row * stride + place] = values[row];
    }
  }
  __syncthreads();

  const uint16_t* lane_factors = factors + min(lane_id() / 4, rows - 1) * stride + own;
  float sums[kCols / 2][4] = {};
#pragma unroll 1
  for (int start = 0; start < count; start += kAtOnce * kStepNeurons) {
#pragma unroll
    for (int step = 0; step < kAtOnce; ++step) {
      const int place = start + step * kStepNeurons;
      const auto right = *reinterpret_cast<const Pairs<4>*>(lane_factors + place);
      Pairs<8> scales[kCols / 8];
      if (kGrouped) {
        const auto* source = reinterpret_cast<const Pairs<8>*>(
            static_cast<const uint16_t*>(down.scales) +
            scale_index(down, max(listed[place + own], 0), inside ? col : 0));
#pragma unroll
        for (int i = 0; i < kCols / 8; ++i) scales[i] = source[i];
      }
#pragma unroll
      for (int pair = 0; pair < kCols / 2; ++pair) {
        // The product's rows are an even and an odd column, and a word holds one column of two neurons.
        uint32_t left[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int word = pair / kPairsInWord;
          const uint32_t codes = __byte_perm(words[step][i / 2 * 2][word], words[step][i / 2 * 2 + 1][word],
                                             i % 2 == 0 ? 0x5410 : 0x7632);
          left[i] = decode_pair<kType>(codes, pair % kPairsInWord);
          if (kGrouped)
            left[i] = multiply_pairs(
                left[i], __byte_perm(scales[pair / 4].at[pair % 4], 0, i % 2 == 0 ? 0x1010 : 0x3232));
        }
        attention::multiply_add(sums[pair], left, right.at);
      }
      if (start + kAtOnce * kStepNeurons < count) fetch(step, place + kAtOnce * kStepNeurons);
    }
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = lane_id() % 4 * 2 + i;
    if (row >= rows || !inside) continue;
    float* target = shares.sums + (int64_t{blockIdx.y} * rows + row) * down.hidden + col;
#pragma unroll
    for (int pair = 0; pair < kCols / 2; pair += 2) {
      store(target, DType::f32, 2 * pair,
            Floats<4>{sums[pair][i], sums[pair][2 + i], sums[pair + 1][i], sums[pair + 1][2 + i]});
    }
  }
}

// Sixteen lanes add four columns.
__global__ void add_down_shares(const __grid_constant__ NeuronPass pass, const DownShares shares) {
  constexpr int kLanes = 16;
  constexpr int kAtOnce = 9;
  const NeuronMatrix& down = pass.down;
  const int elements = pass.input.rows * down.hidden;
  const int at = thread_id() / kLanes * 4;
  Floats<4> scales{1, 1, 1, 1};
  if (down.scales != nullptr && !down.grouped())
    scales = load<4>(static_cast<const float*>(down.scales), at % down.hidden);
  await_inputs();
  Floats<4> sums{};
  for (int first = threadIdx.x % kLanes; first < shares.count; first += kAtOnce * kLanes) {
    Floats<4> parts[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kLanes < shares.count)
        parts[i] = load<4>(shares.sums, int64_t{first + i * kLanes} * elements + at);
    }
#pragma unroll
    for (const Floats<4>& part : parts) add_scaled(sums, 1, part);
  }
#pragma unroll
  for (float& sum : sums.at) sum = sum_over_lanes<kLanes>(sum);
  if (threadIdx.x % kLanes == 0) store(pass.output.data, pass.output.type, at, sums * scales);
}

}  // namespace

void project_down_few(Context& context, const NeuronPass& pass) {
  const NeuronMatrix& down = pass.down;
  const int rows = pass.input.rows;
  const int blocks = (down.type == DType::bf16 ? 3 : 2) * context.sm_count;
  const int spans = ceil_div(down.hidden, 8 * kDownWarps * lane_cols(down.type));
  const int at_once = steps_at_once(down.type) * kStepNeurons;
  const int count = std::max(
      {std::min(blocks / spans, ceil_div(pass.width(), at_once)), ceil_div(pass.width(), kMostShare)});
  const DownShares shares{
      static_cast<float*>(context.workspace(bytes_of(DType::f32, int64_t{count} * rows * down.hidden))),
      count, round_up(4 * ceil_div(pass.width() / 4, count), at_once)};
  const int shared_bytes =
      4 * shares.capacity + 2 * rows * (shares.capacity + 16) + 4 * KeptNeurons::shared_words(pass);
  with_packed_type(down.type, [&](auto tag) {
    launch(
        context,
        down.grouped() ? project_down_share<tag(), tag() != DType::bf16> : project_down_share<tag(), false>,
        {dim3(spans, count), 32 * kDownWarps, shared_bytes}, pass, shares);
  });
  // The hidden size is a multiple of 32, so every thread has work.
  launch(context, add_down_shares, grid_for(4 * rows * down.hidden, 128), pass, shares);
}

}  // namespace hysparse::cuda
