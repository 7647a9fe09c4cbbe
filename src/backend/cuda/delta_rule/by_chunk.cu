// The delta rule on tensor cores, in chunks of up to 64 rows that end at every stop. With G the running sum
// of a chunk's log decays, and D[i, j] = exp(G[i] - G[j]) for j <= i:
//   T = (1 + beta (K Kᵀ ⊙ D) below the diagonal)⁻¹ beta      P = Q Kᵀ ⊙ D       for all chunks at once
//   U = T (V - exp(G) K S)      O = exp(G) Q S + P U      S = exp(G_last) S + Kᵀ exp(G_last - G) U    in turn
// The second line is done transposed, so that a warp keeps 16 columns of S in its sums and needs no other's.
#include <algorithm>

#include "backend/cuda/delta_rule/rates.cuh"
#include "backend/cuda/mma.cuh"

namespace hysparse::cuda {
namespace {

using attention::copy_or_zero;
using attention::fast_exp2;
using attention::load_columns_right;
using attention::load_left;
using attention::load_rows_right;
using attention::multiply_add;
using attention::shared_address;

constexpr int kChunk = 64;
constexpr int kDim = kChunkedDim;
constexpr int kChunkThreads = 128;
constexpr int kConvolvedRows = 16;  // by each thread
constexpr int kHeadLanes = kDim / 8;

using WideTile = attention::Tile<kChunk, kDim>;
using SquareTile = attention::Tile<kChunk, kChunk>;

// Rows are in the scans' order.
struct Chunked {
  DeltaRule op;
  __nv_bfloat16* mixed;    // [row, channel]; outputs take the place of values
  __nv_bfloat16* factors;  // [row, head, T's row and P's]
  float* log2_decays;      // [head, row]: G
  int rows;

  __device__ __nv_bfloat16* mixed_at(int64_t row, int channel) const {
    return mixed + row * op.inputs.cols + channel;
  }
  __device__ __nv_bfloat16* factors_at(int64_t row, int head) const {
    return factors + (row * op.shape.value_heads + head) * 2 * kChunk;
  }
  __device__ int first_query(int head) const {
    return head / (op.shape.value_heads / op.shape.key_heads) * kDim;
  }
};

// A scan's chunks, in order.
struct Chunks {
  const Stop* stop;
  int rows;
  int first = 0;

  __device__ bool ended() const { return first == rows; }
  __device__ int count() const { return min(kChunk, stop->rows - first); }
  __device__ void next() {
    first += count();
    if (first == stop->rows) ++stop;
  }
  __device__ void skip(int chunks) {
    for (; !ended() && chunks >= ceil_div(stop->rows - first, kChunk); first = stop++->rows)
      chunks -= ceil_div(stop->rows - first, kChunk);
    if (!ended()) first += chunks * kChunk;
  }
};

// Rows from `count` on become zeros.
template <typename Tile>
__device__ void copy_rows(Tile tile, const __nv_bfloat16* source, int64_t stride, int count) {
  constexpr int kPieces = Tile::kPanels * 8;
#pragma unroll
  for (int pass = 0; pass < kPieces * kChunk / kChunkThreads; ++pass) {
    const int row = pass * (kChunkThreads / kPieces) + threadIdx.x / kPieces;
    const int piece = threadIdx.x % kPieces;
    copy_or_zero(tile.chunk(row, piece), source + min(row, count - 1) * stride + 8 * piece, row < count);
  }
}

// A thread takes eight channels, and 16 lanes a head.
__global__ __launch_bounds__(kChunkThreads) void convolve_inputs(const Chunked p) {
  const DeltaRule& op = p.op;
  const int channels = op.inputs.cols;
  const bool inside = 8 * thread_id() < channels;
  const int channel = inside ? 8 * thread_id() : 0;
  Floats<8> weights[kChunkedTaps];
#pragma unroll
  for (int tap = 0; tap < kChunkedTaps; ++tap)
    weights[tap] = load<8>(op.convolution, tap * channels + channel);
  await_inputs();
  const Scan scan = op.scans.data[blockIdx.z];
  const int first = blockIdx.y * kConvolvedRows;
  if (first >= scan.rows) return;
  const auto stored_input = [&](int32_t slot, int back) {
    return op.states.at(slot) + op.shape.state_elements() - back * channels + channel;
  };
  const auto input_at = [&](int index) {
    const int64_t row = op.scans.rows[scan.first + min(index, scan.rows - 1)];
    return static_cast<const Pairs<8>*>(op.inputs.data)[(row * channels + channel) / 8];
  };
  Floats<8> window[kChunkedTaps];
#pragma unroll
  for (int back = 1; back < kChunkedTaps; ++back) {
    if (first > 0) {
      const Pairs<8> pairs = input_at(first - back);
      window[kChunkedTaps - back] = load<8>(&pairs, DType::bf16, 0);
    } else {
      window[kChunkedTaps - back] =
          scan.source != kNoSlot ? load<8>(stored_input(scan.source, back), 0) : Floats<8>{};
    }
  }
  Pairs<8> inputs[kConvolvedRows];
#pragma unroll
  for (int i = 0; i < kConvolvedRows; ++i) inputs[i] = input_at(first + i);
  const Stop* stop = scan.stops;
  while (stop->rows <= first) ++stop;
  int next_stop = stop->rows;
  const int key_width = op.shape.key_width();
#pragma unroll
  for (int i = 0; i < kConvolvedRows; ++i) {
    if (first + i >= scan.rows) break;
    Floats<8> mixed{};
#pragma unroll
    for (int tap = 0; tap < kChunkedTaps; ++tap) {
      window[tap] = tap + 1 < kChunkedTaps ? window[tap + 1] : load<8>(&inputs[i], DType::bf16, 0);
      add_scaled(mixed, 1, window[tap] * weights[tap]);
    }
#pragma unroll
    for (float& value : mixed.at) value = silu_of(value);
    const float squares = sum_over_lanes<kHeadLanes>(dot(mixed, mixed)) + DeltaRule::kLengthEpsilon;
    const float scale = channel < 2 * key_width ? rsqrtf(channel < key_width ? squares * kDim : squares) : 1;
    if (inside) store(p.mixed_at(scan.first + first + i, channel), DType::bf16, 0, mixed * scale);
    if (first + i + 1 != next_stop) continue;
#pragma unroll
    for (int back = 1; back < kChunkedTaps; ++back) {
      if (inside) store(stored_input(stop->slot, back), DType::f32, 0, window[kChunkedTaps - back]);
    }
    if (next_stop < scan.rows) next_stop = (++stop)->rows;
  }
}

struct FactorMemory {
  std::byte queries[WideTile::kBytes];  // and then the lower triangle, as [kChunk][kChunk] floats
  std::byte keys[WideTile::kBytes];
  float log2_decays[kChunk];
  float betas[kChunk];
};

// T and P of one chunk and head. A warp multiplies 16 rows, and then a thread solves for a column.
__global__ __launch_bounds__(kChunkThreads) void find_factors(const Chunked p) {
  __shared__ __align__(128) FactorMemory shared;
  await_inputs();
  const DeltaRule& op = p.op;
  const int head = blockIdx.x;
  const Scan scan = op.scans.data[blockIdx.z];
  Chunks chunk{scan.stops, scan.rows};
  chunk.skip(blockIdx.y);
  if (chunk.ended()) return;
  const int first = scan.first + chunk.first;
  const int count = chunk.count();
  const WideTile queries{shared_address(shared.queries)};
  const WideTile keys{shared_address(shared.keys)};
  copy_rows(queries, p.mixed_at(first, p.first_query(head)), op.inputs.cols, count);
  copy_rows(keys, p.mixed_at(first, op.shape.key_width() + p.first_query(head)), op.inputs.cols, count);
  if (warp_id() == 0) {
    DeltaRates rates[2];
    for (int i = 0; i < 2; ++i) {
      if (2 * lane_id() + i < count) rates[i] = rates_of(op, op.scans.rows[first + 2 * lane_id() + i], head);
    }
    float sum = rates[0].log2_decay + rates[1].log2_decay;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, step);
      if (lane_id() >= step) sum += earlier;
    }
    for (int i = 0; i < 2; ++i) {
      const int row = 2 * lane_id() + i;
      shared.betas[row] = rates[i].beta;
      shared.log2_decays[row] = i == 0 ? sum - rates[1].log2_decay : sum;
      if (row < count) p.log2_decays[int64_t{head} * p.rows + first + row] = shared.log2_decays[row];
    }
  }
  attention::await_copies();
  __syncthreads();

  float by_query[kChunk / 8][4] = {};
  float by_key[kChunk / 8][4] = {};
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    uint32_t query[4], key[4], other[4];
    load_left(query, queries, 16 * warp_id(), step);
    load_left(key, keys, 16 * warp_id(), step);
#pragma unroll
    for (int block = 0; block < kChunk / 16; ++block) {
      if (block > warp_id()) break;
      load_rows_right(other, keys, 16 * block, step);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_add(by_query[2 * block + half], query, other + 2 * half);
        multiply_add(by_key[2 * block + half], key, other + 2 * half);
      }
    }
  }
  __syncthreads();
  auto* triangle = reinterpret_cast<float(*)[kChunk]>(shared.queries);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = 16 * warp_id() + 8 * half + lane_id() / 4;
#pragma unroll
    for (int tile = 0; tile < kChunk / 8; ++tile) {
      if (tile / 2 > warp_id()) break;
      const int col = 8 * tile + 2 * (lane_id() % 4);
      const auto decay = [&](int from) {
        return from <= row ? fast_exp2(shared.log2_decays[row] - shared.log2_decays[from]) : 0;
      };
      const float2 decays{decay(col), decay(col + 1)};
      const float* keyed = by_key[tile] + 2 * half;
      const float* asked = by_query[tile] + 2 * half;
      *reinterpret_cast<float2*>(&triangle[row][col]) = {keyed[0] * decays.x * shared.betas[row],
                                                         keyed[1] * decays.y * shared.betas[row]};
      if (row < count) {
        *reinterpret_cast<uint32_t*>(p.factors_at(first + row, head) + kChunk + col) =
            pack_pair(asked[0] * decays.x, asked[1] * decays.y);
      }
    }
  }
  __syncthreads();
  if (threadIdx.x >= kChunk) return;
  float column[kChunk];
  __nv_bfloat16* target = p.factors_at(first, head) + threadIdx.x;
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    float sums[4] = {row == threadIdx.x ? shared.betas[row] : 0};
#pragma unroll
    for (int col = 0; col < row; col += 4) {
      const Floats<4> entries = load<4>(triangle[row], col);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (col + i < row) sums[i] -= entries.at[i] * column[col + i];
      }
    }
    column[row] = sums[0] + sums[1] + sums[2] + sums[3];
    if (row < count) target[row * op.shape.value_heads * 2 * kChunk] = __float2bfloat16(column[row]);
  }
}

struct StageMemory {
  std::byte queries[WideTile::kBytes];
  std::byte keys[WideTile::kBytes];
  std::byte factors[WideTile::kBytes];
  std::byte values[SquareTile::kBytes];
  float log2_decays[kChunk];
};

// Sums of [16, 16] as the left operand of the next product.
__device__ void as_left(uint32_t (&words)[4], const float (&low)[4], const float (&high)[4]) {
  words[0] = pack_pair(low[0], low[1]);
  words[1] = pack_pair(low[2], low[3]);
  words[2] = pack_pair(high[0], high[1]);
  words[3] = pack_pair(high[2], high[3]);
}

// sums += left * (the lower triangle in the tile's columns from 16 * first_step on)ᵀ
__device__ void multiply_triangle(float (&sums)[kChunk / 8][4], const float (&left)[kChunk / 8][4],
                                  WideTile tile, int first_step) {
#pragma unroll
  for (int step = 0; step < kChunk / 16; ++step) {
    uint32_t words[4], right[4];
    as_left(words, left[2 * step], left[2 * step + 1]);
#pragma unroll
    for (int block = step; block < kChunk / 16; ++block) {
      load_rows_right(right, tile, 16 * block, first_step + step);
      multiply_add(sums[2 * block], words, right);
      multiply_add(sums[2 * block + 1], words, right + 2);
    }
  }
}

__device__ uint32_t transposed(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Half of one head's columns, through a whole scan. With two stages, the next chunk loads meanwhile.
__global__ __launch_bounds__(kChunkThreads) void advance_by_chunk(const Chunked p, int stages) {
  extern __shared__ __align__(128) std::byte stage_bytes[];
  auto* memory = reinterpret_cast<StageMemory*>(stage_bytes);
  await_inputs();
  const DeltaRule& op = p.op;
  const int head = blockIdx.y;
  const Scan scan = op.scans.data[blockIdx.z];
  const int first_value = 2 * op.shape.key_width() + head * kDim + blockIdx.x * kChunk;
  const auto fetch = [&](const Chunks& chunk, StageMemory& stage) {
    const int first = scan.first + chunk.first;
    const int count = chunk.count();
    const int stride = op.inputs.cols;
    const __nv_bfloat16* queries = p.mixed_at(first, p.first_query(head));
    copy_rows(WideTile{shared_address(stage.queries)}, queries, stride, count);
    copy_rows(WideTile{shared_address(stage.keys)}, queries + op.shape.key_width(), stride, count);
    copy_rows(WideTile{shared_address(stage.factors)}, p.factors_at(first, head),
              op.shape.value_heads * 2 * kChunk, count);
    copy_rows(SquareTile{shared_address(stage.values)}, p.mixed_at(first, first_value), stride, count);
    if (threadIdx.x >= kChunk) return;
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(stage.log2_decays + threadIdx.x)),
        "l"(p.log2_decays + int64_t{head} * p.rows + first + min(static_cast<int>(threadIdx.x), count - 1))
        : "memory");
  };
  Chunks chunk{scan.stops, scan.rows};
  fetch(chunk, memory[0]);

  // Element i of tile t is the matrix's [8 t + 2 (lane % 4) + i % 2, the warp's column lane / 4 + 8 (i / 2)].
  const auto cell_of = [&](int tile, int i) {
    return (head * kDim + 8 * tile + 2 * (lane_id() % 4) + i % 2) * kDim + blockIdx.x * kChunk +
           16 * warp_id() + lane_id() / 4 + 8 * (i / 2);
  };
  float matrix[kDim / 8][4];
  const float* source = op.states.at(scan.source);
#pragma unroll
  for (int i = 0; i < kDim / 2; ++i)
    matrix[i / 4][i % 4] = source != nullptr ? source[cell_of(i / 4, i % 4)] : 0;

  for (int turn = 0; !chunk.ended(); ++turn) {
    const Stop stop = *chunk.stop;
    const int first = chunk.first;
    const int count = chunk.count();
    chunk.next();
    const StageMemory& stage = memory[turn % stages];
    attention::await_copies();
    __syncthreads();
    if (stages > 1 && !chunk.ended()) fetch(chunk, memory[(turn + 1) % 2]);
    const WideTile queries{shared_address(stage.queries)};
    const WideTile keys{shared_address(stage.keys)};
    const WideTile factors{shared_address(stage.factors)};
    const SquareTile values{shared_address(stage.values)};

    float errors[kChunk / 8][4] = {};
    float outputs[kChunk / 8][4] = {};
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t left[4], right[4];
      as_left(left, matrix[2 * step], matrix[2 * step + 1]);
#pragma unroll
      for (int block = 0; block < kChunk / 16; ++block) {
        load_rows_right(right, keys, 16 * block, step);
        multiply_add(errors[2 * block], left, right);
        multiply_add(errors[2 * block + 1], left, right + 2);
        load_rows_right(right, queries, 16 * block, step);
        multiply_add(outputs[2 * block], left, right);
        multiply_add(outputs[2 * block + 1], left, right + 2);
      }
    }
    const auto log2_decays = [&](int tile) {
      return *reinterpret_cast<const float2*>(stage.log2_decays + 8 * tile + 2 * (lane_id() % 4));
    };
#pragma unroll
    for (int block = 0; block < kChunk / 16; ++block) {
      uint32_t words[4];  // the first eight rows' first eight columns, the other rows', and so on
      load_columns_right(words, values, 16 * block, warp_id());
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int tile = 2 * block + i % 2;
        const float2 decay{fast_exp2(log2_decays(tile).x), fast_exp2(log2_decays(tile).y)};
        float* error = errors[tile] + i / 2 * 2;
        error[0] = unpack_pair(words[i]).x - decay.x * error[0];
        error[1] = unpack_pair(words[i]).y - decay.y * error[1];
        outputs[tile][i / 2 * 2] *= decay.x;
        outputs[tile][i / 2 * 2 + 1] *= decay.y;
      }
    }
    float changes[kChunk / 8][4] = {};
    multiply_triangle(changes, errors, factors, 0);
    multiply_triangle(outputs, changes, factors, kChunk / 16);

    const float last = stage.log2_decays[kChunk - 1];
    const float decay = fast_exp2(last);
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) matrix[i / 4][i % 4] *= decay;
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      const float2 own = log2_decays(i / 4);
      changes[i / 4][i % 4] *= fast_exp2(last - (i % 2 == 0 ? own.x : own.y));
    }
#pragma unroll
    for (int step = 0; step < kChunk / 16; ++step) {
      uint32_t left[4], right[4];
      as_left(left, changes[2 * step], changes[2 * step + 1]);
#pragma unroll
      for (int block = 0; block < kDim / 16; ++block) {
        load_columns_right(right, keys, 16 * step, block);
        multiply_add(matrix[2 * block], left, right);
        multiply_add(matrix[2 * block + 1], left, right + 2);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunk / 4; ++i) {
      const int row = i / 2 * 8 + lane_id() / 4;
      const uint32_t pair = transposed(pack_pair(outputs[i / 2][i % 2 * 2], outputs[i / 2][i % 2 * 2 + 1]));
      const int channel = first_value + 16 * warp_id() + i % 2 * 8 + 2 * (lane_id() % 4);
      if (row < count) *reinterpret_cast<uint32_t*>(p.mixed_at(scan.first + first + row, channel)) = pair;
    }
    if (first + count == stop.rows) {
      float* target = op.states.at(stop.slot);
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) target[cell_of(i / 4, i % 4)] = matrix[i / 4][i % 4];
    }
    if (stages > 1 || chunk.ended()) continue;
    __syncthreads();
    fetch(chunk, memory[0]);
  }
}

__global__ void gate_outputs(const Chunked p) {
  await_inputs();
  const DeltaRule& op = p.op;
  const int col = 8 * thread_id() % op.output.cols;
  const int ordered = 8 * thread_id() / op.output.cols;
  const int64_t row = ordered < p.rows ? op.scans.rows[ordered] : op.output.rows;
  Floats<8> values{};
  Floats<8> gates{};
  if (row < op.output.rows) {
    values = load<8>(p.mixed_at(ordered, 2 * op.shape.key_width() + col), DType::bf16, 0);
    gates = load<8>(op.gates.data, DType::bf16, row * op.output.cols + col);
  }
  const float scale = rsqrtf(sum_over_lanes<kHeadLanes>(dot(values, values)) / kDim + op.epsilon);
  if (row >= op.output.rows) return;
#pragma unroll
  for (float& gate : gates.at) gate = silu_of(gate);
  store(op.output.data, DType::bf16, row * op.output.cols + col,
        values * scale * load<8>(op.norm, col % kDim) * gates);
}

}  // namespace

void delta_rule_by_chunk(Context& context, const DeltaRule& op, int scans) {
  const int rows = op.scans.host[scans - 1].first + op.scans.host[scans - 1].rows;
  const int heads = op.shape.value_heads;
  int chunks = 0;
  for (const Scan& scan : op.scans.host.first(scans))
    chunks = std::max(chunks, scan.rows / kChunk + scan.stop_count);
  Layout layout;
  const int64_t mixed = layout.add(bytes_of(DType::bf16, int64_t{rows} * op.inputs.cols));
  const int64_t factors = layout.add(bytes_of(DType::bf16, int64_t{rows} * heads * 2 * kChunk));
  const int64_t decays = layout.add(bytes_of(DType::f32, int64_t{rows} * heads));
  void* memory = context.scratch(layout.bytes());
  const Chunked p{op, at_offset<__nv_bfloat16>(memory, mixed), at_offset<__nv_bfloat16>(memory, factors),
                  at_offset<float>(memory, decays), rows};

  launch(context, convolve_inputs,
         {dim3(ceil_div(op.inputs.cols, 8 * kChunkThreads), ceil_div(op.scans.host[0].rows, kConvolvedRows),
               scans),
          kChunkThreads},
         p);
  launch(context, find_factors, {dim3(heads, chunks, scans), kChunkThreads}, p);
  constexpr int kStageBytes = sizeof(StageMemory);
  const int stages = std::min(2, context.shared_bytes / kStageBytes);
  launch(context, advance_by_chunk, {dim3(kDim / kChunk, heads, scans), kChunkThreads, stages * kStageBytes},
         p, stages);
  if (op.output.rows > 0) launch(context, gate_outputs, grid_for(int64_t{rows} * op.output.cols / 8), p);
}

}  // namespace hysparse::cuda
