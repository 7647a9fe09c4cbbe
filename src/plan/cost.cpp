#include "plan/cost.h"

#include "base/sparsity.h"

#include <algorithm>
#include <limits>

namespace hysparse {
namespace {

constexpr double kUnlimited = std::numeric_limits<int32_t>::max();

// The sum of min(position + 1, limit) over positions below `end`.
double keys_read_before(double end, double limit) {
  const double rising = std::min(end, limit);
  return rising * (rising + 1) / 2 + (end - rising) * limit;
}

// Calls visit(layer index, cache, most keys that a row reads) for every read.
template <typename Visit>
void for_each_read(const Plan& plan, Visit visit) {
  SelectionPlan selection;
  for (int index = 0; index < plan.layer_count(); ++index) {
    for (const ReadPlan& read : plan.layers[index].reads) {
      const CachePlan& cache = plan.caches[read.cache];
      visit(index, cache, read.sparse ? selection.capacity() : cache.grows() ? kUnlimited : cache.window);
    }
    selection = plan.layers[index].selection.value_or(selection);
  }
}

double query_row_multiplies(const Plan& plan, const LayerPlan& layer) {
  if (layer.recalls_ngrams) return 0;
  const CachePlan& cache = plan.cache_of(layer);
  const FfnPlan& ffn = layer.ffn;
  double width = layer.heads * (cache.key.dim + cache.value.dim);
  for (const ReadPlan& read : layer.reads) width += gate_width(plan, layer, read);
  width += (ffn.gated() ? 3.0 : 2.0) * (ffn.dense_width + ffn.routing.chosen * ffn.expert_width) +
           ffn.routing.experts;
  width += 3.0 * plan.layer_inputs.width;
  return width * plan.hidden;
}

int64_t entry_bytes(const Plan& plan, DType type, bool growing) {
  int64_t elements = 0;
  for (const CachePlan& cache : plan.caches)
    elements += cache.grows() == growing ? cache.entry_elements() : 0;
  return bytes_of(type, elements);
}

// The layer that a tensor belongs to.
const LayerPlan& layer_of(const Plan& plan, const TensorSpec& tensor) {
  int index = 0;
  while (!tensor.name.starts_with(layer_prefix(index))) ++index;
  return plan.layers[index];
}

void add_weights(const Plan& plan, const WeightFormats& formats, Cost& cost) {
  for (const TensorSpec& tensor : tensors_of(plan)) {
    const MatrixFormat format = format_for(tensor, formats, {DType::bf16});
    MatrixShape active = tensor.shape;
    if (tensor.role == TensorRole::experts) {
      active.count = layer_of(plan, tensor).ffn.routing.chosen;
      cost.expert_bytes += matrix_bytes(tensor.shape, format);
      cost.active_expert_bytes += matrix_bytes(active, format);
    }
    const bool is_head =
        tensor.name == (plan.tied_embeddings ? "model.embed_tokens.weight" : "lm_head.weight");
    if (tensor.role == TensorRole::embedding && !is_head) active.rows = 1;
    cost.total_parameters += tensor.shape.elements();
    cost.active_parameters += active.elements();
    cost.weight_bytes += matrix_bytes(tensor.shape, format);
    cost.decode_weight_bytes += matrix_bytes(active, format);
  }
}

}  // namespace

FlopCounter::FlopCounter(const Plan& plan)
    : layers_(plan.layers.size()), per_output_(2.0 * plan.vocab_size * plan.hidden) {
  const double mixing =
      plan.streams > 1 && !plan.residual_blocks ? 4.0 * plan.streams * plan.streams * plan.hidden : 0;
  for (int index = 0; index < plan.layer_count(); ++index) {
    layers_[index].per_row = {mixing, 0, mixing + 2 * query_row_multiplies(plan, plan.layers[index])};
  }
  for (const CachePlan& cache : plan.caches) {
    Stages<double>& per_row = layers_[cache.source].per_row;
    (cache.grows() ? per_row.input : per_row.window) +=
        2.0 * cache.entry_elements() * plan.input_width(cache);
  }
  for_each_read(plan, [&](int index, const CachePlan& cache, double limit) {
    layers_[index].reads.push_back(
        {2.0 * plan.layers[index].heads * (cache.key.dim + cache.value.dim), limit});
  });
}

double FlopCounter::count(const Demand& demand, int32_t begin, int32_t end) const {
  const auto rows_from = [&](int32_t first) { return end - std::clamp(first, begin, end); };
  double flops = per_output_ * rows_from(demand.goal.outputs_from);
  for (size_t index = 0; index < layers_.size(); ++index) {
    const Stages<int32_t>& first = demand.layers[index];
    const Stages<double>& per_row = layers_[index].per_row;
    flops += per_row.input * rows_from(first.input) + per_row.window * rows_from(first.window) +
             per_row.query * rows_from(first.query);
    for (const Read& read : layers_[index].reads) {
      flops += read.per_key * (keys_read_before(end, read.key_limit) -
                               keys_read_before(end - rows_from(first.query), read.key_limit));
    }
  }
  return flops;
}

int64_t growing_entry_bytes(const Plan& plan, DType type) { return entry_bytes(plan, type, true); }
int64_t window_entry_bytes(const Plan& plan, DType type) { return entry_bytes(plan, type, false); }

int64_t cache_bytes(const Plan& plan, DType type, int64_t context) {
  int64_t elements = 0;
  for (const CachePlan& cache : plan.caches) {
    elements += cache.entry_elements() * (cache.grows() ? context : std::min<int64_t>(context, cache.window));
  }
  return bytes_of(type, elements);
}

int64_t matrix_bytes(MatrixShape shape, MatrixFormat format) {
  const int64_t scales = format.quantized() ? shape.elements() / format.group : 0;
  const int64_t values = format.sparse() ? shape.total_rows() * format.kept : shape.elements();
  return bytes_of(format.type, values) + bytes_of(DType::bf16, scales) + mask_bytes(shape, format);
}

Cost cost_of(const Plan& plan, int32_t context, DType cache_type, const WeightFormats& formats) {
  const FlopCounter counter(plan);
  const auto prefill = [&](Prefill schedule) {
    return counter.count(demand_of(plan, schedule, {0, 0, context - 1, context}), 0, context);
  };
  Cost cost{cache_bytes(plan, cache_type, context), prefill(Prefill::demand), prefill(Prefill::exit),
            prefill(Prefill::all)};
  for_each_read(plan, [&](int /*index*/, const CachePlan& cache, double limit) {
    cost.decode_cache_bytes += bytes_of(
        cache_type, cache.entry_elements() * std::min<int64_t>(context, static_cast<int64_t>(limit)));
  });
  add_weights(plan, formats, cost);
  return cost;
}

Plan with_full_attention(const Plan& plan) {
  Plan full = plan;
  full.caches.clear();
  for (int index = 0; index < plan.layer_count(); ++index) {
    CachePlan& cache = full.caches.emplace_back(plan.cache_of(plan.layers[index]));
    cache.layer = cache.source = index;
    if (!plan.layers[index].recalls_ngrams) cache.window = 0;
    full.layers[index].reads = {{.cache = index, .rotation = cache.key.rotation}};
    full.layers[index].selection.reset();
  }
  return full;
}

}  // namespace hysparse
