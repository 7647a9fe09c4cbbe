// Products in f32, whatever the weights' format.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

// A tile of six rows by two vectors fills twelve of AVX2's sixteen registers with sums.
constexpr int kStrip = 2 * kLanes;
constexpr int kTileRows = 6;
constexpr int kDepthBlock = 320;  // an unpacked strip this deep leaves the first cache room for the rows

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

// Inputs [first, first + depth) of a strip of outputs, as [input, kStrip], in whole words.
template <DType Type>
HWY_INLINE void unpack_strip(const Panel& panel, int first, int depth, int output, float* target) {
  const std::byte* row = panel.words + int64_t{first} / kPerWord<Type> * kWordRowBytes;
  for (int at = 0; at < depth; at += kPerWord<Type>, row += kWordRowBytes) {
    prefetch_word_row(row, kPrefetchBytes);
    for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 2
      for (int input = 0; input < kPerWord<Type>; ++input)
        store(load_weights<Type>(row, input, output + half * kLanes),
              target + (at + input) * kStrip + half * kLanes);
    }
  }
}

constexpr int kRowVectors = std::min(4, kPanelVectors);
constexpr int kFewRows = 2;  // for which widening strips does not pay

// One row, straight from the stored weights. The depth is whole words.
template <DType Type>
HWY_INLINE void multiply_row(const float* input, const Panel& panel, float* output) {
  for (int column = 0; column < kPanelWidth; column += kRowVectors * kLanes) {
    const std::byte* row = panel.words;
    Floats sums[kRowVectors][2];
    for (auto& pair : sums) pair[0] = pair[1] = splat(0);
    for (int at = 0; at < panel.depth; at += kPerWord<Type>, row += kWordRowBytes) {
      prefetch_word_row(row, kPrefetchBytes);
#pragma GCC unroll 2
      for (int index = 0; index < kPerWord<Type>; ++index) {
#pragma GCC unroll 4
        for (int vector = 0; vector < kRowVectors; ++vector) {
          const Floats weights = load_weights<Type>(row, index, column + vector * kLanes);
          sums[vector][index] = hn::MulAdd(splat(input[at + index]), weights, sums[vector][index]);
        }
      }
    }
#pragma GCC unroll 4
    for (int vector = 0; vector < kRowVectors; ++vector)
      store(hn::Add(sums[vector][0], sums[vector][1]), output + column + vector * kLanes);
  }
}

// widen(first, depth, column, strip) fills each strip.
template <typename Widen>
HWY_INLINE void multiply_by_strips(const float* input, int rows, const Panel& panel, float* output,
                                   int64_t stride, Widen widen) {
  HWY_ALIGN float strip[kDepthBlock * kStrip];
  const int block = round_up(ceil_div(panel.depth, ceil_div(panel.depth, kDepthBlock)), kInputGroup);
  for (int first = 0; first < panel.depth; first += block) {
    const int depth = std::min(block, panel.depth - first);
    for (int column = 0; column < panel.outputs; column += kStrip) {
      widen(first, depth, column, strip);
      const int64_t ahead = int64_t{first + block} * kPanelWidth + int64_t{column} * block;
      multiply_strip({input + first, panel.depth, 1, strip, kStrip, depth, output + column, stride, first > 0,
                      panel.words + bytes_of(panel.format.type, ahead)},
                     rows);
    }
  }
}

template <DType Type>
HWY_NOINLINE void multiply_floats(const float* input, int rows, const Panel& panel, float* output,
                                  int64_t stride) {
  if (rows <= kFewRows && panel.depth % kPerWord<Type> == 0) {
    for (int64_t row = 0; row < rows; ++row)
      multiply_row<Type>(input + row * panel.depth, panel, output + row * stride);
    return;
  }
  multiply_by_strips(input, rows, panel, output, stride,
                     [&](int first, int depth, int column, float* strip)
                         HWY_ATTR { unpack_strip<Type>(panel, first, depth, column, strip); });
}

// What the bytes of a chunk's quads are.
enum class Bytes { small, signed_integers, fp8 };

template <Bytes Kind>
HWY_INLINE Floats byte_of(Ints quads, int index) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  if constexpr (Kind == Bytes::small) {
    // One shuffle, in place of two shifts.
    const Ints picks = hn::Or(hn::And(hn::ShiftLeft<2>(hn::Iota(kInts, 0)), hn::Set(kInts, 12)),
                              hn::Set(kInts, static_cast<int32_t>(0x80808000) + index));
    return hn::ConvertTo(kFloats, hn::TableLookupBytesOr0(quads, picks));
  }
#endif
  const Ints top = hn::ShiftLeftSame(quads, 24 - 8 * index);
  return Kind == Bytes::fp8 ? fp8_to_floats(top) : hn::ConvertTo(kFloats, hn::ShiftRight<24>(top));
}

// Adds one row times a chunk to the output. The depth is whole groups.
template <Bytes Kind>
HWY_NOINLINE void add_chunk_row(const float* input, int depth, int unit, const std::byte* quads,
                                const Chunk& chunk, const std::byte* upcoming, int quad_bytes,
                                float* output) {
  for (int column = 0; column < kPanelWidth; column += kRowVectors * kLanes) {
    const auto* words = reinterpret_cast<const int32_t*>(quads) + column;
    for (int first = 0, index = 0; first < depth; first += unit, ++index) {
      Floats sums[kRowVectors][2];
      for (auto& pair : sums) pair[0] = pair[1] = splat(0);
      for (int at = first; at < first + unit; at += 4, words += kPanelWidth, upcoming += quad_bytes) {
        prefetch_word_row(upcoming, 0);
#pragma GCC unroll 4
        for (int vector = 0; vector < kRowVectors; ++vector) {
          const Ints bytes = hn::LoadU(kInts, words + vector * kLanes);
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i)
            sums[vector][i % 2] =
                hn::MulAdd(splat(input[at + i]), byte_of<Kind>(bytes, i), sums[vector][i % 2]);
        }
      }
      Floats inputs = load(input + first);
      for (int at = kLanes; at < unit; at += kLanes) inputs = hn::Add(inputs, load(input + first + at));
      inputs = hn::SumOfLanes(kFloats, inputs);
#pragma GCC unroll 4
      for (int vector = 0; vector < kRowVectors; ++vector) {
        const int at = column + vector * kLanes;
        const Floats total = hn::MulAdd(load(chunk.offsets[index] + at), inputs, load(output + at));
        store(hn::MulAdd(hn::Add(sums[vector][0], sums[vector][1]), load(chunk.scales[index] + at), total),
              output + at);
      }
    }
  }
}

template <Bytes Kind>
HWY_NOINLINE void multiply_bytes(const float* input, int rows, const Panel& panel, float* output,
                                 int64_t stride) {
  const int unit = panel.narrow() ? kHalfGroup : kInputGroup;
  Chunk chunk;
  const std::byte* quads = nullptr;
  const auto fill_chunk = [&](int first, int depth) HWY_ATTR {
    widen_factors(panel, first, depth, 0, chunk);
    quads = unpack_quads(panel, first, depth, chunk);
  };
  if (rows <= kFewRows && panel.depth % kInputGroup == 0) {
    for (int row = 0; row < rows; ++row) std::fill_n(output + row * stride, kPanelWidth, 0.0F);
    // Short chunks leave the first cache room for the next, which is fetched meanwhile.
    constexpr int kDepth = kChunk / 2;
    for (int first = 0; first < panel.depth; first += kDepth) {
      const int depth = std::min(kDepth, panel.depth - first);
      fill_chunk(first, depth);
      for (int64_t row = 0; row < rows; ++row) {
        add_chunk_row<Kind>(input + row * panel.depth + first, depth, unit, quads, chunk,
                            words_at(panel, first + depth), bits_of(panel.format.type) * kPanelWidth / 2,
                            output + row * stride);
      }
    }
    return;
  }
  multiply_by_strips(
      input, rows, panel, output, stride, [&](int first, int depth, int column, float* strip) HWY_ATTR {
        if (column == 0) fill_chunk(first, depth);
        for (int at = 0; at < depth; at += 4) {
          const int index = panel.narrow() ? at / kHalfGroup : at / kInputGroup;
          for (int half = 0; half < 2; ++half) {
            const int own = column + half * kLanes;
            const Ints bytes =
                hn::LoadU(kInts, reinterpret_cast<const int32_t*>(quads) + at / 4 * kPanelWidth + own);
            const Floats scales = load(chunk.scales[index] + own);
            const Floats offsets = load(chunk.offsets[index] + own);
#pragma GCC unroll 4
            for (int i = 0; i < 4; ++i)
              store(hn::MulAdd(byte_of<Kind>(bytes, i), scales, offsets),
                    strip + (at + i) * kStrip + half * kLanes);
          }
        }
      });
}

inline void multiply(const float* input, int rows, const Panel& panel, float* output, int64_t stride) {
  const DType type = panel.format.type;
  const auto kernel = type == DType::f32       ? multiply_floats<DType::f32>
                      : type == DType::f16     ? multiply_floats<DType::f16>
                      : type == DType::bf16    ? multiply_floats<DType::bf16>
                      : type == DType::fp8     ? multiply_bytes<Bytes::fp8>
                      : has_signed_bytes(type) ? multiply_bytes<Bytes::signed_integers>
                                               : multiply_bytes<Bytes::small>;
  kernel(input, rows, panel, output, stride);
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
