// The kernels of an FFN that may skip neurons.
#pragma once

#include "backend/cuda/neurons/weight.h"

namespace hysparse::cuda {

constexpr int kFewRows = 8;

// Some rows on their way through the FFN.
struct NeuronPass {
  NeuronMatrix gate;
  NeuronMatrix up;
  NeuronMatrix down;
  Activation activation = Activation::silu;
  Rows input;
  Rows gates;   // [rows, width], before the activation; in f32 if neurons are chosen
  Rows hidden;  // [rows, width]
  Rows output;
  uint32_t* masks = nullptr;  // [rows, mask_words()]: a bit for each neuron that stays; null if all do
  int group = 0;              // of the neurons that stay or go together

  constexpr int width() const { return down.neurons; }
  constexpr int mask_words() const { return ceil_div(width(), 32); }
};

// What a pass over the gate and up projections reads and writes.
enum class Projection {
  gates,    // all the gate's rows, into `gates`
  ups,      // the up rows that stay, and `gates`, into `hidden`
  neurons,  // the gate and up rows that stay, into `hidden`
};

// From `gates` to `masks`.
void choose_neurons(Context& context, const NeuronPass& pass, const NeuronSkipping& rule);

// Up to kFewRows rows, on the tensor cores. They read the neurons that any row keeps.
void project_few(Context& context, const NeuronPass& pass, Projection projection);
void project_down_few(Context& context, const NeuronPass& pass);

// Any rows and sizes, in f32 arithmetic.
void project_plainly(Context& context, const NeuronPass& pass, Projection projection);
void project_down_plainly(Context& context, const NeuronPass& pass);

// Turns the up projection in `hidden`, which is in bf16, into the hidden values.
void gate_in_place(Context& context, const NeuronPass& pass);

}  // namespace hysparse::cuda
