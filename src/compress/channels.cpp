#include "compress/channels.h"

#include <algorithm>
#include <cmath>

#include "base/sparsity.h"

namespace hysparse {

Json with_narrower_ffns(const ModelConfig& config, double share) {
  constexpr int kNeuronStep = 32;
  const Json nested = config.whole["text_config"];
  Json text = nested.or_else(config.whole);
  for (const char* key : {"intermediate_size", "shared_expert_intermediate_size"}) {
    const int width = config.text[key].count_or(0);
    const auto steps = static_cast<int>(std::lround((1 - share) * width / kNeuronStep));
    const int wanted = std::max(steps, 1) * kNeuronStep;
    if (wanted < width) text = text.with(key, Json::parse(std::to_string(wanted), key));
  }
  return nested ? config.whole.with("text_config", text) : text;
}

std::vector<int> strongest_neurons(const Matrix& down, std::span<const float> energies, int count) {
  std::vector<float> scores(down.shape.cols);
  std::vector<float> weights(down.shape.cols);
  for (int row = 0; row < down.shape.rows; ++row) {
    down.decode_row(row, weights.data());
    for (int col = 0; col < down.shape.cols; ++col)
      scores[col] += weights[col] * weights[col] * energies[col];
  }
  return highest_scores(scores, count);
}

Matrix select_neurons(const Matrix& source, std::span<const int> neurons, bool by_columns,
                      MatrixFormat format) {
  MatrixShape shape = source.shape;
  (by_columns ? shape.cols : shape.rows) = static_cast<int>(neurons.size());
  std::vector<float> values(shape.elements());
  std::vector<float> weights(source.shape.cols);
  auto next = values.begin();
  for (int row = 0; row < shape.rows; ++row) {
    source.decode_row(by_columns ? row : neurons[row], weights.data());
    for (int col = 0; col < shape.cols; ++col) *next++ = weights[by_columns ? neurons[col] : col];
  }
  return encode_matrix(values, shape, format);
}

}  // namespace hysparse
