// Products of INT8 activations with some neurons' INT4 weights. Widening those to f32 is slower than memory.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

using WordTag = hn::CappedTag<float, kWordLanes>;

HWY_INLINE __m128i load_nibbles(const std::byte* block) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(block));
}

// Two neurons at a time, which share the work on the input.
HWY_NOINLINE void dot_nibbles(const NeuronRows& stored, std::span<const int32_t> neurons,
                              const int8_t* values, const InputScale* scales, float* output) {
  const NeuronRows rows = stored;
  const auto ahead =
      static_cast<size_t>(round_up<int64_t>(ceil_div<int64_t>(kPrefetchBytes, rows.stride), 2));
  const auto neuron = [&](size_t index) { return neurons[std::min(index, neurons.size() - 1)]; };
  const __m256i shifts = _mm256_set_epi64x(4, 4, 0, 0);
  const __m256i signs = _mm256_set_m128i(_mm_set1_epi8(8), _mm_setzero_si128());
  for (size_t index = 0; index < neurons.size(); index += 2) {
    const std::byte* sources[2] = {rows.row(neuron(index)), rows.row(neuron(index + 1))};
    RowScales weight_scales[2] = {{rows, neuron(index)}, {rows, neuron(index + 1)}};
    for (size_t later = index + ahead; later < index + ahead + 2; ++later) {
      for (int64_t byte = 0; byte < rows.stride + 63; byte += 64)
        hwy::Prefetch(rows.row(neuron(later)) + byte);
    }
    __m256 totals[2] = {};
    for (int at = 0, block = 0; at < rows.size; at += kInputGroup, ++block) {
      const __m256i inputs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values + at));
      const __m256i offsets = _mm256_maddubs_epi16(_mm256_set1_epi8(8), inputs);
#pragma GCC unroll 2
      for (int side = 0; side < 2; ++side) {
        const __m256i both = _mm256_broadcastsi128_si256(load_nibbles(sources[side] + at / 2));
        const __m256i weights =
            _mm256_xor_si256(_mm256_and_si256(_mm256_srlv_epi64(both, shifts), _mm256_set1_epi8(15)), signs);
        const __m256i twos = _mm256_sub_epi16(_mm256_maddubs_epi16(weights, inputs), offsets);
        const __m256 fours = _mm256_cvtepi32_ps(_mm256_madd_epi16(twos, _mm256_set1_epi16(1)));
        const __m256 scale = _mm256_mul_ps(weight_scales[side].of_block(WordTag(), at).raw,
                                           _mm256_set1_ps(scales[block].scale));
        totals[side] = _mm256_fmadd_ps(fours, scale, totals[side]);
      }
    }
    for (size_t side = 0; side < 2 && index + side < neurons.size(); ++side)
      output[index + side] = hn::GetLane(hn::SumOfLanes(WordTag(), hn::Vec<WordTag>{totals[side]}));
  }
}

// Up to 16 neurons that share their scales, whose products add up in 16 bits. The factors are rounded to
// INT8.
struct NibbleBatch {
  static constexpr size_t kMost = 16;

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
  const __m256i nibble = _mm256_set1_epi8(15);
  while (!neurons.empty()) {
    const NibbleBatch batch(rows, neurons, factors);
    neurons = neurons.subspan(batch.count);
    factors += batch.count;
    __m256i pairs[NibbleBatch::kMost / 2];
    for (size_t index = 0; index < batch.count; index += 2)
      pairs[index / 2] = _mm256_broadcastw_epi16(_mm_loadu_si16(batch.rounded + index));
    const Panel scales{.scales = rows.scales + bytes_of(rows.scale_type, int64_t{batch.group} * rows.size),
                       .scale_type = rows.scale_type};
    const size_t later = std::min(NibbleBatch::kMost, neurons.size());
    for (int at = 0; at < rows.size; at += kInputGroup) {
      // A line of each of the next batch's rows, spread over the four blocks that a line holds.
      for (size_t index = at / kInputGroup % 4; index < later; index += 4)
        hwy::Prefetch(rows.row(neurons[index]) + at / 2);
      hwy::Prefetch(scales.scales + bytes_of(rows.scale_type, rows.size + at));
      __m256i sums[2];
      sums[0] = sums[1] = _mm256_set1_epi16(static_cast<int16_t>(batch.offset));
      for (size_t index = 0; index < batch.count; index += 2) {
        const __m256i both = _mm256_or_si256(
            _mm256_cvtepu8_epi16(load_nibbles(batch.sources[index] + at / 2)),
            _mm256_slli_epi16(_mm256_cvtepu8_epi16(load_nibbles(batch.sources[index + 1] + at / 2)), 8));
        const __m256i high =
            _mm256_xor_si256(_mm256_and_si256(_mm256_srli_epi16(both, 4), nibble), _mm256_set1_epi8(8));
        sums[0] =
            _mm256_add_epi16(sums[0], _mm256_maddubs_epi16(_mm256_and_si256(both, nibble), pairs[index / 2]));
        sums[1] = _mm256_add_epi16(sums[1], _mm256_maddubs_epi16(high, pairs[index / 2]));
      }
#pragma GCC unroll 4
      for (int vector = 0; vector < 4; ++vector) {
        const int column = at + vector * kWordLanes;
        const __m128i half = vector % 2 == 0 ? _mm256_castsi256_si128(sums[vector / 2])
                                             : _mm256_extracti128_si256(sums[vector / 2], 1);
        const __m256 scale = _mm256_mul_ps(load_word_scales(scales, column), _mm256_set1_ps(batch.scale));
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
