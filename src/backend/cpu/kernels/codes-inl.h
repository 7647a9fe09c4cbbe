// Quantised panels as bytes and f32 factors, a chunk of inputs at a time. Every format then has the same
// form.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

constexpr int kChunk = 512;
constexpr int kHalfGroup = kInputGroup / 2;
constexpr int kQuadsInGroup = kInputGroup / 4;

// The bytes of the other types are below 64.
constexpr bool has_signed_bytes(DType type) { return type == DType::int8 || type == DType::nonlinear4; }
constexpr int kFp4Centre = 16;

constexpr int64_t group_bytes(DType type) { return int64_t{bits_of(type)} * kWordRowBytes; }

template <typename Tag>
HWY_INLINE hn::Vec<Tag> look_up(Tag tag, const Levels& levels, hn::Vec<Tag> indices) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  int32_t words[hn::MaxLanes(Tag())];
  hn::StoreU(indices, tag, words);
  for (int8_t& byte : std::span(reinterpret_cast<int8_t*>(words), sizeof(words))) byte = levels[byte];
  return hn::LoadU(tag, words);
#else
  return hn::TableLookupBytes(hn::LoadDup128(tag, reinterpret_cast<const int32_t*>(levels.data())), indices);
#endif
}

// For each output, the bytes of four inputs of the group that begins at `words`.
template <DType Type, typename Tag>
HWY_INLINE hn::Vec<Tag> load_quad(Tag tag, const std::byte* words, int quad, int output) {
  const auto* first = reinterpret_cast<const int32_t*>(words) + output;
  if constexpr (bits_of(Type) == 8) {
    return hn::LoadU(tag, first + quad * kPanelWidth);
  } else {
    const auto both = hn::LoadU(tag, first + quad / 2 * kPanelWidth);
    const auto low = hn::And(quad % 2 == 0 ? both : hn::ShiftRight<4>(both), hn::Set(tag, 0x0f0f0f0f));
    if constexpr (Type == DType::int4) {
      return low;
    } else if constexpr (has_table(Type)) {
      alignas(16) static constexpr Levels kLevels = [] {
        Levels levels = Type == DType::fp4 ? kDoubledFp4 : kNonlinear4;
        for (int8_t& level : levels)
          level = static_cast<int8_t>(level + (Type == DType::fp4 ? kFp4Centre : 0));
        return levels;
      }();
      return look_up(tag, kLevels, low);
    } else {
      constexpr int kHigh = bits_of(Type) - 4;
      const int bit = quad * kHigh % 8;
      const auto high = hn::LoadU(tag, first + (4 + quad * kHigh / 8) * kPanelWidth);
      const auto moved = bit < 4 ? hn::ShiftLeftSame(high, 4 - bit) : hn::ShiftRightSame(high, bit - 4);
      return hn::Or(low, hn::And(moved, hn::Set(tag, kHigh == 1 ? 0x10101010 : 0x30303030)));
    }
  }
}

// Memory for a chunk. The weight of an input is (its byte - shift) * scale + offset.
struct Chunk {
  // [unit, output], where a unit is 32 inputs, or 16 if `narrow`
  HWY_ALIGN float scales[kChunk / kHalfGroup][kPanelWidth];
  HWY_ALIGN float offsets[kChunk / kHalfGroup][kPanelWidth];
  HWY_ALIGN int32_t quads[kChunk / 4][kPanelWidth];
};

HWY_INLINE const std::byte* words_at(const Panel& panel, int input) {
  return panel.words + input / kInputGroup * group_bytes(panel.format.type);
}

template <DType Type>
HWY_NOINLINE void unpack_quads_as(const std::byte* words, int depth, Chunk& chunk) {
  for (int first = 0; 4 * first < depth; first += kQuadsInGroup, words += group_bytes(Type)) {
    for (int row = 0; row < bits_of(Type); ++row)
      prefetch_word_row(words + row * kWordRowBytes, kPrefetchBytes);
    for (int output = 0; output < kPanelWidth; output += kLanes) {
      Ints quads[kQuadsInGroup];
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuadsInGroup; ++quad)
        quads[quad] = load_quad<Type>(kInts, words, quad, output);
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuadsInGroup; ++quad)
        hn::Store(quads[quad], kInts, chunk.quads[first + quad] + output);
    }
  }
}

// Inputs [first, first + depth) in the layout of an INT8 panel.
HWY_INLINE const std::byte* unpack_quads(const Panel& panel, int first, int depth, Chunk& chunk) {
  const std::byte* words = words_at(panel, first);
  switch (panel.format.type) {
    case DType::int4: unpack_quads_as<DType::int4>(words, depth, chunk); break;
    case DType::int5: unpack_quads_as<DType::int5>(words, depth, chunk); break;
    case DType::int6: unpack_quads_as<DType::int6>(words, depth, chunk); break;
    case DType::fp4: unpack_quads_as<DType::fp4>(words, depth, chunk); break;
    case DType::nonlinear4: unpack_quads_as<DType::nonlinear4>(words, depth, chunk); break;
    default: return words;
  }
  return reinterpret_cast<const std::byte*>(chunk.quads);
}

constexpr int kPanelVectors = kPanelWidth / kLanes;
using PanelFloats = Floats[kPanelVectors];

// One row of [.., output]. It fetches the next panel's too.
HWY_INLINE void load_factors(const Panel& panel, DType type, const std::byte* array, int row,
                             PanelFloats& values) {
  const auto load_all = [&]<DType Type>() HWY_ATTR {
    const std::byte* source = array + bytes_of(Type, int64_t{row} * kPanelWidth);
    for (int byte = 0; byte < bytes_of(Type, kPanelWidth); byte += 64)
      __builtin_prefetch(source + panel.stride + byte, 0, 2);
#pragma GCC unroll 4
    for (int vector = 0; vector < kPanelVectors; ++vector)
      values[vector] = load_as(Type, source, vector * kLanes);
  };
  switch (type) {
    case DType::f16: return load_all.template operator()<DType::f16>();
    case DType::bf16: return load_all.template operator()<DType::bf16>();
    case DType::int8: return load_all.template operator()<DType::int8>();
    case DType::fp8: return load_all.template operator()<DType::fp8>();
    default: return load_all.template operator()<DType::f32>();
  }
}

HWY_NOINLINE void widen_factors(const Panel panel, int first, int depth, int shift, Chunk& chunk) {
  const MatrixFormat format = panel.format;
  const bool added = format.offsets == Offsets::added;
  const int unit = panel.narrow() ? kHalfGroup : kInputGroup;
  const int centre = format.type == DType::fp4 ? kFp4Centre : added ? 0 : centre_of(format.type);
  PanelFloats scales;
  PanelFloats offsets;
  PanelFloats lifts;  // times the scale, the rest of the offset
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    scales[vector] = offsets[vector] = splat(0);
    lifts[vector] = splat(static_cast<float>(shift - centre));
  }
  int group = first / format.group;
  const int subgroup_shift = format.subgroup == kHalfGroup ? 4 : 5;
  for (int at = first, index = 0, group_end = 0; at < first + round_up(depth, kInputGroup);
       at += unit, ++index) {
    if (at >= group_end && at < panel.depth) {
      load_factors(panel, panel.scales.type, panel.scales.groups, group, scales);
      if (format.type == DType::fp4) {
        for (Floats& scale : scales) scale = hn::Mul(scale, splat(0.5F));
      }
      if (added) load_factors(panel, panel.offsets.type, panel.offsets.groups, group, offsets);
      if (format.offsets == Offsets::zero_points) {
        load_factors(panel, DType::int8, panel.offsets.groups, group, lifts);
        for (Floats& lift : lifts) lift = hn::Sub(splat(static_cast<float>(shift - centre)), lift);
      }
      group_end = ++group * format.group;
    }
    prefetch_word_row(words_at(panel, first) + index * kWordRowBytes,
                      kPrefetchBytes);  // or memory would idle
    PanelFloats own_scales;
    PanelFloats own_offsets;
    for (int vector = 0; vector < kPanelVectors; ++vector)
      own_scales[vector] = own_offsets[vector] = splat(1);
    if (format.subgroup != 0) {
      load_factors(panel, format.subscale_type(), panel.scales.subgroups, at >> subgroup_shift, own_scales);
      if (added) load_factors(panel, DType::int8, panel.offsets.subgroups, at >> subgroup_shift, own_offsets);
    }
#pragma GCC unroll 4
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const Floats scale = hn::Mul(scales[vector], own_scales[vector]);
      store(scale, chunk.scales[index] + vector * kLanes);
      store(hn::MulAdd(scale, lifts[vector], hn::Mul(offsets[vector], own_offsets[vector])),
            chunk.offsets[index] + vector * kLanes);
    }
  }
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
