#include "backend/reference/reference.h"
#include "backend/reference/vectors.h"

namespace hysparse {

using namespace reference;

namespace {

double silu(double x) { return x * sigmoid(x); }

Vector unit_length(const Vector& all, int first, int count) {
  Vector part(all.begin() + first, all.begin() + first + count);
  const double length = std::sqrt(dot(part, part.data()) + DeltaRule::kLengthEpsilon);
  for (double& value : part) value /= length;
  return part;
}

// Also moves the input into the history.
Vector convolved(const DeltaRule& op, Vector& history, const Vector& input) {
  history.insert(history.end(), input.begin(), input.end());
  Vector mixed(input.size());
  for (size_t i = 0; i < history.size(); ++i) mixed[i % mixed.size()] += op.convolution[i] * history[i];
  history.erase(history.begin(), history.begin() + std::ssize(input));
  for (double& value : mixed) value = silu(value);
  return mixed;
}

Vector advance_head(const DeltaRule& op, int head, const Vector& mixed, const Vector& rates,
                    Vector& matrices) {
  const DeltaRulePlan& shape = op.shape;
  const int first_key = head / (shape.value_heads / shape.key_heads) * shape.key_dim;
  const Vector query = unit_length(mixed, first_key, shape.key_dim);
  const Vector key = unit_length(mixed, shape.key_width() + first_key, shape.key_dim);
  const double step = log_sum_exp({0, rates[shape.value_heads + head] + op.step_biases[head]});
  const double decay = std::exp(-std::exp(double{op.log_rates[head]}) * step);
  Vector output(shape.value_dim);
  for (int col = 0; col < shape.value_dim; ++col) {
    const auto cell = [&](int i) -> double& {
      return matrices[(head * shape.key_dim + i) * shape.value_dim + col];
    };
    double error = mixed[2 * shape.key_width() + head * shape.value_dim + col];
    for (int i = 0; i < shape.key_dim; ++i) error -= key[i] * (cell(i) *= decay);
    for (int i = 0; i < shape.key_dim; ++i) {
      cell(i) += key[i] * sigmoid(rates[head]) * error;
      output[col] += query[i] * cell(i) / std::sqrt(shape.key_dim);
    }
  }
  return times(rms(output, op.epsilon), op.norm);
}

}  // namespace

void ReferenceBackend::delta_rule(const DeltaRule& op) {
  const DeltaRulePlan& shape = op.shape;
  for (const Scan& scan : op.scans.host) {
    Vector matrices(shape.matrix_elements());
    Vector history(shape.state_elements() - shape.matrix_elements());
    if (const float* source = op.states.at(scan.source)) {
      std::copy_n(source, matrices.size(), matrices.begin());
      std::copy_n(source + matrices.size(), history.size(), history.begin());
    }
    const Stop* stop = scan.stops;
    for (int done = 0; done < scan.rows;) {
      const int row = op.scans.rows[scan.first + done];
      const Vector mixed = convolved(op, history, load(op.inputs, row));
      Vector output;
      for (int head = 0; head < shape.value_heads; ++head) {
        for (const double value : advance_head(op, head, mixed, load(op.rates, row), matrices))
          output.push_back(value);
      }
      if (row < op.output.rows) {
        const Vector gates = load(op.gates, row);
        for (size_t i = 0; i < output.size(); ++i) output[i] *= silu(gates[i]);
        store(op.output, row, output);
      }
      if (++done < stop->rows) continue;
      std::ranges::copy(history, std::ranges::copy(matrices, op.states.at(stop++->slot)).out);
    }
  }
}

}  // namespace hysparse
