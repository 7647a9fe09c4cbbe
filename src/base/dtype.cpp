#include "base/dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/codes.h"

namespace hysparse {
namespace {

// A float narrower than f32, with subnormals. Encoding saturates at `Largest`.
template <typename Bits, int Mantissa, int Bias, unsigned Largest>
struct SmallFloat {
  static constexpr int kSignShift = std::bit_width(Largest);
  static constexpr uint32_t kMagnitude = (1U << kSignShift) - 1;
  static constexpr int kDropped = 23 - Mantissa;
  static constexpr float kRebias = std::bit_cast<float>(uint32_t{254 - Bias} << 23);
  static constexpr float kSmallest = std::bit_cast<float>(uint32_t{128 - Bias - Mantissa} << 23);

  static float decode(Bits bits) {
    const uint32_t magnitude = bits & kMagnitude;
    float value = std::numeric_limits<float>::quiet_NaN();
    if (magnitude < (1U << Mantissa)) {
      value = static_cast<float>(magnitude) * kSmallest;
    } else if (magnitude <= Largest) {
      value = std::bit_cast<float>(magnitude << kDropped) * kRebias;
    }
    return (bits >> kSignShift) != 0 ? -value : value;
  }

  static Bits encode(float value) {
    if (std::isnan(value)) return kMagnitude;
    const auto bits = std::bit_cast<uint32_t>(std::fabs(value));
    const uint32_t rounded = (bits + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1)) >> kDropped;
    const uint32_t magnitude = std::fabs(value) < kSmallest * (1 << Mantissa)
                                   ? static_cast<uint32_t>(std::rint(std::fabs(value) / kSmallest))
                                   : std::min(rounded - ((127U - Bias) << Mantissa), Largest);
    return static_cast<Bits>(magnitude | (std::signbit(value) ? 1U << kSignShift : 0));
  }
};

using Half = SmallFloat<uint16_t, 10, 15, 0x7bff>;
using Fp8 = SmallFloat<uint8_t, 3, 7, 0x7e>;
using Fp4 = SmallFloat<uint8_t, 1, 1, 7>;

float decode_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t encode_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

// NaN gives the lowest. Adding and subtracting rounds without a call.
int round_within(float value, float limit) {
  constexpr float kRounder = 0x1.8p23F;
  return static_cast<int>(std::min(std::max(-limit, value), limit - 1) + kRounder - kRounder);
}

int nearest_nonlinear4(float value) {
  const auto distance = [&](int8_t level) { return std::fabs(static_cast<float>(level) - value); };
  return static_cast<int>(std::ranges::min_element(kNonlinear4, {}, distance) - kNonlinear4.begin());
}

// Through memcpy, since tensors in a file need not be aligned.
template <typename From, typename To, typename Convert>
void convert(const void* source, int64_t count, void* target, Convert function) {
  for (int64_t i = 0; i < count; ++i) {
    From from;
    std::memcpy(&from, static_cast<const char*>(source) + i * sizeof(From), sizeof(From));
    const auto to = static_cast<To>(function(from));
    std::memcpy(static_cast<char*>(target) + i * sizeof(To), &to, sizeof(To));
  }
}

constexpr int64_t kCodesAtOnce = 256;

template <typename Decode>
void decode_codes(DType type, const void* source, int64_t count, float* target, Decode value_of) {
  uint8_t codes[kCodesAtOnce];
  for (int64_t first = 0; first < count; first += kCodesAtOnce) {
    const int64_t size = std::min(kCodesAtOnce, count - first);
    unpack_codes(type, static_cast<const std::byte*>(source) + bytes_of(type, first), size, codes);
    for (int64_t i = 0; i < size; ++i) target[first + i] = static_cast<float>(value_of(codes[i]));
  }
}

template <typename Encode>
void encode_codes(DType type, const float* source, int64_t count, void* target, Encode code_of) {
  uint8_t codes[kCodesAtOnce];
  for (int64_t first = 0; first < count; first += kCodesAtOnce) {
    const int64_t size = std::min(kCodesAtOnce, count - first);
    for (int64_t i = 0; i < size; ++i) codes[i] = static_cast<uint8_t>(code_of(source[first + i]));
    pack_codes(type, codes, size, static_cast<std::byte*>(target) + bytes_of(type, first));
  }
}

constexpr auto kSame = [](auto value) { return value; };

}  // namespace

const char* name_of(DType type) {
  switch (type) {
    case DType::f32: return "f32";
    case DType::f16: return "f16";
    case DType::bf16: return "bf16";
    case DType::fp8: return "fp8";
    case DType::int8: return "int8";
    case DType::int4: return "int4";
    case DType::fp4: return "fp4";
    case DType::int5: return "int5";
    case DType::int6: return "int6";
    case DType::nonlinear4: return "nonlinear4";
  }
  return "";
}

void decode(DType type, const void* source, int64_t count, float* target) {
  switch (type) {
    case DType::f32: return convert<float, float>(source, count, target, kSame);
    case DType::f16: return convert<uint16_t, float>(source, count, target, Half::decode);
    case DType::bf16: return convert<uint16_t, float>(source, count, target, decode_bf16);
    case DType::fp8: return convert<uint8_t, float>(source, count, target, Fp8::decode);
    case DType::int8: return convert<int8_t, float>(source, count, target, kSame);
    case DType::int4:
    case DType::int5:
    case DType::int6:
      return decode_codes(type, source, count, target,
                          [zero = centre_of(type)](int code) { return code - zero; });
    case DType::fp4: return decode_codes(type, source, count, target, Fp4::decode);
    case DType::nonlinear4:
      return decode_codes(type, source, count, target, [](int code) { return kNonlinear4[code]; });
  }
}

void encode(DType type, const float* source, int64_t count, void* target) {
  switch (type) {
    case DType::f32: return convert<float, float>(source, count, target, kSame);
    case DType::f16: return convert<float, uint16_t>(source, count, target, Half::encode);
    case DType::bf16: return convert<float, uint16_t>(source, count, target, encode_bf16);
    case DType::fp8: return convert<float, uint8_t>(source, count, target, Fp8::encode);
    case DType::int8:
      return convert<float, int8_t>(source, count, target, [](float x) { return round_within(x, 128); });
    case DType::int4:
    case DType::int5:
    case DType::int6:
      return encode_codes(type, source, count, target, [zero = centre_of(type)](float x) {
        return round_within(x, static_cast<float>(zero)) + zero;
      });
    case DType::fp4: return encode_codes(type, source, count, target, Fp4::encode);
    case DType::nonlinear4: return encode_codes(type, source, count, target, nearest_nonlinear4);
  }
}

float round_to(DType type, float value) {
  uint32_t bits = 0;
  encode(type, &value, 1, &bits);
  decode(type, &bits, 1, &value);
  return value;
}

void round_to_nvfp4(std::span<float> values) {
  for (size_t first = 0; first < values.size(); first += kNvfp4Block) {
    const std::span<float> block = values.subspan(first, kNvfp4Block);
    float largest = 0;
    for (const float value : block) largest = std::max(largest, std::fabs(value));
    const float scale = Fp8::decode(Fp8::encode(std::max(largest / 6, Fp8::kSmallest)));
    for (float& value : block) {
      if (!std::isnan(value)) value = Fp4::decode(Fp4::encode(value / scale)) * scale;
    }
  }
}

}  // namespace hysparse
