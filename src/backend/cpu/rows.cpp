// The operations that treat each row by itself: embedding, mixing, norms and rotation.
#include "backend/cpu/rows.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_backend.h"

namespace hysparse::cpu {
namespace {

void add_to_streams(const Kernels& kernels, const MixNorm& op, int64_t row, float* scratch) {
  const int hidden = op.output.cols;
  const float* update = row_of(op.update, row);
  if (op.update_norm != nullptr) {
    kernels.scale(update, inverse_rms(kernels, update, hidden, op.epsilon), op.update_norm, hidden, scratch);
    update = scratch;
  }
  for (int64_t stream = 0; stream < op.stream_count; ++stream) {
    const float share = op.stream_count > 1 ? op.shares[row * op.stream_count + stream] : 1;
    kernels.add_scaled(update, share, hidden, row_of(op.streams, row) + stream * hidden);
  }
}

// `gates` has two for each stream: the row's products with the mixing weights, if there are any.
void mix_streams(const Kernels& kernels, const MixNorm& op, int64_t row, float* gates, float* mixed) {
  const int count = op.stream_count;
  const int hidden = op.output.cols;
  const float* streams = row_of(op.streams, row);
  if (op.mix_weight == nullptr) {
    std::fill_n(gates, count, 1.0F);
  } else {
    const float factor = inverse_rms(kernels, streams, op.streams.cols, op.epsilon);
    for (int gate = 0; gate < 2 * count; ++gate) gates[gate] = gates[gate] * factor + op.mix_bias[gate];
    kernels.sigmoid(gates, 2 * count, gates);
    for (int stream = 0; stream < count; ++stream)
      op.shares[row * count + stream] = 2 * gates[count + stream];
  }
  kernels.scale(streams, gates[0], nullptr, hidden, mixed);
  for (int64_t stream = 1; stream < count; ++stream) {
    kernels.add_scaled(streams + stream * hidden, gates[stream], hidden, mixed);
  }
}

void finish_heads(const Kernels& kernels, const Heads& heads, int64_t row, float epsilon, float* output) {
  const float* input = row_of(heads.input, row);
  if (input != output) std::copy_n(input, heads.input.cols, output);
  for (float* head = output; head != output + heads.input.cols; head += heads.dim) {
    if (heads.norm_weight != nullptr) {
      kernels.scale(head, inverse_rms(kernels, head, heads.dim, epsilon), heads.norm_weight, heads.dim, head);
    }
    if (heads.angles) kernels.rotate(row_of(heads.angles, row), heads.angles.cols / 2, head);
  }
}

}  // namespace

void CpuBackend::embed(const Embed& op) {
  const PackedWeight& table = PackedWeight::of(op.table);
  const int hidden = table.shape().cols;
  pool_.for_rows(op.streams.rows, op.streams.cols, [&](int row, int) {
    float* streams = row_of(op.streams, row);
    table.decode_row(op.tokens[row], streams);
    kernels_.scale(streams, op.scale, nullptr, hidden, streams);
    for (int at = hidden; at < op.streams.cols; at += hidden) std::copy_n(streams, hidden, streams + at);
  });
}

void CpuBackend::mix_norm(const MixNorm& op) {
  const int hidden = op.output.cols;
  const int gate_count = 2 * op.stream_count;
  const int cols = op.streams.cols;
  pool_.for_rows(ceil_div(op.streams.rows, kDotRows), int64_t{kDotRows} * cols, [&](int batch, int worker) {
    const int first = batch * kDotRows;
    const int end = std::min(op.streams.rows, first + kDotRows);
    float* scratch = workers_[worker].floats.reserve(hidden + kDotRows * gate_count);
    float* gates = scratch + hidden;
    for (int row = first; op.update && row < end; ++row) add_to_streams(kernels_, op, row, scratch);
    if (op.mix_weight != nullptr) {
      kernels_.dots({row_of(op.streams, first), cols, end - first}, {op.mix_weight, cols, gate_count}, cols,
                    gates);
    }
    for (int row = first; row < end; ++row, gates += gate_count) {
      if (op.stream_count > 1) mix_streams(kernels_, op, row, gates, scratch);
      const float* mixed = op.stream_count > 1 ? scratch : row_of(op.streams, row);
      const float factor = inverse_rms(kernels_, mixed, hidden, op.epsilon);
      if (op.unit) kernels_.scale(mixed, factor, nullptr, hidden, row_of(op.unit, row));
      kernels_.scale(mixed, factor, op.norm_weight, hidden, row_of(op.output, row));
    }
  });
}

void CpuBackend::scale_columns(const ScaleColumns& op) {
  pool_.for_rows(op.input.rows, op.input.cols, [&](int row, int) {
    kernels_.scale(row_of(op.input, row), 1, op.weight, op.input.cols, row_of(op.output, row));
  });
}

void CpuBackend::move_columns(const MoveColumns& op) {
  pool_.for_rows(op.output.rows, op.output.cols, [&](int row, int) {
    const float* input = row_of(op.input, row);
    float* output = row_of(op.output, row);
    if (!op.accumulate) std::fill_n(output, op.output.cols, 0.0F);
    if (op.order == nullptr) return kernels_.add_scaled(input, 1, op.output.cols, output);
    for (int col = 0; col < op.output.cols; ++col) output[col] += input[op.order[col]];
  });
}

void CpuBackend::angles(const Angles& op) {
  constexpr int64_t kSineCost = 32;
  const int pairs = op.output.cols / 2;
  pool_.for_rows(op.output.rows, pairs * kSineCost, [&](int row, int) {
    float* output = row_of(op.output, row);
    const double amplitude = op.amplitude * op.growth.at(op.positions[row]);
    for (int pair = 0; pair < pairs; ++pair) {
      const double angle = op.positions[row] * op.frequencies[pair];
      const double cosine = std::cos(angle);
      const double sine = std::sin(angle);
      output[pair] = static_cast<float>(amplitude * cosine);
      output[pairs + pair] = static_cast<float>(amplitude * sine);
    }
  });
}

void CpuBackend::rotate_store(const RotateStore& op) {
  const int64_t elements = op.queries.input.cols + op.keys.input.cols + op.values.input.cols;
  pool_.for_rows(std::max(op.queries.input.rows, op.keys.input.rows), elements, [&](int row, int worker) {
    if (row < op.queries.input.rows)
      finish_heads(kernels_, op.queries, row, op.epsilon, row_of(op.query_output, row));
    if (row >= op.keys.input.rows || (op.slots[row] == kNoSlot && op.recent_slots == nullptr)) return;
    const auto store = [&](const Heads& heads, void* entries) {
      float* finished = workers_[worker].floats.reserve(heads.input.cols);
      finish_heads(kernels_, heads, row, op.epsilon, finished);
      const Rows cache{entries, op.cache.type, 0, heads.dim};
      for (int head = 0; head < op.cache.heads; ++head, finished += heads.dim) {
        for (const int64_t entry : op.entries_of(row, head)) {
          if (entry >= 0) encode(cache.type, finished, heads.dim, cache.row(entry));
        }
      }
    };
    store(op.keys, op.cache.keys);
    store(op.values, op.cache.values);
  });
}

void CpuBackend::round_entries(const RoundEntries& op) {
  const CacheView& cache = op.cache;
  const Rows keys{cache.keys, cache.type, 0, cache.heads * cache.key_dim};
  const Rows values{cache.values, cache.type, 0, cache.heads * cache.value_dim};
  const Rows unrounded{op.unrounded.keys, cache.type, 0, cache.key_dim};
  pool_.for_rows(op.count, keys.cols + values.cols, [&](int index, int worker) {
    const int32_t slot = op.slots[index];
    if (slot == kNoSlot) return;
    if (unrounded) copy(unrounded.row(slot), keys.row(slot), bytes_of(cache.type, unrounded.cols));
    for (const Rows& entries : {keys, values}) {
      float* entry = workers_[worker].floats.reserve(entries.cols);
      decode(entries.type, entries.row(slot), entries.cols, entry);
      round_to_nvfp4(std::span(entry, entries.cols));
      encode(entries.type, entry, entries.cols, entries.row(slot));
    }
  });
}

void CpuBackend::move_entries(const MoveEntries& op) {
  const CacheView& cache = op.cache;
  const Rows keys{cache.keys, cache.type, 0, cache.key_dim};
  const Rows values{cache.values, cache.type, 0, cache.value_dim};
  pool_.for_rows(op.count, int64_t{cache.heads} * (keys.cols + values.cols), [&](int index, int worker) {
    float* key = workers_[worker].floats.reserve(keys.cols);
    for (int head = 0; head < cache.heads; ++head) {
      const int64_t from = cache.entry(op.from[index], head);
      const int64_t to = cache.entry(op.to[index], head);
      if (from < 0 || to < 0) continue;
      decode(keys.type, keys.row(from), keys.cols, key);
      if (op.angles) kernels_.rotate(row_of(op.angles, 0), op.angles.cols / 2, key);
      encode(keys.type, key, keys.cols, keys.row(to));
      if (from != to) copy(values.row(to), values.row(from), bytes_of(values.type, values.cols));
    }
  });
}

}  // namespace hysparse::cpu
