#pragma once

#include <cstdint>
#include <span>

namespace hysparse {

enum class DType {
  f32,
  f16,
  bf16,
  fp8,  // E4M3, saturating at ±448
  int8,
  int4,  // value + 8 in a nibble, the even element in the low one
  fp4,   // E2M1, likewise
  // Only for weights. See base/codes.h.
  int5,
  int6,
  nonlinear4,  // an index into kNonlinear4
};

constexpr int bits_of(DType type) {
  switch (type) {
    case DType::f32: return 32;
    case DType::f16:
    case DType::bf16: return 16;
    case DType::fp8:
    case DType::int8: return 8;
    case DType::int6: return 6;
    case DType::int5: return 5;
    case DType::int4:
    case DType::nonlinear4:
    case DType::fp4: return 4;
  }
  return 0;
}

constexpr int64_t bytes_of(DType type, int64_t count) { return (count * bits_of(type) + 7) / 8; }

const char* name_of(DType type);

// Converts `count` elements to and from floats. Encoding rounds to nearest, ties to even.
void decode(DType type, const void* source, int64_t count, float* target);
void encode(DType type, const float* source, int64_t count, void* target);

float round_to(DType type, float value);

// NVFP4 is E2M1 with an E4M3 scale for each block. Its values are exact in bf16.
constexpr int kNvfp4Block = 16;
void round_to_nvfp4(std::span<float> values);

}  // namespace hysparse
