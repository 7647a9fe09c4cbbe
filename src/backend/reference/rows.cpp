// The operations that treat each row by itself: mixing, norms and rotation.
#include "backend/reference/reference.h"
#include "backend/reference/vectors.h"

namespace hysparse {

using namespace reference;

namespace {

Vector rotated(Vector head, const Vector& angles) {
  const size_t pairs = angles.size() / 2;
  for (size_t d = 0; d < pairs; ++d) {
    const double x = head[d];
    const double y = head[d + pairs];
    head[d] = x * angles[d] - y * angles[d + pairs];
    head[d + pairs] = y * angles[d] + x * angles[d + pairs];
  }
  return head;
}

Vector finish_heads(const Heads& heads, int row, double epsilon) {
  Vector all = load(heads.input, row);
  const Vector angles = heads.angles ? load(heads.angles, row) : Vector();
  for (auto first = all.begin(); first != all.end(); first += heads.dim) {
    Vector head(first, first + heads.dim);
    if (heads.norm_weight != nullptr) head = times(rms(head, epsilon), heads.norm_weight);
    std::ranges::copy(rotated(head, angles), first);
  }
  return all;
}

}  // namespace

void ReferenceBackend::mix_norm(const MixNorm& op) {
  const int64_t count = op.stream_count;
  const int64_t hidden = op.output.cols;
  for (int row = 0; row < op.streams.rows; ++row) {
    Vector streams = load(op.streams, row);
    const auto stream = [&](int64_t s) { return std::span(streams).subspan(s * hidden, hidden); };
    if (op.update) {
      Vector update = load(op.update, row);
      if (op.update_norm != nullptr) update = times(rms(update, op.epsilon), op.update_norm);
      for (int s = 0; s < count; ++s)
        add_scaled(stream(s), count > 1 ? op.shares[row * count + s] : 1, update);
      store(op.streams, row, streams);
    }
    const Vector normalized = rms(streams, op.epsilon);
    const auto gate = [&](int64_t i) {
      return sigmoid(dot(normalized, op.mix_weight + i * count * hidden) + op.mix_bias[i]);
    };
    Vector mixed(hidden);
    for (int s = 0; s < count; ++s) {
      add_scaled(mixed, op.mix_weight != nullptr ? gate(s) : 1, stream(s));
      if (op.mix_weight != nullptr) op.shares[row * count + s] = static_cast<float>(2 * gate(count + s));
    }
    const Vector unit = rms(mixed, op.epsilon);
    if (op.unit) store(op.unit, row, unit);
    store(op.output, row, times(unit, op.norm_weight));
  }
}

void ReferenceBackend::scale_columns(const ScaleColumns& op) {
  for (int row = 0; row < op.input.rows; ++row) store(op.output, row, times(load(op.input, row), op.weight));
}

void ReferenceBackend::move_columns(const MoveColumns& op) {
  for (int row = 0; row < op.output.rows; ++row) {
    const Vector input = load(op.input, row);
    Vector output = op.accumulate ? load(op.output, row) : Vector(op.output.cols);
    for (int col = 0; col < op.output.cols; ++col)
      output[col] += input[op.order != nullptr ? op.order[col] : col];
    store(op.output, row, output);
  }
}

void ReferenceBackend::angles(const Angles& op) {
  const int pairs = op.output.cols / 2;
  Vector angles(op.output.cols);
  for (int row = 0; row < op.output.rows; ++row) {
    const double amplitude = op.amplitude * op.growth.at(op.positions[row]);
    for (int d = 0; d < pairs; ++d) {
      angles[d] = amplitude * std::cos(op.positions[row] * op.frequencies[d]);
      angles[pairs + d] = amplitude * std::sin(op.positions[row] * op.frequencies[d]);
    }
    store(op.output, row, angles);
  }
}

void ReferenceBackend::rotate_store(const RotateStore& op) {
  for (int row = 0; row < op.queries.input.rows; ++row) {
    store(op.query_output, row, finish_heads(op.queries, row, op.epsilon));
  }
  const CacheView& cache = op.cache;
  const auto store_heads = [&](const Heads& heads, void* entries, int row) {
    const Vector finished = finish_heads(heads, row, op.epsilon);
    for (int head = 0; head < cache.heads; ++head) {
      const auto first = finished.begin() + int64_t{head} * heads.dim;
      for (const int64_t entry : op.entries_of(row, head)) {
        if (entry >= 0) store(cache.type, entries, entry * heads.dim, Vector(first, first + heads.dim));
      }
    }
  };
  for (int row = 0; row < op.keys.input.rows; ++row) {
    store_heads(op.keys, cache.keys, row);
    store_heads(op.values, cache.values, row);
  }
}

void ReferenceBackend::move_entries(const MoveEntries& op) {
  const CacheView& cache = op.cache;
  const Rows keys{cache.keys, cache.type, 0, cache.key_dim};
  const Rows values{cache.values, cache.type, 0, cache.value_dim};
  const Vector angles = op.angles ? load(op.angles, 0) : Vector();
  for (int index = 0; index < op.count; ++index) {
    for (int head = 0; head < cache.heads; ++head) {
      const int64_t from = cache.entry(op.from[index], head);
      const int64_t to = cache.entry(op.to[index], head);
      if (from < 0 || to < 0) continue;
      store(keys, to, rotated(load(keys, from), angles));
      store(values, to, load(values, from));
    }
  }
}

}  // namespace hysparse
