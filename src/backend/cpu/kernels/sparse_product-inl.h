// Products with a panel of sparse weights, which touch only the kept ones. For one row the lanes are outputs,
// and each picks its input. For many, the lanes are rows, and each weight picks a column of them.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

constexpr int kSlotWordBytes = kSparseSlots * 4;
constexpr int kGroupVectors = kSparseRowGroup / kLanes;
constexpr int kSparsePrefetchBytes = 2048;

// One vector's slots of a chunk of 2:4 or 4:8.
template <Sparsity Pattern, DType Type>
struct ChunkSlots {
  static constexpr int kBytes = chunk_words(Pattern, Type) * kSlotWordBytes;
  static constexpr int kWindow = window_of(Pattern);

  const std::byte* words;

  HWY_INLINE Ints word(int index) const {
    return hn::LoadU(kInts, reinterpret_cast<const int32_t*>(words + ptrdiff_t{index} * kSlotWordBytes));
  }
  static constexpr int window_start(int index) { return 2 * index / kWindow * kWindow; }
  HWY_INLINE Ints places(int index) const {
    const int bit = index * place_bits(Pattern);
    return hn::And(hn::ShiftRightSame(word(bit / 32), bit % 32), hn::Set(kInts, kWindow - 1));
  }
  // Before their scales.
  HWY_INLINE Floats values(int index) const {
    const Ints stored = word(place_words(Pattern) + index * bits_of(Type) / 32);
    if constexpr (Type == DType::bf16) {
      return hn::BitCast(
          kFloats, index % 2 == 0 ? hn::ShiftLeft<16>(stored) : hn::And(stored, hn::Set(kInts, -0x10000)));
    } else {
      const Ints nibbles = hn::Xor(stored, hn::Set(kInts, static_cast<int32_t>(0x88888888)));
      return hn::ConvertTo(kFloats, hn::ShiftRight<28>(hn::ShiftLeftSame(nibbles, 28 - index % 8 * 4)));
    }
  }
  HWY_INLINE Floats inputs(int index, const float* chunk) const {
    const int start = window_start(index);
    if constexpr (kLanes < kWindow) {
      return hn::GatherIndex(kFloats, chunk + start, places(index));
    } else {
      const Ints lanes = hn::Or(places(index), hn::Set(kInts, start % kLanes));
      return hn::TableLookupLanes(load(chunk + start - start % kLanes), hn::IndicesFromVec(kFloats, lanes));
    }
  }
};

// The same for the slots of a strip, in one of its blocks.
using StripTag = hn::CappedTag<float, kSparseBlockSide>;
using StripFloats = hn::Vec<StripTag>;
constexpr StripTag kStripFloats;
constexpr int kStripLanes = static_cast<int>(hn::MaxLanes(kStripFloats));

template <DType Type>
HWY_INLINE StripFloats block_values(const std::byte* block, int slot, int col) {
  const hn::RebindToSigned<StripTag> ints;
  if constexpr (Type == DType::bf16) {
    const auto words = hn::LoadU(
        ints, reinterpret_cast<const int32_t*>(block) + ptrdiff_t{col} / 2 * kSparseBlockSide + slot);
    return hn::BitCast(kStripFloats,
                       col % 2 == 0 ? hn::ShiftLeft<16>(words) : hn::And(words, hn::Set(ints, -0x10000)));
  } else {
    const auto stored =
        hn::LoadU(hn::Rebind<uint16_t, StripTag>(), reinterpret_cast<const uint16_t*>(block) + slot);
    const auto nibbles = hn::Xor(hn::PromoteTo(ints, stored), hn::Set(ints, 0x8888));
    return hn::ConvertTo(kStripFloats, hn::ShiftRight<28>(hn::ShiftLeftSame(nibbles, 28 - 4 * col)));
  }
}

struct Strip {
  const uint16_t* columns;  // in blocks
  const std::byte* blocks;
  const float* scales;
  uint64_t group_reciprocal;  // 2^32 over the blocks in a group

  Strip(const SparsePanel& panel, int index) {
    const std::byte* start = panel.body() + ptrdiff_t{index} * panel.layout.strip_bytes();
    columns = reinterpret_cast<const uint16_t*>(start);
    blocks = start + panel.layout.column_bytes();
    scales = panel.scales() + panel.layout.scale_index(index * kSparseBlockSide, 0);
    group_reciprocal = ceil_div(uint64_t{kSparseBlockSide} << 32, std::max(panel.layout.format.group, 1));
  }
  const float* scales_of(int block) const {
    return scales + (columns[block] * group_reciprocal >> 32) * kSparseBlockSide;
  }
};

HWY_INLINE Floats chunk_scales(const SparsePanel& panel, int chunk, int slot) {
  return load(panel.scales() + ptrdiff_t{chunk} * kSparseChunk / panel.layout.format.group * kSparseSlots +
              slot);
}

template <Sparsity Pattern, DType Type>
HWY_INLINE void row_by_windows(const float* input, const SparsePanel& panel, float* sums) {
  using Slots = ChunkSlots<Pattern, Type>;
  const std::byte* words = panel.body();
  for (int chunk = 0; chunk < panel.layout.chunks(); ++chunk, words += Slots::kBytes, input += kSparseChunk) {
    for (int line = 0; line < Slots::kBytes; line += 64) hwy::Prefetch(words + kSparsePrefetchBytes + line);
#pragma GCC unroll 1
    for (int slot = 0; slot < kSparseSlots; slot += kLanes) {
      const Slots slots{words + ptrdiff_t{4} * slot};
      Floats parts[2] = {splat(0), splat(0)};
#pragma GCC unroll 16
      for (int index = 0; index < kKeptInChunk; ++index)
        parts[index % 2] = hn::MulAdd(slots.values(index), slots.inputs(index, input), parts[index % 2]);
      const Floats scales = Type == DType::int4 ? chunk_scales(panel, chunk, slot) : splat(1);
      store(hn::MulAdd(hn::Add(parts[0], parts[1]), scales, load(sums + slot)), sums + slot);
    }
  }
}

template <DType Type>
HWY_INLINE void row_by_blocks(const float* input, const SparsePanel& panel, float* sums) {
  const int blocks = panel.layout.blocks();
  for (int first = 0; first < kSparseSlots; first += kStripLanes) {
    const Strip strip(panel, first / kSparseBlockSide);
    const int slot = first % kSparseBlockSide;
    StripFloats sum = hn::Zero(kStripFloats);
    const std::byte* block = strip.blocks;
    for (int index = 0; index < blocks; ++index, block += sparse_block_bytes(Type)) {
      hwy::Prefetch(block + kSparsePrefetchBytes);
      const float* inputs = input + ptrdiff_t{strip.columns[index]} * kSparseBlockSide;
      StripFloats part = hn::Mul(block_values<Type>(block, slot, 0), hn::Set(kStripFloats, inputs[0]));
#pragma GCC unroll 3
      for (int col = 1; col < kSparseBlockSide; ++col)
        part = hn::MulAdd(block_values<Type>(block, slot, col), hn::Set(kStripFloats, inputs[col]), part);
      if constexpr (Type == DType::int4)
        part = hn::Mul(part, hn::LoadU(kStripFloats, strip.scales_of(index) + slot));
      sum = hn::Add(sum, part);
    }
    hn::StoreU(sum, kStripFloats, sums + first);
  }
}

// Some chunks' kept weights as floats, beside where their columns begin in a group of rows.
struct KeptList {
  static constexpr int kChunks = 2;  // the first cache holds these columns of a whole tile of rows

  HWY_ALIGN float values[kChunks * kKeptInChunk][kSparseSlots];
  HWY_ALIGN int32_t offsets[kChunks * kKeptInChunk][kSparseSlots];
  int count = 0;
};

// Sums of [slot, row].
using SlotSums = float[kSparseSlots][kSparseTileRows];

// Enough slots go together to keep eight sums under way.
template <int Groups>
HWY_NOINLINE void add_kept(const KeptList& list, const float* columns, int64_t group_stride, int first_row,
                           SlotSums& sums) {
  constexpr int kVectors = Groups * kGroupVectors;
  constexpr int kTogether = std::max(1, 8 / kVectors);
  for (int slot = 0; slot < kSparseSlots; slot += kTogether) {
    Floats parts[kTogether * kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kTogether * kVectors; ++i)
      parts[i] = load(&sums[slot + i / kVectors][first_row + i % kVectors * kLanes]);
    for (int index = 0; index < list.count; ++index) {
#pragma GCC unroll 8
      for (int i = 0; i < kTogether * kVectors; ++i) {
        const int vector = i % kVectors;
        const float* rows =
            columns + vector / kGroupVectors * group_stride + ptrdiff_t{vector} % kGroupVectors * kLanes;
        parts[i] = hn::MulAdd(splat(list.values[index][slot + i / kVectors]),
                              load(rows + list.offsets[index][slot + i / kVectors]), parts[i]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kTogether * kVectors; ++i)
      store(parts[i], &sums[slot + i / kVectors][first_row + i % kVectors * kLanes]);
  }
}

template <Sparsity Pattern, DType Type>
HWY_INLINE void rows_by_windows(const float* columns, int groups, const SparsePanel& panel, SlotSums& sums) {
  using Slots = ChunkSlots<Pattern, Type>;
  const int64_t stride = int64_t{panel.layout.shape.cols} * kSparseRowGroup;
  const std::byte* words = panel.body();
  KeptList list;
  for (int chunk = 0; chunk < panel.layout.chunks(); ++chunk, words += Slots::kBytes) {
    for (int line = 0; line < Slots::kBytes; line += 64)
      hwy::Prefetch(words + KeptList::kChunks * Slots::kBytes + line);
#pragma GCC unroll 1
    for (int slot = 0; slot < kSparseSlots; slot += kLanes) {
      const Slots slots{words + ptrdiff_t{4} * slot};
      const Floats scales = Type == DType::int4 ? chunk_scales(panel, chunk, slot) : splat(1);
#pragma GCC unroll 16
      for (int index = 0; index < kKeptInChunk; ++index) {
        const Ints cols =
            hn::Add(slots.places(index), hn::Set(kInts, chunk * kSparseChunk + Slots::window_start(index)));
        store(hn::Mul(slots.values(index), scales), &list.values[list.count + index][slot]);
        hn::StoreU(hn::ShiftLeft<std::countr_zero(unsigned{kSparseRowGroup})>(cols), kInts,
                   &list.offsets[list.count + index][slot]);
      }
    }
    list.count += kKeptInChunk;
    if (list.count < KeptList::kChunks * kKeptInChunk && chunk + 1 < panel.layout.chunks()) continue;
    if (groups == 4) add_kept<4>(list, columns, stride, 0, sums);
    if (groups / 2 == 1) add_kept<2>(list, columns, stride, 0, sums);
    if (groups % 2 == 1)
      add_kept<1>(list, columns + (groups - 1) * stride, stride, (groups - 1) * kSparseRowGroup, sums);
    list.count = 0;
  }
}

// Adds blocks of [col, slot] to a strip's sums for one group of rows.
HWY_NOINLINE void add_blocks(const float* values, const uint16_t* blocks, int count, const float* columns,
                             float* sums) {
  constexpr int kSums = kSparseBlockSide * kGroupVectors;
  const auto sums_at = [&](int i) {
    return sums + ptrdiff_t{i} / kGroupVectors * kSparseTileRows + ptrdiff_t{i} % kGroupVectors * kLanes;
  };
  Floats parts[kSums];
#pragma GCC unroll 8
  for (int i = 0; i < kSums; ++i) parts[i] = load(sums_at(i));
  for (int block = 0; block < count; ++block) {
    const float* rows = columns + ptrdiff_t{blocks[block]} * kSparseBlockSide * kSparseRowGroup;
#pragma GCC unroll 4
    for (int col = 0; col < kSparseBlockSide; ++col, rows += kSparseRowGroup, values += kSparseBlockSide) {
#pragma GCC unroll 8
      for (int i = 0; i < kSums; ++i)
        parts[i] = hn::MulAdd(splat(values[i / kGroupVectors]),
                              load(rows + ptrdiff_t{i} % kGroupVectors * kLanes), parts[i]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kSums; ++i) store(parts[i], sums_at(i));
}

template <DType Type>
HWY_INLINE void rows_by_blocks(const float* columns, int groups, const SparsePanel& panel, SlotSums& sums) {
  constexpr int kRun = 64;  // blocks that are widened at a time
  const int64_t stride = int64_t{panel.layout.shape.cols} * kSparseRowGroup;
  HWY_ALIGN float values[kRun][kSparseBlockSide][kSparseBlockSide];
  for (int first = 0; first < panel.layout.blocks(); first += kRun) {
    const int count = std::min(kRun, panel.layout.blocks() - first);
    for (int index = 0; index < kSparseStrips; ++index) {
      const Strip strip(panel, index);
      for (int at = 0; at < count; ++at) {
        const std::byte* block = strip.blocks + ptrdiff_t{first + at} * sparse_block_bytes(Type);
        hwy::Prefetch(block + panel.layout.strip_bytes());
        for (int slot = 0; slot < kSparseBlockSide; slot += kStripLanes) {
          const StripFloats scales = Type == DType::int4
                                         ? hn::LoadU(kStripFloats, strip.scales_of(first + at) + slot)
                                         : hn::Set(kStripFloats, 1);
#pragma GCC unroll 4
          for (int col = 0; col < kSparseBlockSide; ++col)
            hn::StoreU(hn::Mul(block_values<Type>(block, slot, col), scales), kStripFloats,
                       &values[at][col][slot]);
        }
      }
      for (int64_t group = 0; group < groups; ++group) {
        add_blocks(&values[0][0][0], strip.columns + first, count, columns + group * stride,
                   &sums[ptrdiff_t{index} * kSparseBlockSide][group * kSparseRowGroup]);
      }
    }
  }
}

template <Sparsity Pattern, DType Type>
HWY_NOINLINE void multiply_sparse_as(const SparseInput& input, const SparsePanel& panel, float* tile) {
  constexpr int kHalf = kSparseSlots / 2;
  const auto put = [&](int64_t row, const float* sums, int64_t stride) {
    float* target = tile + row * 2 * kPanelWidth;
    for (int slot = 0; slot < kHalf; ++slot) {
      target[slot] = sums[slot * stride];
      target[(panel.layout.gated ? kPanelWidth : kHalf) + slot] = sums[(kHalf + slot) * stride];
    }
  };
  if (input.by_columns) {
    HWY_ALIGN SlotSums sums = {};
    if constexpr (Pattern == Sparsity::blocks) {
      rows_by_blocks<Type>(input.data, ceil_div(input.rows, kSparseRowGroup), panel, sums);
    } else {
      rows_by_windows<Pattern, Type>(input.data, ceil_div(input.rows, kSparseRowGroup), panel, sums);
    }
    for (int row = 0; row < input.rows; ++row) put(row, &sums[0][row], kSparseTileRows);
    return;
  }
  for (int64_t row = 0; row < input.rows; ++row) {
    HWY_ALIGN float sums[kSparseSlots] = {};
    if constexpr (Pattern == Sparsity::blocks) {
      row_by_blocks<Type>(input.data + row * panel.layout.shape.cols, panel, sums);
    } else {
      row_by_windows<Pattern, Type>(input.data + row * panel.layout.shape.cols, panel, sums);
    }
    put(row, sums, 1);
  }
}

template <DType Type>
HWY_INLINE void multiply_sparse_of(const SparseInput& input, const SparsePanel& panel, float* tile) {
  switch (panel.layout.format.sparsity) {
    case Sparsity::two_of_four: return multiply_sparse_as<Sparsity::two_of_four, Type>(input, panel, tile);
    case Sparsity::four_of_eight:
      return multiply_sparse_as<Sparsity::four_of_eight, Type>(input, panel, tile);
    default: return multiply_sparse_as<Sparsity::blocks, Type>(input, panel, tile);
  }
}

inline void multiply_sparse(const SparseInput& input, const SparsePanel& panel, float* tile) {
  if (panel.layout.format.type == DType::int4) return multiply_sparse_of<DType::int4>(input, panel, tile);
  multiply_sparse_of<DType::bf16>(input, panel, tile);
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
