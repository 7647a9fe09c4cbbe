// Making weights: uploading and packing them, or generating them in place.
#include <algorithm>

#include "backend/cuda/neurons/weight.h"
#include "backend/cuda/products/affine.cuh"

namespace hysparse::cuda {
namespace {

enum class Packing { none, simple, affine };

class DeviceWeight final : public Weight {
 public:
  DeviceWeight(Context& context, MatrixShape shape, MatrixFormat format, WeightUse use, Packing packing)
      : Weight(shape, format) {
    const bool packed = packing != Packing::none;
    view = {.type = packed && !format.quantized() ? DType::bf16 : format.type,
            .rows = shape.rows,
            .cols = shape.cols,
            .tiles = 2 * ceil_div(shape.rows, kStripRows),
            .blocks = round_up(ceil_div(shape.cols, kBlockCols), blocks_in_turn(format.type)),
            .packed = packed,
            .gated = is_gate_up(use),
            .affine = packing == Packing::affine};
    view.describe_factors(format);
    if (format.quantized()) view.groups = shape.cols / format.group;
    if (has_table(format.type)) fill_table();
    packed ? allocate_packed(context) : allocate_plain();
  }

  int64_t tile_count() const { return int64_t{shape().count} * view.tiles; }
  int64_t scale_count() const { return shape().total_rows() * view.groups; }

  WeightView view;
  int64_t data_bytes = 0;

 private:
  void fill_table() {
    for (int code = 0; code < 16; ++code) {
      const float level = view.type == DType::fp4 ? kDoubledFp4[code] / 2.0F : kNonlinear4[code];
      const auto bits = std::bit_cast<uint32_t>(level);
      view.table[code / 4] |= (bits >> 16 & 0xff) << code % 4 * 8;
      view.table[4 + code / 4] |= bits >> 24 << code % 4 * 8;
    }
  }

  void allocate_packed(Context& context) {
    const bool records = view.affine || view.groups > 1 || view.type == DType::int4;
    const bool row_scales = view.affine || (view.groups == 1 && !records);
    data_bytes = tile_count() * view.blocks * view.block_stride;
    Layout layout;
    layout.add(data_bytes);
    const int64_t first_record = layout.add(records ? tile_count() * view.groups * view.record_bytes : 0);
    const int64_t scales = layout.add(row_scales ? 4 * tile_count() * kTileRows : 0);
    memory_ = context.allocate_weight(layout.bytes());
    view.data = memory_.get();
    if (records) view.group_scales = view.data + first_record;
    if (row_scales) view.scales = at_offset<float>(view.data, scales);
  }

  void allocate_plain() {
    const int64_t subgroups = view.subgroup != 0 ? shape().elements() / view.subgroup : 0;
    data_bytes = shape().total_rows() * bytes_of(view.type, view.cols);
    Layout layout;
    layout.add(data_bytes);
    const int64_t scales = layout.add(4 * scale_count());
    const int64_t offsets = layout.add(view.offsets != Offsets::none ? 4 * scale_count() : 0);
    const int64_t subscales = layout.add(subgroups);
    const int64_t suboffsets = layout.add(view.offsets == Offsets::added ? subgroups : 0);
    memory_ = allocate_device(layout.bytes());
    view.data = memory_.get();
    if (view.groups > 0) view.scales = at_offset<float>(view.data, scales);
    if (view.offsets != Offsets::none) view.plain_offsets = at_offset<float>(view.data, offsets);
    if (subgroups > 0) view.subscales = at_offset<int8_t>(view.data, subscales);
    if (subgroups > 0 && view.offsets == Offsets::added)
      view.suboffsets = at_offset<int8_t>(view.data, suboffsets);
  }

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

// Each thread writes a lane's share of a block.
__global__ void pack_blocks(WeightView plain, WeightView packed, int64_t count) {
  await_inputs();
  const int64_t index = thread_id() / 32;
  if (index >= count) return;
  const int lane = lane_id();
  const int bits = bits_of(packed.type);
  const int first_col = index % packed.blocks * kBlockCols;
  const int first_row = first_row_of(index / packed.blocks, lane);
  uint32_t words[16] = {};
  uint32_t high[2] = {};
  for (int element = 0; element < 32; ++element) {
    const int pair = element / 2;
    const int64_t row = plain_row(plain, first_row + pair % 2);
    const int col = first_col + pair / 2 * 8 + lane % 4 * 2 + element % 2;
    if (row < 0 || col >= plain.cols) continue;
    uint32_t code = plain_code(plain, row, col);
    if (plain.type != packed.type) code = pack_pair(value_of(plain.type, code), 0);
    const int2 place = place_of(packed.type, pair, element % 2);
    words[place.x] |= (bits % 4 != 0 ? code & 15 : code) << place.y;
    if (const int2 rest = high_place_of(packed.type, pair, element % 2); bits % 4 != 0)
      high[rest.x] |= code >> 4 << rest.y;
  }
  std::byte* block = packed.data + index * packed.block_stride;
  for (int piece = 0; piece < bits / 4; ++piece) {
    const uint32_t* own = words + 4 * piece;
    reinterpret_cast<uint4*>(block + piece * kPieceBytes)[lane] = {own[0], own[1], own[2], own[3]};
  }
  for (int word = 0; word < bits % 4; ++word)
    reinterpret_cast<uint32_t*>(block + kPieceBytes)[bits % 4 * lane + word] = high[word];

  const int subgroups = plain.subgroup != 0 ? kBlockCols / plain.subgroup : 0;
  auto* tail = reinterpret_cast<int8_t*>(block + block_bytes(packed.type)) + lane % 4 * 16 + lane / 4 * 2;
  for (int second = 0; second < 2 && lane % 4 < subgroups; ++second) {
    const int64_t row = plain_row(plain, first_row + second);
    const int col = first_col + lane % 4 * plain.subgroup;
    const int64_t source = row >= 0 && col < plain.cols ? (row * plain.cols + col) / plain.subgroup : -1;
    tail[second] = source >= 0 ? plain.subscales[source] : 0;
    if (plain.suboffsets != nullptr)
      tail[16 * subgroups + second] = source >= 0 ? plain.suboffsets[source] : 0;
  }
}

// A row's only scale, or else a power of two that brings its largest factor to the top of f16's range.
__global__ void pack_row_scales(WeightView plain, WeightView packed, int64_t count) {
  await_inputs();
  if (thread_id() >= count) return;
  const int64_t row = plain_row(plain, thread_id());
  const bool added = plain.offsets == Offsets::added;
  float largest = 0;
  for (int64_t i = row * plain.groups; row >= 0 && i < (row + 1) * plain.groups; ++i)
    largest = fmaxf(largest, fmaxf(fabsf(plain.scales[i]), added ? fabsf(plain.plain_offsets[i]) : 0));
  const float power = fmaxf(__uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-15F, 0x1p-126F);
  packed.scales[thread_id()] = row >= 0 && plain.groups == 1 && !added ? plain.scales[row] : power;
}

// Each thread writes the two rows of a lane.
__global__ void pack_records(WeightView plain, WeightView packed, int64_t count) {
  await_inputs();
  const int64_t index = thread_id() / 8;
  if (index >= count) return;
  const int pair = thread_id() % 8;
  auto* halves = reinterpret_cast<uint16_t*>(packed.group_scales + index * packed.record_bytes);
  for (int second = 0; second < 2; ++second) {
    const int packed_row = first_row_of(index / packed.groups, 4 * pair) + second;
    const int64_t row = plain_row(plain, packed_row);
    const auto source = [&](const float* values) {
      return row < 0 ? 0 : values[row * plain.groups + index % plain.groups];
    };
    const auto half = [&](float value) {
      return __half_as_ushort(__float2half(value != 0 ? value / packed.scales[packed_row] : 0));
    };
    const int at = 2 * pair + second;
    halves[at] = packed.affine ? half(source(plain.scales)) : pack_pair(source(plain.scales), 0);
    if (plain.offsets == Offsets::added) halves[16 + at] = half(-source(plain.plain_offsets));
    if (plain.offsets == Offsets::zero_points)
      reinterpret_cast<int8_t*>(halves + 16)[at] = __float2int_rn(source(plain.plain_offsets));
  }
}

// Neighbours differ in sign, so that codes with a mean give weights with none.
__global__ void fill_factors(WeightView plain, int64_t count, float scale) {
  await_inputs();
  const int64_t index = thread_id();
  if (index >= count) return;
  plain.scales[index] = index % 2 == 0 ? scale : -scale;
  if (plain.plain_offsets != nullptr) plain.plain_offsets[index] = -plain.lift * plain.scales[index];
  const int subgroups = plain.subgroup != 0 ? plain.group / plain.subgroup : 0;
  for (int64_t at = index * subgroups; at < (index + 1) * subgroups; ++at) {
    plain.subscales[at] = plain.type == DType::fp4 ? 0x38 : 1;
    if (plain.suboffsets != nullptr) plain.suboffsets[at] = 1;
  }
}

// Uniform within ±limit, for INT4 within ±7, and for the other narrow types over their codes.
__global__ void fill_words(uint64_t* target, DType type, int64_t count, uint64_t seed, float limit) {
  await_inputs();
  if (thread_id() >= count) return;
  const uint64_t random = random_bits(seed, thread_id());
  if (bits_of(type) < 8 && type != DType::int4) {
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

// It waits for its kernels, since products fetch weights without awaiting earlier ones.
std::unique_ptr<Weight> finish(Context& context, DType activations, std::unique_ptr<DeviceWeight> plain,
                               WeightUse use, bool scales_fit_bf16) {
  std::unique_ptr<DeviceWeight> packed;
  if (packs(activations, plain->shape())) {
    const MatrixFormat format = plain->format();
    const bool by_row = bits_of(format.type) == 8 && plain->view.groups == 1;
    const bool simple = format.simple() && (scales_fit_bf16 || by_row || format.type == DType::fp8);
    packed = std::make_unique<DeviceWeight>(context, plain->shape(), format, use,
                                            simple ? Packing::simple : Packing::affine);
    const WeightView& view = packed->view;
    const int64_t blocks = packed->tile_count() * view.blocks;
    const int64_t rows = view.scales != nullptr ? packed->tile_count() * kTileRows : 0;
    const int64_t records = view.group_scales != nullptr ? packed->tile_count() * view.groups : 0;
    launch(context, pack_blocks, grid_for(32 * blocks), plain->view, view, blocks);
    launch(context, pack_row_scales, grid_for(rows), plain->view, view, rows);
    launch(context, pack_records, grid_for(8 * records), plain->view, view, records);
  }
  check(cudaStreamSynchronize(context.stream));
  return packed ? std::move(packed) : std::move(plain);
}

}  // namespace

const WeightView& view_of(const Weight* weight) { return static_cast<const DeviceWeight*>(weight)->view; }

std::unique_ptr<Weight> prepare_weight(Context& context, DType activations, const Matrix& matrix,
                                       WeightUse use) {
  if (is_for_skipping(use))
    return arrange_by_neuron(context, activations,
                             *prepare_weight(context, DType::f32, matrix, WeightUse::product), use);
  auto plain = std::make_unique<DeviceWeight>(context, matrix.shape, matrix.format, use, Packing::none);
  const auto upload = [&](void* target, auto source) {
    if (!source.empty())
      check(cudaMemcpyAsync(target, source.data(), source.size_bytes(), cudaMemcpyHostToDevice,
                            context.stream));
  };
  upload(plain->view.data, std::span(matrix.data.get(), plain->data_bytes));
  upload(plain->view.scales, std::span(matrix.scales));
  upload(plain->view.plain_offsets, std::span(matrix.offsets));
  upload(plain->view.subscales, std::span(matrix.subscales));
  upload(plain->view.suboffsets, std::span(matrix.suboffsets));
  const auto fits_bf16 = [](float scale) { return (std::bit_cast<uint32_t>(scale) & 0xffff) == 0; };
  return finish(context, activations, std::move(plain), use, std::ranges::all_of(matrix.scales, fits_bf16));
}

std::unique_ptr<Weight> make_random_weight(Context& context, DType activations, MatrixShape shape,
                                           MatrixFormat format, WeightUse use, float deviation,
                                           uint64_t seed) {
  if (is_for_skipping(use)) {
    const auto plain =
        make_random_weight(context, DType::f32, shape, format, WeightUse::product, deviation, seed);
    return arrange_by_neuron(context, activations, *plain, use);
  }
  auto plain = std::make_unique<DeviceWeight>(context, shape, format, use, Packing::none);
  const float stored =
      fill_random(context, plain->view.data, format.type, plain->data_bytes, seed, deviation);
  launch(context, fill_factors, grid_for(plain->scale_count()), plain->view, plain->scale_count(),
         deviation / stored);
  return finish(context, activations, std::move(plain), use, true);
}

float fill_random(Context& context, void* target, DType type, int64_t bytes, uint64_t seed, float deviation) {
  const float limit = type == DType::fp8 ? 448 : type == DType::int8 ? 127 : deviation * std::sqrt(3.0F);
  const int64_t words = ceil_div(bytes, 8);
  launch(context, fill_words, grid_for(words), static_cast<uint64_t*>(target), type, words,
         random_bits(seed, 0), limit);
  switch (type) {
    case DType::int4: return std::sqrt(17.5F);
    case DType::int5: return std::sqrt(85.5F);
    case DType::int6: return std::sqrt(341.5F);
    case DType::fp4: return std::sqrt(8.5625F);
    case DType::nonlinear4: return 67.44F;
    default: return limit / std::sqrt(3.0F);
  }
}

}  // namespace hysparse::cuda
