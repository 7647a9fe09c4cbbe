// The arithmetic that the reference operations share.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "backend/views.h"

namespace hysparse::reference {

using Vector = std::vector<double>;

inline Vector load(DType type, const void* data, int64_t first, int count) {
  std::vector<float> values(count);
  decode(type, static_cast<const std::byte*>(data) + bytes_of(type, first), count, values.data());
  return {values.begin(), values.end()};
}

inline void store(DType type, void* data, int64_t first, const Vector& vector) {
  const std::vector<float> values(vector.begin(), vector.end());
  encode(type, values.data(), std::ssize(values), static_cast<std::byte*>(data) + bytes_of(type, first));
}

inline Vector load(const Rows& rows, int64_t row) {
  return load(rows.type, rows.data, row * rows.cols, rows.cols);
}

inline void store(const Rows& rows, int64_t row, const Vector& vector) {
  store(rows.type, rows.data, row * rows.cols, vector);
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

template <typename T>
double dot(const Vector& a, const T* b) {
  return std::inner_product(a.begin(), a.end(), b, 0.0);
}

inline double mean(std::span<const double> x) {
  return std::accumulate(x.begin(), x.end(), 0.0) / static_cast<double>(x.size());
}

inline Vector rms(Vector x, double epsilon) {
  const double root = std::sqrt(dot(x, x.data()) / static_cast<double>(x.size()) + epsilon);
  for (double& value : x) value /= root;
  return x;
}

inline Vector times(Vector x, const float* weight) {
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i];
  return x;
}

inline void add_scaled(std::span<double> sum, double factor, std::span<const double> term) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
}

inline double log_sum_exp(const Vector& logits) {
  const double largest = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - largest);
  return largest + std::log(sum);
}

inline Vector softmax(Vector logits) {
  const double normalizer = log_sum_exp(logits);
  for (double& logit : logits) logit = std::exp(logit - normalizer);
  return logits;
}

// Indices from the highest score to the lowest, the lower index first on a tie.
inline std::vector<int> ranking(const Vector& scores) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  return order;
}

}  // namespace hysparse::reference
