// Products of many rows with some of an FFN's neurons. A tile of neurons is widened to f32 once, and each row
// takes those that it keeps.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

template <DType Type>
HWY_NOINLINE void widen_neurons_as(const NeuronRows rows, int first_neuron, uint64_t neurons, int first,
                                   int count, float* tile, int64_t stride) {
  for (; neurons != 0; neurons &= neurons - 1) {
    const int index = std::countr_zero(neurons);
    const int neuron = first_neuron + index;
    const std::byte* block = rows.row(neuron) + bytes_of(Type, first);
    const int group = bits_of(Type) < 16 ? neuron / rows.group : 0;
    for (int at = 0, run = 0; at < count; at += kInputGroup, block += kBlockBytes<Type>) {
      if (at >= (run + 1) * rows.group) ++run;
      // A strip of columns is too short a run for the hardware to foresee.
      if (rows.transposed) hwy::Prefetch(block + kNeuronTile * rows.stride);
#pragma GCC unroll 4
      for (int lane = 0; lane < kInputGroup; lane += kLanes) {
        Floats weights = load_block<Type>(block, lane);
        if constexpr (bits_of(Type) < 16) {
          weights = hn::Mul(weights, rows.transposed ? load_output_scales(rows, group, first + at + lane)
                                                     : load_row_scale(rows, neuron, run));
        }
        store(weights, tile + index * stride + at + lane);
      }
    }
  }
}

inline void widen_neurons(const NeuronRows& rows, int first_neuron, uint64_t neurons, int first, int count,
                          float* tile, int64_t stride) {
  with_type(rows.type, [&]<DType Type>() {
    widen_neurons_as<Type>(rows, first_neuron, neurons, first, count, tile, stride);
  });
}

// The products of some rows of the input with some neurons of the tile. The last of each stands in for any
// that are missing.
template <int Rows, int Neurons>
HWY_NOINLINE void dot_picked(const NeuronTile& tile, std::span<const int> rows,
                             std::span<const int> neurons) {
  const float* inputs[Rows];
  const float* weights[Neurons];
  for (size_t row = 0; row < Rows; ++row)
    inputs[row] = tile.input + rows[std::min(row, rows.size() - 1)] * tile.input_stride;
  for (size_t neuron = 0; neuron < Neurons; ++neuron)
    weights[neuron] = tile.weights + neurons[std::min(neuron, neurons.size() - 1)] * tile.weight_stride;
  Floats sums[Rows * Neurons];
#pragma GCC unroll 12
  for (Floats& sum : sums) sum = splat(0);
  for (int64_t at = 0, size = tile.size; at < size; at += kLanes) {
#pragma GCC unroll 12
    for (int cell = 0; cell < Rows * Neurons; ++cell)
      sums[cell] = hn::MulAdd(load(inputs[cell % Rows] + at), load(weights[cell / Rows] + at), sums[cell]);
  }
#pragma GCC unroll 12
  for (size_t cell = 0; cell < Rows * Neurons; ++cell) {
    if (cell % Rows < rows.size() && cell / Rows < neurons.size())
      tile.output[rows[cell % Rows] * tile.output_stride + neurons[cell / Rows]] = sum_of(sums[cell]);
  }
}

template <int Rows, int Neurons>
HWY_INLINE void dot_masked(const NeuronTile& tile, std::span<const int> rows, uint64_t mask) {
  while (mask != 0) {
    int neurons[Neurons];
    size_t count = 0;
    for (; count < Neurons && mask != 0; mask &= mask - 1) neurons[count++] = std::countr_zero(mask);
    dot_picked<Rows, Neurons>(tile, rows, {neurons, count});
  }
}

inline void dot_tile(const NeuronTile& tile, uint64_t neurons, bool grouped) {
  if (!grouped) {
    for (int row = 0; row < tile.rows; ++row) dot_masked<1, 4>(tile, {&row, 1}, tile.kept[row] & neurons);
    return;
  }
  for (int first = 0; first < kNeuronTile; first += kNeuronGroup) {
    const uint64_t group = neurons & ((uint64_t{1} << kNeuronGroup) - 1) << first;
    int rows[kDotRows];
    size_t count = 0;
    for (int row = 0; group != 0 && row < tile.rows; ++row) {
      if ((tile.kept[row] & group) != 0) rows[count++] = row;
      if (count == kDotRows || (count > 0 && row == tile.rows - 1))
        dot_masked<kDotRows, 4>(tile, {rows, std::exchange(count, 0)}, group);
    }
  }
}

HWY_NOINLINE void add_tile(const NeuronTile& arguments) {
  constexpr int kVectors = std::min(8, kNeuronStrip / kLanes);
  const NeuronTile tile = arguments;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const float* factors = tile.input + row * tile.input_stride;
    for (int at = 0; at < kNeuronTile; at += 16) hwy::Prefetch(factors + 4 * tile.input_stride + at);
    for (int column = 0; column < kNeuronStrip; column += kVectors * kLanes) {
      float* output = tile.output + row * tile.output_stride + column;
      Floats sums[kVectors];
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) sums[vector] = load(output + vector * kLanes);
      for (uint64_t mask = tile.kept[row]; mask != 0; mask &= mask - 1) {
        const int64_t neuron = std::countr_zero(mask);
        const float* weights = tile.weights + neuron * kNeuronStrip + column;
#pragma GCC unroll 8
        for (int vector = 0; vector < kVectors; ++vector)
          sums[vector] = hn::MulAdd(splat(factors[neuron]), load(weights + vector * kLanes), sums[vector]);
      }
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) store(sums[vector], output + vector * kLanes);
    }
  }
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
