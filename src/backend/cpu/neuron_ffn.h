#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/neuron_weight.h"
#include "backend/cpu/products.h"
#include "backend/operations.h"

namespace hysparse::cpu {

// The dense FFN of an operation whose weights are NeuronWeights. Each row computes only the neurons that it
// keeps, and a neuron that no row keeps is not read.
class NeuronFfn {
 public:
  NeuronFfn(const Kernels& kernels, Pool& pool, Products& products)
      : kernels_(kernels), pool_(pool), products_(products), workers_(pool.size()) {}

  void run(const FeedForward& op, Scratch<float>& hidden);

 private:
  struct alignas(64) Worker {
    std::vector<int32_t> neurons;
    std::vector<float> scores;
    std::vector<int32_t> ranks;
    Scratch<std::byte> inputs;
    Scratch<float> weights;
    Scratch<float> products;
  };

  void run_block(int first_row);
  void take_inputs(int first_row);
  void keep_all();
  void predict_gates(int first_row);
  int choose(int row, Worker& worker);

  void run_stored(bool gates, bool rest, float* output);
  void project_widened(bool gates);
  void add_widened(float* output);

  uint64_t* kept_in(int tile) { return kept_.data() + int64_t{tile} * rows_; }
  uint64_t kept_by_any(int tile);
  bool few_rows() const;
  float* hidden_of(int64_t row) const { return hidden_ + row * width_; }

  const Kernels& kernels_;
  Pool& pool_;
  Products& products_;
  std::vector<Worker> workers_;

  const FeedForward* op_ = nullptr;
  NeuronRows gate_, up_, down_;
  int width_ = 0;
  int tiles_ = 0;
  bool integers_ = false;  // whether a few rows are rounded to INT8

  // Of the block of rows under way.
  int rows_ = 0;
  const float* input_ = nullptr;  // [row, gate_.size]
  float* hidden_ = nullptr;       // [row, neuron]: the activated gates, and then their products with up
  std::vector<uint64_t> kept_;    // [tile, row]
  bool grouped_ = false;          // whether rows keep whole groups of neurons
  Scratch<float> padded_input_;
  Scratch<int8_t> quantized_;
  Scratch<InputScale> scales_;
  Scratch<float> partial_;
};

}  // namespace hysparse::cpu
