#include "base/codes.h"

#include <cstring>

namespace hysparse {
namespace {

constexpr int kQuads = kCodeBlock / 4;

template <int Bits>
void pack_blocks(const uint8_t* codes, int64_t count, std::byte* target) {
  for (int64_t first = 0; first < count; first += kCodeBlock, target += sizeof(uint32_t) * Bits) {
    uint32_t quads[kQuads];
    uint32_t block[Bits] = {};
    std::memcpy(quads, codes + first, sizeof(quads));
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) {
      block[quad / 2] |= (quads[quad] & 0x0f0f0f0f) << quad % 2 * 4;
      block[4 + quad * (Bits - 4) / 8] |= (quads[quad] >> 4 & 0x03030303) << quad * (Bits - 4) % 8;
    }
    std::memcpy(target, block, sizeof(block));
  }
}

template <int Bits>
void unpack_blocks(const std::byte* source, int64_t count, uint8_t* codes) {
  for (int64_t first = 0; first < count; first += kCodeBlock, source += sizeof(uint32_t) * Bits) {
    uint32_t quads[kQuads];
    uint32_t block[Bits];
    std::memcpy(block, source, sizeof(block));
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) quads[quad] = quad_of(block, Bits, quad);
    std::memcpy(codes + first, quads, sizeof(quads));
  }
}

}  // namespace

void pack_codes(DType type, const uint8_t* codes, int64_t count, std::byte* target) {
  if (type == DType::int5) return pack_blocks<5>(codes, count, target);
  if (type == DType::int6) return pack_blocks<6>(codes, count, target);
  if (bits_of(type) == 8) return static_cast<void>(std::memcpy(target, codes, count));
  for (int64_t i = 0; i < count / 2; ++i) target[i] = std::byte(codes[2 * i] | codes[2 * i + 1] << 4);
  if (count % 2 != 0) target[count / 2] = std::byte(codes[count - 1] | centre_of(type) << 4);
}

void unpack_codes(DType type, const std::byte* source, int64_t count, uint8_t* codes) {
  if (type == DType::int5) return unpack_blocks<5>(source, count, codes);
  if (type == DType::int6) return unpack_blocks<6>(source, count, codes);
  if (bits_of(type) == 8) return static_cast<void>(std::memcpy(codes, source, count));
  for (int64_t i = 0; i < count; ++i) codes[i] = std::to_integer<uint8_t>(source[i / 2] >> i % 2 * 4) & 15;
}

}  // namespace hysparse
