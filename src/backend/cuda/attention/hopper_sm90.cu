// Attention on Hopper. A block stays on its SM and takes items in turn. Of its four warpgroups, one loads
// tiles, one or two each multiply 64 rows by them, and the rest widen FP8.
#include "backend/cuda/attention/producers.cuh"
#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/tensor_map.h"

namespace hysparse::cuda::attention {
namespace {

constexpr int kThreads = 4 * 128;

template <typename Rings>
class Consumer {
 public:
  __device__ Consumer(const Problem& p, Rings rings, int index) : p_(p), rings_(rings), index_(index) {}

  __device__ __forceinline__ void run() {
    if (index_ == 1) pass_turn();
    rings_.each_work(p_, [&](const Work& work) {
      State state(p_, work, index_ * 64 + threadIdx.x / 32 % 4 * 16);
      if (work.first_key < work.end_key) attend(work.first_key, work.end_key, state);
      state.store(p_, work, rings_.staging(threadIdx.x / 32));
    });
    if (index_ == 0) await_turn();
  }

 private:
  static constexpr int kKeys = Rings::kKeys;
  using State =
      Softmax<kKeys, Rings::kValueDim, Rings::kConsumers == 1 || wide_tile_serves_skipping(Rings::kValueDim)>;

  // The softmax of one tile overlaps the product of the tile before it with its values.
  __device__ __forceinline__ void attend(int key, int end_key, State& state) {
    rings_.queries.await_data(items_);
    rings_.keys.await_data(tiles_);
    multiply_keys(state, tiles_);
    await_products<0>(state.scores);
    release_keys(tiles_, key + kKeys >= end_key);
    state.weigh(p_, key);
    state.pack();
    for (key += kKeys; key < end_key; key += kKeys, ++tiles_) {
      rings_.keys.await_data(tiles_ + 1);
      await_turn();
      multiply_keys(state, tiles_ + 1);
      multiply_values(state);
      pass_turn();
      await_products<1>(state.scores);
      release_keys(tiles_ + 1, key + kKeys >= end_key);
      state.weigh(p_, key);
      // These values came long ago, and no total is negative. But without a branch that depends on the
      // weights, ptxas moves the next wait above the softmax.
      rings_.values.await_data(tiles_ + (state.lane_total() < 0));
      await_products<0>(state.output);
      rings_.values.release(tiles_);
      state.rescale();
      state.pack();
    }
    multiply_values(state);
    await_products<0>(state.output);
    rings_.values.release(tiles_);
    ++tiles_;
    ++items_;
  }

  __device__ __forceinline__ void multiply_keys(State& state, uint32_t use) const {
    constexpr int kQueryPanel = Rings::Queries::Buffer::kPanelBytes;
    constexpr int kKeyPanel = Rings::Keys::Buffer::kPanelBytes;
    const Operand queries(rings_.queries.base + index_ * 64 * 128, 16);
    const Operand keys(rings_.keys.buffer(use).base, 16);
    begin_products();
#pragma unroll
    for (int step = 0; step < Rings::kKeyDim / 16; ++step) {
      multiply_rows<kKeys>(state.scores, queries.at(step / 4 * kQueryPanel + step % 4 * 32),
                           keys.at(step / 4 * kKeyPanel + step % 4 * 32), step > 0);
    }
    commit_products();
  }

  __device__ __forceinline__ void multiply_values(State& state) const {
    constexpr int kPanel = Rings::Values::Buffer::kPanelBytes;
    constexpr int kColumns = std::min(Rings::kValueDim, 128);
    const Operand values(rings_.values.buffer(tiles_).base, kPanel);
    rings_.values.await_data(tiles_);
    begin_products();
#pragma unroll
    for (int row = 0; row < kKeys; row += 16) {
#pragma unroll
      for (int column = 0; column < Rings::kValueDim; column += kColumns) {
        multiply_columns<kColumns>(state.output + column / 2, state.weights + row / 4,
                                   values.at(column / 64 * kPanel + row * 128));
      }
    }
    commit_products();
  }

  __device__ void release_keys(uint32_t use, bool last) const {
    rings_.keys.release(use);
    if (last) rings_.queries.release(items_);
  }

  // Two consumers take turns on the tensor cores, so that one's softmax hides behind the other's products.
  __device__ void await_turn() const {
    if constexpr (Rings::kConsumers == 2) asm volatile("bar.sync %0, 256;" ::"r"(1 + index_) : "memory");
  }
  __device__ void pass_turn() const {
    if constexpr (Rings::kConsumers == 2) asm volatile("bar.arrive %0, 256;" ::"r"(2 - index_) : "memory");
  }

  const Problem& p_;
  const Rings rings_;
  const int index_;
  uint32_t items_ = 0;
  uint32_t tiles_ = 0;
};

template <typename Rings>
__global__ __launch_bounds__(kThreads, 1) void hopper_kernel(const __grid_constant__ Problem p,
                                                             const __grid_constant__ CacheMaps maps) {
  extern __shared__ __align__(1024) std::byte shared[];
  constexpr bool kWide = Rings::kConsumers == 2;
  constexpr int kConsumerRegisters = !kWide ? 240 : Rings::kValueDim > 128 ? 208 : 200;
  constexpr int kProducerRegisters = !kWide ? 80 : 256 - kConsumerRegisters;
  const Rings rings(shared_address(shared));
  const bool fp8 = p.cache.type == DType::fp8;
  if (threadIdx.x == 0) {
    rings.init(fp8);
    publish_stores();
  }
  __syncthreads();
  await_inputs();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / 128, 0);
  if (warpgroup < Rings::kConsumers) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    Consumer<Rings>(p, rings, warpgroup).run();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warpgroup == 3) {
      Loader<Rings>(p, maps, rings).run();
    } else if (fp8) {
      widen_tiles(p, rings, kWide || warpgroup == 1, warpgroup == 2);
    }
  }
}

template <typename Rings>
void launch_with(const Context& context, const Problem& p) {
  const auto map_of = [&](const void* data, int dim) {
    return tensor_map(data, bits_of(p.cache.type) / 8, {p.cache.slots, heads_in_row(p.cache) * dim},
                      {Rings::Keys::Buffer::kWarpRows, 64});
  };
  const CacheMaps maps{map_of(p.cache.keys, p.cache.key_dim), map_of(p.cache.values, p.cache.value_dim)};
  const Grid grid{dim3(std::min(p.items, context.sm_count)), kThreads, Rings::kBytes};
  launch(context, hopper_kernel<Rings>, grid, p, maps);
}

}  // namespace

void launch_hopper(const Context& context, const Problem& problem, TileShape tile) {
  with_head_sizes(problem.cache, [&]<int kKeyDim, int kValueDim>(Size<kKeyDim>, Size<kValueDim>) {
    constexpr TileShape kWide = wide_tile(kKeyDim);
    constexpr TileShape kNarrow = narrow_tile(kKeyDim);
    if (tile.rows == kWide.rows) {
      launch_with<Rings<kKeyDim, kValueDim, kWide.rows, kWide.keys>>(context, problem);
    } else {
      launch_with<Rings<kKeyDim, kValueDim, kNarrow.rows, kNarrow.keys>>(context, problem);
    }
  });
}

}  // namespace hysparse::cuda::attention
