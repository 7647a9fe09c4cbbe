// The weights of an FFN that may skip neurons. Each neuron's weights lie together, in the down projection
// too.
#pragma once

#include "backend/cuda/products/weight.h"

namespace hysparse::cuda {

// [neurons, hidden]. The low half of each word holds its even columns and the high half its odd ones, as
// decode_pair expects, so rows in bf16 are as usual.
struct NeuronMatrix {
  std::byte* data = nullptr;
  // Null unless quantised. [neuron, group of columns], or in a down projection [group of neurons, column].
  void* scales = nullptr;
  DType type = DType::f32;
  DType scale_type = DType::f32;  // bf16 if they multiply the weights, not their sums
  int neurons = 0;
  int hidden = 0;
  int row_bytes = 0;
  int group = 0;
  int groups = 0;
  uint32_t group_reciprocal = 0;  // 2^32 / group
  bool down = false;
  bool tensor_cores = false;  // whether its sizes and the activations' type suit them

  constexpr bool grouped() const { return scale_type == DType::bf16; }
  NeuronMatrix gate() const { return half(0); }
  NeuronMatrix up() const { return half(1); }

 private:
  NeuronMatrix half(int64_t which) const;
};

// Null for a weight of another kind.
const NeuronMatrix* neurons_of(const Weight* weight);

// `plain` was made for f32 activations.
std::unique_ptr<Weight> arrange_by_neuron(Context& context, DType activations, const Weight& plain,
                                          WeightUse use);

// Writes a quantised matrix that suits the tensor cores in bf16.
void expand_neurons(Context& context, const NeuronMatrix& matrix, void* target);

}  // namespace hysparse::cuda
