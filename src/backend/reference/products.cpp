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
  if (activation == Activation::relu) return std::max(x, 0.0);
  if (activation == Activation::silu) return x * sigmoid(x);
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Vector gated_ffn(const GatedWeights& weights, Activation activation, const Vector& input, int expert = 0) {
  const Vector gate_up = multiply(weights.gate_up, input, expert);
  Vector hidden(gate_up.size() / 2);
  for (size_t i = 0; i < hidden.size(); ++i)
    hidden[i] = activate(activation, gate_up[i]) * gate_up[hidden.size() + i];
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
    for (int i = 0; i < op.plan.chosen; ++i) {
      op.experts[row * op.plan.chosen + i] = order[i];
      op.weights[row * op.plan.chosen + i] =
          static_cast<float>(scores[order[i]] / (op.plan.normalize ? total : 1) * op.plan.scale);
    }
  }
}

void ReferenceBackend::feed_forward(const FeedForward& op) {
  for (int64_t row = 0; row < op.input.rows; ++row) {
    const Vector input = load(op.input, row);
    Vector output = op.dense ? gated_ffn(op.dense, op.activation, input) : Vector(op.output.cols);
    for (int64_t i = row * op.chosen; i < (row + 1) * op.chosen; ++i) {
      add_scaled(output, op.chosen_weights[i],
                 gated_ffn(op.experts, op.activation, input, op.chosen_experts[i]));
    }
    store(op.output, row, output);
  }
}

}  // namespace hysparse
