// Products of inputs and weights that are both rounded to bf16, by AMX or AVX512-BF16. A panel of bf16 has
// the layout that both want, and any other is brought into it a chunk at a time.

#if HWY_ARCH_X86 && HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

inline void round_row(const float* input, int size, uint16_t* target) {
  for (int at = 0; at < size; at += kInputGroup, target += kRoundedTile) {
    const Floats low = load_first(input + at, size - at, 0);
    const Floats high = load_first(input + at + kLanes, size - at - kLanes, 0);
    __m512i pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low.raw), "v"(high.raw));
    _mm512_store_si512(target, pairs);
  }
}

HWY_INLINE Ints bf16_pairs(Floats even, Floats odd) {
  const __m512i order = _mm512_add_epi32(
      _mm512_mullo_epi32(hn::Iota(kInts, 0).raw, _mm512_set1_epi32(0x10001)), _mm512_set1_epi32(0x100000));
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(even.raw), "v"(odd.raw));
  return {_mm512_permutexvar_epi16(order, halves)};
}

using PairRow = int32_t[kPanelWidth];

template <Bytes Kind>
HWY_NOINLINE void pair_bytes(const Panel& panel, int first, int depth, PairRow* pairs) {
  Chunk chunk;
  widen_factors(panel, first, depth, 0, chunk);
  const auto* quads = reinterpret_cast<const int32_t*>(unpack_quads(panel, first, depth, chunk));
  const int unit_shift = panel.narrow() ? 4 : 5;
  for (int at = 0; at < depth; at += 4, quads += kPanelWidth, pairs += 2) {
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      const Ints bytes = hn::LoadU(kInts, quads + column);
      const Floats scales = load(chunk.scales[at >> unit_shift] + column);
      const Floats offsets = load(chunk.offsets[at >> unit_shift] + column);
      const auto weight = [&](int index)
                              HWY_ATTR { return hn::MulAdd(byte_of<Kind>(bytes, index), scales, offsets); };
      hn::Store(bf16_pairs(weight(0), weight(1)), kInts, pairs[0] + column);
      hn::Store(bf16_pairs(weight(2), weight(3)), kInts, pairs[1] + column);
    }
  }
}

// Inputs [first, first + depth), in whole groups, as [pair, output].
HWY_INLINE const PairRow* pairs_of(const Panel& panel, int first, int depth, PairRow* pairs) {
  const DType type = panel.format.type;
  const std::byte* words = words_at(panel, first);
  if (type == DType::bf16) return reinterpret_cast<const PairRow*>(words);
  if (type == DType::f16) {
    for (int at = 0; at < depth * kPanelWidth / 2; at += kLanes) {
      const std::byte* row = words + at / kPanelWidth * kWordRowBytes;
      const int column = at % kPanelWidth;
      hn::Store(
          bf16_pairs(load_weights<DType::f16>(row, 0, column), load_weights<DType::f16>(row, 1, column)),
          kInts, pairs[at / kPanelWidth] + column);
    }
  } else {
    (type == DType::fp8       ? pair_bytes<Bytes::fp8>
     : has_signed_bytes(type) ? pair_bytes<Bytes::signed_integers>
                              : pair_bytes<Bytes::small>)(panel, first, depth, pairs);
  }
  return pairs;
}

// sums[rows, kPanelWidth] gain a chunk's products. It may write up to a whole tile of rows.
struct PairProduct {
  const uint16_t* inputs;
  int64_t tile_stride;  // from one tile of rows to the next
  int rows;
  const PairRow* weights;
  int groups;
  float* sums;
  const std::byte* upcoming;  // weights to fetch meanwhile
  int upcoming_lines;         // with each group of each step

  HWY_INLINE void fetch() { prefetch_upcoming(upcoming, upcoming_lines); }
};

struct Amx {
  static constexpr int kStepRows = 2 * kRoundedRows;

  static void prepare() {
    struct alignas(64) Shapes {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Shapes kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }

  // Tiles 0 to 3 have the sums, 4 and 5 the inputs, and 6 and 7 the weights.
  template <int Tiles>
  static HWY_INLINE void step(PairProduct& product, const uint16_t* inputs, float* sums) {
    constexpr int64_t kWide = kWordRowBytes;
    constexpr int64_t kNarrow = 64;
    float* lower = sums + kRoundedRows * kPanelWidth;
    asm volatile("tileloadd (%0,%1), %%tmm0; tileloadd 64(%0,%1), %%tmm1" ::"r"(sums), "r"(kWide) : "memory");
    if (Tiles == 2)
      asm volatile("tileloadd (%0,%1), %%tmm2; tileloadd 64(%0,%1), %%tmm3" ::"r"(lower), "r"(kWide)
                   : "memory");
    const PairRow* weights = product.weights;
    for (int group = 0; group < product.groups; ++group, inputs += kRoundedTile, weights += kInputGroup / 2) {
      asm volatile(
          "tileloaddt1 (%0,%1), %%tmm4; tileloadd (%2,%3), %%tmm6; tdpbf16ps %%tmm6, %%tmm4, %%tmm0;"
          "tileloadd 64(%2,%3), %%tmm7; tdpbf16ps %%tmm7, %%tmm4, %%tmm1" ::"r"(inputs),
          "r"(kNarrow), "r"(weights), "r"(kWide)
          : "memory");
      if (Tiles == 2) {
        asm volatile(
            "tileloaddt1 (%0,%1), %%tmm5; tdpbf16ps %%tmm6, %%tmm5, %%tmm2; tdpbf16ps %%tmm7, %%tmm5, "
            "%%tmm3" ::"r"(inputs + product.tile_stride),
            "r"(kNarrow)
            : "memory");
      }
      product.fetch();
    }
    asm volatile("tilestored %%tmm0, (%0,%1); tilestored %%tmm1, 64(%0,%1)" ::"r"(sums), "r"(kWide)
                 : "memory");
    if (Tiles == 2)
      asm volatile("tilestored %%tmm2, (%0,%1); tilestored %%tmm3, 64(%0,%1)" ::"r"(lower), "r"(kWide)
                   : "memory");
  }

  static HWY_NOINLINE void run(PairProduct product) {
    for (int row = 0; row < product.rows; row += kStepRows) {
      const uint16_t* inputs = product.inputs + row / kRoundedRows * product.tile_stride;
      float* sums = product.sums + ptrdiff_t{row} * kPanelWidth;
      product.rows - row > kRoundedRows ? step<2>(product, inputs, sums) : step<1>(product, inputs, sums);
    }
  }
};

struct Bf16Dots {
  static constexpr int kStepRows = 8;

  static void prepare() {}

  template <int Rows>
  static HWY_INLINE void step(PairProduct& product, const uint16_t* inputs, float* target) {
    Floats sums[2 * Rows];
#pragma GCC unroll 16
    for (int index = 0; index < 2 * Rows; ++index) sums[index] = load(target + index * kLanes);
    const PairRow* weights = product.weights;
    for (int group = 0; group < product.groups; ++group, inputs += kRoundedTile) {
#pragma GCC unroll 2
      for (int at = 0; at < kInputGroup; at += 2, ++weights) {
        const Ints halves[2] = {hn::LoadU(kInts, *weights), hn::LoadU(kInts, *weights + kLanes)};
#pragma GCC unroll 16
        for (int index = 0; index < 2 * Rows; ++index) {
          asm("vdpbf16ps %2, %1, %0"
              : "+v"(sums[index].raw)
              : "v"(halves[index % 2].raw), "v"(word_at(inputs + index / 2 * kInputGroup + at).raw));
        }
      }
      product.fetch();
    }
#pragma GCC unroll 16
    for (int index = 0; index < 2 * Rows; ++index) store(sums[index], target + index * kLanes);
  }

  static HWY_NOINLINE void run(PairProduct product) {
    for (int row = 0; row < product.rows; row += kStepRows) {
      const uint16_t* inputs =
          product.inputs + row / kRoundedRows * product.tile_stride + row % kRoundedRows * kInputGroup;
      float* sums = product.sums + ptrdiff_t{row} * kPanelWidth;
      product.rows - row > 4 ? step<kStepRows>(product, inputs, sums) : step<4>(product, inputs, sums);
    }
  }
};

template <typename Unit>
void multiply_rounded(const uint16_t* input, int rows, const Panel& panel, int first, int end, float* output,
                      int64_t stride) {
  HWY_ALIGN PairRow pairs[kChunk / 2];
  HWY_ALIGN float sums[round_up(kMostProductRows, kRoundedRows) * kPanelWidth];
  const bool accumulates = first > 0;
  std::fill_n(sums, round_up(rows, kRoundedRows) * kPanelWidth, 0.0F);
  const auto lines = static_cast<int>(chunk_bytes(panel) / 64 * kInputGroup / kChunk);
  Unit::prepare();
  for (; first < end; first += kChunk) {
    const int depth = round_up(std::min(kChunk, end - first), kInputGroup);
    // After the last chunk comes the same slice of the next panel.
    const int next = first + depth < end ? first + depth : (end - 1) / kRoundedSlice * kRoundedSlice;
    Unit::run({input + ptrdiff_t{first} * kRoundedRows,
               int64_t{round_up(panel.depth, kInputGroup)} * kRoundedRows, rows,
               pairs_of(panel, first, depth, pairs), depth / kInputGroup, sums,
               words_at(panel, next) + (next > first ? 0 : panel.stride),
               ceil_div(lines, ceil_div(rows, Unit::kStepRows))});
  }
  for (int index = 0; index < 2 * rows; ++index) {
    float* target = output + index / 2 * stride + index % 2 * kLanes;
    const Floats sum = load(sums + index * kLanes);
    store(accumulates ? hn::Add(sum, load(target)) : sum, target);
  }
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
