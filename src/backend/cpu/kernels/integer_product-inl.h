// Products of INT8 activations with integer weights. Highway 1.0 has no 8-bit multiply, so without the
// instructions of byte_dots-inl.h x86 gets AVX2 intrinsics and other targets plain loops.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

HWY_INLINE void quantize_group(const float* input, int8_t* values, InputScale& scale) {
  Floats extremes = splat(0);
  for (int at = 0; at < kInputGroup; at += kLanes) extremes = hn::Max(extremes, hn::Abs(load(input + at)));
  const float extreme = std::max(hn::GetLane(hn::MaxOfLanes(kFloats, extremes)), 1e-30F);
  const hn::Rebind<int8_t, FloatTag> bytes;
  int32_t sums[2][kHalfGroup / 2] = {};  // of each half's inputs i and i + 8
  for (int at = 0; at < kInputGroup; at += kLanes) {
    const Ints rounded = hn::NearestInt(hn::Mul(load(input + at), splat(127 / extreme)));
    hn::StoreU(hn::DemoteTo(bytes, rounded), bytes, values + at);
  }
  for (int half = 0; half < 2; ++half) {
    for (int at = 0; at < kHalfGroup / 2; ++at)
      sums[half][at] = values[half * kHalfGroup + at] + values[half * kHalfGroup + kHalfGroup / 2 + at];
  }
  scale.scale = extreme / 127;
  int totals[2] = {};
  for (int half = 0; half < 2; ++half) {
    const int* own = sums[half];
    const int pairs[2] = {own[0] + own[1] + own[4] + own[5], own[2] + own[3] + own[6] + own[7]};
    scale.sums[half] = scale.scale * static_cast<float>(pairs[0] + pairs[1]);
    for (int pair = 0; pair < 2; ++pair) {
      scale.starts[half][pair] = static_cast<int16_t>(-32 * pairs[pair]);
      scale.starts[InputScale::kWhole][pair] = static_cast<int16_t>(-16 * (totals[pair] += pairs[pair]));
    }
  }
  scale.sums[InputScale::kWhole] = scale.sums[0] + scale.sums[1];
}

inline void quantize(const float* input, int size, int8_t* values, InputScale* scales) {
  int at = 0;
  for (; at + kInputGroup <= size; at += kInputGroup) quantize_group(input + at, values + at, *scales++);
  if (at == size) return;
  float padded[kInputGroup] = {};
  std::copy(input + at, input + size, padded);
  quantize_group(padded, values + at, *scales);
}

// Some rows times some outputs of a chunk.
struct IntegerTile {
  const std::byte* words;
  const Chunk* chunk;
  int groups;
  const int8_t* values;
  const InputScale* scales;
  int64_t row_groups;
  int column;
  float* output;
  int64_t stride;
  bool accumulate;
  const std::byte* upcoming;  // weights to fetch meanwhile
  int upcoming_lines;         // with each group
};

using IntegerKernel = void (*)(const IntegerTile&);

// From a scale in a chunk to its offset.
constexpr ptrdiff_t kToOffsets = sizeof(Chunk::scales) / sizeof(float);

HWY_INLINE void prefetch_upcoming(const std::byte*& upcoming, int lines) {
  for (int line = 0; line < lines; ++line, upcoming += 64) __builtin_prefetch(upcoming, 0, 2);
}

// A lone row streams its own weights, and several fetch the next chunk's.
template <DType Type, int Rows>
HWY_INLINE void prefetch_for_group(const std::byte* words, const std::byte*& upcoming, int lines) {
  if constexpr (Rows == 1) {
    for (int row = 0; row < bits_of(Type); ++row)
      prefetch_word_row(words + row * kWordRowBytes, kPrefetchBytes);
  }
  prefetch_upcoming(upcoming, lines);
}

inline int64_t chunk_bytes(const Panel& panel) {
  return kChunk / kInputGroup * group_bytes(panel.format.type);
}

// Fills the chunk that begins at `first`, and gives a tile at its first row and column.
HWY_INLINE IntegerTile tile_at(const QuantizedRows& input, const Panel& panel, int first, int shift,
                               bool unpacks, Chunk& chunk, float* output, int64_t stride) {
  const int depth = std::min(kChunk, panel.depth - first);
  widen_factors(panel, first, depth, shift, chunk);
  return {.words = unpacks ? unpack_quads(panel, first, depth, chunk) : words_at(panel, first),
          .chunk = &chunk,
          .groups = ceil_div(depth, kInputGroup),
          .values = input.values + first,
          .scales = input.scales + first / kInputGroup,
          .row_groups = input.groups,
          .output = output,
          .stride = stride,
          .accumulate = first > 0,
          .upcoming = words_at(panel, first + depth)};
}

struct IntegerShape {
  IntegerKernel kernel;
  int rows;
  int width;
};

// With tiles of each shape in turn, down to one of a single row.
inline void cover_rows(std::span<const IntegerShape> shapes, IntegerTile tile, int rows,
                       int64_t upcoming_bytes) {
  const int64_t lines = rows > 1 ? ceil_div(upcoming_bytes, 64) : 0;
  const std::byte* end = tile.upcoming + 64 * lines;
  const int tiles = kPanelWidth / shapes[0].width * ceil_div(rows, shapes[0].rows);
  const auto each = static_cast<int>(ceil_div(lines, int64_t{tiles} * tile.groups));
  for (const IntegerShape& shape : shapes) {
    for (; rows >= shape.rows; rows -= shape.rows) {
      for (tile.column = 0; tile.column < kPanelWidth; tile.column += shape.width) {
        tile.upcoming_lines = tile.upcoming < end ? each : 0;
        shape.kernel(tile);
        tile.upcoming += int64_t{64} * tile.upcoming_lines * tile.groups;
      }
      tile.values += shape.rows * tile.row_groups * kInputGroup;
      tile.scales += shape.rows * tile.row_groups;
      tile.output += shape.rows * tile.stride;
    }
  }
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

constexpr int kWordLanes = 8;

HWY_INLINE __m256i splat_word(const void* source) {
  int32_t word = 0;
  std::memcpy(&word, source, sizeof(word));
  return _mm256_set1_epi32(word);
}

// Stops the compiler from regrouping a chain of integer sums into a tree, which spills registers.
HWY_INLINE __m256i pinned(__m256i value) {
  asm("" : "+x"(value));
  return value;
}

// How a unit's products are added up. In 16 bits they are widened only once. The sum may wrap on its way, but
// ends within 16 bits if it starts from that of the inputs times minus a shift, which centres the weights.
enum class Sum {
  nibbles,      // 32 weights below 16, with no shift
  five_bits,    // 32 below 32, shifted by 16
  six_bits,     // 16 below 64, shifted by 32
  bytes,        // 32 signed ones, in 32 bits
  narrow_bytes  // 16 of those
};

constexpr bool is_narrow(Sum sum) { return sum == Sum::six_bits || sum == Sum::narrow_bytes; }
constexpr int shift_of(Sum sum) { return sum == Sum::five_bits ? 16 : sum == Sum::six_bits ? 32 : 0; }

inline Sum sum_for(const Panel& panel) {
  const DType type = panel.format.type;
  if (has_signed_bytes(type)) return panel.narrow() ? Sum::narrow_bytes : Sum::bytes;
  return panel.narrow() ? Sum::six_bits : type == DType::int4 ? Sum::nibbles : Sum::five_bits;
}

template <DType Type, Sum Kind, int Rows, int Vectors>
HWY_INLINE void sum_unit(const std::byte* words, int part, const int8_t* values, const InputScale* scales,
                         int64_t row_groups, __m256i (&sums)[Rows][Vectors]) {
  constexpr bool kSigned = Kind == Sum::bytes || Kind == Sum::narrow_bytes;
  constexpr int kQuads = kQuadsInGroup / (is_narrow(Kind) ? 2 : 1);
  const __m256i ones = _mm256_set1_epi16(1);
#pragma GCC unroll 8
  for (int index = 0; index < Rows * Vectors; ++index) {
    sums[index / Vectors][index % Vectors] =
        shift_of(Kind) != 0 ? splat_word(scales[index / Vectors * row_groups].starts[part]) : __m256i{};
  }
#pragma GCC unroll 8
  for (int step = 0; step < kQuads; ++step) {
    const int quad = part % 2 * kQuads + step;
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      const __m256i weights =
          load_quad<Type>(hn::CappedTag<int32_t, kWordLanes>(), words, quad, vector * kWordLanes).raw;
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const __m256i inputs = splat_word(values + row * row_groups * kInputGroup + 4 * quad);
        __m256i& sum = sums[row][vector];
        if constexpr (kSigned) {
          // The multiply takes one unsigned side, so the weights' signs move to the activations.
          const __m256i twos =
              _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
          sum = pinned(_mm256_add_epi32(sum, _mm256_madd_epi16(twos, ones)));
        } else {
          sum = pinned(_mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, inputs)));
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int index = 0; index < (kSigned ? 0 : Rows * Vectors); ++index)
    sums[index / Vectors][index % Vectors] = _mm256_madd_epi16(sums[index / Vectors][index % Vectors], ones);
}

// `Type` is that of the tile's words, and so INT8 once they are unpacked.
template <DType Type, Sum Kind, int Rows, int Vectors>
HWY_NOINLINE void multiply_integer_tile(const IntegerTile& tile) {
  const std::byte* words = tile.words + ptrdiff_t{4} * tile.column;
  const std::byte* upcoming = tile.upcoming;
  const int8_t* values = tile.values;
  const InputScale* scales = tile.scales;
  const int64_t row_groups = tile.row_groups;
  const float* factors = tile.chunk->scales[0] + tile.column;
  __m256 totals[Rows][Vectors] = {};
  for (int row = 0; row < Rows; ++row) hwy::Prefetch(tile.output + row * tile.stride + tile.column);
  for (int group = 0; group < tile.groups;
       ++group, words += group_bytes(Type), values += kInputGroup, ++scales) {
    prefetch_for_group<Type, Rows>(words, upcoming, tile.upcoming_lines);
#pragma GCC unroll 2
    for (int unit = 0; unit < (is_narrow(Kind) ? 2 : 1); ++unit, factors += kPanelWidth) {
      const int part = is_narrow(Kind) ? unit : InputScale::kWhole;
      __m256i sums[Rows][Vectors];
      sum_unit<Type, Kind>(words, part, values, scales, row_groups, sums);
#pragma GCC unroll 8
      for (int index = 0; index < Rows * Vectors; ++index) {
        const InputScale& input = scales[index / Vectors * row_groups];
        const float* own = factors + index % Vectors * kWordLanes;
        __m256& total = totals[index / Vectors][index % Vectors];
        total = _mm256_fmadd_ps(_mm256_load_ps(own + kToOffsets), _mm256_set1_ps(input.sums[part]), total);
        total = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[index / Vectors][index % Vectors]),
                                _mm256_mul_ps(_mm256_load_ps(own), _mm256_set1_ps(input.scale)), total);
      }
    }
  }
#pragma GCC unroll 8
  for (int index = 0; index < Rows * Vectors; ++index) {
    float* output = tile.output + index / Vectors * tile.stride + tile.column + index % Vectors * kWordLanes;
    const __m256 total = totals[index / Vectors][index % Vectors];
    _mm256_storeu_ps(output, tile.accumulate ? _mm256_add_ps(total, _mm256_loadu_ps(output)) : total);
  }
}

// For one row, which unpacking would slow down. Null for a rare format.
inline IntegerKernel packed_row_kernel(DType type, Sum sum) {
  if (type == DType::int4 && sum == Sum::nibbles)
    return multiply_integer_tile<DType::int4, Sum::nibbles, 1, 4>;
  if (type == DType::int4) return multiply_integer_tile<DType::int4, Sum::six_bits, 1, 4>;
  if (type == DType::int6) return multiply_integer_tile<DType::int6, Sum::six_bits, 1, 4>;
  if (type == DType::fp4 && sum == Sum::six_bits)
    return multiply_integer_tile<DType::fp4, Sum::six_bits, 1, 4>;
  if (is_narrow(sum) || type == DType::int8) return nullptr;
  if (type == DType::int5) return multiply_integer_tile<DType::int5, Sum::five_bits, 1, 4>;
  if (type == DType::fp4) return multiply_integer_tile<DType::fp4, Sum::five_bits, 1, 4>;
  return multiply_integer_tile<DType::nonlinear4, Sum::bytes, 1, 4>;
}

template <Sum Kind>
void multiply_unpacked(const IntegerTile& tile, int rows, int64_t upcoming_bytes) {
  const IntegerShape shapes[] = {{multiply_integer_tile<DType::int8, Kind, 4, 2>, 4, kPanelWidth / 2},
                                 {multiply_integer_tile<DType::int8, Kind, 1, 4>, 1, kPanelWidth}};
  cover_rows(shapes, tile, rows, upcoming_bytes);
}

inline void multiply_quantized(const QuantizedRows& input, int rows, const Panel& panel, float* output,
                               int64_t stride) {
  const Sum sum = sum_for(panel);
  const IntegerKernel packed = rows == 1 ? packed_row_kernel(panel.format.type, sum) : nullptr;
  Chunk chunk;
  for (int first = 0; first < panel.depth; first += kChunk) {
    const IntegerTile tile =
        tile_at(input, panel, first, shift_of(sum), packed == nullptr, chunk, output, stride);
    const int64_t bytes = chunk_bytes(panel);
    if (packed != nullptr) {
      packed(tile);
      continue;
    }
    switch (sum) {
      case Sum::nibbles: multiply_unpacked<Sum::nibbles>(tile, rows, bytes); break;
      case Sum::five_bits: multiply_unpacked<Sum::five_bits>(tile, rows, bytes); break;
      case Sum::six_bits: multiply_unpacked<Sum::six_bits>(tile, rows, bytes); break;
      case Sum::bytes: multiply_unpacked<Sum::bytes>(tile, rows, bytes); break;
      case Sum::narrow_bytes: multiply_unpacked<Sum::narrow_bytes>(tile, rows, bytes); break;
    }
  }
}

#else

inline void multiply_quantized(const QuantizedRows& input, int rows, const Panel& panel, float* output,
                               int64_t stride) {
  for (int row = 0; row < rows; ++row) std::fill_n(output + row * stride, kPanelWidth, 0.0F);
  const int unit = panel.narrow() ? kHalfGroup : kInputGroup;
  Chunk chunk;
  for (int first = 0; first < panel.depth; first += kChunk) {
    const int depth = std::min(kChunk, panel.depth - first);
    widen_factors(panel, first, depth, 0, chunk);
    const auto* bytes = reinterpret_cast<const int8_t*>(unpack_quads(panel, first, depth, chunk));
    for (int at = 0; at < depth; at += unit) {
      int16_t weights[kPanelWidth][kInputGroup] = {};
      const int start = at % kInputGroup;
      for (int i = 0; i < kPanelWidth * unit; ++i)
        weights[i / 4 % kPanelWidth][start + i / (4 * kPanelWidth) * 4 + i % 4] =
            int16_t{bytes[at * kPanelWidth + i]};
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t index = row * input.groups + (first + at) / kInputGroup;
        const InputScale& scale = input.scales[index];
        const float total = scale.sums[panel.narrow() ? start / kHalfGroup : InputScale::kWhole];
        for (int column = 0; column < kPanelWidth; ++column) {
          int sum = 0;
          for (int i = 0; i < kInputGroup; ++i)
            sum += weights[column][i] * input.values[index * kInputGroup + i];
          output[row * stride + column] +=
              static_cast<float>(sum) * (chunk.scales[at / unit][column] * scale.scale) +
              chunk.offsets[at / unit][column] * total;
        }
      }
    }
  }
}

#endif

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
