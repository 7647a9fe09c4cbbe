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

double activate(Activation activation, double x) {
  if (activation == Activation::relu_squared) return std::max(x, 0.0);
  if (activation == Activation::silu) return x * sigmoid(x);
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

Vector gated_ffn(const GatedWeights& weights, Activation activation, const Vector& input, int expert,
                 const std::vector<bool>& skipped = {}) {
  const Vector gate_up = multiply(weights.gate_up, input, expert);
  // Without a gate, the one projection plays both parts: relu(x)² is relu(x) · x.
  Vector hidden(weights.down->shape().cols);
  const size_t up = gate_up.size() - hidden.size();
  for (size_t i = 0; i < hidden.size(); ++i) hidden[i] = activate(activation, gate_up[i]) * gate_up[up + i];
  for (size_t i = 0; i < skipped.size(); ++i) hidden[i] = skipped[i] ? 0 : hidden[i];
  return multiply(weights.down, hidden, expert);
}

}  // namespace

ReferenceBackend::ReferenceBackend(const BackendOptions& options) {
  const DType type = options.precision == Precision::bf16 ? DType::bf16 : DType::f32;
  traits_ = {Device::reference, "plain loops", type, type, 64};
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
      Vector output = multiply(product.weight, load(op.input, row));
      for (size_t i = 0; product.bias != nullptr && i < output.size(); ++i) output[i] += product.bias[i];
      store(product.output, row, output);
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
    Vector scores = multiply(op.router, load(op.input, row));
    if (op.plan.score == RouterScore::softmax) {
      scores = softmax(scores);
    } else {
      for (double& score : scores) score = sigmoid(score);
    }
    Vector biased = scores;
    for (size_t i = 0; op.bias != nullptr && i < biased.size(); ++i) biased[i] += op.bias[i];
    const std::vector<int> order = ranking(biased);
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
      op.weights[row * op.plan.chosen + i] = i < kept ? static_cast<float>(scores[order[i]] * factor) : 0;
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
    for (int64_t i = row * op.chosen; i < (row + 1) * op.chosen; ++i) {
      if (op.chosen_experts[i] == kNoExpert) continue;
      add_scaled(output, op.chosen_weights[i],
                 gated_ffn(op.experts, op.activation, input, op.chosen_experts[i]));
    }
    store(op.output, row, output);
  }
}

}  // namespace hysparse
