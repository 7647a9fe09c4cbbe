// Products of a few rows, which wait only for memory. A block of threads takes one tile of the weights, and
// its warps share the columns.
#include <algorithm>
#include <vector>

#include "backend/cuda/products/outputs.cuh"
#include "backend/cuda/products/warp_task.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kMaxJobs = 4;
constexpr int kMaxWarps = 16;

struct Job {
  Multiplication product;
  // If set, each row of the output has its own expert, and `chosen` of them share a row of the input.
  const int32_t* experts = nullptr;
  int chosen = 0;
  int end = 0;  // its blocks of threads end here

  constexpr int warp_task_rows() const { return experts != nullptr ? 1 : product.output.rows; }
};

struct Jobs {
  Job at[kMaxJobs];
  int ring_bytes = 0;
};

__device__ const void* row_of(const Rows& rows, int64_t row) {
  return static_cast<const __nv_bfloat16*>(rows.data) + row * rows.cols;
}

__device__ WarpTask share_of(const WeightView& weight, int tile, int part, int parts) {
  const uint32_t turn = blocks_in_turn(weight.type);
  const uint32_t turns = weight.blocks / turn;
  return {tile, static_cast<int>(turns * part / parts * turn),
          static_cast<int>(turns * (part + 1) / parts * turn)};
}

template <int kRows>
__global__ void __launch_bounds__(32 * kMaxWarps, kRows <= 8 ? 2 : 1)
    multiply_tile(const __grid_constant__ Jobs jobs) {
  extern __shared__ __align__(16) std::byte rings[];
  int which = 0;
  while (blockIdx.x >= jobs.at[which].end) ++which;
  const Job& job = jobs.at[which];
  const WeightView weight = job.product.weight;
  const int index = blockIdx.x - (which > 0 ? jobs.at[which - 1].end : 0);
  // Rows that chose the same expert read each tile at about the same time, and so only one reads it from
  // memory.
  const int choices = job.experts != nullptr ? job.product.output.rows : 1;
  const int tile = index / choices;
  const int first_row = index % choices;
  WarpTask task = share_of(weight, tile, warp_id(), warp_count());
  task.input = job.product.input.data;
  task.rows = job.warp_task_rows();
  int expert = 0;
  if (job.experts != nullptr) {
    await_inputs();
    expert = job.experts[first_row];
    if (expert == kNoExpert) return;
    task.tile += expert * weight.tiles;
    task.input = row_of(job.product.input, first_row / job.chosen);
  }
  run_warp_task<kRows>(weight, task, rings + warp_id() * jobs.ring_bytes);
  __syncthreads();
  for (int i = threadIdx.x; i < 8 * task.rows; i += blockDim.x) {
    store_pair(job.product, first_row + i / 8, first_row_of(tile, i % 8 * 4),
               sum_warp_tasks(rings, jobs.ring_bytes, i), expert);
  }
}

// The down projections of one row: a warp for each of its experts, and the rest for the dense FFN.
struct Downs {
  Multiplication experts;
  Multiplication dense;
  const int32_t* chosen_experts = nullptr;
  const float* chosen_weights = nullptr;
  const float* dense_gates = nullptr;
  const float* biases = nullptr;  // of the experts
  int chosen = 0;
  int ring_bytes = 0;
};

__global__ void __launch_bounds__(32 * kMaxWarps, 2) add_downs(const __grid_constant__ Downs downs) {
  extern __shared__ __align__(16) std::byte rings[];
  const int row = blockIdx.x;
  const int tile = blockIdx.y;
  const bool routed = warp_id() < downs.chosen;
  const Multiplication& product = routed ? downs.experts : downs.dense;
  const WeightView weight = product.weight;
  const int input_row = routed ? row * downs.chosen + warp_id() : row;
  WarpTask task = routed ? share_of(weight, tile, 0, 1)
                         : share_of(weight, tile, warp_id() - downs.chosen, warp_count() - downs.chosen);
  task.input = row_of(product.input, input_row);
  task.rows = 1;
  float factor = 1;
  if (routed) {
    // The choice is two kernels old. It is complete, since the kernel between has awaited it.
    const int expert = __ldcg(downs.chosen_experts + input_row);
    if (expert == kNoExpert) task.end_block = 0;
    task.tile += max(expert, 0) * weight.tiles;
    factor = __ldcg(downs.chosen_weights + input_row);
  } else if (downs.dense_gates != nullptr) {
    factor = gate_of(__ldcg(downs.dense_gates + row));
  }
  run_warp_task<1>(weight, task, rings + warp_id() * downs.ring_bytes, factor);
  __syncthreads();
  if (threadIdx.x >= 8) return;
  const int first = first_row_of(tile, threadIdx.x * 4);
  const int cols = downs.experts.output.cols;
  float2 sums = sum_warp_tasks(rings, downs.ring_bytes, threadIdx.x);
  for (int i = 0; downs.biases != nullptr && first < cols && i < downs.chosen; ++i) {
    const int expert = downs.chosen_experts[row * downs.chosen + i];
    if (expert == kNoExpert) continue;
    const float share = downs.chosen_weights[row * downs.chosen + i];
    sums.x += share * downs.biases[expert * cols + first];
    sums.y += share * downs.biases[expert * cols + first + 1];
  }
  store_pair(downs.experts, row, first, sums);
}

void launch_jobs(Context& context, std::span<const Job> list) {
  Jobs jobs;
  int tiles = 0;
  int rows = 0;
  int blocks = 0;
  for (size_t i = 0; i < list.size(); ++i) {
    const Job& job = list[i];
    const WeightView& weight = job.product.weight;
    tiles += weight.tiles * (job.experts != nullptr ? job.product.output.rows : 1);
    rows = std::max(rows, job.warp_task_rows());
    blocks = std::max(blocks, weight.blocks);
    jobs.at[i] = job;
    jobs.at[i].end = tiles;
    jobs.ring_bytes = std::max(jobs.ring_bytes, ring_bytes(weight, job.warp_task_rows()));
  }
  // As many warps as lets every tile start at once. If they cannot, short blocks make for a short last wave.
  const int fitting = context.shared_bytes / (jobs.ring_bytes + 512);
  const int resident = std::min((rows <= 8 ? 2 : 1) * kMaxWarps, fitting) / ceil_div(tiles, context.sm_count);
  // One warp each would leave half of the room empty, and unpacking needs it full.
  const int least = list[0].product.weight.affine ? 2 : 1;
  const int warps = std::min({resident >= least ? resident : 4, kMaxWarps, fitting, ceil_div(blocks, 2)});
  // Blocks that start early go wherever there is room. If there is about one for each multiprocessor, asking
  // for over half of the shared memory keeps two from sharing one while another idles.
  const bool one_each = 2 * tiles > context.sm_count && tiles <= context.sm_count;
  const int shared_bytes = std::max(warps * jobs.ring_bytes, one_each ? context.shared_bytes / 2 + 1024 : 0);
  launch(context,
         rows <= 2   ? multiply_tile<2>
         : rows <= 8 ? multiply_tile<8>
                     : multiply_tile<16>,
         {dim3(tiles), 32 * warps, shared_bytes}, jobs);
}

int down_ring_bytes(const FeedForward& op) {
  return std::max(ring_bytes(view_of(op.experts.down), 1),
                  op.dense ? ring_bytes(view_of(op.dense.down), 1) : 0);
}

}  // namespace

void multiply_thin(Context& context, std::span<const Multiplication> products) {
  for (size_t first = 0; first < products.size(); first += kMaxJobs) {
    std::vector<Job> jobs;
    for (size_t i = first; i < std::min(first + kMaxJobs, products.size()); ++i)
      jobs.push_back({products[i]});
    launch_jobs(context, jobs);
  }
}

bool suits_thin_experts(const Context& context, const FeedForward& op) {
  const auto packed = [](const GatedWeights& weights) {
    return !weights || (view_of(weights.gate_up).packed && view_of(weights.down).packed);
  };
  // Rows that choose the same expert each read it, if mostly from L2, so many choices are better sorted. That
  // takes more of them for quantised weights, whose tiled kernel waits for its arithmetic.
  const int experts = op.experts.down->shape().count;
  const int most =
      std::max(view_of(op.experts.down).type == DType::bf16 ? experts / 4 : experts, 4 * op.chosen);
  return packed(op.dense) && packed(op.experts) && op.input.rows <= kThinRows &&
         op.input.rows * op.chosen <= most && op.chosen < kMaxWarps &&
         (op.chosen + 1) * down_ring_bytes(op) <= context.shared_bytes;
}

void feed_forward_thin(Context& context, const FeedForward& op, Rows dense_hidden, Rows expert_hidden) {
  std::vector<Job> jobs;
  Downs downs{.experts = {view_of(op.experts.down), expert_hidden, op.output},
              .chosen_experts = op.chosen_experts,
              .chosen_weights = op.chosen_weights,
              .dense_gates = op.dense_gates,
              .biases = op.experts.down_bias,
              .chosen = op.chosen,
              .ring_bytes = down_ring_bytes(op)};
  int warps = op.chosen;
  if (op.dense) {
    jobs.push_back({{view_of(op.dense.gate_up), op.input, dense_hidden, nullptr, op.activation}});
    downs.dense = {view_of(op.dense.down), dense_hidden};
    warps = std::min(
        {warps + ceil_div(downs.dense.weight.blocks, 4), kMaxWarps, context.shared_bytes / downs.ring_bytes});
  }
  jobs.push_back(
      {{view_of(op.experts.gate_up), op.input, expert_hidden, op.experts.gate_up_bias, op.activation},
       op.chosen_experts,
       op.chosen});
  launch_jobs(context, jobs);
  launch(context, add_downs,
         {dim3(op.input.rows, downs.experts.weight.tiles), 32 * warps, warps * downs.ring_bytes}, downs);
}

}  // namespace hysparse::cuda
