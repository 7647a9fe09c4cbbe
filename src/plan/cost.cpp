#include "plan/cost.h"

#include <algorithm>
#include <utility>

#include "base/sparsity.h"
#include "plan/savings.h"

namespace hysparse {
namespace {

int64_t entry_bytes(const Plan& plan, DType type, bool growing) {
  int64_t elements = 0;
  for (const CachePlan& cache : plan.caches)
    elements += cache.grows() == growing ? cache.entry_elements() : 0;
  return bytes_of(type, elements);
}

// Takes the zeros of sparse weights off `layers`. Returns the bytes that one token reads in each of those.
std::vector<LayerBytes> add_weights(const Plan& plan, const FormatOf& format_of, Cost& cost,
                                    std::vector<LayerCost>& layers) {
  std::vector<LayerBytes> bytes(layers.size());
  for (const TensorSpec& tensor : tensors_of(plan)) {
    const MatrixFormat format = format_of(tensor);
    MatrixShape active = tensor.shape;
    if (tensor.role == TensorRole::experts) {
      active.count = tensor.chosen;
      cost.expert_bytes += matrix_bytes(tensor.shape, format);
      cost.active_expert_bytes += matrix_bytes(active, format);
    }
    if (tensor.role == TensorRole::embedding && tensor.name != head_name(plan)) active.rows = 1;
    cost.total_parameters += tensor.shape.elements();
    cost.active_parameters += active.elements();
    cost.weight_bytes += matrix_bytes(tensor.shape, format);
    const int64_t read = matrix_bytes(active, format);
    cost.decode_weight_bytes += read;
    for (int layer = 0; layer < plan.layer_count(); ++layer) {
      if (!tensor.name.starts_with(layer_prefix(layer))) continue;
      bytes[layer].add(tensor, read);
      if (format.sparse())
        layers[layer].multiplies.query -=
            static_cast<double>(active.elements() - active.total_rows() * format.kept);
    }
  }
  return bytes;
}

}  // namespace

double keys_read_before(double end, double limit) {
  const double rising = std::min(end, limit);
  return rising * (rising + 1) / 2 + (end - rising) * limit;
}

std::vector<LayerCost> layer_costs(const Plan& plan) {
  const double mixing =
      plan.streams > 1 && !plan.residual_blocks ? 2.0 * plan.streams * plan.streams * plan.hidden : 0;
  std::vector<LayerCost> layers(plan.layers.size(), {{mixing, 0, mixing}});
  for (int layer = 0; layer < plan.layer_count(); ++layer)
    plan.for_each_sublayer(layer, [&](Site site, const auto& sublayer) { sublayer.add_cost(site, layers); });
  return layers;
}

FlopCounter::FlopCounter(const Plan& plan, std::vector<LayerCost> layers)
    : layers_(std::move(layers)), per_output_(1.0 * plan.vocab_size * plan.hidden) {}

double FlopCounter::count(const Demand& demand, int32_t begin, int32_t end) const {
  const auto rows_from = [&](int32_t first) { return end - std::clamp(first, begin, end); };
  double multiplies = per_output_ * rows_from(demand.goal.outputs_from);
  for (size_t index = 0; index < layers_.size(); ++index) {
    const Stages<int32_t>& first = demand.layers[index];
    const Stages<double>& per_row = layers_[index].multiplies;
    multiplies += per_row.input * rows_from(first.input) + per_row.window * rows_from(first.window) +
                  per_row.query * rows_from(first.query);
    for (const LayerCost::Read& read : layers_[index].reads) {
      const auto limit = static_cast<double>(read.most_keys);
      multiplies += read.multiplies *
                    (keys_read_before(end, limit) - keys_read_before(end - rows_from(first.query), limit));
    }
  }
  return 2 * multiplies;
}

int64_t growing_entry_bytes(const Plan& plan, DType type) { return entry_bytes(plan, type, true); }
int64_t window_entry_bytes(const Plan& plan, DType type) { return entry_bytes(plan, type, false); }

int64_t recurrent_bytes(const Plan& plan) {
  int64_t elements = 0;
  for (const RecurrentPlan& state : plan.recurrent) elements += state.elements;
  return bytes_of(DType::f32, elements);
}

int64_t cache_bytes(const Plan& plan, DType type, int64_t context) {
  int64_t elements = 0;
  for (const CachePlan& cache : plan.caches) {
    elements += cache.entry_elements() * (cache.grows() ? context : std::min<int64_t>(context, cache.window));
  }
  return bytes_of(type, elements) + recurrent_bytes(plan);
}

int64_t matrix_bytes(MatrixShape shape, MatrixFormat format) {
  const int64_t scales = format.quantized() ? shape.elements() / format.group : 0;
  const int64_t values = format.sparse() ? shape.total_rows() * format.kept : shape.elements();
  const int64_t scale_bytes = 2 * scales + (format.subgroup != 0 ? shape.elements() / format.subgroup : 0);
  const int64_t offset_bytes = format.offsets == Offsets::added         ? scale_bytes
                               : format.offsets == Offsets::zero_points ? scales
                                                                        : 0;
  return bytes_of(format.type, values) + scale_bytes + offset_bytes + mask_bytes(shape, format);
}

Cost cost_of(const Plan& plan, int32_t context, DType cache_type, const FormatOf& format_of,
             const Policy& policy) {
  Cost cost;
  std::vector<LayerCost> layers = layer_costs(plan);
  const std::vector<LayerBytes> weights = add_weights(plan, format_of, cost, layers);
  const Savings savings(plan, policy, context);
  const FlopCounter counter(plan, layers);
  const auto prefill = [&](Prefill schedule) {
    const Demand demand = demand_of(plan, schedule, {0, 0, context - 1, context});
    return counter.count(demand, 0, context) - savings.prefill_flops(layers, demand);
  };
  cost.demand_flops = prefill(Prefill::demand);
  cost.exit_flops = prefill(Prefill::exit);
  cost.all_flops = prefill(Prefill::all);
  cost.cache_bytes = cache_bytes(plan, cache_type, context) - bytes_of(cache_type, savings.cache_elements());
  cost.decode_cache_bytes = 2 * recurrent_bytes(plan);  // it is written too
  for (int layer = 0; layer < plan.layer_count(); ++layer) {
    for (const LayerCost::Read& read : layers[layer].reads)
      cost.decode_cache_bytes += bytes_of(cache_type, savings.elements_read(layer, read));
    cost.decode_weight_bytes -= savings.unread_bytes(layer, weights[layer]);
  }
  return cost;
}

Plan with_full_attention(const Plan& plan) {
  Plan full = plan;
  full.caches.clear();
  full.recurrent.clear();
  for (int index = 0; index < plan.layer_count(); ++index) {
    SublayerPlan& mixer = full.layers[index].sublayers.front();
    if (auto* ngrams = std::get_if<NgramPlan>(&mixer)) {
      full.caches.push_back(plan.caches[std::exchange(ngrams->cache, index)]);
      continue;
    }
    if (!std::holds_alternative<AttentionPlan>(mixer)) mixer = *plan.find<AttentionPlan>();
    AttentionPlan& attention = full.layers[index].attention();
    CachePlan& cache = full.caches.emplace_back(attention.cache(plan));
    cache.layer = cache.source = index;
    cache.window = 0;
    cache.unrounded = kNoCache;
    cache.prefix.clear();
    attention.reads = {{.cache = index, .rotation = cache.key.rotation}};
    attention.selection.reset();
    attention.index.reset();
  }
  return full;
}

}  // namespace hysparse
