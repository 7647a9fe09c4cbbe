// Products of INT8 activations with integer weights, on processors that add four products of bytes to each
// word in one instruction. It is written in assembly, since Highway has no target that promises it.

#undef HYSPARSE_BYTE_DOTS
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON)
#define HYSPARSE_BYTE_DOTS

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

// x86 takes the weights as unsigned, so signed ones get 128 added.
constexpr bool flips_sign(DType type) { return HWY_ARCH_X86 && has_signed_bytes(type); }

HWY_INLINE void add_dots(Ints& sums, Ints weights, Ints inputs) {
#if HWY_ARCH_ARM_A64
  asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums.raw)
      : "w"(weights.raw), "w"(inputs.raw));
#elif HWY_TARGET == HWY_AVX2
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(weights.raw), "x"(inputs.raw));
#else
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(weights.raw), "v"(inputs.raw));
#endif
}

HWY_INLINE Ints word_at(const void* source) {
  int32_t word = 0;
  std::memcpy(&word, source, sizeof(word));
  return hn::Set(kInts, word);
}

HWY_INLINE Ints flipped(Ints quads) {
  return hn::Xor(quads, hn::Set(kInts, static_cast<int32_t>(0x80808080)));
}

// With several rows, the tile's words are unpacked, and flipped already.
template <DType Type, bool Narrow, int Rows, int Vectors, bool Flips = false>
HWY_NOINLINE void multiply_dot_tile(const IntegerTile& tile) {
  constexpr int kQuads = kQuadsInGroup / (Narrow ? 2 : 1);
  const std::byte* words = tile.words + ptrdiff_t{4} * tile.column;
  const std::byte* upcoming = tile.upcoming;
  const int8_t* values = tile.values;
  const InputScale* scales = tile.scales;
  const int64_t row_groups = tile.row_groups;
  const float* factors = tile.chunk->scales[0] + tile.column;
  const auto output = [&](int index) {
    return tile.output + index / Vectors * tile.stride + tile.column + index % Vectors * kLanes;
  };
  Floats totals[Rows * Vectors];
#pragma GCC unroll 12
  for (int index = 0; index < Rows * Vectors; ++index) {
    totals[index] = splat(0);
    hwy::Prefetch(output(index));
  }
  for (int group = 0; group < tile.groups;
       ++group, words += group_bytes(Type), values += kInputGroup, ++scales) {
    prefetch_for_group<Type, Rows>(words, upcoming, tile.upcoming_lines);
#pragma GCC unroll 2
    for (int unit = 0; unit < (Narrow ? 2 : 1); ++unit, factors += kPanelWidth) {
      Ints sums[Rows * Vectors];
#pragma GCC unroll 12
      for (Ints& sum : sums) sum = hn::Zero(kInts);
#pragma GCC unroll 8
      for (int step = 0; step < kQuads; ++step) {
        const int quad = unit * kQuads + step;
        Ints weights[Vectors];
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          weights[vector] = load_quad<Type>(kInts, words, quad, vector * kLanes);
          if (Flips) weights[vector] = flipped(weights[vector]);
        }
#pragma GCC unroll 12
        for (int index = 0; index < Rows * Vectors; ++index)
          add_dots(sums[index], weights[index % Vectors],
                   word_at(values + index / Vectors * row_groups * kInputGroup + 4 * quad));
      }
#pragma GCC unroll 12
      for (int index = 0; index < Rows * Vectors; ++index) {
        const InputScale& input = scales[index / Vectors * row_groups];
        const float* own = factors + index % Vectors * kLanes;
        totals[index] = hn::MulAdd(load(own + kToOffsets),
                                   splat(input.sums[Narrow ? unit : InputScale::kWhole]), totals[index]);
        totals[index] = hn::MulAdd(hn::ConvertTo(kFloats, sums[index]),
                                   hn::Mul(load(own), splat(input.scale)), totals[index]);
      }
    }
  }
#pragma GCC unroll 12
  for (int index = 0; index < Rows * Vectors; ++index)
    store(tile.accumulate ? hn::Add(totals[index], load(output(index))) : totals[index], output(index));
}

// Null for a rare format.
inline IntegerKernel packed_dot_kernel(const Panel& panel) {
  using enum DType;
  const DType type = panel.format.type;
  if (panel.narrow())
    return type == int4   ? multiply_dot_tile<int4, true, 1, kRowVectors>
           : type == int6 ? multiply_dot_tile<int6, true, 1, kRowVectors>
                          : nullptr;
  switch (type) {
    case int4: return multiply_dot_tile<int4, false, 1, kRowVectors>;
    case int5: return multiply_dot_tile<int5, false, 1, kRowVectors>;
    case fp4: return multiply_dot_tile<fp4, false, 1, kRowVectors>;
    case int8: return multiply_dot_tile<int8, false, 1, kRowVectors, flips_sign(int8)>;
    default: return multiply_dot_tile<nonlinear4, false, 1, kRowVectors, flips_sign(nonlinear4)>;
  }
}

template <bool Narrow>
void multiply_unpacked_dots(const IntegerTile& tile, int rows, int64_t upcoming_bytes) {
  constexpr int kRows = HWY_TARGET == HWY_AVX2 ? 4 : 6;
  const IntegerShape shapes[] = {
      {multiply_dot_tile<DType::int8, Narrow, kRows, 2>, kRows, kStrip},
      {multiply_dot_tile<DType::int8, Narrow, 2, 2>, 2, kStrip},
      {multiply_dot_tile<DType::int8, Narrow, 1, kRowVectors>, 1, kRowVectors * kLanes}};
  cover_rows(shapes, tile, rows, upcoming_bytes);
}

inline void multiply_by_dots(const QuantizedRows& input, int rows, const Panel& panel, float* output,
                             int64_t stride) {
  const bool flips = flips_sign(panel.format.type);
  const IntegerKernel packed = rows == 1 ? packed_dot_kernel(panel) : nullptr;
  Chunk chunk;
  for (int first = 0; first < panel.depth; first += kChunk) {
    IntegerTile tile =
        tile_at(input, panel, first, flips ? -128 : 0, packed == nullptr, chunk, output, stride);
    if (packed != nullptr) {
      for (; tile.column < kPanelWidth; tile.column += kRowVectors * kLanes) packed(tile);
      continue;
    }
    const auto* quads = reinterpret_cast<const int32_t*>(tile.words);
    for (int at = 0; flips && at < tile.groups * kQuadsInGroup * kPanelWidth; at += kLanes)
      hn::Store(flipped(hn::LoadU(kInts, quads + at)), kInts,
                &chunk.quads[at / kPanelWidth][at % kPanelWidth]);
    if (flips) tile.words = reinterpret_cast<const std::byte*>(chunk.quads);
    (panel.narrow() ? multiply_unpacked_dots<true> : multiply_unpacked_dots<false>)(tile, rows,
                                                                                    chunk_bytes(panel));
  }
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
