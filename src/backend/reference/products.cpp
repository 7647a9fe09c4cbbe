// The operations that read weights.
#include <numbers>

#include "backend/reference/reference.h"
#include "backend/reference/vectors.h"
#include "base/fail.h"

namespace hysparse {

using namespace reference;

namespace {

struct PlainWeight final : Weight {
  explicit PlainWeight(const Matrix& source) : Weight(source.shape, source.format), matrix(source) {}
  Matrix matrix;
};

const Matrix& matrix_of(const Weight* weight) { return static_cast<const PlainWeight*>(weight)->matrix; }

Vector multiply(const Weight* weight, const Vector& input, int64_t expert = 0) {
  const Matrix& matrix = matrix_of(weight);
  std::vector<float> row(matrix.shape.cols);
  Vector output(matrix.shape.rows);
  for (int i = 0; i < matrix.shape.rows; ++i) {
    matrix.decode_row(expert * matrix.shape.rows + i, row.data());
    output[i] = dot(input, row.data());
  }
  return output;
}

Vector plus(Vector x, const float* bias) {
  for (size_t i = 0; bias != nullptr && i < x.size(); ++i) x[i] += bias[i];
  return x;
}

double activate(Activation activation, double x) {
  if (activation == Activation::relu_squared) return std::max(x, 0.0);
  if (activation == Activation::silu) return x * sigmoid(x);
  if (activation == Activation::clamped_swiglu) {
    const double clamped = std::min<double>(x, kSwigluLimit);
    return clamped * sigmoid(kSwigluSlope * clamped);
  }
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

// For each neuron, whether it is left out.
std::vector<bool> skipped_neurons(const FeedForward& op, const Vector& input) {
  const NeuronSkipping& rule = op.skipping;
  const int width = op.dense.down->shape().cols;
  Vector gates = rule.predictor_first != nullptr
                     ? multiply(rule.predictor_second, multiply(rule.predictor_first, input))
                     : multiply(op.dense.gate_up, input);
  for (double& gate : gates) gate = std::fabs(activate(op.activation, gate));
  Vector scores;
  for (int first = 0; first < width; first += rule.group)
    scores.push_back(mean(std::span(gates).subspan(first, rule.group)));
  const double bar =
      rule.threshold * std::sqrt(dot(scores, scores.data()) / static_cast<double>(scores.size()));
  const std::vector<int> order = ranking(scores);
  std::vector<bool> skipped(width);
  for (const int64_t group : std::span(order).last(rule.most)) {
    if (rule.threshold == kAnyScore || scores[group] < bar)
      std::fill_n(skipped.begin() + group * rule.group, rule.group, true);
  }
  return skipped;
}

Vector gated_ffn(const GatedWeights& weights, Activation activation, const Vector& input, int64_t expert,
                 const std::vector<bool>& skipped = {}) {
  const Vector gate_up = multiply(weights.gate_up, input, expert);
  // Without a gate, the one projection plays both parts: relu(x)² is relu(x) · x.
  Vector hidden(weights.down->shape().cols);
  for (size_t i = 0; i < hidden.size(); ++i) {
    double gate = gate_up[i];
    double up = gate_up[gate_up.size() - hidden.size() + i];
    if (weights.gate_up_bias != nullptr) {
      gate += weights.gate_up_bias[expert * gate_up.size() + 2 * i];
      up += weights.gate_up_bias[expert * gate_up.size() + 2 * i + 1];
    }
    if (activation == Activation::clamped_swiglu)
      up = std::clamp<double>(up, -kSwigluLimit, kSwigluLimit) + 1;
    hidden[i] = activate(activation, gate) * up;
  }
  for (size_t i = 0; i < skipped.size(); ++i) hidden[i] = skipped[i] ? 0 : hidden[i];
  Vector output = multiply(weights.down, hidden, expert);
  return weights.down_bias != nullptr ? plus(output, weights.down_bias + expert * output.size()) : output;
}

}  // namespace

ReferenceBackend::ReferenceBackend(const BackendOptions& options) {
  const DType type = options.precision == Precision::bf16 ? DType::bf16 : DType::f32;
  traits_ = {Device::reference, "plain loops", type, type, 64, 1};
}

DeviceLimits ReferenceBackend::measure_limits() {
  fail(ErrorKind::invalid_argument, "the reference back end has no roofline; use cpu or cuda");
}

std::unique_ptr<Weight> ReferenceBackend::prepare(const Matrix& matrix, WeightUse /*use*/) {
  return std::make_unique<PlainWeight>(matrix);
}

void ReferenceBackend::embed(const Embed& op) {
  const Matrix& table = matrix_of(op.table);
  std::vector<float> embedding(table.shape.cols);
  for (int row = 0; row < op.streams.rows; ++row) {
    table.decode_row(op.tokens[row], embedding.data());
    Vector streams(op.streams.cols);
    for (size_t i = 0; i < streams.size(); ++i) streams[i] = embedding[i % embedding.size()] * op.scale;
    store(op.streams, row, streams);
  }
}

void ReferenceBackend::linear(const Linear& op) {
  for (const Product& product : op.products) {
    for (int row = 0; row < product.output.rows; ++row) {
      store(product.output, row, plus(multiply(product.weight, load(op.input, row)), product.bias));
    }
  }
}

void ReferenceBackend::gate_rows(const GateRows& op) {
  for (int row = 0; row < op.output.rows; ++row) {
    const Vector gates = load(op.gates, row);
    Vector output = load(op.values, row);
    for (size_t i = 0; i < output.size(); ++i) output[i] *= activate(op.activation, gates[i]);
    store(op.output, row, output);
  }
}

void ReferenceBackend::route(const Route& op) {
  for (int64_t row = 0; row < op.input.rows; ++row) {
    const Vector logits = multiply(op.router, load(op.input, row));
    Vector scores = op.plan.bias == RouterBias::logits ? plus(logits, op.bias) : logits;
    if (op.plan.score == RouterScore::softmax) {
      scores = softmax(scores);
    } else {
      for (double& score : scores) score = sigmoid(score);
    }
    const std::vector<int> order =
        ranking(plus(op.plan.bias == RouterBias::ranked_scores ? scores : logits, op.bias));
    double total = 0;
    for (int i = 0; i < op.plan.chosen; ++i) total += scores[order[i]];
    int kept = 0;
    double mass = 0;
    do {
      mass += scores[order[kept++]];
    } while (kept < op.plan.chosen && (op.kept_mass >= 1 || mass < op.kept_mass * total));
    const double factor = (op.plan.normalize ? 1 : total) / mass * op.plan.scale;
    for (int i = 0; i < op.plan.chosen; ++i) {
      op.experts[row * op.plan.chosen + i] = i < kept ? order[i] : kNoExpert;
      const double scale = op.scales != nullptr ? op.scales[order[i]] : 1;
      op.weights[row * op.plan.chosen + i] =
          i < kept ? static_cast<float>(scores[order[i]] * factor * scale) : 0;
    }
  }
}

void ReferenceBackend::feed_forward(const FeedForward& op) {
  for (int64_t row = 0; row < op.input.rows; ++row) {
    const Vector input = load(op.input, row);
    const std::vector<bool> skipped =
        op.skipping.group > 0 ? skipped_neurons(op, input) : std::vector<bool>();
    if (op.skipping.skipped != nullptr) {
      op.skipping.skipped[row] =
          static_cast<int32_t>(std::count(skipped.begin(), skipped.end(), true) / op.skipping.group);
    }
    Vector output = op.dense ? gated_ffn(op.dense, op.activation, input, 0, skipped) : Vector(op.output.cols);
    for (double& value : output) value *= op.dense_gates != nullptr ? sigmoid(op.dense_gates[row]) : 1;
    for (int64_t i = row * op.chosen; i < (row + 1) * op.chosen; ++i) {
      if (op.chosen_experts[i] == kNoExpert) continue;
      add_scaled(output, op.chosen_weights[i],
                 gated_ffn(op.experts, op.activation, input, op.chosen_experts[i]));
    }
    store(op.output, row, output);
  }
}

}  // namespace hysparse
