// Large bf16 and FP8 products on Hopper. The two blocks of a cluster multiply the same panel by neighbouring
// batches, and each fetches half of the panel for both, so that L2 delivers 30% less than to the tiled
// kernel. One thread of each drives the copy engine, and two warpgroups multiply.
#include <algorithm>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/products/panels.cuh"
#include "backend/cuda/products/wgmma.cuh"
#include "backend/cuda/tensor_map.h"

namespace hysparse::cuda {
namespace {

constexpr int kPair = 2;
constexpr int kBf16BlockBytes = block_bytes(DType::bf16);
constexpr int kHalfPanelTiles = kPanelTiles / kPair;
constexpr int kBoxWordBytes = 8;  // a block of weights is one row of a box, which may have 256 elements
constexpr int kBoxWords = kBf16BlockBytes / kBoxWordBytes;

struct DenseProduct {
  CUtensorMap inputs;
  CUtensorMap weights;
  Multiplication product;
  int panels;
  int batch_pairs;
  int turns;  // of a stage each
};

// A stage holds a block of columns, or two in FP8: the batch's rows, swizzled, then each tile's weights.
template <int kRows>
struct DenseStages {
  static constexpr int kWeights = kRows * 2 * kBlockCols;
  static constexpr int kStageBytes = kWeights + kPanelTiles * kBf16BlockBytes;
  static constexpr int kCount = 4;
  static constexpr int kBytes = kCount * (kStageBytes + 16);

  std::byte* memory;
  uint32_t use = 0;

  __device__ std::byte* data() const { return memory + use % kCount * kStageBytes; }
  __device__ attention::Barrier filled() const {
    return {shared_address(memory) + kCount * kStageBytes + use % kCount * 16};
  }
  __device__ attention::Barrier emptied() const { return {filled().address + 8}; }
  __device__ uint32_t round() const { return use / kCount; }
};

__device__ void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Arrives, for a warp, at this barrier in both blocks.
__device__ void arrive_in_both(attention::Barrier barrier) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 a; setp.lt.u32 p, %1, 2; @p mapa.shared::cluster.u32 a, %0, %1; "
      "@p mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(barrier.address),
      "r"(lane_id())
      : "memory");
}

// Clusters that run at once cover a band of batches and a few panels, so that L2 serves most of their reads.
template <int kRows, typename Visit>
__device__ __forceinline__ void each_item(const DenseProduct& dense, Visit visit) {
  constexpr int kBand = 6;
  for (int index = blockIdx.x / kPair; index < dense.batch_pairs * dense.panels; index += gridDim.x / kPair) {
    const int first = index / (kBand * dense.panels) * kBand;
    const int height = min(kBand, dense.batch_pairs - first);
    const int within = index - first * dense.panels;
    const int row = ((first + within % height) * kPair + blockIdx.x % kPair) * kRows;
    visit(Item{.batch = {0, row, min(kRows, dense.product.output.rows - row)}, .panel = within / height});
  }
}

template <int kRows>
__device__ __forceinline__ void fetch(const DenseProduct& dense, const Item& item,
                                      DenseStages<kRows>& stages) {
  const int half = blockIdx.x % kPair * kHalfPanelTiles;
  for (int block = 0; block < dense.turns; ++block, ++stages.use) {
    const uint32_t stage = shared_address(stages.data());
    stages.emptied().await(stages.round() - 1);
    stages.filled().arrive_with_bytes(stages.kStageBytes);
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(stage + stages.kWeights + half * kBf16BlockBytes),
        "l"(&dense.weights), "r"(block * kBoxWords), "r"(item.panel * kPanelTiles + half),
        "r"(stages.filled().address), "h"(uint16_t{0b11})
        : "memory");
    attention::copy_box(stage, dense.inputs, item.batch.first, block * kBlockCols, stages.filled());
  }
}

template <int kRows, bool kFp8>
__device__ __forceinline__ void multiply_item(const DenseProduct& dense, const Item& item,
                                              DenseStages<kRows>& stages) {
  const int strip = warp_id() - 4;
  float sums[2][kRows / 2] = {};
  pin(sums);
  uint32_t left[2][2][4];  // one step's operands are loaded while the last one's products run
  const auto load_step = [&](int step) {
    if (step == 0) stages.filled().await(stages.round());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 words =
          attention::load_shared(shared_address(stages.data()) + stages.kWeights +
                                 (2 * strip + half) * kBf16BlockBytes + step * kPieceBytes + lane_id() * 16);
      uint32_t(&operand)[4] = left[step % 2][half];
      // Two rows' bytes alternate, and a lane's columns are in the order that `round_rows` gives the inputs.
      operand[0] = kFp8 ? __byte_perm(words.x, words.y, 0x6420) : words.x;
      operand[1] = kFp8 ? __byte_perm(words.x, words.y, 0x7531) : words.y;
      operand[2] = kFp8 ? __byte_perm(words.z, words.w, 0x6420) : words.z;
      operand[3] = kFp8 ? __byte_perm(words.z, words.w, 0x7531) : words.w;
#pragma unroll
      for (uint32_t& word : operand) asm volatile("" : "+r"(word)::"memory");
    }
  };
  load_step(0);
#pragma unroll 1
  for (int remaining = dense.turns; remaining > 0; --remaining) {
    const attention::Operand inputs(shared_address(stages.data()), 16);
    const attention::Barrier emptied = stages.emptied();
    multiply_block<kSteps, kFp8>(sums, left, inputs, load_step);
    ++stages.use;
    if (remaining > 1) load_step(0);
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    arrive_in_both(emptied);
  }
  pin(sums);
  if constexpr (kFp8) scale_by_inputs(dense.product, item, sums);
  store_strip(dense.product, item, strip, sums);
}

template <int kRows, bool kFp8>
__global__ void __launch_bounds__(3 * 128, 1) multiply_in_pairs(const __grid_constant__ DenseProduct dense) {
  extern __shared__ __align__(1024) std::byte dense_stages[];
  DenseStages<kRows> stages{dense_stages};
  if (threadIdx.x < stages.kCount) {
    const DenseStages<kRows> own{dense_stages, threadIdx.x};
    own.filled().init(1);
    own.emptied().init(kPair * kPanelStrips);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    attention::publish_stores();
  }
  meet_cluster();
  await_inputs();
  const int warp = __shfl_sync(kAllLanes, warp_id(), 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0 && attention::elected()) {
      each_item<kRows>(dense, [&](const Item& item) { fetch(dense, item, stages); });
      // The block must outlast the other's last arrivals.
      for (int i = 0; i < stages.kCount; ++i, ++stages.use) stages.emptied().await(stages.round() - 1);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    // One warpgroup starts late, so that each multiplies while the other stores its outputs.
    if (warp >= 8) {
      stages.filled().await(0);
      __nanosleep(1000);
    }
    each_item<kRows>(dense, [&](const Item& item) { multiply_item<kRows, kFp8>(dense, item, stages); });
  }
}

struct Height {
  int rows;
  void (*kernel)(DenseProduct);
  int shared_bytes;
};

template <int kRows>
Height height(bool fp8) {
  return {kRows, fp8 ? multiply_in_pairs<kRows, true> : multiply_in_pairs<kRows, false>,
          DenseStages<kRows>::kBytes};
}

}  // namespace

void multiply_dense(Context& context, const Multiplication& product) {
  const WeightView& weight = product.weight;
  const bool fp8 = weight.type == DType::fp8;
  const int per_pair = fp8 ? 2 : 1;  // of bytes
  const int panels = ceil_div(weight.tiles, kPanelTiles);
  const int clusters = context.sm_count / kPair;
  const auto pairs = [&](const Height& h) { return ceil_div(product.output.rows, kPair * h.rows); };
  // A turn costs its rows, and about 16 more for its weights.
  const auto cost = [&](const Height& h) { return ceil_div(pairs(h) * panels, clusters) * (h.rows + 16); };
  const Height best = std::ranges::min({height<192>(fp8), height<176>(fp8), height<128>(fp8)}, {}, cost);
  const DenseProduct arguments{
      tensor_map(product.input.data, 2, {product.output.rows, weight.cols / per_pair},
                 {best.rows, kBlockCols}),
      tensor_map(weight.data, kBoxWordBytes, {weight.tiles, int64_t{weight.blocks} * kBoxWords / per_pair},
                 {kHalfPanelTiles, kBoxWords}),
      product,
      panels,
      pairs(best),
      ceil_div(weight.blocks, per_pair)};
  const int blocks = kPair * std::min(clusters, pairs(best) * panels);
  launch(context, best.kernel, {dim3(blocks), 3 * 128, best.shared_bytes, kPair}, arguments);
}

}  // namespace hysparse::cuda
