// The inner loops, compiled once for each instruction set. Each runs on one thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "backend/cpu/scratch.h"
#include "backend/cpu/sparse_kernels.h"
#include "backend/views.h"
#include "plan/sublayers/delta_rule.h"
#include "plan/sublayers/ffn.h"

namespace hysparse::cpu {

constexpr int kPanelWidth = 32;   // outputs in a panel of weights
constexpr int kInputGroup = 32;   // activations that share an INT8 scale; a panel's depth is padded to it
constexpr int kKeyTile = 96;      // keys that attention gathers at a time
constexpr int kMaximaTile = 16;   // keys that share a recorded maximum
constexpr int kDotRows = 3;       // that `dots` takes at once
constexpr int kNeuronTile = 64;   // neurons that share a mask
constexpr int kNeuronGroup = 16;  // neurons that NeuronSkipping may take together
constexpr int kNeuronStrip = 64;  // outputs in a tile of the down projection

constexpr int kMostProductRows = 264;  // in one call

// Inputs in bf16 lie in tiles, as [rows / kRoundedRows, group, row, kInputGroup].
constexpr int kRoundedRows = 16;
constexpr int kRoundedTile = kRoundedRows * kInputGroup;
constexpr int kRoundedSlice = 2048;  // so many inputs of the most rows fit in the second cache

struct FloatRows {
  const float* data = nullptr;
  int64_t stride = 0;
  int count = 0;

  const float* clamped(int row) const { return data + (row < count ? row : count - 1) * stride; }
};

// A panel's scales, or its offsets.
struct PanelFactors {
  const std::byte* groups = nullptr;  // [group, output]
  DType type = DType::f32;
  const std::byte* subgroups = nullptr;  // [subgroup, output]
};

// The weights of 32 outputs, as [word, output]: each 32-bit word holds consecutive inputs of one output.
// Byte b of a word of nibbles holds inputs b and b + 4. f16 is plain [input, output], as its conversion
// needs.
struct Panel {
  const std::byte* words = nullptr;
  PanelFactors scales;
  PanelFactors offsets;
  MatrixFormat format;
  int depth = 0;
  int outputs = 0;     // the rest is padding, whose products may be left unwritten
  int64_t stride = 0;  // to the next panel

  // Whether products take 16 inputs at a time, not 32.
  bool narrow() const { return format.subgroup == kInputGroup / 2 || format.type == DType::int6; }
};

// A row of weights for each neuron, padded to blocks of 32. Byte b of an INT4 block holds element b plus 8 in
// its low half, and element b + 16, signed, in its high half.
struct NeuronRows {
  const std::byte* data = nullptr;
  // If transposed, [group of neurons, size]. Else the first row's, which follow its weights.
  const std::byte* scales = nullptr;
  int64_t stride = 0;
  DType type = DType::f32;
  DType scale_type = DType::f32;  // or bf16
  int size = 0;
  int group = 0;
  bool transposed = false;

  const std::byte* row(int64_t neuron) const { return data + neuron * stride; }
};

// A tile of neurons' weights in f32, and the rows that meet it.
struct NeuronTile {
  const float* weights = nullptr;  // [neuron, size]
  int64_t weight_stride = 0;
  int size = 0;
  const uint64_t* kept = nullptr;  // for each row, a bit for each neuron
  int rows = 0;
  const float* input = nullptr;
  int64_t input_stride = 0;
  float* output = nullptr;
  int64_t output_stride = 0;
};

// Of a group of INT8 activations. The arrays are for its two halves, and then for the whole.
struct InputScale {
  static constexpr int kWhole = 2;

  float scale;
  float sums[3];  // times the scale
  int16_t starts[3]
                [2];  // of the first and second pair of every four: the sum times -32, or -16 for the whole
};

// Rows of INT8 activations, each padded to whole groups.
struct QuantizedRows {
  int8_t* values = nullptr;
  InputScale* scales = nullptr;
  int groups = 0;  // in a row
};

// Keys and values of one KV head, in a given order.
struct KeyList {
  const CacheView* cache = nullptr;
  int head = 0;
  const int32_t* slots = nullptr;
  int count = 0;
  // A frozen head's list goes on elsewhere after its first `leading` keys.
  int leading = 0;
  const int32_t* later_slots = nullptr;

  int64_t entry(int key) const {
    if (later_slots == nullptr || key < leading) return cache->entry(slots[key], head);
    const int32_t slot = later_slots[key - leading];
    return cache->recent_head_pages != nullptr ? cache->entry_in(cache->recent_head_pages, slot, head)
                                               : cache->entry(slot, head);
  }
};

// The query heads that share a KV head, for consecutive rows. A (token, head) is called a pair.
struct AttentionTask {
  const float* queries = nullptr;
  int64_t token_stride = 0;
  int tokens = 0;
  int heads = 0;
  float scale = 0;
  KeyList keys;
  // Token t sees those keys of the list up to last_visible + shift(t) that are leading ones, or from
  // first_visible + shift(t) on.
  int first_visible = 0;
  int last_visible = 0;
  // If set, gets each pair's best score in each tile: [token * maxima_token_stride + head * tiles + tile].
  float* maxima = nullptr;
  int64_t maxima_token_stride = 0;
  int tiles = 0;
  bool squared = false;                // as in Attend; `maxima` stay plain scores
  const int32_t* positions = nullptr;  // of each token, unless they are consecutive

  int shift(int token) const { return positions != nullptr ? positions[token] - positions[0] : token; }
};

// A softmax under way, for pairs padded to a multiple of kPanelWidth.
struct Softmax {
  float* peaks = nullptr;    // [pair]: the best score
  float* masses = nullptr;   // [pair]: the sum of exp(score - peak)
  float* sums = nullptr;     // [pair, stride]: the values, weighted likewise
  int stride = 0;            // a multiple of kPanelWidth
  float* moments = nullptr;  // [pair]: the sum of (score - peak) * exp(score - peak), if entropy is wanted
};

// One head of a DeltaRule, over consecutive rows that are `stride` apart in the first five arrays.
struct DeltaTask {
  const float* queries = nullptr;
  const float* keys = nullptr;
  float* values = nullptr;  // become the outputs
  const float* betas = nullptr;
  const float* decays = nullptr;
  int64_t stride = 0;
  int rows = 0;
  int key_dim = 0;
  int value_dim = 0;
  const float* source = nullptr;  // the matrix before, or null for zeros
  float* target = nullptr;
};

struct Kernels {
  std::string name;

  float (*sum_of_squares)(const float* input, int size);
  // output[l, r] = left[l] · right[r]
  void (*dots)(FloatRows left, FloatRows right, int size, float* output);
  // output = input * factor * weights, without weights if null. Output may be input.
  void (*scale)(const float* input, float factor, const float* weights, int size, float* output);
  void (*add_scaled)(const float* input, float factor, int size, float* output);
  void (*rotate)(const float* angles, int pairs, float* head);
  void (*sigmoid)(const float* input, int size, float* output);
  float (*maximum)(const float* input, int size);
  // output = exp((input - peak) * factor), and returns its sum. Output may be input.
  float (*exponentials)(const float* input, float peak, float factor, int size, float* output);
  // Of [rows, gate's panel and up's panel], leaves activation(gate) * up in place of the gate.
  void (*activate)(Activation activation, int rows, float* tile);
  void (*activate_all)(Activation activation, int size, float* values);
  // Copies [rows, width] out of a tile, adding the bias if there is one.
  void (*store_tile)(const float* tile, int64_t stride, int rows, int width, const float* bias, float* output,
                     int64_t output_stride);

  // output[rows, stride] = input[rows, depth] * panel
  void (*multiply)(const float* input, int rows, const Panel& panel, float* output, int64_t stride);
  void (*quantize)(const float* input, int size, int8_t* values, InputScale* scales);
  void (*multiply_quantized)(const QuantizedRows& input, int rows, const Panel& panel, float* output,
                             int64_t stride);
  // Null unless inputs are to be rounded to bf16, and the processor multiplies that. The product takes the
  // inputs [first, end), a slice or all, and adds to the output unless they are the first.
  void (*round_row)(const float* input, int size, uint16_t* target);
  void (*multiply_rounded)(const uint16_t* input, int rows, const Panel& panel, int first, int end,
                           float* output, int64_t stride);
  bool rounded_beats_quantized;  // for many rows
  // Leaves each row's 32 sums in a tile like `activate`'s. Those of a gated panel go half to either side.
  void (*multiply_sparse)(const SparseInput& input, const SparsePanel& panel, float* tile);

  // output[i] = input · the row of neurons[i]
  void (*dot_neurons)(const NeuronRows& rows, std::span<const int32_t> neurons, const float* input,
                      float* output);
  // output += factors[i] * the row of neurons[i], which ascend
  void (*add_neurons)(const NeuronRows& rows, std::span<const int32_t> neurons, const float* factors,
                      float* output);
  // The last two for INT4 weights and INT8 activations. They are null where they would be no quicker.
  void (*dot_nibbles)(const NeuronRows& rows, std::span<const int32_t> neurons, const int8_t* values,
                      const InputScale* scales, float* output, Scratch<std::byte>& scratch);
  void (*add_nibbles)(const NeuronRows& rows, std::span<const int32_t> neurons, const float* factors,
                      float* output);
  // tile[i] = columns [first, first + count) of the row of first_neuron + i, for each bit i of `neurons`
  void (*widen_neurons)(const NeuronRows& rows, int first_neuron, uint64_t neurons, int first, int count,
                        float* tile, int64_t stride);
  // output[row, neuron] = input[row] · weights[neuron], for those of `neurons` that the row keeps
  void (*dot_tile)(const NeuronTile& tile, uint64_t neurons, bool grouped);
  // output[row] += input[row, neuron] * weights[neuron], for the neurons that the row keeps
  void (*add_tile)(const NeuronTile& tile);
  int (*count_below)(const int32_t* values, int size, int32_t bar);
  uint64_t (*mask_not_below)(const int32_t* values, int size, int32_t bar);

  void (*attend)(const AttentionTask& task, const Softmax& softmax, Scratch<float>& scratch);
  // output[key] = the most, among heads, of scale * query · key - normalisers[head]
  void (*score_keys)(const float* queries, int heads, float scale, const float* normalisers,
                     const KeyList& keys, float* output, Scratch<float>& scratch);
  // output[key] = the sum, over heads, of max(query · key, 0)
  void (*match_keys)(const float* queries, int heads, const KeyList& keys, float* output,
                     Scratch<float>& scratch);

  // output = silu(Σ inputs[tap] ⊙ weights[tap, size])
  void (*convolve_silu)(const float* const* inputs, const float* weights, int taps, int size, float* output);
  void (*delta_rule)(const DeltaTask& task);
};

// The best that this CPU runs, or those that any does.
Kernels choose_kernels(bool portable, bool bf16);

}  // namespace hysparse::cpu
