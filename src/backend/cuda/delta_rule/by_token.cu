// The whole operation in one kernel, for decode. A block keeps a head's matrix in registers, and a thread a
// quarter of one column.
#include "backend/cuda/delta_rule/rates.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kHeadSide = DeltaRulePlan::kWidestHead;
constexpr int kQuarters = 4;
constexpr int kQuarterRows = kHeadSide / kQuarters;

__global__ __launch_bounds__(kQuarters* kHeadSide) void advance_by_token(const DeltaRule op, int first_scan) {
  __shared__ __align__(16) float vectors[3][kHeadSide];  // the query, the key and the value
  __shared__ float2 reads[kQuarters][kHeadSide];         // by the query and by the key
  __shared__ float squares[kHeadSide / 32];
  const DeltaRulePlan& shape = op.shape;
  const int head = blockIdx.x;
  const int col = threadIdx.x % kHeadSide;
  const int quarter = threadIdx.x / kHeadSide;
  const int group = shape.value_heads / shape.key_heads;
  // The first three quarters also convolve a channel each.
  const bool convolves = quarter < 3 && col < (quarter < 2 ? shape.key_dim : shape.value_dim);
  const int channel = quarter * shape.key_width() +
                      (quarter < 2 ? head / group * shape.key_dim : head * shape.value_dim) + col;
  constexpr int kTaps = DeltaRulePlan::kMostTaps;
  float weights[kTaps];  // the newest first
#pragma unroll
  for (int back = 0; back < kTaps; ++back) {
    weights[back] = convolves && back < shape.taps
                        ? op.convolution[(shape.taps - 1 - back) * shape.channels() + channel]
                        : 0;
  }
  const float norm = col < shape.value_dim ? op.norm[col] : 0;
  await_inputs();

  const Scan scan = op.scans.data[first_scan + blockIdx.y];
  const int cells = col < shape.value_dim ? shape.key_dim - quarter * kQuarterRows : 0;
  const int64_t first_cell = (int64_t{head} * shape.key_dim + quarter * kQuarterRows) * shape.value_dim + col;
  const int64_t history = shape.state_elements() + channel;
  const float* source = op.states.at(scan.source);
  float matrix[kQuarterRows];
#pragma unroll
  for (int i = 0; i < kQuarterRows; ++i)
    matrix[i] = source != nullptr && i < cells ? __ldcs(source + first_cell + i * shape.value_dim) : 0;
  float inputs[kTaps];
#pragma unroll
  for (int back = 1; back < kTaps; ++back) {
    const bool stored = source != nullptr && convolves && back < shape.taps;
    inputs[back - 1] = stored ? source[history - back * shape.channels()] : 0;
  }

  const Stop* stop = scan.stops;
  for (int done = 0; done < scan.rows;) {
    const int64_t row = op.scans.rows[scan.first + done];
    const Stop next_stop = *stop;
    const int64_t place = (row * shape.value_heads + head) * shape.value_dim + col;
    const bool writes = quarter == 0 && col < shape.value_dim && row < op.output.rows;
    const float gate = writes ? element_at(op.gates.data, op.gates.type, place) : 0;
    const float input =
        convolves ? element_at(op.inputs.data, op.inputs.type, row * op.inputs.cols + channel) : 0;
    const DeltaRates rates = rates_of(op, row, head);
    float mixed = weights[0] * input;
#pragma unroll
    for (int back = kTaps - 1; back > 0; --back) {
      inputs[back] = inputs[back - 1];
      mixed += weights[back] * inputs[back];
    }
    inputs[0] = input;
    if (quarter < 3) vectors[quarter][col] = silu_of(mixed);
    __syncthreads();

    // The vectors get their lengths afterwards, and the query reads the old matrix, so one exchange does.
    const float* keys = &vectors[1][quarter * kQuarterRows];
    float2 read{};
#pragma unroll
    for (int i = 0; i < kQuarterRows; ++i) {
      read.x += vectors[0][quarter * kQuarterRows + i] * matrix[i];
      read.y += keys[i] * matrix[i];
    }
    reads[quarter][col] = read;
    const Floats<4> some_query = load<4>(vectors[0], 4 * lane_id());
    const Floats<4> some_key = load<4>(vectors[1], 4 * lane_id());
    const float query_scale =
        rsqrtf((sum_over_lanes<32>(dot(some_query, some_query)) + DeltaRule::kLengthEpsilon) * shape.key_dim);
    const float key_scale = rsqrtf(sum_over_lanes<32>(dot(some_key, some_key)) + DeltaRule::kLengthEpsilon);
    const float match = sum_over_lanes<32>(dot(some_query, some_key));
    __syncthreads();

    read = {};
#pragma unroll
    for (int other = 0; other < kQuarters; ++other) {
      read.x += reads[other][col].x;
      read.y += reads[other][col].y;
    }
    const float decay = exp2f(rates.log2_decay);
    const float change = rates.beta * (vectors[2][col] - decay * key_scale * read.y) * key_scale;
#pragma unroll
    for (int i = 0; i < kQuarterRows; ++i) matrix[i] = decay * matrix[i] + keys[i] * change;
    const float output = (decay * read.x + match * change) * query_scale;
    const float warp_squares = sum_over_lanes<32>(output * output);
    if (quarter == 0 && lane_id() == 0) squares[warp_id()] = warp_squares;

    if (++done == next_stop.rows) {
      ++stop;
      float* target = op.states.at(next_stop.slot);
#pragma unroll
      for (int i = 0; i < kQuarterRows; ++i) {
        if (i < cells) __stcs(target + first_cell + i * shape.value_dim, matrix[i]);
      }
#pragma unroll
      for (int back = 1; back < kTaps; ++back) {
        if (convolves && back < shape.taps && (quarter == 2 || head % group == 0))
          target[history - back * shape.channels()] = inputs[back - 1];
      }
    }
    __syncthreads();
    if (!writes) continue;
    const float mean = (squares[0] + squares[1] + squares[2] + squares[3]) / shape.value_dim;
    store(op.output.data, op.output.type, place, output * rsqrtf(mean + op.epsilon) * norm * silu_of(gate));
  }
}

}  // namespace

void delta_rule_by_token(Context& context, const DeltaRule& op, int first_scan) {
  launch(context, advance_by_token,
         {dim3(op.shape.value_heads, op.scans.host.size() - first_scan), kQuarters * kHeadSide}, op,
         first_scan);
}

}  // namespace hysparse::cuda
