// Products of INT8 activations with INT8, INT4 or FP4 weights. Highway 1.0 has no 8-bit multiply, so x86 gets
// AVX2 intrinsics and other targets plain loops.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

HWY_INLINE void quantize_group(const float* input, int8_t* values, InputScale& scale) {
  Floats extremes = splat(0);
  for (int at = 0; at < kInputGroup; at += kLanes) extremes = hn::Max(extremes, hn::Abs(load(input + at)));
  const float extreme = std::max(hn::GetLane(hn::MaxOfLanes(kFloats, extremes)), 1e-30F);
  const hn::Rebind<int8_t, FloatTag> bytes;
  Ints sums = hn::Zero(kInts);
  for (int at = 0; at < kInputGroup; at += kLanes) {
    const Ints rounded = hn::NearestInt(hn::Mul(load(input + at), splat(127 / extreme)));
    hn::StoreU(hn::DemoteTo(bytes, rounded), bytes, values + at);
    sums = hn::Add(sums, rounded);
  }
  const auto offset = static_cast<int16_t>(int64_t{-4} * hn::GetLane(hn::SumOfLanes(kInts, sums)));
  scale = {extreme / 127, {offset, offset}};
}

inline void quantize(const float* input, int size, int8_t* values, InputScale* scales) {
  int at = 0;
  for (; at + kInputGroup <= size; at += kInputGroup) quantize_group(input + at, values + at, *scales++);
  if (at == size) return;
  float padded[kInputGroup] = {};
  std::copy(input + at, input + size, padded);
  quantize_group(padded, values + at, *scales);
}

// Twice an FP4 value is an integer.
constexpr int8_t kDoubledFp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
template <DType Type>
constexpr float kIntegerUnit = Type == DType::fp4 ? 0.5F : 1;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

constexpr int kWordLanes = 8;

HWY_INLINE __m256i splat_word(const void* source) {
  int32_t word = 0;
  std::memcpy(&word, source, sizeof(word));
  return _mm256_set1_epi32(word);
}

HWY_INLINE __m256i load_words(const std::byte* rows, int row, int vector) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows + row * kWordRowBytes) + vector);
}

HWY_INLINE __m256 load_word_scales(const Panel& panel, int at) {
  if (panel.scale_type == DType::f32)
    return _mm256_loadu_ps(reinterpret_cast<const float*>(panel.scales) + at);
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(panel.scales + 2 * at));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

// Stops the compiler from regrouping a chain of integer sums into a tree, which spills registers.
HWY_INLINE __m256i pinned(__m256i value) {
  asm("" : "+x"(value));
  return value;
}

HWY_INLINE __m256i load_nibbles(const std::byte* words, int step, int vector) {
  const __m256i both = load_words(words, step / 2, vector);
  return _mm256_and_si256(step % 2 == 0 ? both : _mm256_srli_epi16(both, 4), _mm256_set1_epi8(15));
}

// The multiply takes one unsigned side, so the weights' signs move to the activations.
template <DType Type, int Rows, int Vectors>
HWY_INLINE void sum_signed_group(const std::byte* words, const int8_t* values, int64_t stride,
                                 __m256i (&sums)[Rows][Vectors]) {
#pragma GCC unroll 8
  for (int index = 0; index < Rows * Vectors; ++index) sums[index / Vectors][index % Vectors] = __m256i{};
#pragma GCC unroll 8
  for (int step = 0; step < kInputGroup / 4; ++step) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      const __m256i table =
          _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(kDoubledFp4)));
      const __m256i weights = Type == DType::fp4
                                  ? _mm256_shuffle_epi8(table, load_nibbles(words, step, vector))
                                  : load_words(words, step, vector);
      const __m256i magnitudes = _mm256_abs_epi8(weights);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const __m256i inputs = _mm256_sign_epi8(splat_word(values + row * stride + 4 * step), weights);
        const __m256i fours =
            _mm256_madd_epi16(_mm256_maddubs_epi16(magnitudes, inputs), _mm256_set1_epi16(1));
        sums[row][vector] = pinned(_mm256_add_epi32(sums[row][vector], fours));
      }
    }
  }
}

// Half a group's products fit in 16 bits (16 * 15 * 127), so they are widened only once.
template <int Rows, int Vectors>
HWY_INLINE void sum_int4_group(const std::byte* words, const int8_t* values, int64_t stride,
                               const InputScale* scales, __m256i (&sums)[Rows][Vectors]) {
#pragma GCC unroll 8
  for (int index = 0; index < Rows * Vectors; ++index) {
    sums[index / Vectors][index % Vectors] =
        splat_word(scales[index / Vectors * stride / kInputGroup].offsets);
  }
#pragma GCC unroll 8
  for (int step = 0; step < kInputGroup / 4; ++step) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      const __m256i weights = load_nibbles(words, step, vector);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const __m256i twos = _mm256_maddubs_epi16(weights, splat_word(values + row * stride + 4 * step));
        sums[row][vector] = pinned(_mm256_add_epi16(sums[row][vector], twos));
      }
    }
  }
#pragma GCC unroll 8
  for (int index = 0; index < Rows * Vectors; ++index) {
    __m256i& sum = sums[index / Vectors][index % Vectors];
    sum = _mm256_madd_epi16(sum, _mm256_set1_epi16(1));
  }
}

template <DType Type, int Rows, int Vectors>
HWY_NOINLINE void multiply_quantized_tile(const QuantizedRows input, int first_row, const Panel panel,
                                          int column, float* output, int64_t stride) {
  constexpr int kGroupBytes = kInputGroup / kPerWord<Type> * kWordRowBytes;
  const int64_t input_stride = int64_t{input.groups} * kInputGroup;
  const int8_t* values = input.values + first_row * input_stride;
  const InputScale* scales = input.scales + int64_t{first_row} * input.groups;
  const std::byte* words = panel.words + ptrdiff_t{4} * column;
  __m256 totals[Rows][Vectors] = {};
  int scale_at = column;
  int scale_end = panel.group;
  for (int at = 0; at < panel.depth; at += kInputGroup, words += kGroupBytes, ++scales) {
    if (at >= scale_end) {
      scale_at += kPanelWidth;
      scale_end += panel.group;
    }
    if constexpr (Rows == 1) {
      for (int byte = 0; byte < kGroupBytes; byte += kWordRowBytes)
        prefetch_word_row(words + byte, kPrefetchBytes);
    }
    __m256i sums[Rows][Vectors];
    if constexpr (Type == DType::int4) {
      sum_int4_group(words, values + at, input_stride, scales, sums);
    } else {
      sum_signed_group<Type>(words, values + at, input_stride, sums);
    }
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      const __m256 weight_scales = load_word_scales(panel, scale_at + vector * kWordLanes);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const __m256 both = _mm256_mul_ps(
            weight_scales, _mm256_set1_ps(scales[row * input.groups].scale * kIntegerUnit<Type>));
        totals[row][vector] =
            _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[row][vector]), both, totals[row][vector]);
      }
    }
  }
  for (int row = 0; row < Rows; ++row) {
    std::memcpy(output + (first_row + row) * stride + column, totals[row], sizeof(totals[row]));
  }
}

template <DType Type>
void multiply_quantized_as(const QuantizedRows& input, int rows, const Panel& panel, float* output,
                           int64_t stride) {
  constexpr int kRows = 4;
  int row = 0;
  for (; row + kRows <= rows; row += kRows) {
    multiply_quantized_tile<Type, kRows, 2>(input, row, panel, 0, output, stride);
    multiply_quantized_tile<Type, kRows, 2>(input, row, panel, kPanelWidth / 2, output, stride);
  }
  for (; row < rows; ++row) multiply_quantized_tile<Type, 1, 4>(input, row, panel, 0, output, stride);
}

#else

template <DType Type>
void multiply_quantized_as(const QuantizedRows& input, int rows, const Panel& panel, float* output,
                           int64_t stride) {
  for (int row = 0; row < rows; ++row) std::fill_n(output + row * stride, kPanelWidth, 0.0F);
  const auto* bytes = reinterpret_cast<const int8_t*>(panel.words);
  for (int group = 0; group < input.groups; ++group) {
    int16_t weights[kPanelWidth][kInputGroup];
    float weight_scales[kPanelWidth];
    for (int column = 0; column < kPanelWidth; ++column) {
      for (int at = 0; at < kInputGroup; ++at) {
        const int64_t word = (int64_t{group} * kInputGroup + at) / kPerWord<Type> * kPanelWidth + column;
        const int8_t byte = bytes[word * 4 + at % 4];
        const int nibble = byte >> (at & 4) & 15;
        weights[column][at] = static_cast<int16_t>(Type == DType::int8   ? byte
                                                   : Type == DType::int4 ? nibble - 8
                                                                         : kDoubledFp4[nibble]);
      }
    }
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      store(load_scales(panel, group * kInputGroup / panel.group, column), weight_scales + column);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t index = row * input.groups + group;
      for (int column = 0; column < kPanelWidth; ++column) {
        int sum = 0;
        for (int at = 0; at < kInputGroup; ++at)
          sum += weights[column][at] * input.values[index * kInputGroup + at];
        output[row * stride + column] +=
            static_cast<float>(sum) *
            (weight_scales[column] * input.scales[index].scale * kIntegerUnit<Type>);
      }
    }
  }
}

#endif

inline void multiply_quantized(const QuantizedRows& input, int rows, const Panel& panel, float* output,
                               int64_t stride) {
  if (panel.type == DType::int8)
    return multiply_quantized_as<DType::int8>(input, rows, panel, output, stride);
  if (panel.type == DType::fp4) return multiply_quantized_as<DType::fp4>(input, rows, panel, output, stride);
  multiply_quantized_as<DType::int4>(input, rows, panel, output, stride);
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
