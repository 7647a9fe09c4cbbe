// Products of a few rows with some of an FFN's neurons, straight from the stored weights.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

constexpr int kBlockVectors = kInputGroup / kLanes;

// Calls visit.template operator()<Type>() with the type as a constant.
template <typename Visit>
HWY_INLINE void with_type(DType type, Visit visit) {
  switch (type) {
    case DType::f32: return visit.template operator()<DType::f32>();
    case DType::f16: return visit.template operator()<DType::f16>();
    case DType::bf16: return visit.template operator()<DType::bf16>();
    case DType::fp8: return visit.template operator()<DType::fp8>();
    case DType::int8: return visit.template operator()<DType::int8>();
    case DType::int4: return visit.template operator()<DType::int4>();
    default: return;  // neurons' formats are simple
  }
}

template <DType Type>
constexpr int kBlockBytes = bytes_of(Type, kInputGroup);

// The weights from `at` on in a block of 32, before their scales.
template <DType Type>
HWY_INLINE Floats load_block(const std::byte* block, int at) {
  if constexpr (Type == DType::int4) {
    const Ints bytes = load_widened<int8_t>(block + at % (kInputGroup / 2));
    return hn::ConvertTo(kFloats, at < kInputGroup / 2
                                      ? hn::Sub(hn::And(bytes, hn::Set(kInts, 15)), hn::Set(kInts, 8))
                                      : hn::ShiftRight<4>(bytes));
  } else {
    return load_as(Type, block, at);
  }
}

// Fetches the listed neurons' rows ahead of their use, four lines at a step. Where the list has many gaps,
// those are of four rows, which measured quicker than one row after another.
class NeuronFetcher {
 public:
  // `at_once` rows are used side by side.
  HWY_INLINE NeuronFetcher(const NeuronRows& rows, std::span<const int32_t> neurons, int at_once)
      : data_(rows.data), stride_(rows.stride), neurons_(neurons) {
    size_t gaps = 0;
    for (size_t index = 1; index < neurons.size(); ++index)
      gaps += neurons[index] != neurons[index - 1] + 1 ? 1 : 0;
    ways_ = 8 * gaps > neurons.size() ? kLines : 1;
    step_ = kLine * kLines / ways_;
    steps_ = ceil_div(stride_, step_);
    at_ = stride_;
    if (!neurons.empty()) advance((at_once + ways_ - 1) * stride_ + kPrefetchBytes);
  }

  // Call it with the bytes that are about to be used.
  HWY_INLINE void advance(int64_t bytes) {
    for (owed_ += bytes * steps_; owed_ > 0; owed_ -= ways_ * stride_, at_ += step_) {
      if (at_ >= stride_) open_next();
#pragma GCC unroll 4
      for (const std::byte* start : starts_) hwy::Prefetch(start + at_);
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  static constexpr int kLines = 4;

  // Past the end of the list, its last row stands in.
  HWY_INLINE void open_next() {
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) {
      const size_t index = std::min(next_ + (ways_ > 1 ? line : 0), neurons_.size() - 1);
      starts_[line] = data_ + neurons_[index] * stride_ + (ways_ > 1 ? 0 : line * kLine);
      if (ways_ > 1) hwy::Prefetch(starts_[line] + stride_ - 1);  // an unaligned row touches one line more
    }
    next_ += ways_;
    at_ = 0;
  }

  const std::byte* data_;
  int64_t stride_;
  std::span<const int32_t> neurons_;
  int ways_;
  int64_t step_;
  int64_t steps_;  // in a row
  int64_t at_;
  size_t next_ = 0;
  int64_t owed_ = 0;  // bytes, times `steps_`
  const std::byte* starts_[kLines] = {};
};

// Of one neuron's row of the gate or the up projection. A bf16 scale is the top half of the word that it
// ends.
HWY_INLINE Floats load_row_scale(const NeuronRows& rows, int64_t neuron, int64_t group) {
  const int64_t bytes = rows.scale_type == DType::bf16 ? 2 : 4;
  int32_t word = 0;
  std::memcpy(&word, rows.scales + neuron * rows.stride + (group + 1) * bytes - 4, sizeof(word));
  return hn::BitCast(kFloats, hn::And(hn::Set(kInts, word), hn::Set(kInts, bytes == 2 ? -0x10000 : -1)));
}

HWY_INLINE Floats load_output_scales(const NeuronRows& rows, int64_t group, int64_t output) {
  const int64_t at = group * rows.size + output;
  return rows.scale_type == DType::bf16 ? load_as(DType::bf16, rows.scales, at)
                                        : load_as(DType::f32, rows.scales, at);
}

// Several neurons at a time, so that the sums do not wait on each other. The last stands in for missing ones.
template <DType Type>
HWY_NOINLINE void dot_neurons_as(const NeuronRows rows, std::span<const int32_t> neurons, const float* input,
                                 float* output) {
  constexpr bool kScaled = bits_of(Type) < 16;
  constexpr size_t kAtOnce = 4;
  const int64_t run = kScaled ? round_up(rows.group, kInputGroup) : rows.size;
  const int64_t block_bytes = ceil_div<int64_t>(kAtOnce * rows.stride, rows.size / kInputGroup);
  NeuronFetcher fetcher(rows, neurons, kAtOnce);
  for (size_t first = 0; first < neurons.size(); first += kAtOnce) {
    int64_t taken[kAtOnce];
    const std::byte* sources[kAtOnce];
    Floats totals[kAtOnce];
#pragma GCC unroll 4
    for (size_t index = 0; index < kAtOnce; ++index) {
      taken[index] = neurons[std::min(first + index, neurons.size() - 1)];
      sources[index] = rows.row(taken[index]);
      totals[index] = splat(0);
    }
    for (int64_t group = 0, at = 0, byte = 0; at < rows.size; ++group) {
      Floats sums[kAtOnce] = {splat(0), splat(0), splat(0), splat(0)};
      for (const int64_t end = at + run; at < end; at += kInputGroup, byte += kBlockBytes<Type>) {
        fetcher.advance(block_bytes);
#pragma GCC unroll 4
        for (int lane = 0; lane < kInputGroup; lane += kLanes) {
#pragma GCC unroll 4
          for (size_t index = 0; index < kAtOnce; ++index)
            sums[index] = hn::MulAdd(load_block<Type>(sources[index] + byte, lane), load(input + at + lane),
                                     sums[index]);
        }
      }
#pragma GCC unroll 4
      for (size_t index = 0; index < kAtOnce; ++index)
        totals[index] =
            kScaled ? hn::MulAdd(sums[index], load_row_scale(rows, taken[index], group), totals[index])
                    : sums[index];
    }
#pragma GCC unroll 4
    for (size_t index = 0; index < kAtOnce; ++index) {
      if (first + index < neurons.size()) output[first + index] = sum_of(totals[index]);
    }
  }
}

inline void dot_neurons(const NeuronRows& rows, std::span<const int32_t> neurons, const float* input,
                        float* output) {
  with_type(rows.type, [&]<DType Type>() { dot_neurons_as<Type>(rows, neurons, input, output); });
}

// Takes several neurons that share their scales at once, so that the output is loaded less often.
template <DType Type>
HWY_NOINLINE void add_neurons_as(const NeuronRows rows, std::span<const int32_t> neurons,
                                 const float* factors, float* output) {
  constexpr bool kScaled = bits_of(Type) < 16;
  constexpr size_t kAtOnce = 64 / bits_of(Type);
  NeuronFetcher fetcher(rows, neurons, kAtOnce);
  for (size_t first = 0, count = 0; first < neurons.size(); first += count) {
    const int group = kScaled ? neurons[first] / rows.group : 0;
    const std::byte* sources[kAtOnce];
    for (count = 0; count < kAtOnce && first + count < neurons.size(); ++count) {
      if (kScaled && neurons[first + count] >= (group + 1) * rows.group) break;
      sources[count] = rows.row(neurons[first + count]);
    }
    for (int64_t at = 0, byte = 0; at < rows.size; at += kInputGroup, byte += kBlockBytes<Type>) {
      fetcher.advance(count * kBlockBytes<Type>);
      Floats sums[kBlockVectors];
#pragma GCC unroll 4
      for (Floats& sum : sums) sum = splat(0);
      for (size_t index = 0; index < count; ++index) {
        const Floats factor = splat(factors[first + index]);
#pragma GCC unroll 4
        for (int vector = 0; vector < kBlockVectors; ++vector)
          sums[vector] =
              hn::MulAdd(load_block<Type>(sources[index] + byte, vector * kLanes), factor, sums[vector]);
      }
#pragma GCC unroll 4
      for (int vector = 0; vector < kBlockVectors; ++vector) {
        const int64_t column = at + vector * kLanes;
        const Floats scales = kScaled ? load_output_scales(rows, group, column) : splat(1);
        store(hn::MulAdd(sums[vector], scales, load(output + column)), output + column);
      }
    }
  }
}

inline void add_neurons(const NeuronRows& rows, std::span<const int32_t> neurons, const float* factors,
                        float* output) {
  with_type(rows.type, [&]<DType Type>() { add_neurons_as<Type>(rows, neurons, factors, output); });
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
