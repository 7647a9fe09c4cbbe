#include "backend/cuda/cluster.cuh"
#include "backend/cuda/rows.h"

namespace hysparse::cuda {
namespace {

// Sums values over a warp into `totals`. While their number is even, lanes swap halves, which saves shuffles.
template <int kCount, int kStep = 16>
__device__ __forceinline__ void fold(float* values, float* totals, bool writes = true) {
  if constexpr (kStep == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (writes) totals[i] = values[i];
    }
  } else if constexpr (kCount % 2 == 0) {
    const bool upper = (lane_id() & kStep) != 0;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float other = values[i + kCount / 2];
      values[i] = (upper ? other : values[i]) + __shfl_xor_sync(kAllLanes, upper ? values[i] : other, kStep);
    }
    fold<kCount / 2, kStep / 2>(values, totals + (upper ? kCount / 2 : 0), writes);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(kAllLanes, values[i], kStep);
    fold<kCount, kStep / 2>(values, totals, writes && (lane_id() & kStep) == 0);
  }
}

// Shared memory for summing values over the `kBlocks` blocks that share a row, once.
template <int kCount, int kBlocks>
struct Totals {
  float of_warps[32][kCount];
  float of_blocks[kBlocks][kCount];

  __device__ __forceinline__ void add(float (&values)[kCount]) {
    fold<kCount>(values, of_warps[warp_id()]);
    __syncthreads();
    for (int i = threadIdx.x; i < kCount * kBlocks; i += blockDim.x) {
      float total = 0;
      for (int warp = 0; warp < warp_count(); ++warp) total += of_warps[warp][i % kCount];
      *Cluster<kBlocks>::in_block(&of_blocks[Cluster<kBlocks>::block()][i % kCount], i / kCount) = total;
    }
    Cluster<kBlocks>::meet();
  }

  __device__ float operator[](int index) const {
    float total = of_blocks[0][index];
#pragma unroll
    for (int block = 1; block < kBlocks; ++block) total += of_blocks[block][index];
    return total;
  }
};

// Each thread keeps `kSize` columns of `kRows` rows in registers, so the streams are read once, and the rows
// share a reading of the mixing weights. A lone row is spread over a cluster, which loads those weights while
// it waits for its inputs.
template <int kStreams, int kRows, int kSize, int kBlocks, int kThreads>
__global__ void __launch_bounds__(kThreads) mix_rows(const __grid_constant__ MixNorm op) {
  using Values = Floats<kSize>;
  constexpr int kGates = 2 * kStreams;
  __shared__ Totals<kRows, kBlocks> update_squares;
  __shared__ Totals<kRows*(kGates + 1), kBlocks> products;  // with each gate's weights, then with itself
  __shared__ Totals<kRows, kBlocks> mixed_squares;
  const int hidden = op.output.cols;
  const int width = kStreams * hidden;
  const int own_col = (blockIdx.x % kBlocks * blockDim.x + threadIdx.x) * kSize;
  const int first_row = blockIdx.x / kBlocks * kRows;
  // Spare threads and rows read valid memory, count as zeros, and write nothing.
  const int col = min(own_col, hidden - kSize);
  const auto row_at = [&](int r) -> int64_t { return min(first_row + r, op.streams.rows - 1); };
  const auto owns = [&](int r) { return own_col < hidden && first_row + r < op.streams.rows; };
  const auto inverse_rms = [&](float squares, int count) {
    return rsqrtf(__fdividef(squares, count) + op.epsilon);
  };
  const bool mixes = kStreams > 1 && op.mix_weight != nullptr;
  const auto mix_weight = [&](int s, int gate) {
    return load<kSize>(op.mix_weight, gate * width + s * hidden + col);
  };
  auto* streams = static_cast<float*>(op.streams.data);

  const Values norm_weight = load<kSize>(op.norm_weight, col);
  Values early_weights[kStreams][kGates];
  float early_bias[kGates] = {};
  if constexpr (kBlocks > 1) {
#pragma unroll
    for (int i = 0; mixes && i < kStreams * kGates; ++i) {
      early_weights[i / kGates][i % kGates] = mix_weight(i / kGates, i % kGates);
      early_bias[i % kGates] = op.mix_bias[i % kGates];
    }
    Cluster<kBlocks>::meet();  // no block may write to one that has not started
  }
  await_inputs();

  Values x[kRows][kStreams];
#pragma unroll
  for (int i = 0; i < kRows * kStreams; ++i)
    x[i / kStreams][i % kStreams] =
        load<kSize>(streams, row_at(i / kStreams) * width + i % kStreams * hidden + col);
  if (op.update.data != nullptr) {
    Values updates[kRows];
    float shares[kRows][kStreams];
    float squares[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      updates[r] = load<kSize>(op.update.data, DType::bf16, row_at(r) * hidden + col);
#pragma unroll
      for (int s = 0; s < kStreams; ++s)
        shares[r][s] = kStreams > 1 ? op.shares[row_at(r) * kStreams + s] : 1;
      squares[r] = owns(r) ? dot(updates[r], updates[r]) : 0;
    }
    if (op.update_norm != nullptr) {
      update_squares.add(squares);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        updates[r] = updates[r] * inverse_rms(update_squares[r], hidden) * load<kSize>(op.update_norm, col);
    }
#pragma unroll
    for (int i = 0; i < kRows * kStreams; ++i) {
      const int r = i / kStreams;
      const int s = i % kStreams;
      add_scaled(x[r][s], shares[r][s], updates[r]);
      if (kBlocks == 1 && owns(r)) store(streams, DType::f32, row_at(r) * width + s * hidden + col, x[r][s]);
    }
  }

  if (mixes) {
    float sums[kRows * (kGates + 1)] = {};
#pragma unroll
    for (int i = 0; i < kStreams * (kGates + 1); ++i) {
      const int s = i / (kGates + 1);
      const int gate = i % (kGates + 1);
      if (own_col >= hidden) break;
      const Values weight = gate == kGates ? Values()
                            : kBlocks > 1  ? early_weights[s][gate]
                                           : mix_weight(s, gate);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float& sum = sums[r * (kGates + 1) + gate];
        sum = dot(x[r][s], gate == kGates ? x[r][s] : weight, sum);
      }
    }
    products.add(sums);
  }

  Values mixed[kRows] = {};
  float squares[kRows];
  const auto gate = [&](int r, int i) {
    const float logit =
        products[r * (kGates + 1) + i] * inverse_rms(products[r * (kGates + 1) + kGates], width);
    return gate_of(logit + (kBlocks > 1 ? early_bias[i] : op.mix_bias[i]));
  };
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int s = 0; s < kStreams; ++s) add_scaled(mixed[r], mixes ? gate(r, s) : 1, x[r][s]);
    squares[r] = owns(r) ? dot(mixed[r], mixed[r]) : 0;
  }
  mixed_squares.add(squares);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (!owns(r)) continue;
    const Values unit = mixed[r] * inverse_rms(mixed_squares[r], hidden);
    if (op.unit.data != nullptr) store(op.unit.data, DType::bf16, row_at(r) * hidden + col, unit);
    store(op.output.data, DType::bf16, row_at(r) * hidden + col, unit * norm_weight);
#pragma unroll
    for (int s = 0; s < kStreams; ++s) {
      // A cluster stores its streams last, since its barriers wait for earlier stores.
      if (kBlocks > 1) store(streams, DType::f32, row_at(r) * width + s * hidden + col, x[r][s]);
      if (mixes && own_col == 0) op.shares[row_at(r) * kStreams + s] = 2 * gate(r, kStreams + s);
    }
  }
}

// Any size and precision. A thread keeps to its own columns, so it reads back only what it wrote.
__global__ void mix_any_row(MixNorm op) {
  extern __shared__ float gates[];
  await_inputs();
  const int64_t row = blockIdx.x;
  const int count = op.stream_count;
  const int hidden = op.output.cols;
  const int width = count * hidden;
  float* x = static_cast<float*>(op.streams.data) + row * width;
  const auto sum = [&](int streams, auto term) {
    float total = 0;
    for (int col = threadIdx.x; col < hidden; col += blockDim.x) {
      for (int s = 0; s < streams; ++s) total += term(s * hidden + col);
    }
    return sum_over_block(total);
  };
  const auto inverse_rms = [&](int streams, auto value) {
    return rsqrtf(sum(streams, [&](int i) { return value(i) * value(i); }) / (streams * hidden) + op.epsilon);
  };

  if (op.update.data != nullptr) {
    const auto update = [&](int col) {
      return element_at(op.update.data, op.update.type, row * hidden + col);
    };
    const float factor = op.update_norm != nullptr ? inverse_rms(1, update) : 1;
    for (int col = threadIdx.x; col < hidden; col += blockDim.x) {
      const float value = update(col) * factor * (op.update_norm != nullptr ? op.update_norm[col] : 1);
      for (int s = 0; s < count; ++s)
        x[s * hidden + col] += (count > 1 ? op.shares[row * count + s] : 1) * value;
    }
  }
  if (op.mix_weight != nullptr) {
    const float factor = inverse_rms(count, [&](int i) { return x[i]; });
    for (int gate = 0; gate < 2 * count; ++gate) {
      const float product = sum(count, [&](int i) { return x[i] * op.mix_weight[gate * width + i]; });
      const float value = gate_of(product * factor + op.mix_bias[gate]);
      if (threadIdx.x == 0 && gate < count) gates[gate] = value;
      if (threadIdx.x == 0 && gate >= count) op.shares[row * count + gate - count] = 2 * value;
    }
  }
  const auto mixed = [&](int col) {
    float total = 0;
    for (int s = 0; s < count; ++s) total += (op.mix_weight != nullptr ? gates[s] : 1) * x[s * hidden + col];
    return total;
  };
  const float factor = inverse_rms(1, mixed);
  for (int col = threadIdx.x; col < hidden; col += blockDim.x) {
    const float unit = mixed(col) * factor;
    if (op.unit.data != nullptr) store(op.unit.data, op.unit.type, row * hidden + col, unit);
    store(op.output.data, op.output.type, row * hidden + col, unit * op.norm_weight[col]);
  }
}

// Launches mix_rows, if it takes this shape.
template <int kStreams, int kRows, int kSize, int kBlocks, int kThreads>
bool try_mix_rows(Context& context, const MixNorm& op) {
  const int hidden = op.output.cols;
  const int threads = round_up(ceil_div(hidden, kSize * kBlocks), 32);
  if (op.stream_count != kStreams || op.output.type != DType::bf16 || hidden % kSize != 0 ||
      threads > kThreads)
    return false;
  launch(context, mix_rows<kStreams, kRows, kSize, kBlocks, kThreads>,
         {dim3(ceil_div(op.streams.rows, kRows) * kBlocks), threads, 0, kBlocks}, op);
  return true;
}

}  // namespace

void mix_norm(Context& context, const MixNorm& op) {
  const bool spread = context.hopper && op.streams.rows * kClusterBlocks <= 2 * context.sm_count;
  if (spread && try_mix_rows<4, 1, 1, kClusterBlocks, 512>(context, op)) return;
  if (try_mix_rows<4, 4, 4, 1, 512>(context, op) || try_mix_rows<1, 1, 8, 1, 1024>(context, op)) return;
  launch(context, mix_any_row, {dim3(op.streams.rows), 256, 4 * op.stream_count}, op);
}

}  // namespace hysparse::cuda
