#include "checkpoint/gguf/blocks.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/codes.h"
#include "base/parallel.h"
#include "checkpoint/stored_fp4.h"

namespace hysparse::gguf {

// Where one block goes. It is one group of a Matrix.
struct Block {
  uint8_t* __restrict codes;
  float* scale;
  float* offset;
  int8_t* __restrict subscales;
  int8_t* __restrict suboffsets;
};

namespace {

constexpr int kLargestBlock = 256;

float half_at(const uint8_t* bytes) {
  float value = 0;
  decode(DType::f16, bytes, 1, &value);
  return value;
}

// Most types keep the lowest field of each of `Width` bytes first, then the next field of each, and so on.
// This puts `Count` such fields at bit `Shift` of the codes.
template <int Bits, int Width, int Count, int Shift = 0>
void spread(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (int first = 0; first < Count; bytes += Width) {
    for (int bit = 0; bit < 8; bit += Bits, first += Width) {
      for (int i = 0; i < Width; ++i) codes[first + i] |= (bytes[i] >> bit & ((1 << Bits) - 1)) << Shift;
    }
  }
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <bool Offset, bool FifthBit>
void unpack_small(const uint8_t* bytes, const Block& block) {
  *block.scale = half_at(bytes);
  if (Offset) *block.offset = half_at(bytes + 2);
  bytes += Offset ? 4 : 2;
  if (FifthBit) spread<1, 1, 32, 4>(bytes, block.codes);
  spread<4, 16, 32>(bytes + (FifthBit ? 4 : 0), block.codes);
}

void unpack_q8(const uint8_t* bytes, const Block& block) {
  *block.scale = half_at(bytes);
  std::memcpy(block.codes, bytes + 2, 32);
}

void unpack_q2_k(const uint8_t* bytes, const Block& block) {
  for (int i = 0; i < 16; ++i) {
    block.subscales[i] = static_cast<int8_t>(bytes[i] & 15);
    block.suboffsets[i] = static_cast<int8_t>(bytes[i] >> 4);
  }
  spread<2, 32, 256>(bytes + 16, block.codes);
  *block.scale = half_at(bytes + 80);
  *block.offset = -half_at(bytes + 82);
}

void unpack_q3_k(const uint8_t* bytes, const Block& block) {
  spread<1, 32, 256, 2>(bytes, block.codes);
  spread<2, 32, 256>(bytes + 32, block.codes);
  for (uint8_t& code : std::span(block.codes, 256)) code += centre_of(DType::int4) - 4;
  uint8_t scales[16] = {};
  spread<4, 8, 16>(bytes + 96, scales);
  spread<2, 4, 16, 4>(bytes + 104, scales);
  for (int i = 0; i < 16; ++i) block.subscales[i] = static_cast<int8_t>(scales[i] - 32);
  *block.scale = half_at(bytes + 108);
}

// Q4_K and Q5_K.
template <bool FifthBit>
void unpack_k(const uint8_t* bytes, const Block& block) {
  *block.scale = half_at(bytes);
  *block.offset = -half_at(bytes + 2);
  const uint8_t* packed = bytes + 4;
  for (int i = 0; i < 4; ++i) {
    block.subscales[i] = static_cast<int8_t>(packed[i] & 63);
    block.suboffsets[i] = static_cast<int8_t>(packed[4 + i] & 63);
    block.subscales[4 + i] = static_cast<int8_t>((packed[8 + i] & 15) | packed[i] >> 6 << 4);
    block.suboffsets[4 + i] = static_cast<int8_t>(packed[8 + i] >> 4 | packed[4 + i] >> 6 << 4);
  }
  if (FifthBit) spread<1, 32, 256, 4>(bytes + 16, block.codes);
  spread<4, 32, 256>(bytes + (FifthBit ? 48 : 16), block.codes);
}

void unpack_q6_k(const uint8_t* bytes, const Block& block) {
  spread<4, 64, 256>(bytes, block.codes);
  spread<2, 32, 256, 4>(bytes + 128, block.codes);
  std::memcpy(block.subscales, bytes + 192, 16);
  *block.scale = half_at(bytes + 208);
}

void unpack_iq4_xs(const uint8_t* bytes, const Block& block) {
  *block.scale = half_at(bytes);
  uint8_t scales[8] = {};
  spread<2, 1, 8, 4>(bytes + 2, scales);
  spread<4, 1, 8>(bytes + 4, scales);
  for (int i = 0; i < 8; ++i) block.subscales[i] = static_cast<int8_t>(scales[i] - 32);
  spread<4, 16, 256>(bytes + 8, block.codes);
}

void unpack_mxfp4(const uint8_t* bytes, const Block& block) {
  *block.scale = power_of_two(bytes[0]);
  spread<4, 16, 32>(bytes + 1, block.codes);
}

void unpack_nvfp4(const uint8_t* bytes, const Block& block) {
  *block.scale = 1;
  for (int i = 0; i < 4; ++i)
    block.subscales[i] = static_cast<int8_t>(bytes[i] == 0x7f ? 0 : bytes[i] & 0x7f);
  spread<4, 8, 64>(bytes + 4, block.codes);
}

constexpr MatrixFormat format_of(DType type, int group, int subgroup = 0, Offsets offsets = Offsets::none) {
  return {.type = type, .group = group, .subgroup = subgroup, .offsets = offsets};
}

constexpr BlockType refused(uint32_t id, std::string_view name, int size, int bytes,
                            std::string_view nearest) {
  return {id, name, size, bytes, {}, nullptr, nearest};
}

constexpr std::array kTypes{
    BlockType{0, "F32", 1, 4, {DType::f32}},
    BlockType{1, "F16", 1, 2, {DType::f16}},
    BlockType{30, "BF16", 1, 2, {DType::bf16}},
    BlockType{2, "Q4_0", 32, 18, format_of(DType::int4, 32), unpack_small<false, false>},
    BlockType{3, "Q4_1", 32, 20, format_of(DType::int4, 32, 0, Offsets::added), unpack_small<true, false>},
    BlockType{6, "Q5_0", 32, 22, format_of(DType::int5, 32), unpack_small<false, true>},
    BlockType{7, "Q5_1", 32, 24, format_of(DType::int5, 32, 0, Offsets::added), unpack_small<true, true>},
    BlockType{8, "Q8_0", 32, 34, format_of(DType::int8, 32), unpack_q8},
    BlockType{10, "Q2_K", 256, 84, format_of(DType::int4, 256, 16, Offsets::added), unpack_q2_k},
    BlockType{11, "Q3_K", 256, 110, format_of(DType::int4, 256, 16), unpack_q3_k},
    BlockType{12, "Q4_K", 256, 144, format_of(DType::int4, 256, 32, Offsets::added), unpack_k<false>},
    BlockType{13, "Q5_K", 256, 176, format_of(DType::int5, 256, 32, Offsets::added), unpack_k<true>},
    BlockType{14, "Q6_K", 256, 210, format_of(DType::int6, 256, 16), unpack_q6_k},
    BlockType{20, "IQ4_NL", 32, 18, format_of(DType::nonlinear4, 32), unpack_small<false, false>},
    BlockType{23, "IQ4_XS", 256, 136, format_of(DType::nonlinear4, 256, 32), unpack_iq4_xs},
    BlockType{39, "MXFP4", 32, 17, format_of(DType::fp4, 32), unpack_mxfp4},
    BlockType{40, "NVFP4", 64, 36, format_of(DType::fp4, 64, 16), unpack_nvfp4},
    refused(16, "IQ2_XXS", 256, 66, "Q2_K"),
    refused(17, "IQ2_XS", 256, 74, "Q2_K"),
    refused(22, "IQ2_S", 256, 82, "Q2_K"),
    refused(18, "IQ3_XXS", 256, 98, "Q3_K_M"),
    refused(21, "IQ3_S", 256, 110, "Q3_K_M"),
    refused(19, "IQ1_S", 256, 50, "Q2_K"),
    refused(29, "IQ1_M", 256, 56, "Q2_K"),
    refused(34, "TQ1_0", 256, 54, "Q2_K"),
    refused(35, "TQ2_0", 256, 66, "Q2_K"),
    refused(41, "Q1_0", 128, 18, "Q2_K"),
    refused(42, "Q2_0", 64, 18, "Q2_K"),
    refused(43, "F8_E4M3", 1, 1, "Q8_0"),
};

void unpack_blocks(const BlockType& type, const uint8_t* bytes, int64_t first, int64_t end, Matrix& matrix,
                   std::byte* data) {
  const int64_t subgroups = type.format.subgroup != 0 ? type.size / type.format.subgroup : 0;
  const auto at = [](auto& values, int64_t index) { return values.empty() ? nullptr : &values[index]; };
  std::array<uint8_t, kLargestBlock> codes{};
  for (int64_t index = first; index < end; ++index, bytes += type.bytes) {
    std::fill_n(codes.begin(), type.size, 0);
    type.unpack(bytes, {codes.data(), &matrix.scales[index], at(matrix.offsets, index),
                        at(matrix.subscales, index * subgroups), at(matrix.suboffsets, index * subgroups)});
    pack_codes(type.format.type, codes.data(), type.size,
               data + bytes_of(type.format.type, index * type.size));
  }
}

}  // namespace

const BlockType* find_type(uint32_t id) {
  const auto* found = std::ranges::find(kTypes, id, &BlockType::id);
  return found != kTypes.end() ? found : nullptr;
}

const BlockType& supported_type(const StoredTensor& tensor) {
  const BlockType& type = *std::ranges::find(kTypes, tensor.dtype, &BlockType::name);
  if (type.nearest.empty()) return type;
  tensor.refuse("has the type ", type.name,
                ", which is not supported. Take a file without such tensors; the nearest is ", type.nearest);
}

Matrix read_rows(const StoredTensor& tensor, int64_t first, MatrixShape shape) {
  const BlockType& type = supported_type(tensor);
  const int64_t blocks = shape.elements() / type.size;
  const int64_t start = tensor.offset + first / type.size * type.bytes;
  Matrix matrix{shape, type.format};
  if (type.unpack == nullptr) {
    matrix.data = tensor.file->borrow(start, blocks * type.bytes);
    return matrix;
  }
  std::byte* data = matrix.allocate();
  in_parallel(blocks, type.size, [&](int64_t begin, int64_t end) {
    const int64_t at_once = kResidentBytes / type.bytes;
    for (int64_t block = begin; block < end; block += at_once) {
      const int64_t count = std::min(at_once, end - block);
      const auto bytes = tensor.file->borrow(start + block * type.bytes, count * type.bytes);
      unpack_blocks(type, reinterpret_cast<const uint8_t*>(bytes.get()), block, block + count, matrix, data);
    }
  });
  return matrix;
}

}  // namespace hysparse::gguf
