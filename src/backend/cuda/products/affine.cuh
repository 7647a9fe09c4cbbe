// Reading packed weights whose values need more than one bf16 scale for every 32 columns: offsets, subgroups,
// five or six bits, or a table.
//
// After a block's codes come its subscales and its suboffsets, each as [subgroup, 8] pairs of bytes for a
// lane's two rows. A tile has a record for each group: 8 pairs of f16 scales, then 8 of f16 offsets or of
// INT8 zero points. A power of two for each row keeps those within f16.
#pragma once

#include "backend/cuda/products/blocks.cuh"

namespace hysparse::cuda {

constexpr int kRecordRoom = 64;

// Of a lane's two rows, for one step's columns: value = (the code, less its centre) * scale + offset.
struct Affine {
  float2 scale;
  float2 offset;
};

// The same, as it is stored. Loading it apart from using it hides the wait.
struct StoredAffine {
  uint32_t scales;
  uint32_t offsets;
  uint32_t subscales;
  uint32_t suboffsets;

  __device__ static StoredAffine load(const WeightView& weight, const std::byte* tail,
                                      const std::byte* record, int pair, int step) {
    const auto* words = reinterpret_cast<const uint32_t*>(record) + pair;
    const auto* bytes =
        reinterpret_cast<const uint16_t*>(tail) + (weight.subgroup == 16 ? step : step / 2) * 8 + pair;
    const bool added = weight.offsets == Offsets::added;
    StoredAffine stored{words[0], words[added ? 8 : 0], 0x0101, added ? 0x0101U : 0};
    if (weight.subgroup != 0) stored.subscales = bytes[0];
    if (weight.subgroup != 0 && added) stored.suboffsets = bytes[weight.subgroup == 16 ? 32 : 16];
    if (weight.offsets == Offsets::zero_points)
      stored.suboffsets = reinterpret_cast<const uint16_t*>(record)[16 + pair];
    return stored;
  }

  // For codes that come with `bias` added.
  __device__ __forceinline__ Affine widen(const WeightView& weight, bool tabled, float bias = 0) const {
    const auto halves = [](uint32_t word) {
      return float2{__half2float(__ushort_as_half(word)), __half2float(__ushort_as_half(word >> 16))};
    };
    const auto integers = [](uint32_t word) {
      return float2{static_cast<float>(static_cast<int8_t>(word)),
                    static_cast<float>(static_cast<int8_t>(word >> 8))};
    };
    float2 own = integers(subscales);
    if (tabled && weight.type == DType::fp4 && weight.subgroup != 0)
      own = {value_of(DType::fp8, subscales & 0xff), value_of(DType::fp8, subscales >> 8)};
    const float2 scale{halves(scales).x * own.x, halves(scales).y * own.y};
    if (tabled) return {scale, {0, 0}};
    // Added offsets are stored negated, so that they count as zero points do.
    const float lift = weight.lift - bias;
    return {scale,
            {fmaf(-halves(offsets).x, integers(suboffsets).x, lift * scale.x),
             fmaf(-halves(offsets).y, integers(suboffsets).y, lift * scale.y)}};
  }
};

// Tiles are counted through all the matrices.
__device__ inline const std::byte* record_at(const WeightView& weight, int tile, int col) {
  return weight.group_scales + (int64_t{tile} * weight.groups + group_at(weight, col)) * weight.record_bytes;
}

// One lane's share of a block. Of the four lanes with the same rows, each has the factors of one step.
// DType::nonlinear4 stands for any table.
template <DType kType_>
struct AffineFragment {
  static constexpr DType kType = kType_;
  static constexpr bool kAffine = true;
  static constexpr bool kTabled = has_table(kType);
  static constexpr int kPieces = kType == DType::int8 ? 2 : 1;
  static constexpr int kHighBits = bits_of(kType) % 4;
  static constexpr int kMostBytes = block_bytes(kType) + 128;
  static constexpr int kStagedBytes = 2 * kRecordRoom;
  static constexpr float kBias = centre_of(kType) != 0 ? 128 + centre_of(kType) : 0;

  uint32_t words[4 * kPieces];
  uint32_t high[2];
  StoredAffine stored;
  uint32_t scales;  // in bf16
  uint32_t offsets;

  __device__ static bool grouped(const WeightView& /*weight*/) { return true; }
  __device__ static int stride(const WeightView& weight) { return weight.block_stride; }

  __device__ void load_piece(const std::byte* block, int piece) {
    load_lane_piece(block, piece, words);
    if constexpr (kHighBits == 1) high[0] = reinterpret_cast<const uint32_t*>(block + kPieceBytes)[lane_id()];
    if constexpr (kHighBits == 2) {
      const uint2 bits = reinterpret_cast<const uint2*>(block + kPieceBytes)[lane_id()];
      high[0] = bits.x;
      high[1] = bits.y;
    }
  }

  __device__ void load(const std::byte* block) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) load_piece(block, piece);
  }

  __device__ void load_scales(const WeightView& weight, const std::byte* block, int tile, int index) {
    load_from(weight, block, record_at(weight, tile, index * kBlockCols + lane_id() % 4 / 2 * 32));
  }

  // From what a ScaleCopier left in shared memory.
  __device__ void load_scales(const WeightView& weight, const std::byte* block, const std::byte* staged) {
    load_from(weight, block, staged + lane_id() % 4 / 2 * kRecordRoom);
  }

  // The codes' values plus kBias, exactly.
  __device__ __forceinline__ void decode_codes(const WeightView& weight, int step,
                                               uint32_t (&left)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i += kTabled ? 2 : 1) {
      const int pair = 4 * step + i;
      if constexpr (kTabled) {
        const uint32_t nibbles = words[step] >> 8 * i;
        const uint32_t sides = mask_into(nibbles >> 1, 0x4444, 0x3210);
        const auto look_up = [&](const uint32_t* bytes) {
          return __byte_perm(__byte_perm(bytes[0], bytes[1], nibbles),
                             __byte_perm(bytes[2], bytes[3], nibbles), sides);
        };
        const uint32_t low = look_up(weight.table);
        const uint32_t top = look_up(weight.table + 4);
        left[i] = __byte_perm(low, top, 0x5140);
        left[i + 1] = __byte_perm(low, top, 0x7362);
      } else if constexpr (kType == DType::int8) {
        left[i] = decode_pair<kType>(words[pair / 2], pair % 2);
      } else {
        left[i] = mask_into(words[step] >> 4 * i, 0x000f000f, kBf16Of128);
        if constexpr (kHighBits != 0) {
          const int bit = pair * kHighBits % 16;
          const uint32_t word = high[pair * kHighBits / 16];
          left[i] = mask_into(bit < 4 ? word << (4 - bit) : word >> (bit - 4),
                              kHighBits == 1 ? 0x00100010 : 0x00300030, left[i]);
        }
      }
    }
  }

  // The steps go in order, and the whole warp takes them together.
  __device__ __forceinline__ void decode(const WeightView& weight, int step, bool /*grouped*/,
                                         uint32_t (&left)[4]) {
    if (step == 0) {
      const Affine own = stored.widen(weight, kTabled);
      scales = pack_pair(own.scale.x, own.scale.y);
      offsets = pack_pair(own.offset.x, own.offset.y);
    }
    const int owner = lane_id() / 4 * 4 + step;
    const uint32_t scale = __shfl_sync(kAllLanes, scales, owner);
    const uint32_t offset = kTabled ? 0 : __shfl_sync(kAllLanes, offsets, owner);
    decode_codes(weight, step, left);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t row = i % 2 == 0 ? 0x1010 : 0x3232;
      if (kBias != 0)
        left[i] =
            multiply_add_pairs(left[i], kBf16OfOne, 0x80008000 | kBf16Of128 | 0x10001 * centre_of(kType));
      left[i] = multiply_add_pairs(left[i], __byte_perm(scale, 0, row), __byte_perm(offset, 0, row));
    }
  }

 private:
  __device__ void load_from(const WeightView& weight, const std::byte* block, const std::byte* record) {
    stored = StoredAffine::load(weight, block + block_bytes(kType), record, lane_id() / 4, lane_id() % 4);
  }
};

// Calls `use` with a std::type_identity of the fragment that reads a packed matrix.
#pragma nv_exec_check_disable
template <typename Use>
__host__ __device__ __forceinline__ void with_fragment(const WeightView& weight, Use use) {
  switch (weight.type) {
    case DType::bf16: return use(std::type_identity<Fragment<DType::bf16>>());
    case DType::fp8: return use(std::type_identity<Fragment<DType::fp8>>());
    case DType::int4:
      if (!weight.affine) return use(std::type_identity<Fragment<DType::int4>>());
      return use(std::type_identity<AffineFragment<DType::int4>>());
    case DType::int5: return use(std::type_identity<AffineFragment<DType::int5>>());
    case DType::int6: return use(std::type_identity<AffineFragment<DType::int6>>());
    case DType::int8:
      if (!weight.affine) return use(std::type_identity<Fragment<DType::int8>>());
      return use(std::type_identity<AffineFragment<DType::int8>>());
    default: return use(std::type_identity<AffineFragment<DType::nonlinear4>>());
  }
}

// Where a lane keeps element `second` of its pair `pair`: the word and the bit of the code, or its low four.
__device__ inline int2 place_of(DType type, int pair, int second) {
  if (has_table(type)) return {pair / 4, pair % 4 * 8 + 4 * second};
  const int bit = pair * (bits_of(type) < 8 ? 4 : bits_of(type));
  return {bit / 16, bit % 16 + 16 * second};
}

// Likewise of the further bits of INT5 and INT6.
__device__ inline int2 high_place_of(DType type, int pair, int second) {
  const int bit = pair * (bits_of(type) % 4);
  return {bit / 16, bit % 16 + 16 * second};
}

}  // namespace hysparse::cuda
