// Products in f32, whatever the weights' format.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

// A tile of six rows by two vectors fills twelve of AVX2's sixteen registers with sums.
constexpr int kStrip = 2 * kLanes;
constexpr int kTileRows = 6;
constexpr int kDepthBlock = 320;  // an unpacked strip this deep leaves the first cache room for the rows
constexpr int kPrefetchBytes = 2048;

// output[rows, kStrip] = left[rows, depth] * right[depth, kStrip]
struct StripProduct {
  const float* left;
  int64_t left_row_stride;
  int64_t left_depth_stride;
  const float* right;
  int64_t right_stride;
  int depth;
  float* output;
  int64_t output_stride;
  bool accumulate;
  const std::byte* upcoming = nullptr;  // weights to fetch from memory meanwhile, a little with each tile
};

template <int Rows>
HWY_INLINE void multiply_tile(const StripProduct& product, int first_row) {
  constexpr int kLine = 16;  // floats
  const int64_t row_stride = product.left_row_stride;
  const float* left = product.left + first_row * row_stride;
  const float* right = product.right;
  Floats sums[Rows][2];
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
    sums[row][0] = sums[row][1] = splat(0);
    hwy::Prefetch(product.output + (first_row + row) * product.output_stride);
  }
  const auto step = [&]() HWY_ATTR {
    const Floats low = load(right);
    const Floats high = load(right + kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Floats factor = splat(left[row * row_stride]);
      sums[row][0] = hn::MulAdd(factor, low, sums[row][0]);
      sums[row][1] = hn::MulAdd(factor, high, sums[row][1]);
    }
    left += product.left_depth_stride;
    right += product.right_stride;
  };
  int done = 0;
  for (; done + kLine <= product.depth; done += kLine) {
    // The next tile's rows are runs too short for the hardware to foresee.
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) hwy::Prefetch(left + (Rows + row) * row_stride);
#pragma GCC unroll 4
    for (int at = 0; at < kLine; ++at) step();
  }
  for (; done < product.depth; ++done) step();
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
    float* output = product.output + (first_row + row) * product.output_stride;
    store(product.accumulate ? hn::Add(sums[row][0], load(output)) : sums[row][0], output);
    store(product.accumulate ? hn::Add(sums[row][1], load(output + kLanes)) : sums[row][1], output + kLanes);
  }
}

HWY_NOINLINE void multiply_strip(const StripProduct product, int rows) {
  constexpr int kSecondCache = 2;
  const std::byte* upcoming = product.upcoming;
  int row = 0;
  // Eight rows go as two fours, since a tile of two waits on its own sums.
  for (; rows - row >= kTileRows && rows - row != 8; row += kTileRows) {
    if (upcoming != nullptr) {
      for (int line = 0; line < 4; ++line, upcoming += 64) __builtin_prefetch(upcoming, 0, kSecondCache);
    }
    multiply_tile<kTileRows>(product, row);
  }
  for (; rows - row >= 4; row += 4) multiply_tile<4>(product, row);
  if (rows - row == 3) multiply_tile<3>(product, row);
  if (rows - row == 2) multiply_tile<2>(product, row);
  if (rows - row == 1) multiply_tile<1>(product, row);
}

HWY_INLINE void prefetch_word_row(const std::byte* row, int ahead) {
  hwy::Prefetch(row + ahead);
  hwy::Prefetch(row + ahead + kWordRowBytes / 2);
}

// Inputs [first, first + depth) of a strip of outputs, as [input, kStrip], in whole words.
template <DType Type>
HWY_INLINE void unpack_strip(const Panel& panel, int first, int depth, int output, float* target) {
  constexpr bool kScaled = bits_of(Type) < 16;
  const std::byte* row = panel.words + int64_t{first} / kPerWord<Type> * kWordRowBytes;
  Floats scales[2] = {splat(1), splat(1)};
  for (int at = 0; at < depth; at += kPerWord<Type>, row += kWordRowBytes) {
    prefetch_word_row(row, kPrefetchBytes);
    for (int half = 0; half < 2; ++half) {
      const int column = output + half * kLanes;
      if (kScaled && at % kInputGroup == 0)
        scales[half] = load_scales(panel, (first + at) / panel.group, column);
#pragma GCC unroll 8
      for (int input = 0; input < kPerWord<Type>; ++input) {
        const Floats weights = load_weights<Type>(row, input, column);
        store(kScaled ? hn::Mul(weights, scales[half]) : weights,
              target + (at + input) * kStrip + half * kLanes);
      }
    }
  }
}

// One row, straight from the stored weights. The depth is whole words.
template <DType Type>
HWY_INLINE void multiply_row(const float* input, const Panel& panel, float* output) {
  constexpr bool kScaled = bits_of(Type) < 16;
  constexpr int kVectors = std::min(4, kPanelWidth / kLanes);
  const int run = kScaled ? panel.group : panel.depth;
  for (int column = 0; column < kPanelWidth; column += kVectors * kLanes) {
    const std::byte* row = panel.words;
    for (int group = 0; group * run < panel.depth; ++group) {
      Floats sums[kVectors][2];
      for (auto& pair : sums) pair[0] = pair[1] = splat(0);
      for (int at = group * run; at < (group + 1) * run; at += kPerWord<Type>, row += kWordRowBytes) {
        prefetch_word_row(row, kPrefetchBytes);
#pragma GCC unroll 8
        for (int index = 0; index < kPerWord<Type>; ++index) {
#pragma GCC unroll 4
          for (int vector = 0; vector < kVectors; ++vector) {
            const Floats weights = load_weights<Type>(row, index, column + vector * kLanes);
            sums[vector][index % 2] = hn::MulAdd(splat(input[at + index]), weights, sums[vector][index % 2]);
          }
        }
      }
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        const int at = column + vector * kLanes;
        Floats sum = hn::Add(sums[vector][0], sums[vector][1]);
        if (kScaled) sum = hn::Mul(sum, load_scales(panel, group, at));
        store(group == 0 ? sum : hn::Add(sum, load(output + at)), output + at);
      }
    }
  }
}

template <DType Type>
HWY_NOINLINE void multiply_as(const float* input, int rows, const Panel& panel, float* output,
                              int64_t stride) {
  constexpr int kFewRows = 2;  // for which unpacking does not pay
  if (rows <= kFewRows && panel.depth % kPerWord<Type> == 0) {
    for (int64_t row = 0; row < rows; ++row) {
      multiply_row<Type>(input + row * panel.depth, panel, output + row * stride);
    }
    return;
  }
  HWY_ALIGN float strip[kDepthBlock * kStrip];
  const int block = round_up(ceil_div(panel.depth, ceil_div(panel.depth, kDepthBlock)), kInputGroup);
  for (int first = 0; first < panel.depth; first += block) {
    const int depth = std::min(block, panel.depth - first);
    for (int column = 0; column < panel.outputs; column += kStrip) {
      unpack_strip<Type>(panel, first, depth, column, strip);
      const int64_t ahead = int64_t{first + block} * kPanelWidth + int64_t{column} * block;
      multiply_strip({input + first, panel.depth, 1, strip, kStrip, depth, output + column, stride, first > 0,
                      panel.words + bytes_of(Type, ahead)},
                     rows);
    }
  }
}

inline void multiply(const float* input, int rows, const Panel& panel, float* output, int64_t stride) {
  switch (panel.type) {
    case DType::f32: return multiply_as<DType::f32>(input, rows, panel, output, stride);
    case DType::f16: return multiply_as<DType::f16>(input, rows, panel, output, stride);
    case DType::bf16: return multiply_as<DType::bf16>(input, rows, panel, output, stride);
    case DType::fp8: return multiply_as<DType::fp8>(input, rows, panel, output, stride);
    case DType::int8: return multiply_as<DType::int8>(input, rows, panel, output, stride);
    case DType::int4: return multiply_as<DType::int4>(input, rows, panel, output, stride);
    case DType::fp4: return multiply_as<DType::fp4>(input, rows, panel, output, stride);
  }
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
