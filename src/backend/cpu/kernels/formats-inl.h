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

constexpr int kPrefetchBytes = 2048;

HWY_INLINE void prefetch_word_row(const std::byte* row, int ahead) {
  hwy::Prefetch(row + ahead);
  hwy::Prefetch(row + ahead + kWordRowBytes / 2);
}

template <typename Stored>
HWY_INLINE Ints load_widened(const std::byte* source) {
  const auto stored = hn::LoadU(hn::Rebind<Stored, FloatTag>(), reinterpret_cast<const Stored*>(source));
  return hn::PromoteTo(kInts, stored);
}

// Elements from `at` on of an array of 8 bits or more.
HWY_INLINE Floats load_as(DType type, const std::byte* array, int64_t at) {
  if (type == DType::f32) return load(reinterpret_cast<const float*>(array) + at);
  if (type == DType::fp8) return fp8_to_floats(hn::ShiftLeft<24>(load_widened<uint8_t>(array + at)));
  if (type == DType::bf16)
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(load_widened<uint16_t>(array + 2 * at)));
  if (type == DType::int8) return hn::ConvertTo(kFloats, load_widened<int8_t>(array + at));
  const auto* halves = reinterpret_cast<const hwy::float16_t*>(array) + at;
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::float16_t, FloatTag>(), halves));
}

// The weights of one of the inputs in a row of words of a float type.
template <DType Type>
HWY_INLINE Floats load_weights(const std::byte* row, int input, int output) {
  if constexpr (Type == DType::bf16) {
    const Ints words = hn::LoadU(kInts, reinterpret_cast<const int32_t*>(row) + output);
    return hn::BitCast(kFloats,
                       input == 0 ? hn::ShiftLeft<16>(words) : hn::And(words, hn::Set(kInts, -0x10000)));
  } else {
    return load_as(Type, row, input * kPanelWidth + output);
  }
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
