// The stored bits of weights of up to eight bits. Unpacked, each takes a byte.
#pragma once

#include <array>
#include <cstddef>

#include "base/dtype.h"

namespace hysparse {

// INT5 and INT6 come in blocks of this many: four words of low nibbles, then a word for each further bit.
// Byte b of every word belongs to elements b, b + 4 and so on, so a shift and a mask give four in a row.
constexpr int kCodeBlock = 32;

// The code of zero.
constexpr int centre_of(DType type) {
  return type == DType::int4 || type == DType::int5 || type == DType::int6 ? 1 << (bits_of(type) - 1) : 0;
}

constexpr bool has_table(DType type) { return type == DType::fp4 || type == DType::nonlinear4; }

using Levels = std::array<int8_t, 16>;
constexpr Levels kDoubledFp4{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr Levels kNonlinear4{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// The codes of elements [4 * quad, 4 * quad + 4) of a block of INT5 or INT6, a byte each.
constexpr uint32_t quad_of(const uint32_t* block, int bits, int quad) {
  const int high_bits = bits - 4;
  const uint32_t high = block[4 + quad * high_bits / 8] >> quad * high_bits % 8;
  return (block[quad / 2] >> quad % 2 * 4 & 0x0f0f0f0fU) | (high & 0x01010101U * (2 * high_bits - 1)) << 4;
}

void pack_codes(DType type, const uint8_t* codes, int64_t count, std::byte* target);
void unpack_codes(DType type, const std::byte* source, int64_t count, uint8_t* codes);

}  // namespace hysparse
