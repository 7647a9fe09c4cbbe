// Stored numbers to floats, exactly.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

constexpr int kWordRowBytes = kPanelWidth * 4;

template <DType Type>
constexpr int kPerWord = 32 / bits_of(Type);

// Of a byte in the top of each lane. No step makes a subnormal f32, on which some CPUs are very slow.
HWY_INLINE Floats fp8_to_floats(Ints top) {
  const Ints fields = hn::And(hn::ShiftRight<4>(top), hn::Set(kInts, 0x7f << 20));
  const Floats as_normal = hn::BitCast(kFloats, hn::Add(fields, hn::Set(kInts, 120 << 23)));
  const Floats magnitude = hn::Min(as_normal, hn::MulAdd(as_normal, splat(2), splat(-0x1p-6F)));
  return hn::CopySignToAbs(magnitude, hn::BitCast(kFloats, top));
}

// Of a nibble, likewise.
HWY_INLINE Floats fp4_to_floats(Ints top) {
  const Ints fields = hn::And(hn::ShiftRight<6>(top), hn::Set(kInts, 7 << 22));
  const Floats as_normal = hn::BitCast(kFloats, hn::Add(fields, hn::Set(kInts, 126 << 23)));
  const Floats magnitude = hn::Min(as_normal, hn::MulAdd(as_normal, splat(2), splat(-1)));
  return hn::CopySignToAbs(magnitude, hn::BitCast(kFloats, top));
}

// The first bit of an input in a panel's word.
constexpr int nibble_at(int input) { return input % 4 * 8 + input / 4 * 4; }

template <typename Stored>
HWY_INLINE Ints load_widened(const std::byte* source) {
  const auto stored = hn::LoadU(hn::Rebind<Stored, FloatTag>(), reinterpret_cast<const Stored*>(source));
  return hn::PromoteTo(kInts, stored);
}

// Elements from `at` on of an array of f32, bf16 or fp8.
HWY_INLINE Floats load_as(DType type, const std::byte* array, int64_t at) {
  if (type == DType::f32) return load(reinterpret_cast<const float*>(array) + at);
  if (type == DType::fp8) return fp8_to_floats(hn::ShiftLeft<24>(load_widened<uint8_t>(array + at)));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(load_widened<uint16_t>(array + 2 * at)));
}

HWY_INLINE Floats load_scales(const Panel& panel, int group, int output) {
  const int at = group * kPanelWidth + output;
  return panel.scale_type == DType::bf16 ? load_as(DType::bf16, panel.scales, at)
                                         : load_as(DType::f32, panel.scales, at);
}

// The weights, before their scales, of one of the inputs in a row of words.
template <DType Type>
HWY_INLINE Floats load_weights(const std::byte* row, int input, int output) {
  if constexpr (Type == DType::f32) {
    return load_as(Type, row, output);
  } else if constexpr (Type == DType::f16) {
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(row) + input * kPanelWidth + output;
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::float16_t, FloatTag>(), halves));
  } else {
    const Ints words = hn::LoadU(kInts, reinterpret_cast<const int32_t*>(row) + output);
    if constexpr (Type == DType::bf16) {
      return hn::BitCast(kFloats,
                         input == 0 ? hn::ShiftLeft<16>(words) : hn::And(words, hn::Set(kInts, -0x10000)));
    } else if constexpr (Type == DType::fp8) {
      return fp8_to_floats(hn::ShiftLeftSame(words, 24 - 8 * input));
    } else if constexpr (Type == DType::int8) {
      return hn::ConvertTo(kFloats, hn::ShiftRight<24>(hn::ShiftLeftSame(words, 24 - 8 * input)));
    } else if constexpr (Type == DType::fp4) {
      return fp4_to_floats(hn::ShiftLeftSame(words, 28 - nibble_at(input)));
    } else {
      const Ints signed_nibbles = hn::Xor(words, hn::Set(kInts, static_cast<int32_t>(0x88888888)));
      return hn::ConvertTo(kFloats,
                           hn::ShiftRight<28>(hn::ShiftLeftSame(signed_nibbles, 28 - nibble_at(input))));
    }
  }
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
