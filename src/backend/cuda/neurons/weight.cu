#include "backend/cuda/neurons/elements.cuh"

namespace hysparse::cuda {
namespace {

class NeuronWeight final : public Weight {
 public:
  NeuronWeight(const Weight& plain, DType activations, bool down) : Weight(plain.shape(), plain.format()) {
    const WeightView& source = view_of(&plain);
    const int hidden = down ? source.rows : source.cols;
    const int neurons = down ? source.cols : source.rows;
    const bool tensor_cores =
        activations == DType::bf16 && hidden % 32 == 0 && neurons % (down ? 8 : 16) == 0;
    const DType type = tensor_cores && !format().quantized() ? DType::bf16 : source.type;
    matrix = {.type = type,
              .scale_type = tensor_cores && source.groups > 1 ? DType::bf16 : DType::f32,
              .neurons = neurons,
              .hidden = hidden,
              .row_bytes = static_cast<int>(bytes_of(type, round_up(hidden, 8))),
              .group = source.group,
              .groups = source.groups,
              .group_reciprocal = source.group_reciprocal,
              .down = down,
              .tensor_cores = tensor_cores};
    Layout layout;
    layout.add(int64_t{neurons} * matrix.row_bytes);
    const int64_t scales = layout.add(bytes_of(matrix.scale_type, int64_t{source.rows} * source.groups));
    memory_ = allocate_device(layout.bytes());
    matrix.data = memory_.get();
    if (format().quantized()) matrix.scales = matrix.data + scales;
  }

  NeuronMatrix matrix;

 private:
  Buffer memory_;
};

__global__ void arrange_words(WeightView plain, NeuronMatrix matrix) {
  await_inputs();
  const int row_words = matrix.row_bytes / 4;
  const int neuron = thread_id() / row_words;
  if (neuron >= matrix.neurons) return;
  const int bits = bits_of(matrix.type);
  const int first = thread_id() % row_words * (32 / bits);
  uint32_t word = 0;
  for (int col = first; col < min(first + 32 / bits, matrix.hidden); ++col) {
    const uint32_t code = matrix.down ? plain_code(plain, col, neuron) : plain_code(plain, neuron, col);
    word |= (plain.type == matrix.type ? code : pack_pair(value_of(plain.type, code), 0))
            << shift_in_word(bits, col);
  }
  reinterpret_cast<uint32_t*>(matrix.data)[thread_id()] = word;
}

__global__ void arrange_scales(WeightView plain, NeuronMatrix matrix) {
  await_inputs();
  const int64_t row = thread_id() / plain.groups;
  if (row >= plain.rows) return;
  const int64_t index = matrix.down ? thread_id() % plain.groups * plain.rows + row : thread_id();
  store(matrix.scales, matrix.scale_type, index, plain.scales[thread_id()]);
}

// A thread takes eight columns.
template <DType kType>
__global__ void expand_octets(NeuronMatrix matrix, void* target) {
  constexpr int kPairsInWord = Fragment<kType>::kPairsInWord;
  await_inputs();
  const int neuron = blockIdx.x;
#pragma unroll 4
  for (int col = 8 * threadIdx.x; col < matrix.hidden; col += 8 * blockDim.x) {
    const auto* words =
        reinterpret_cast<const uint32_t*>(neuron_row(matrix, neuron) + col * bits_of(kType) / 8);
    Floats<8> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack_pair(decode_pair<kType>(__ldg(words + i / kPairsInWord), i % kPairsInWord));
      values.at[2 * i] = pair.x;
      values.at[2 * i + 1] = pair.y;
    }
    const int index = scale_index(matrix, neuron, col);
    values = matrix.down ? values * load<8>(matrix.scales, matrix.scale_type, index)
                         : values * load<1>(matrix.scales, matrix.scale_type, index).at[0];
    store(target, DType::bf16, int64_t{neuron} * matrix.hidden + col, values);
  }
}

}  // namespace

NeuronMatrix NeuronMatrix::half(int64_t which) const {
  NeuronMatrix part = *this;
  part.neurons /= 2;
  part.data += which * part.neurons * row_bytes;
  if (scales != nullptr)
    part.scales = at_offset<void>(scales, bytes_of(scale_type, which * part.neurons * groups));
  return part;
}

const NeuronMatrix* neurons_of(const Weight* weight) {
  const auto* arranged = dynamic_cast<const NeuronWeight*>(weight);
  return arranged != nullptr ? &arranged->matrix : nullptr;
}

std::unique_ptr<Weight> arrange_by_neuron(Context& context, DType activations, const Weight& plain,
                                          WeightUse use) {
  auto weight = std::make_unique<NeuronWeight>(plain, activations, !is_gate_up(use));
  const WeightView& source = view_of(&plain);
  const NeuronMatrix& matrix = weight->matrix;
  launch(context, arrange_words, grid_for(int64_t{matrix.neurons} * matrix.row_bytes / 4), source, matrix);
  launch(context, arrange_scales, grid_for(int64_t{source.rows} * source.groups), source, matrix);
  check(cudaStreamSynchronize(context.stream));
  return weight;
}

void expand_neurons(Context& context, const NeuronMatrix& matrix, void* target) {
  const auto kernel = matrix.type == DType::int4   ? expand_octets<DType::int4>
                      : matrix.type == DType::int8 ? expand_octets<DType::int8>
                                                   : expand_octets<DType::fp8>;
  launch(context, kernel, {dim3(matrix.neurons), 128}, matrix, target);
}

}  // namespace hysparse::cuda
