#include <algorithm>
#include <array>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/ranking.h"

namespace hysparse::cpu {

void CpuBackend::route(const Route& op) {
  const int experts = op.plan.experts;
  const int chosen = op.plan.chosen;
  float* logits = hidden_.reserve(int64_t{op.input.rows} * experts);
  const ProductJob job{.weight = &PackedWeight::of(op.router),
                       .input = op.input.as<float>(),
                       .rows = op.input.rows,
                       .output = logits,
                       .exact = true};
  products_.run({&job, 1});
  constexpr int kRankingCost = 128;
  pool_.for_rows(op.input.rows, experts + kRankingCost, [&](int64_t row, int index) {
    Worker& worker = workers_[index];
    float* scores = logits + row * experts;
    float* biased = worker.floats.reserve(experts);
    const auto add_bias = [&] {
      std::copy_n(scores, experts, biased);
      if (op.bias != nullptr) kernels_.add_scaled(op.bias, 1, experts, biased);
    };
    if (op.plan.bias != RouterBias::ranked_scores) add_bias();
    if (op.plan.bias == RouterBias::logits) std::copy_n(biased, experts, scores);
    if (op.plan.score == RouterScore::softmax) {
      const float mass = kernels_.exponentials(scores, kernels_.maximum(scores, experts), 1, experts, scores);
      kernels_.scale(scores, 1 / mass, nullptr, experts, scores);
    } else {
      kernels_.sigmoid(scores, experts, scores);
    }
    if (op.plan.bias == RouterBias::ranked_scores) add_bias();
    rank_best(biased, experts, chosen, worker.order);
    float total = std::numeric_limits<float>::min();
    for (const int32_t expert : worker.order) total += scores[expert];
    int kept = 0;
    float mass = std::numeric_limits<float>::min();
    do {
      mass += scores[worker.order[kept++]];
    } while (kept < chosen && (op.kept_mass >= 1 || mass < op.kept_mass * total));
    const float divisor = op.plan.normalize ? mass : mass / total;
    for (int rank = 0; rank < chosen; ++rank) {
      const int32_t expert = worker.order[rank];
      const float scale = op.plan.scale * (op.scales != nullptr ? op.scales[expert] : 1);
      op.experts[row * chosen + rank] = rank < kept ? expert : kNoExpert;
      op.weights[row * chosen + rank] = rank < kept ? scores[expert] / divisor * scale : 0;
    }
  });
}

void CpuBackend::group_by_expert(const FeedForward& op) {
  const int choices = op.input.rows * op.chosen;
  expert_starts_.assign(op.experts.down->shape().count + 1, 0);
  for (int choice = 0; choice < choices; ++choice) {
    if (op.chosen_experts[choice] != kNoExpert) ++expert_starts_[op.chosen_experts[choice]];
  }
  std::partial_sum(expert_starts_.begin(), expert_starts_.end(), expert_starts_.begin());
  row_of_place_.resize(choices);
  place_of_choice_.resize(choices);
  for (int choice = choices - 1; choice >= 0; --choice) {
    if (op.chosen_experts[choice] == kNoExpert) continue;
    const int32_t place = --expert_starts_[op.chosen_experts[choice]];
    row_of_place_[place] = choice / op.chosen;
    place_of_choice_[choice] = place;
  }
}

void CpuBackend::feed_forward(const FeedForward& op) {
  const bool by_neuron = dynamic_cast<const NeuronWeight*>(op.dense.down) != nullptr;
  if (by_neuron) neuron_ffn_.run(op, hidden_);
  const int rows = op.input.rows;
  const int size = op.output.cols;
  const int64_t choices = op.experts ? int64_t{rows} * op.chosen : 0;
  const int64_t dense_width = op.dense && !by_neuron ? op.dense.down->shape().cols : 0;
  const int64_t expert_width = op.experts ? op.experts.down->shape().cols : 0;
  float* dense_hidden = hidden_.reserve(choices * expert_width + rows * dense_width);
  float* expert_hidden = dense_hidden + rows * dense_width;
  float* expert_outputs = expert_outputs_.reserve(choices * size);

  // The first half of the jobs fills the hidden rows, and the second half reads them.
  std::vector<ProductJob> second_half;
  jobs_.clear();
  const auto add = [&](const GatedWeights& weights, int matrix, const int32_t* input_rows, int count,
                       float* hidden, float* output) {
    const auto own = [&](const float* biases, const Weight* weight) {
      return biases != nullptr ? biases + int64_t{matrix} * weight->shape().rows : nullptr;
    };
    if (!SparseProducts::owns(weights.gate_up)) {
      jobs_.push_back({&PackedWeight::of(weights.gate_up), matrix, op.input.as<float>(), input_rows, count,
                       hidden, own(weights.gate_up_bias, weights.gate_up), op.activation});
    }
    if (!SparseProducts::owns(weights.down)) {
      second_half.push_back({&PackedWeight::of(weights.down), matrix, hidden, nullptr, count, output,
                             own(weights.down_bias, weights.down)});
    }
  };
  if (dense_width > 0) add(op.dense, 0, nullptr, rows, dense_hidden, op.output.as<float>());
  if (op.experts) {
    group_by_expert(op);
    for (int expert = 0; expert + 1 < std::ssize(expert_starts_); ++expert) {
      const int64_t first = expert_starts_[expert];
      const int count = expert_starts_[expert + 1] - expert_starts_[expert];
      if (count == 0) continue;
      add(op.experts, expert, &row_of_place_[first], count, expert_hidden + first * expert_width,
          expert_outputs + first * size);
    }
  }
  const Rows hidden{dense_hidden, DType::f32, rows, static_cast<int>(dense_width)};
  sparse_.linear({op.input, std::array{Product{op.dense.gate_up, nullptr, hidden}}}, op.activation);
  products_.run(jobs_);
  if (op.activation == Activation::relu_squared) {
    // Only gated weights apply their activation themselves.
    const int64_t row_size = dense_width + op.chosen * expert_width;
    pool_.for_rows(rows, row_size, [&](int64_t row, int) {
      for (float& value : std::span(dense_hidden + row * row_size, row_size)) value *= std::max(value, 0.0F);
    });
  }
  sparse_.linear({hidden, std::array{Product{op.dense.down, nullptr, op.output}}});
  products_.run(second_half);
  if (!op.experts) return;

  pool_.for_rows(rows, int64_t{size} * op.chosen, [&](int64_t row, int) {
    float* output = op.output.as<float>() + row * size;
    if (!op.dense) std::fill_n(output, size, 0.0F);
    if (float gate = 0; op.dense_gates != nullptr) {
      kernels_.sigmoid(op.dense_gates + row, 1, &gate);
      kernels_.scale(output, gate, nullptr, size, output);
    }
    for (int64_t choice = row * op.chosen; choice < (row + 1) * op.chosen; ++choice) {
      if (op.chosen_experts[choice] == kNoExpert) continue;
      kernels_.add_scaled(expert_outputs + int64_t{place_of_choice_[choice]} * size,
                          op.chosen_weights[choice], size, output);
    }
  });
}

}  // namespace hysparse::cpu
