// Products of a few rows, which wait only for memory. A block of threads takes one tile of the weights, and
// its warps share the columns.
#include <algorithm>

#include "backend/cuda/products/outputs.cuh"
#include "backend/cuda/products/strand.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kMaxWarps = 16;

struct Job {
  Multiplication product;
  int end = 0;  // its blocks of threads end here
};

struct Jobs {
  Job at[kMostProductsInLaunch];
  int ring_bytes = 0;
};

__device__ Strand share_of(const WeightView& weight, int tile, int part, int parts) {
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
  const int tile = blockIdx.x - (which > 0 ? jobs.at[which - 1].end : 0);
  Strand strand = share_of(weight, tile, warp_id(), warp_count());
  strand.input = job.product.input.data;
  strand.rows = job.product.output.rows;
  run_strand<kRows>(weight, strand, rings + warp_id() * jobs.ring_bytes);
  __syncthreads();
  for (int i = threadIdx.x; i < 8 * strand.rows; i += blockDim.x)
    store_pair(job.product, i / 8, first_row_of(tile, i % 8 * 4), sum_strands(rings, jobs.ring_bytes, i));
}

void launch_jobs(Context& context, std::span<const Multiplication> list) {
  Jobs jobs;
  int tiles = 0;
  int rows = 0;
  int blocks = 0;
  for (size_t i = 0; i < list.size(); ++i) {
    const WeightView& weight = list[i].weight;
    tiles += weight.tiles;
    rows = std::max(rows, list[i].output.rows);
    blocks = std::max(blocks, weight.blocks);
    jobs.at[i] = {list[i], tiles};
    jobs.ring_bytes = std::max(jobs.ring_bytes, ring_bytes(weight, list[i].output.rows));
  }
  // As many warps as lets every tile start at once. If they cannot, short blocks make for a short last wave.
  const int fitting = context.shared_bytes / (jobs.ring_bytes + 512);
  const int resident = std::min((rows <= 8 ? 2 : 1) * kMaxWarps, fitting) / ceil_div(tiles, context.sm_count);
  // One warp each would leave half of the room empty, and unpacking needs it full.
  const int least = list[0].weight.affine ? 2 : 1;
  const int warps = std::min({resident >= least ? resident : 4, kMaxWarps, fitting, ceil_div(blocks, 2)});
  // Blocks that start early go wherever there is room. If there is about one for each multiprocessor, asking
  // for over half of the shared memory keeps two from sharing one while another idles.
  const bool one_each = 2 * tiles > context.sm_count && tiles <= context.sm_count;
  const int shared_bytes = std::max(warps * jobs.ring_bytes, one_each ? context.shared_bytes / 2 + 1024 : 0);
  launch(context, rows <= 8 ? multiply_tile<8> : multiply_tile<16>, {dim3(tiles), 32 * warps, shared_bytes}, jobs);
}

}  // namespace

void multiply_thin(Context& context, std::span<const Multiplication> products) {
  for (size_t first = 0; first < products.size(); first += kMostProductsInLaunch)
    launch_jobs(context, products.subspan(first, std::min(kMostProductsInLaunch, products.size() - first)));
}

}  // namespace hysparse::cuda
