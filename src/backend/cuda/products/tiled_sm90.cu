// The tiled kernel for Hopper. Each multiprocessor keeps one block of three warpgroups: one copies weights
// and gathers rows into a ring of stages, and two dequantise the weights in registers and multiply.
#include <algorithm>

#include "backend/cuda/attention/hopper.cuh"
#include "backend/cuda/products/panels.cuh"
#include "backend/cuda/products/wgmma.cuh"

namespace hysparse::cuda {
namespace {

using attention::Barrier;

constexpr int kGroupThreads = 128;
constexpr int kSwizzleBytes = 1024;

// A stage holds a block of columns: the batch's rows, swizzled, then each tile's weights, then their scales.
template <DType kType>
struct Ring {
  static constexpr int kWeights = kHopperBatchRows * 2 * kBlockCols;
  static constexpr int kScales = kWeights + kPanelTiles * block_bytes(kType);
  static constexpr int kStageBytes = kScales + kPanelTiles * kScaleBytes;
  static constexpr int kStages = (224 << 10) / kStageBytes;
  static constexpr int kBytes = kStages * (kStageBytes + 16) + kSwizzleBytes;
  static_assert(kStageBytes % kSwizzleBytes == 0);

  std::byte* memory;
  int stage = 0;
  uint32_t round = 0;

  __device__ std::byte* data() const { return memory + stage * kStageBytes; }
  __device__ Barrier filled() const { return {shared_address(memory) + kStages * kStageBytes + 16 * stage}; }
  __device__ Barrier emptied() const { return {filled().address + 8}; }
  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    ++round;
  }
};

__device__ void copy_bulk(uint32_t target, const void* source, int bytes, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier.address)
      : "memory");
}

// Stops the compiler from moving work on the sums past this point, either way.
template <int kSums>
__device__ __forceinline__ void pin(float (&sums)[2][kSums]) {
#pragma unroll
  for (int i = 0; i < 2 * kSums; ++i) asm volatile("" : "+f"(sums[i / kSums][i % kSums])::"memory");
}

// Eight threads serve each tile of the panel, and each sixteenth row of the batch.
template <DType kType>
__device__ __forceinline__ void produce(const Multiplication& product, const Item& item, Ring<kType>& ring) {
  constexpr int kRounds = kHopperBatchRows / 16;
  const WeightView& weight = product.weight;
  const int team = threadIdx.x / 8;
  const int member = threadIdx.x % 8;
  const int tiles = min(kPanelTiles, weight.tiles - item.panel * kPanelTiles);
  const int tile = item.batch.expert * weight.tiles + item.panel * kPanelTiles + team;
  int sources[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int row = 16 * i + team;
    sources[i] = row < item.batch.rows ? input_row(product, item.batch.first + row) : -1;
  }
#pragma unroll 1
  for (int block = item.first_block; block < item.end_block; ++block, ring.advance()) {
    const uint32_t stage = shared_address(ring.data());
    ring.emptied().await(ring.round - 1);
    if (team < tiles) {
      if (member == 0) {
        if (team == 0) ring.filled().expect_bytes(tiles * block_bytes(kType));
        copy_bulk(stage + ring.kWeights + team * block_bytes(kType),
                  weight.data + (int64_t{tile} * weight.blocks + block) * block_bytes(kType),
                  block_bytes(kType), ring.filled());
      }
      if (kType != DType::bf16 && weight.group_scales != nullptr && member < 4)
        copy_scales(stage + ring.kScales + team * kScaleBytes, weight, tile, block, member);
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      asm volatile("" : "+r"(sources[i]));  // or each would become a pointer, in twice the registers
      if (sources[i] < 0) continue;
      copy_columns(stage + (16 * i + team) * 128 + (member ^ team % 8) * 16, product.input.data, sources[i],
                   block * kBlockCols + 8 * member, weight.cols);
    }
    ring.filled().arrive_after_copies();
  }
}

template <int kRows, DType kType>
__device__ __forceinline__ void consume(const Multiplication& product, const Item& item, Ring<kType>& ring) {
  const int strip = warp_id() - kGroupThreads / 32;
  const bool grouped = kType != DType::bf16 && product.weight.group_scales != nullptr;
  float sums[2][kRows / 2] = {};
  pin(sums);
  Fragment<kType> fragments[2];
  uint32_t left[2][2][4];  // one step's operands are decoded while the last one's products run
  const auto decode = [&](int step) {
    constexpr int kStepsInPiece = kSteps / Fragment<kType>::kPieces;
    if (step == 0) ring.filled().await(ring.round);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int tile = 2 * strip + half;
      if (step % kStepsInPiece == 0)
        fragments[half].load_piece(ring.data() + ring.kWeights + tile * block_bytes(kType),
                                   step / kStepsInPiece);
      if (step == 0 && grouped) fragments[half].load_scales(ring.data() + ring.kScales + tile * kScaleBytes);
      fragments[half].decode(step, grouped, left[step % 2][half]);
#pragma unroll
      for (uint32_t& word : left[step % 2][half]) asm volatile("" : "+r"(word)::"memory");
    }
  };
  decode(0);
#pragma unroll 1
  for (int remaining = item.end_block - item.first_block; remaining > 0; --remaining) {
    const attention::Operand inputs(shared_address(ring.data()), 16);
    const Barrier emptied = ring.emptied();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      attention::begin_products();
      multiply_batch(sums[0], left[step % 2][0], inputs.at(32 * step));
      multiply_batch(sums[1], left[step % 2][1], inputs.at(32 * step));
      attention::commit_products();
      if (step > 0) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (step + 1 < kSteps) decode(step + 1);
    }
    ring.advance();
    if (remaining > 1) decode(0);
    // Products left running into the next turn would need more registers than there are.
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    emptied.arrive_for_warp();
  }
  pin(sums);
  store_strip(product, item, strip, sums);
}

template <DType kType>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    multiply_panels(const __grid_constant__ TiledProduct tiled) {
  extern __shared__ __align__(16) std::byte memory[];
  Ring<kType> ring{memory + -shared_address(memory) % kSwizzleBytes};
  if (threadIdx.x < ring.kStages) {
    const Ring<kType> own{ring.memory, static_cast<int>(threadIdx.x)};
    own.filled().init(kGroupThreads);
    own.emptied().init(kPanelStrips);
    attention::publish_stores();
  }
  __syncthreads();
  await_inputs();
  const int batches = batch_count(tiled.product, kHopperBatchRows);
  const int items = batches * tiled.panels * tiled.splits;
  if (threadIdx.x < kGroupThreads) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (int index = blockIdx.x; index < items; index += gridDim.x)
      produce(tiled.product, item_at(tiled, index, batches, kHopperBatchRows), ring);
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    for (int index = blockIdx.x; index < items; index += gridDim.x) {
      const Item item = item_at(tiled, index, batches, kHopperBatchRows);
      // The shuffle tells the compiler that a warp takes one branch.
      const int rows = __shfl_sync(kAllLanes, item.batch.rows, 0);
      if (rows > 144) {
        consume<kHopperBatchRows>(tiled.product, item, ring);
      } else if (rows > 96) {
        consume<144>(tiled.product, item, ring);
      } else if (rows > 48) {
        consume<96>(tiled.product, item, ring);
      } else {
        consume<48>(tiled.product, item, ring);
      }
    }
  }
}

}  // namespace

void launch_hopper(Context& context, const TiledProduct& tiled, int item_bound) {
  with_packed_type(tiled.product.weight.type, [&](auto tag) {
    launch(context, multiply_panels<tag()>,
           {dim3(std::min(item_bound, context.sm_count)), 3 * kGroupThreads, Ring<tag()>::kBytes}, tiled);
  });
}

}  // namespace hysparse::cuda
