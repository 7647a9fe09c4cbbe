// Arithmetic on runs of floats. The compiler vectorises the plain loops for each target.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::CappedTag<float, kPanelWidth / 2>;
using IntTag = hn::RebindToSigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;

constexpr FloatTag kFloats;
constexpr IntTag kInts;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats load(const float* source) { return hn::LoadU(kFloats, source); }
HWY_INLINE void store(Floats value, float* target) { hn::StoreU(value, kFloats, target); }
HWY_INLINE float sum_of(Floats value) { return hn::GetLane(hn::SumOfLanes(kFloats, value)); }

HWY_INLINE Floats load_first(const float* source, int count, float padding) {
  if (count >= kLanes) return load(source);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? source[lane] : padding;
  return load(lanes);
}

HWY_INLINE void store_first(Floats value, int count, float* target) {
  if (count >= kLanes) return store(value, target);
  float lanes[kLanes];
  store(value, lanes);
  std::copy_n(lanes, count, target);
}

// For x <= 0, within 2 ulp. Gives 0 below e^-64, which keeps slow subnormals out of later products.
HWY_INLINE Floats exp_of_negative(Floats x) {
  const Floats rounder = splat(0x1.8p23F + 127);  // leaves the biased exponent in the low bits
  const Floats shifted = hn::MulAdd(x, splat(1.44269504F), rounder);
  const Floats power = hn::Sub(shifted, rounder);
  const Floats rest = hn::MulAdd(power, splat(2.12194440e-4F), hn::MulAdd(power, splat(-0.693359375F), x));
  Floats series = hn::MulAdd(splat(1.0F / 720), rest, splat(1.0F / 120));
  series = hn::MulAdd(series, rest, splat(1.0F / 24));
  series = hn::MulAdd(series, rest, splat(1.0F / 6));
  series = hn::MulAdd(series, rest, splat(0.5F));
  series = hn::MulAdd(series, rest, splat(1));
  series = hn::MulAdd(series, rest, splat(1));
  const Floats two_to_power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-64)), hn::Mul(series, two_to_power));
}

// Keeps x * exp_of_negative(x) at 0, not NaN, for any x that has no weight.
HWY_INLINE Floats finite_gap(Floats x) { return hn::Max(x, splat(-65)); }

HWY_INLINE Floats sigmoid_of(Floats x) {
  const Floats small = exp_of_negative(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(small, splat(1)));
}

inline float sum_of_squares(const float* input, int size) {
  Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  int at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) {
      const Floats value = load(input + at + part * kLanes);
      sums[part] = hn::MulAdd(value, value, sums[part]);
    }
  }
  float total = sum_of(hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
  for (; at < size; ++at) total += input[at] * input[at];
  return total;
}

// In tiles of three by four, in which the last row stands in for missing ones. Every sum is taken in the same
// order, so equal rows give equal results.
HWY_NOINLINE void dots(const FloatRows left, const FloatRows right, int size, float* output) {
  constexpr int kRight = 4;
  const int whole = size - size % kLanes;
  for (int first_left = 0; first_left < left.count; first_left += kDotRows) {
    for (int first_right = 0; first_right < right.count; first_right += kRight) {
      Floats sums[kDotRows * kRight];
#pragma GCC unroll 12
      for (Floats& sum : sums) sum = splat(0);
      for (int at = 0; at < whole; at += kLanes) {
#pragma GCC unroll 12
        for (int cell = 0; cell < kDotRows * kRight; ++cell) {
          sums[cell] = hn::MulAdd(load(left.clamped(first_left + cell % kDotRows) + at),
                                  load(right.clamped(first_right + cell / kDotRows) + at), sums[cell]);
        }
      }
#pragma GCC unroll 12
      for (int cell = 0; cell < kDotRows * kRight; ++cell) {
        const int row = first_left + cell % kDotRows;
        const int column = first_right + cell / kDotRows;
        if (row < left.count && column < right.count) output[row * right.count + column] = sum_of(sums[cell]);
      }
    }
  }
  for (int at = whole; at < size; ++at) {
    for (int cell = 0; cell < left.count * right.count; ++cell) {
      output[cell] += left.clamped(cell / right.count)[at] * right.clamped(cell % right.count)[at];
    }
  }
}

inline void scale(const float* input, float factor, const float* weights, int size, float* output) {
  if (weights == nullptr) {
    for (int at = 0; at < size; ++at) output[at] = input[at] * factor;
  } else {
    for (int at = 0; at < size; ++at) output[at] = input[at] * factor * weights[at];
  }
}

inline void add_scaled(const float* HWY_RESTRICT input, float factor, int size, float* HWY_RESTRICT output) {
  for (int at = 0; at < size; ++at) output[at] += input[at] * factor;
}

inline void rotate(const float* HWY_RESTRICT angles, int pairs, float* HWY_RESTRICT head) {
  for (int at = 0; at < pairs; ++at) {
    const float x = head[at];
    const float y = head[pairs + at];
    head[at] = x * angles[at] - y * angles[pairs + at];
    head[pairs + at] = y * angles[at] + x * angles[pairs + at];
  }
}

inline void sigmoid(const float* input, int size, float* output) {
  for (int at = 0; at < size; at += kLanes) {
    store_first(sigmoid_of(load_first(input + at, size - at, 0)), size - at, output + at);
  }
}

inline float maximum(const float* input, int size) {
  Floats best = splat(kMinusInfinity);
  for (int at = 0; at < size; at += kLanes) {
    best = hn::Max(best, load_first(input + at, size - at, kMinusInfinity));
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, best));
}

inline float exponentials(const float* input, float peak, float factor, int size, float* output) {
  constexpr int kRun = 64 * kLanes;  // short sums in f32, so that a vocabulary's worth stays accurate
  double total = 0;
  for (int first = 0; first < size; first += kRun) {
    Floats sum = splat(0);
    for (int at = first; at < std::min(size, first + kRun); at += kLanes) {
      const Floats gap = hn::Sub(load_first(input + at, size - at, kMinusInfinity), splat(peak));
      const Floats value = exp_of_negative(hn::Mul(gap, splat(factor)));
      store_first(value, size - at, output + at);
      sum = hn::Add(sum, value);
    }
    total += sum_of(sum);
  }
  return static_cast<float>(total);
}

// Logits whose exponentials are max(score, 0)². The floor keeps them finite, and weighs nothing beside a
// sink.
HWY_NOINLINE void to_squared_logits(float* scores, int count) {
  for (int at = 0; at < count; at += kLanes) {
    const Floats score = hn::Max(load_first(scores + at, count - at, 0), splat(1e-10F));
    store_first(hn::Mul(hn::Log(kFloats, score), splat(2)), count - at, scores + at);
  }
}

HWY_INLINE Floats activated(Activation activation, Floats x) {
  if (activation == Activation::relu_squared) return hn::Max(x, splat(0));
  // SiLU and GELU are x * sigmoid(x * (linear + cubic * x²)), since 1 + tanh(y) = 2 * sigmoid(2y).
  const bool gelu = activation == Activation::gelu_tanh;
  const bool clamped = activation == Activation::clamped_swiglu;
  if (clamped) x = hn::Min(x, splat(kSwigluLimit));
  const Floats linear = splat(gelu ? 1.59576912F : clamped ? kSwigluSlope : 1);
  const Floats cubic = splat(gelu ? 1.59576912F * 0.044715F : 0);
  return hn::Mul(x, sigmoid_of(hn::Mul(x, hn::MulAdd(hn::Mul(cubic, x), x, linear))));
}

inline void activate(Activation activation, int rows, float* tile) {
  for (int row = 0; row < rows; ++row, tile += ptrdiff_t{2} * kPanelWidth) {
    for (int at = 0; at < kPanelWidth; at += kLanes) {
      Floats up = load(tile + kPanelWidth + at);
      if (activation == Activation::clamped_swiglu)
        up = hn::Add(hn::Clamp(up, splat(-kSwigluLimit), splat(kSwigluLimit)), splat(1));
      store(hn::Mul(activated(activation, load(tile + at)), up), tile + at);
    }
  }
}

inline void activate_all(Activation activation, int size, float* values) {
  for (int at = 0; at < size; at += kLanes)
    store_first(activated(activation, load_first(values + at, size - at, 0)), size - at, values + at);
}

inline void store_tile(const float* tile, int64_t stride, int rows, int width, const float* bias,
                       float* output, int64_t output_stride) {
  for (int row = 0; row < rows; ++row, tile += stride, output += output_stride) {
    if (bias == nullptr && width == kPanelWidth) {
      for (int at = 0; at < kPanelWidth; at += kLanes) store(load(tile + at), output + at);
    } else {
      for (int at = 0; at < width; ++at) output[at] = tile[at] + (bias != nullptr ? bias[at] : 0);
    }
  }
}

inline int count_below(const int32_t* values, int size, int32_t bar) {
  int count = 0;
  for (int at = 0; at < size; ++at) count += values[at] < bar ? 1 : 0;
  return count;
}

inline uint64_t mask_not_below(const int32_t* values, int size, int32_t bar) {
  uint64_t mask = 0;
  for (uint64_t at = 0; at < static_cast<uint64_t>(size); ++at) mask |= uint64_t{values[at] >= bar} << at;
  return mask;
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
