// Products of INT8 activations with some neurons' INT4 weights. Widening those to f32 is slower than memory.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

constexpr int kNibbleStep = 2 * kInputGroup;  // a block in each half of a vector

// Rows are followed by others or by padding, so the half after a row's last block can be read.
HWY_INLINE __m256i load_bytes(const void* source) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(source));
}

HWY_INLINE __m256 load_word_scales(DType type, const std::byte* scales, int at) {
  if (type == DType::f32) return _mm256_loadu_ps(reinterpret_cast<const float*>(scales) + at);
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(scales + 2 * at));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

// Both give the weights plus 8.
HWY_INLINE __m256i low_nibbles(__m256i bytes) { return _mm256_and_si256(bytes, _mm256_set1_epi8(15)); }
HWY_INLINE __m256i high_nibbles(__m256i bytes) {
  return _mm256_xor_si256(low_nibbles(_mm256_srli_epi16(bytes, 4)), _mm256_set1_epi8(8));
}

// Two blocks of the input, laid out to meet any neuron's.
struct NibbleInputs {
  __m256i low;
  __m256i high;
  __m256i offsets;  // undo the 8 added to each weight
  __m256 scales;
  __m256i scale_picks;  // shuffles the eight bytes at `scale_byte` of a row into its two scales
  int64_t scale_byte;
};

HWY_INLINE NibbleInputs arrange_inputs(const NeuronRows& rows, int at, const int8_t* values,
                                       const InputScale* scales) {
  const int second = std::min(at + kInputGroup, rows.size - kInputGroup);
  const __m256i left = load_bytes(values + at);
  const __m256i right = second > at ? load_bytes(values + second) : _mm256_setzero_si256();
  const __m256i low = _mm256_permute2x128_si256(left, right, 0x20);
  const __m256i high = _mm256_permute2x128_si256(left, right, 0x31);
  const __m256i eights = _mm256_set1_epi8(8);
  const bool halves = rows.scale_type == DType::bf16;
  const int pick = halves ? 0x01008080 : 0x03020100;
  const int next_pick = pick + (second / rows.group - at / rows.group) * (halves ? 0x02020000 : 0x04040404);
  return {low,
          high,
          _mm256_add_epi16(_mm256_maddubs_epi16(eights, low), _mm256_maddubs_epi16(eights, high)),
          _mm256_set_m128(_mm_set1_ps(scales[second / kInputGroup].scale),
                          _mm_set1_ps(scales[at / kInputGroup].scale)),
          _mm256_set_m128i(_mm_set1_epi32(next_pick), _mm_set1_epi32(pick)),
          (rows.scales - rows.data) + bytes_of(rows.scale_type, at / rows.group)};
}

HWY_NOINLINE void dot_nibbles(const NeuronRows& stored, std::span<const int32_t> neurons,
                              const int8_t* values, const InputScale* scales, float* output,
                              Scratch<std::byte>& scratch) {
  constexpr size_t kAtOnce = 4;
  const NeuronRows rows = stored;
  NeuronFetcher fetcher(rows, neurons, kAtOnce);
  const int steps = ceil_div(rows.size, kNibbleStep);
  const int64_t step_bytes = ceil_div<int64_t>(kAtOnce * rows.stride, steps);
  auto* inputs = reinterpret_cast<NibbleInputs*>(scratch.reserve(steps * sizeof(NibbleInputs)));
  for (int step = 0; step < steps; ++step)
    inputs[step] = arrange_inputs(rows, step * kNibbleStep, values, scales);
  for (size_t first = 0; first < neurons.size(); first += kAtOnce) {
    const std::byte* sources[kAtOnce];
    for (size_t index = 0; index < kAtOnce; ++index)
      sources[index] = rows.row(neurons[std::min(first + index, neurons.size() - 1)]);
    __m256 totals[kAtOnce] = {};
    for (int64_t step = 0; step < steps; ++step) {
      const NibbleInputs& input = inputs[step];
      fetcher.advance(step_bytes);
#pragma GCC unroll 4
      for (size_t index = 0; index < kAtOnce; ++index) {
        const __m256i bytes = load_bytes(sources[index] + step * (kNibbleStep / 2));
        const __m256i fours = _mm256_add_epi16(
            _mm256_maddubs_epi16(high_nibbles(bytes), input.high),
            _mm256_sub_epi16(_mm256_maddubs_epi16(low_nibbles(bytes), input.low), input.offsets));
        const __m256i both = _mm256_broadcastq_epi64(_mm_loadu_si64(sources[index] + input.scale_byte));
        totals[index] = _mm256_fmadd_ps(
            _mm256_cvtepi32_ps(_mm256_madd_epi16(fours, _mm256_set1_epi16(1))),
            _mm256_mul_ps(_mm256_castsi256_ps(_mm256_shuffle_epi8(both, input.scale_picks)), input.scales),
            totals[index]);
      }
    }
    const __m256 sums =
        _mm256_hadd_ps(_mm256_hadd_ps(totals[0], totals[1]), _mm256_hadd_ps(totals[2], totals[3]));
    const __m128 dots = _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps(sums, 1));
    for (size_t index = 0; index < std::min(kAtOnce, neurons.size() - first); ++index)
      output[first + index] = dots[index];
  }
}

// Up to 32 neurons that share their scales, whose products add up in 16 bits. The factors are rounded to
// INT8.
struct NibbleBatch {
  static constexpr size_t kMost = 32;

  NibbleBatch(const NeuronRows& rows, std::span<const int32_t> neurons, const float* factors)
      : group(neurons[0] / rows.group) {
    float extreme = 1e-30F;
    for (; count < std::min(kMost, neurons.size()) && neurons[count] < (group + 1) * rows.group; ++count)
      extreme = std::max(extreme, std::fabs(factors[count]));
    scale = extreme / 127;
    for (size_t index = 0; index < round_up<size_t>(count, 2); ++index) {
      sources[index] = rows.row(neurons[std::min(index, count - 1)]);
      rounded[index] = static_cast<int8_t>(
          index < count ? _mm_cvtss_si32(_mm_set_ss(factors[index] * (127 / extreme))) : 0);
      offset -= 8 * rounded[index];
    }
  }

  int group;
  size_t count = 0;
  float scale;
  int offset = 0;  // undoes the 8 added to each weight
  const std::byte* sources[kMost];
  int8_t rounded[kMost];
};

HWY_NOINLINE void add_nibbles(const NeuronRows& stored, std::span<const int32_t> neurons,
                              const float* factors, float* output) {
  const NeuronRows rows = stored;
  NeuronFetcher fetcher(rows, neurons, NibbleBatch::kMost / 2);
  while (!neurons.empty()) {
    const NibbleBatch batch(rows, neurons, factors);
    neurons = neurons.subspan(batch.count);
    factors += batch.count;
    __m256i pairs[NibbleBatch::kMost / 2];
    for (size_t index = 0; index < batch.count; index += 2)
      pairs[index / 2] = _mm256_broadcastw_epi16(_mm_loadu_si16(batch.rounded + index));
    const std::byte* scales = rows.scales + bytes_of(rows.scale_type, int64_t{batch.group} * rows.size);
    for (int at = 0; at < rows.size; at += kNibbleStep) {
      fetcher.advance(batch.count * (kNibbleStep / 2));
      for (int line = 0; line < 2; ++line)
        hwy::Prefetch(scales + bytes_of(rows.scale_type, rows.size + at) + line * 64);
      __m256i sums[4];  // each has eight outputs of both blocks
      sums[0] = sums[1] = sums[2] = sums[3] = _mm256_set1_epi16(static_cast<int16_t>(batch.offset));
      for (size_t index = 0, byte = at / 2; index < batch.count; index += 2) {
        const __m256i even = load_bytes(batch.sources[index] + byte);
        const __m256i odd = load_bytes(batch.sources[index + 1] + byte);
        const __m256i both[2] = {_mm256_unpacklo_epi8(even, odd), _mm256_unpackhi_epi8(even, odd)};
#pragma GCC unroll 4
        for (int part = 0; part < 4; ++part) {
          const __m256i weights = part < 2 ? low_nibbles(both[part]) : high_nibbles(both[part - 2]);
          sums[part] = pinned(_mm256_add_epi16(sums[part], _mm256_maddubs_epi16(weights, pairs[index / 2])));
        }
      }
#pragma GCC unroll 8
      for (int vector = 0; vector < 8; ++vector) {
        if (vector == 4 && at + kInputGroup == rows.size) break;
        const int column = at + vector * kWordLanes;
        const __m128i half =
            vector < 4 ? _mm256_castsi256_si128(sums[vector]) : _mm256_extracti128_si256(sums[vector - 4], 1);
        const __m256 scale =
            _mm256_mul_ps(load_word_scales(rows.scale_type, scales, column), _mm256_set1_ps(batch.scale));
        _mm256_storeu_ps(output + column, _mm256_fmadd_ps(_mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(half)),
                                                          scale, _mm256_loadu_ps(output + column)));
      }
    }
  }
}

#else

constexpr std::nullptr_t dot_nibbles = nullptr;
constexpr std::nullptr_t add_nibbles = nullptr;

#endif

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
