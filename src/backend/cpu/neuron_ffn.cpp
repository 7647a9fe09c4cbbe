#include "backend/cpu/neuron_ffn.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "backend/cpu/ranking.h"
#include "backend/cpu/rows.h"

namespace hysparse::cpu {
namespace {

constexpr int kNeuronBlockRows = 256;
constexpr int kMostStoredRows = 16;  // that are multiplied straight from the stored weights
constexpr int kMostStoredUses = 4;   // of a neuron, on average; with more, widening it once is quicker
constexpr int kPartsPerThread = 2;
constexpr int kCachedFloats = 64 * 1024;  // half of a small second-level cache

uint64_t low_bits(int count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

}  // namespace

void NeuronFfn::run(const FeedForward& op, Scratch<float>& hidden) {
  op_ = &op;
  width_ = op.dense.down->shape().cols;
  tiles_ = ceil_div(width_, kNeuronTile);
  const auto* gate_up = static_cast<const NeuronWeight*>(op.dense.gate_up);
  const auto* down = static_cast<const NeuronWeight*>(op.dense.down);
  if (op.skipping.group == 0 && op.input.rows > kMostStoredRows) {
    float* products = hidden.reserve(int64_t{op.input.rows} * width_);
    products_.run(std::array{ProductJob{gate_up, 0, op.input.as<float>(), nullptr, op.input.rows, products,
                                        nullptr, op.activation}});
    products_.run(std::array{ProductJob{down, 0, products, nullptr, op.input.rows, op.output.as<float>()}});
    return;
  }
  integers_ = gate_up->format().type == DType::int4 && down->format().type == DType::int4 &&
              products_.quantizes_inputs_of(*down) && kernels_.dot_nibbles != nullptr;
  gate_ = gate_up->rows();
  up_ = gate_;
  up_.data += width_ * up_.stride;
  up_.scales += width_ * up_.stride;
  down_ = down->rows();
  const int blocks = ceil_div(op.input.rows, kNeuronBlockRows);
  for (int block = 0, first = 0; block < blocks; ++block, first += rows_) {
    rows_ = ceil_div(op.input.rows - first, blocks - block);
    hidden_ = hidden.reserve(int64_t{rows_} * width_);
    run_block(first);
  }
}

void NeuronFfn::run_block(int first_row) {
  const NeuronSkipping& rule = op_->skipping;
  float* output = row_of(op_->output, first_row);
  take_inputs(first_row);
  keep_all();
  bool needs_gates = true;
  if (rule.group > 0) {
    needs_gates = rule.predictor_first != nullptr;
    if (needs_gates) {
      predict_gates(first_row);
    } else if (few_rows()) {
      run_stored(true, false, output);
    } else {
      project_widened(true);
    }
    grouped_ = rule.group > 1;
    pool_.for_rows(rows_, int64_t{8} * width_, [&](int row, int worker) {
      if (needs_gates) kernels_.activate_all(op_->activation, width_, hidden_of(row));
      const int skipped = choose(row, workers_[worker]);
      if (rule.skipped != nullptr) rule.skipped[first_row + row] = skipped;
    });
  }
  if (few_rows()) return run_stored(needs_gates, true, output);
  if (needs_gates) project_widened(true);
  project_widened(false);
  add_widened(output);
}

void NeuronFfn::take_inputs(int first_row) {
  input_ = row_of(op_->input, first_row);
  const int cols = op_->input.cols;
  if (cols == gate_.size) return;
  float* padded = padded_input_.reserve(int64_t{rows_} * gate_.size);
  std::fill_n(padded, int64_t{rows_} * gate_.size, 0.0F);
  for (int64_t row = 0; row < rows_; ++row) std::copy_n(input_ + row * cols, cols, padded + row * gate_.size);
  input_ = padded;
}

void NeuronFfn::keep_all() {
  kept_.resize(int64_t{tiles_} * rows_);
  for (int tile = 0; tile < tiles_; ++tile)
    std::fill_n(kept_in(tile), rows_, low_bits(width_ - tile * kNeuronTile));
  grouped_ = true;
}

void NeuronFfn::predict_gates(int first_row) {
  const auto multiply = [&](const Weight* weight, const float* input, float* output) {
    const ProductJob job{
        .weight = &PackedWeight::of(weight), .input = input, .rows = rows_, .output = output, .exact = true};
    products_.run({&job, 1});
  };
  const NeuronSkipping& rule = op_->skipping;
  float* narrow = partial_.reserve(int64_t{rows_} * rule.predictor_first->shape().rows);
  multiply(rule.predictor_first, row_of(op_->input, first_row), narrow);
  multiply(rule.predictor_second, narrow, hidden_);
}

// Returns how many groups the row leaves out.
int NeuronFfn::choose(int row, Worker& worker) {
  const NeuronSkipping& rule = op_->skipping;
  const int groups = width_ / rule.group;
  const float* scores = hidden_of(row);
  if (rule.group > 1) {
    worker.scores.assign(groups, 0);
    for (int member = 0; member < kNeuronGroup; ++member) {
      for (int group = 0; group < groups; ++group)
        worker.scores[group] += std::fabs(scores[group * kNeuronGroup + member]);
    }
    scores = worker.scores.data();
  }
  std::vector<int32_t>& ranks = worker.ranks;
  ranks.resize(groups);
  std::transform(scores, scores + groups, ranks.begin(),
                 [](float score) { return rank_of(std::fabs(score)); });
  const int32_t limit = rule.threshold == kAnyScore
                            ? kAboveEveryRank
                            : rank_of(rule.threshold / inverse_rms(kernels_, scores, groups, 0));
  const int32_t bar = drop_lowest(kernels_, ranks, rule.most, limit);
  const int in_tile = kNeuronTile / rule.group;
  for (int tile = 0; tile < tiles_; ++tile) {
    const int first = tile * in_tile;
    const uint64_t bits = kernels_.mask_not_below(&ranks[first], std::min(in_tile, groups - first), bar);
    uint64_t mask = rule.group == 1 ? bits : 0;
    for (int group = 0; rule.group > 1 && group < in_tile; ++group)
      mask |= (bits >> group & 1) * low_bits(kNeuronGroup) << group * kNeuronGroup;
    kept_in(tile)[row] = mask;
  }
  return kernels_.count_below(ranks.data(), groups, bar);
}

uint64_t NeuronFfn::kept_by_any(int tile) {
  uint64_t any = 0;
  for (int row = 0; row < rows_; ++row) any |= kept_in(tile)[row];
  return any;
}

bool NeuronFfn::few_rows() const {
  if (rows_ > kMostStoredRows) return false;
  if (integers_) return true;
  int uses = 0;
  for (const uint64_t mask : kept_) uses += std::popcount(mask);
  return uses <= kMostStoredUses * width_;
}

// Each part of the neurons has its own sum, so that the result does not depend on which thread took it.
void NeuronFfn::run_stored(bool gates, bool rest, float* output) {
  const int parts = std::min(tiles_, kPartsPerThread * pool_.size());
  const int64_t part_size = int64_t{rows_} * down_.size;
  float* sums = partial_.reserve(parts * part_size);
  // Rows take turns over few enough neurons that the later ones find them in the cache.
  const int step = rows_ == 1 ? tiles_ : 1;
  const int64_t blocks = gate_.size / kInputGroup;
  if (integers_) {
    kernels_.quantize(input_, rows_ * gate_.size, quantized_.reserve(int64_t{rows_} * gate_.size),
                      scales_.reserve(rows_ * blocks));
  }
  pool_.run(parts, [&](int part, int index) {
    Worker& worker = workers_[index];
    std::vector<int32_t>& neurons = worker.neurons;
    float* products = worker.products.reserve(width_);
    if (rest) std::fill_n(sums + part * part_size, part_size, 0.0F);
    const int end = (part + 1) * tiles_ / parts;
    for (int first = part * tiles_ / parts; first < end; first += step) {
      for (int64_t row = 0; row < rows_; ++row) {
        neurons.clear();
        for (int tile = first; tile < std::min(end, first + step); ++tile) {
          for (uint64_t mask = kept_in(tile)[row]; mask != 0; mask &= mask - 1)
            neurons.push_back(tile * kNeuronTile + std::countr_zero(mask));
        }
        const auto count = static_cast<int>(neurons.size());
        const auto project = [&](const NeuronRows& weights) {
          if (!integers_) return kernels_.dot_neurons(weights, neurons, input_ + row * gate_.size, products);
          kernels_.dot_nibbles(weights, neurons, quantized_.data() + row * gate_.size,
                               scales_.data() + row * blocks, products, worker.inputs);
        };
        float* hidden = hidden_of(row);
        if (gates) {
          project(gate_);
          kernels_.activate_all(op_->activation, count, products);
          for (int at = 0; at < count; ++at) hidden[neurons[at]] = products[at];
        }
        if (!rest) continue;
        project(up_);
        for (int at = 0; at < count; ++at) products[at] *= hidden[neurons[at]];
        (integers_ ? kernels_.add_nibbles : kernels_.add_neurons)(down_, neurons, products,
                                                                  sums + part * part_size + row * down_.size);
      }
    }
  });
  if (!rest) return;
  const int cols = op_->output.cols;
  pool_.for_rows(rows_, int64_t{parts} * cols, [&](int64_t row, int) {
    std::copy_n(sums + row * down_.size, cols, output + row * cols);
    for (int part = 1; part < parts; ++part)
      kernels_.add_scaled(sums + part * part_size + row * down_.size, 1, cols, output + row * cols);
  });
}

void NeuronFfn::project_widened(bool gates) {
  const NeuronRows& weights = gates ? gate_ : up_;
  const int64_t stride = weights.size + 16;  // an odd number of cache lines, which spreads over the sets
  const int at_once =
      std::clamp<int>(std::bit_floor<unsigned>(kCachedFloats / weights.size), kNeuronGroup, kNeuronTile);
  pool_.run(tiles_, [&](int tile, int index) {
    Worker& worker = workers_[index];
    float* widened = worker.weights.reserve(kNeuronTile * stride);
    float* products = worker.products.reserve(int64_t{rows_} * kNeuronTile);
    std::fill_n(products, rows_ * kNeuronTile, 0.0F);
    const int first = tile * kNeuronTile;
    const uint64_t any = kept_by_any(tile);
    for (int part = 0; part < kNeuronTile; part += at_once) {
      const uint64_t neurons = any & low_bits(at_once) << part;
      kernels_.widen_neurons(weights, first, neurons, 0, weights.size, widened, stride);
      kernels_.dot_tile(
          {widened, stride, weights.size, kept_in(tile), rows_, input_, weights.size, products, kNeuronTile},
          neurons, grouped_);
    }
    if (gates) kernels_.activate_all(op_->activation, rows_ * kNeuronTile, products);
    for (int64_t row = 0; row < rows_; ++row) {
      float* hidden = hidden_of(row) + first;
      kernels_.scale(products + row * kNeuronTile, 1, gates ? nullptr : hidden,
                     std::min(kNeuronTile, width_ - first), hidden);
    }
  });
}

void NeuronFfn::add_widened(float* output) {
  const int cols = op_->output.cols;
  pool_.run(ceil_div(cols, kNeuronStrip), [&](int strip, int index) {
    Worker& worker = workers_[index];
    const int first = strip * kNeuronStrip;
    float* widened = worker.weights.reserve(int64_t{kNeuronTile} * kNeuronStrip);
    float* sums = worker.products.reserve(int64_t{rows_} * kNeuronStrip);
    std::fill_n(widened, kNeuronTile * kNeuronStrip, 0.0F);
    std::fill_n(sums, rows_ * kNeuronStrip, 0.0F);
    for (int tile = 0; tile < tiles_; ++tile) {
      const int neuron = tile * kNeuronTile;
      kernels_.widen_neurons(down_, neuron, kept_by_any(tile), first,
                             std::min(kNeuronStrip, down_.size - first), widened, kNeuronStrip);
      kernels_.add_tile({widened, kNeuronStrip, kNeuronStrip, kept_in(tile), rows_, hidden_ + neuron, width_,
                         sums, kNeuronStrip});
    }
    for (int64_t row = 0; row < rows_; ++row)
      std::copy_n(sums + row * kNeuronStrip, std::min(kNeuronStrip, cols - first),
                  output + row * cols + first);
  });
}

}  // namespace hysparse::cpu
