// The tiled kernel for Hopper. Each multiprocessor keeps one block of three warpgroups: one copies weights
// and gathers rows into a ring of stages, and two dequantise the weights in registers and multiply.
#include <algorithm>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/products/panels.cuh"
#include "backend/cuda/products/wgmma.cuh"

namespace hysparse::cuda {
namespace {

using attention::Barrier;

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = 32 * kGroupWarps;
constexpr int kSwizzleBytes = 1024;

// A stage holds a block of columns: the batch's rows, swizzled, then each tile's weights, then their scales.
template <typename Reader>
struct Ring {
  static constexpr int kWeights = kHopperBatchRows * 2 * kBlockCols;
  static constexpr int kScales = kWeights + kPanelTiles * Reader::kMostBytes;
  static constexpr int kStageBytes = kScales + kPanelTiles * Reader::kStagedBytes;
  static constexpr int kStages = (224 << 10) / kStageBytes;
  static constexpr int kNoteBytes = 64;  // for each stage: two barriers, then the item that begins there
  static constexpr int kBytes = kStages * (kStageBytes + kNoteBytes) + kSwizzleBytes;
  static_assert(kStageBytes % kSwizzleBytes == 0);

  std::byte* memory;
  int stage = 0;
  uint32_t round = 0;

  __device__ std::byte* data() const { return memory + stage * kStageBytes; }
  __device__ std::byte* note() const { return memory + kStages * kStageBytes + stage * kNoteBytes; }
  __device__ Item& item() const { return *reinterpret_cast<Item*>(note() + 16); }
  __device__ Barrier filled() const { return {shared_address(note())}; }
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

// The same value, which the compiler now knows to be equal in all lanes.
__device__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Eight threads copy each sixteenth row of the batch, and each warp a quarter of the panel. The loop must be
// short, or the tensor cores wait for it.
template <typename Reader>
__device__ __forceinline__ void produce(const Multiplication& product, const Item& item, Ring<Reader>& ring) {
  constexpr int kRounds = kHopperBatchRows / 16;
  constexpr int kWarpTiles = kPanelTiles / kGroupWarps;
  const WeightView& weight = product.weight;
  const int team = threadIdx.x / 8;
  const int member = threadIdx.x % 8;
  const int first_block = uniform(item.first_block);
  const int end_block = uniform(item.end_block);
  // Past the last tile, a panel repeats it.
  const int first_tile = uniform(item.batch.expert * weight.tiles + item.panel * kPanelTiles);
  const int last_tile = uniform((item.batch.expert + 1) * weight.tiles - 1);
  const int warp_tile = uniform(warp_id() * kWarpTiles);
  int rows = item.batch.rows - team;
  uint32_t sources[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i)
    sources[i] = 16 * i < rows ? input_row(product, item.batch.first + 16 * i + team) : 0;
  uint32_t col = first_block * kBlockCols + 8 * member;
  const uint32_t input_target = kept(team * 128 + (member ^ team % 8) * 16);
  // Where four threads would do, both halves of a team copy the same scales.
  const int chunk = member % ScaleCopier<Reader>::kChunks;
  const uint32_t scale_target = kept(ring.kScales + team * Reader::kStagedBytes + chunk * 16);
  const ScaleCopier<Reader> scales(weight, min(first_tile + team, last_tile), chunk);
  const int stride = Reader::stride(weight);
  ring.emptied().await(ring.round - 1);
  if (threadIdx.x == 0) ring.item() = item;
  __syncwarp();
#pragma unroll 1
  for (int block = first_block; block < end_block; ++block, ring.advance()) {
    const uint32_t stage = shared_address(ring.data());
    ring.emptied().await(ring.round - 1);
    rows = kept(rows);
    const std::byte* inputs =
        kept(static_cast<const __nv_bfloat16*>(product.input.data) + min(col, weight.cols - 8U));
    // Addresses first: if each copy reused the registers of the last, it would wait for it.
#pragma unroll
    for (int first = 0; first < kRounds; first += 4) {
      const std::byte* addresses[4];
#pragma unroll
      for (int i = first; i < min(first + 4, kRounds); ++i)
        addresses[i - first] =
            kept(inputs + uint64_t{sources[i] = kept(sources[i])} * kept(2U * weight.cols));
#pragma unroll
      for (int i = first; i < min(first + 4, kRounds); ++i) {
        if (16 * i < rows)
          copy_chunk(stage + input_target + 16 * i * 128, addresses[i - first], col < weight.cols);
      }
    }
    if (Reader::grouped(weight)) scales.copy(stage + scale_target, weight, block);
    ring.filled().arrive_after_copies();
    if (attention::elected()) {
      ring.filled().arrive_with_bytes(kWarpTiles * stride);
#pragma unroll
      for (int i = 0; i < kWarpTiles; ++i) {
        const int64_t tile = min(first_tile + warp_tile + i, last_tile);
        copy_bulk(stage + ring.kWeights + (warp_tile + i) * Reader::kMostBytes,
                  weight.data + (tile * weight.blocks + block) * stride, stride, ring.filled());
      }
    }
    col += kBlockCols;
  }
}

// Experts' batches differ in height, so their items go to whoever is free. That also starts the items that
// share weights at nearly the same time, while L2 still holds those.
template <typename Reader>
__device__ __forceinline__ void produce_all(const TiledProduct& tiled, Ring<Reader>& ring) {
  __shared__ int claims[2];
  int32_t* claimed = tiled.product.grouping.claimed;
  const int batches = uniform(batch_count(tiled.product, kHopperBatchRows));
  for (int index = blockIdx.x, turn = 0; index < batches * tiled.panels * tiled.splits; turn ^= 1) {
    produce(tiled.product, item_at(tiled, index, batches, kHopperBatchRows), ring);
    if (threadIdx.x == 0) claims[turn] = gridDim.x + (claimed != nullptr ? atomicAdd(claimed, 1) : index);
    asm volatile("bar.sync 1, %0;" ::"n"(kGroupThreads) : "memory");
    index = uniform(claims[turn]);
  }
  ring.emptied().await(ring.round - 1);
  if (threadIdx.x == 0) ring.item().batch.rows = 0;  // there is no more
  ring.filled().arrive_for_warp();
  ring.filled().arrive();
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <int kRows, typename Reader>
__device__ __forceinline__ void consume(const Multiplication& product, const Item& item, Ring<Reader>& ring) {
  const int strip = warp_id() - kGroupWarps;
  const bool grouped = Reader::grouped(product.weight);
  float sums[2][kRows / 2] = {};
  pin(sums);
  Reader fragments[2];
  uint32_t left[2][2][4];  // one step's operands are decoded while the last one's products run
  const auto decode = [&](int step) {
    constexpr int kStepsInPiece = kSteps / Reader::kPieces;
    if (step == 0) ring.filled().await(ring.round);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int tile = 2 * strip + half;
      const std::byte* block = ring.data() + ring.kWeights + tile * Reader::kMostBytes;
      if (step % kStepsInPiece == 0) fragments[half].load_piece(block, step / kStepsInPiece);
      if (step == 0 && grouped)
        fragments[half].load_scales(product.weight, block,
                                    ring.data() + ring.kScales + tile * Reader::kStagedBytes);
      fragments[half].decode(product.weight, step, grouped, left[step % 2][half]);
#pragma unroll
      for (uint32_t& word : left[step % 2][half]) asm volatile("" : "+r"(word)::"memory");
    }
  };
  decode(0);
#pragma unroll 1
  for (int remaining = uniform(item.end_block - item.first_block); remaining > 0; --remaining) {
    const attention::Operand inputs(shared_address(ring.data()), 16);
    const Barrier emptied = ring.emptied();
    multiply_block<kSteps>(sums, left, inputs, decode);
    ring.advance();
    if (remaining > 1) decode(0);
    // Products left running into the next turn would need more registers than there are.
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    __syncwarp();  // one lane answers for the reads of all
    emptied.arrive_for_warp();
  }
  pin(sums);
  store_strip(product, item, strip, sums);
}

template <typename Reader>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    multiply_panels(const __grid_constant__ TiledProduct tiled, bool staggered) {
  extern __shared__ __align__(16) std::byte memory[];
  Ring<Reader> ring{memory + -shared_address(memory) % kSwizzleBytes};
  if (threadIdx.x < ring.kStages) {
    const Ring<Reader> own{ring.memory, static_cast<int>(threadIdx.x)};
    own.filled().init(kGroupThreads + kGroupWarps);
    own.emptied().init(kPanelStrips);
    attention::publish_stores();
  }
  __syncthreads();
  await_inputs();
  if (uniform(warp_id()) < kGroupWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    produce_all(tiled, ring);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    // One warpgroup starts late, so that each multiplies while the other stores its outputs.
    if (staggered && threadIdx.x >= 2 * kGroupThreads) {
      ring.filled().await(0);
      __nanosleep(1000);
    }
    for (;;) {
      ring.filled().await(ring.round);
      const Item item = ring.item();
      const int rows = uniform(item.batch.rows);
      if (rows == 0) break;
      // Each height of each format takes seconds to compile.
      constexpr int kThird = Reader::kAffine ? 96 : 144;
      if (rows > kThird) {
        consume<kHopperBatchRows>(tiled.product, item, ring);
      } else if (!Reader::kAffine && rows > 96) {
        consume<kThird>(tiled.product, item, ring);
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
  with_fragment(tiled.product.weight, [&](auto tag) {
    using Reader = typename decltype(tag)::type;
    launch(context, multiply_panels<Reader>,
           {dim3(std::min(item_bound, context.sm_count)), 3 * kGroupThreads, Ring<Reader>::kBytes}, tiled,
           item_bound > 2 * context.sm_count);
  });
}

}  // namespace hysparse::cuda
