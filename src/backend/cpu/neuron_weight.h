#pragma once

#include <memory>

#include "backend/cpu/kernels.h"
#include "backend/cpu/packed_weight.h"

namespace hysparse::cpu {

// A matrix of a dense FFN in which each neuron's weights are one run of memory, so that skipping the neuron
// leaves them unread. The down projection is therefore transposed.
class NeuronWeight final : public PanelWeight {
 public:
  NeuronWeight(const Matrix& source, WeightUse use, WeightArena& arena, Pool& pool);

  const NeuronRows& rows() const { return rows_; }
  // For products of many rows that skip nothing, beside which building the panel costs little.
  Panel panel(int matrix, int index, Scratch<std::byte>& scratch) const override;

 private:
  NeuronRows rows_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace hysparse::cpu
