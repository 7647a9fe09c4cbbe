#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/packed_weight.h"
#include "backend/cpu/pool.h"

namespace hysparse::cpu {

// output[rows, weight's outputs] = input[rows, weight's cols] times one matrix of the weight
struct ProductJob {
  const PanelWeight* weight = nullptr;
  int matrix = 0;
  const float* input = nullptr;
  const int32_t* input_rows = nullptr;  // which rows of the input, if not the first ones
  int rows = 0;
  float* output = nullptr;
  const float* bias = nullptr;               // of a gated weight: in pairs of gate and up
  Activation activation = Activation::silu;  // of a gated weight
  bool exact = false;                        // never round the input
};

// Runs independent products side by side, as blocks of rows by runs of panels.
class Products {
 public:
  Products(const Kernels& kernels, Pool& pool, bool quantize_activations)
      : kernels_(kernels), pool_(pool), quantize_activations_(quantize_activations), workers_(pool.size()) {}

  void run(std::span<const ProductJob> jobs);

  bool quantizes_inputs_of(const Weight& weight) const {
    return quantize_activations_ && weight.format().quantized() && weight.format().type != DType::fp8;
  }

 private:
  struct Task {
    const ProductJob* job;
    int first_row;
    int rows;
    int first_panel;
    int end_panel;
  };

  enum class Form { floats, quantized, rounded };

  // A block of input rows, as a product wants them.
  struct Block {
    const float* input = nullptr;
    const int32_t* input_rows = nullptr;
    int first_row = 0;
    int rows = 0;
    Form form = Form::floats;

    bool operator==(const Block&) const = default;
  };

  struct alignas(64) Worker {
    Block held;  // by one of the next three, for the next task that has the same rows
    Scratch<float> gathered;
    Scratch<uint16_t> rounded;
    Scratch<int8_t> quantized;
    Scratch<InputScale> scales;
    Scratch<std::byte> panel;
    Scratch<float> tile;
  };

  Form form_of(const ProductJob& job) const;
  void plan_tasks(std::span<const ProductJob> jobs);
  void hold(const Block& block, int depth, Worker& worker) const;
  void run_task(const Task& task, Worker& worker) const;

  const Kernels& kernels_;
  Pool& pool_;
  bool quantize_activations_;
  std::vector<Worker> workers_;
  std::vector<Task> tasks_;
};

}  // namespace hysparse::cpu
