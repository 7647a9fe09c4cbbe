// Making weights: uploading and packing them, or generating them in place.
#include "backend/cuda/neurons/weight.h"
#include "backend/cuda/products/blocks.cuh"

namespace hysparse::cuda {
namespace {

class DeviceWeight final : public Weight {
 public:
  DeviceWeight(MatrixShape shape, MatrixFormat format, WeightUse use, bool packed) : Weight(shape, format) {
    view = {.type = packed && !format.quantized() ? DType::bf16 : format.type,
            .rows = shape.rows,
            .cols = shape.cols,
            .tiles = 2 * ceil_div(shape.rows, kStripRows),
            .blocks = round_up(ceil_div(shape.cols, kBlockCols), blocks_in_turn(format.type)),
            .packed = packed,
            .gated = is_gate_up(use)};
    if (format.quantized()) {
      view.group = format.group;
      view.groups = shape.cols / format.group;
      view.group_reciprocal = static_cast<uint32_t>(ceil_div(int64_t{1} << 32, format.group));
    }
    const int64_t tiles = int64_t{shape.count} * view.tiles;
    const bool paired = packed && (view.groups > 1 || bits_of(view.type) == 4);
    data_bytes = packed ? tiles * view.blocks * block_bytes(view.type)
                        : shape.total_rows() * bytes_of(view.type, shape.cols);
    scale_words = (packed ? tiles * kTileRows : shape.total_rows()) * view.groups / (paired ? 2 : 1);
    Layout layout;
    layout.add(data_bytes);
    const int64_t scales = layout.add(4 * scale_words);
    memory_ = allocate_device(layout.bytes());
    view.data = memory_.get();
    if (paired) {
      view.group_scales = at_offset<uint32_t>(view.data, scales);
    } else if (format.quantized()) {
      view.scales = at_offset<float>(view.data, scales);
    }
  }

  WeightView view;
  int64_t data_bytes = 0;
  int64_t scale_words = 0;

 private:
  Buffer memory_;
};

// The tensor-core kernels move rows of activations 16 bytes at a time.
bool packs(DType activations, MatrixShape shape) {
  return activations == DType::bf16 && shape.cols % 8 == 0 && (shape.count == 1 || shape.rows % 8 == 0);
}

// The row of `plain` that a packed row comes from, or -1 for padding.
__device__ int64_t plain_row(const WeightView& plain, int64_t packed_row) {
  const int row = packed_row % plain.padded_rows();
  return row < plain.rows ? packed_row / plain.padded_rows() * plain.rows + plain.source_row(row) : -1;
}

__global__ void pack_words(WeightView plain, WeightView packed, int64_t count) {
  await_inputs();
  const int64_t index = thread_id();
  if (index >= count) return;
  const int bits = bits_of(packed.type);
  const int block_words = block_bytes(packed.type) / 4;
  const int64_t block = index / block_words;
  const int lane = index / 4 % 32;
  const int word = index % block_words / 128 * 4 + index % 4;
  const int first_row = first_row_of(block / packed.blocks, lane);
  const int64_t rows[] = {plain_row(plain, first_row), plain_row(plain, first_row + 1)};
  uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += bits) {
    const int pair = (16 * word + shift % 16) / bits;
    const int64_t row = pair % 2 == 0 ? rows[0] : rows[1];
    const int col = block % packed.blocks * kBlockCols + pair / 2 * 8 + lane % 4 * 2 + shift / 16;
    if (row < 0 || col >= plain.cols) continue;
    const uint32_t code = plain_code(plain, row, col);
    result |= (plain.type == packed.type ? code : pack_pair(value_of(plain.type, code), 0)) << shift;
  }
  reinterpret_cast<uint32_t*>(packed.data)[index] = result;
}

__global__ void pack_scales(WeightView plain, WeightView packed, int64_t count) {
  await_inputs();
  const int64_t index = thread_id();
  if (index >= count) return;
  const auto scale = [&](int64_t packed_row, int group) {
    const int64_t row = plain_row(plain, packed_row);
    return row < 0 ? 0 : plain.scales[row * plain.groups + group];
  };
  if (packed.scales != nullptr) {
    packed.scales[index] = scale(index, 0);
  } else {
    const int row = first_row_of(index / 8 / packed.groups, index % 8 * 4);
    const int group = index / 8 % packed.groups;
    packed.group_scales[index] = pack_pair(scale(row, group), scale(row + 1, group));
  }
}

__global__ void fill_scales(WeightView weight, int64_t count, float scale) {
  await_inputs();
  if (thread_id() >= count) return;
  if (weight.scales != nullptr) {
    weight.scales[thread_id()] = scale;
  } else {
    weight.group_scales[thread_id()] = pack_pair(scale, scale);
  }
}

// Uniform within ±limit, for INT4 within ±7, and for FP4 over its codes.
__global__ void fill_words(uint64_t* target, DType type, int64_t count, uint64_t seed, float limit) {
  await_inputs();
  if (thread_id() >= count) return;
  const uint64_t random = random_bits(seed, thread_id());
  if (type == DType::fp4) {
    target[thread_id()] = random;
    return;
  }
  if (type == DType::int4) {
    const uint64_t nonzero = random | random >> 1 | random >> 2 | random >> 3;
    target[thread_id()] = random | (~nonzero & 0x1111111111111111) << 3;  // -8 becomes 0
    return;
  }
  const int bits = bits_of(type);
  const float levels = static_cast<float>(uint64_t{1} << bits);
  uint64_t word = 0;
  for (int shift = 0; shift < 64; shift += bits) {
    const float value = (2 * ((random << shift >> (64 - bits)) + 0.5F) / levels - 1) * limit;
    const uint64_t code = type == DType::f32    ? __float_as_uint(value)
                          : type == DType::f16  ? __half_as_ushort(__float2half(value))
                          : type == DType::bf16 ? pack_pair(value, 0)
                          : type == DType::fp8  ? __nv_fp8_e4m3(value).__x
                                                : static_cast<uint8_t>(__float2int_rn(value));
    word |= code << shift;
  }
  target[thread_id()] = word;
}

}  // namespace

const WeightView& view_of(const Weight* weight) { return static_cast<const DeviceWeight*>(weight)->view; }

// Both makers wait for their kernels, since products fetch weights without awaiting earlier kernels.
std::unique_ptr<Weight> prepare_weight(Context& context, DType activations, const Matrix& matrix,
                                       WeightUse use) {
  if (is_for_skipping(use))
    return arrange_by_neuron(context, activations,
                             *prepare_weight(context, DType::f32, matrix, WeightUse::product), use);
  std::unique_ptr<DeviceWeight> packed;
  if (packs(activations, matrix.shape))
    packed = std::make_unique<DeviceWeight>(matrix.shape, matrix.format, use, true);
  auto plain = std::make_unique<DeviceWeight>(matrix.shape, matrix.format, use, false);
  check(cudaMemcpyAsync(plain->view.data, matrix.data.get(), plain->data_bytes, cudaMemcpyHostToDevice,
                        context.stream));
  if (matrix.format.quantized()) {
    check(cudaMemcpyAsync(plain->view.scales, matrix.scales.data(), 4 * plain->scale_words,
                          cudaMemcpyHostToDevice, context.stream));
  }
  if (packed) {
    const int64_t words = packed->data_bytes / 4;
    launch(context, pack_words, grid_for(words), plain->view, packed->view, words);
    launch(context, pack_scales, grid_for(packed->scale_words), plain->view, packed->view,
           packed->scale_words);
  }
  check(cudaStreamSynchronize(context.stream));
  return packed ? std::move(packed) : std::move(plain);
}

std::unique_ptr<Weight> make_random_weight(Context& context, DType activations, MatrixShape shape,
                                           MatrixFormat format, WeightUse use, float deviation,
                                           uint64_t seed) {
  if (is_for_skipping(use)) {
    const auto plain =
        make_random_weight(context, DType::f32, shape, format, WeightUse::product, deviation, seed);
    return arrange_by_neuron(context, activations, *plain, use);
  }
  auto weight = std::make_unique<DeviceWeight>(shape, format, use, packs(activations, shape));
  const WeightView& view = weight->view;
  const float stored = fill_random(context, view.data, view.type, weight->data_bytes, seed, deviation);
  launch(context, fill_scales, grid_for(weight->scale_words), view, weight->scale_words, deviation / stored);
  check(cudaStreamSynchronize(context.stream));
  return weight;
}

float fill_random(Context& context, void* target, DType type, int64_t bytes, uint64_t seed, float deviation) {
  const float limit = type == DType::fp8 ? 448 : type == DType::int8 ? 127 : deviation * std::sqrt(3.0F);
  const int64_t words = ceil_div(bytes, 8);
  launch(context, fill_words, grid_for(words), static_cast<uint64_t*>(target), type, words,
         random_bits(seed, 0), limit);
  return type == DType::int4  ? std::sqrt(17.5F)
         : type == DType::fp4 ? std::sqrt(8.5625F)
                              : limit / std::sqrt(3.0F);
}

}  // namespace hysparse::cuda
