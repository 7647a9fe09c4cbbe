#include "plan/tensors.h"

#include <numeric>

#include "base/fail.h"

namespace hysparse {
namespace {

// Collects the tensors under one prefix.
struct Table {
  std::vector<TensorSpec>& tensors;
  std::string prefix;

  Table under(const std::string& name) const { return {tensors, prefix + name}; }
  void add(const std::string& name, TensorRole role, MatrixShape shape) const {
    tensors.push_back({prefix + name, role, shape});
  }
  void norm(const std::string& name, int size) const { add(name + ".weight", TensorRole::norm, {1, size}); }
  // A reader of the residual has a norm, or a query that mixes blocks.
  void input(const Plan& plan, const std::string& norm_name, const std::string& query_name) const {
    if (plan.residual_blocks) return add(query_name, TensorRole::vector, {1, plan.hidden});
    norm(norm_name, plan.hidden);
  }
  void projection(const std::string& name, MatrixShape shape, bool bias = false) const {
    add(name + "_proj.weight", TensorRole::dense, shape);
    if (bias) add(name + "_proj.bias", TensorRole::vector, {1, shape.rows});
  }
};

void add_cache(const Table& attention, const Plan& plan, const CachePlan& cache) {
  if (cache.bridged()) attention.input(plan, "kv_norm", "kv_query");
  for (const auto& [name, head] : {std::pair<std::string, HeadPlan>{"k", cache.key}, {"v", cache.value}}) {
    attention.projection(name, {cache.heads * head.dim, plan.input_width(cache)}, head.bias);
    if (head.norm) attention.norm(name + "_norm", head.dim);
  }
}

void add_attention(const Table& attention, const Plan& plan, const LayerPlan& layer) {
  const CachePlan& cache = plan.cache_of(layer);
  const int output_width = layer.heads * cache.value.dim;
  attention.projection("q", {layer.heads * cache.key.dim, plan.hidden}, layer.query_bias);
  if (layer.query_norm) attention.norm("q_norm", cache.key.dim);
  attention.projection("o", {plan.hidden, output_width}, layer.output_bias);
  for (const ReadPlan& read : layer.reads) {
    const Table table = attention.under(&read == &layer.reads.front() ? "" : "window_");
    if (read.sink) table.add("sinks", TensorRole::vector, {1, layer.heads});
    if (read.gate == Gate::head)
      table.add("gate_proj.weight", TensorRole::control, {layer.heads, plan.hidden});
    if (read.gate == Gate::element) table.projection("gate", {output_width, plan.hidden});
  }
}

void add_ffn(const Table& mlp, int hidden, const FfnPlan& ffn) {
  if (ffn.dense_width > 0) {
    const Table dense = mlp.under(ffn.routed() ? "shared_expert." : "");
    if (ffn.gated()) dense.projection("gate", {ffn.dense_width, hidden});
    dense.projection("up", {ffn.dense_width, hidden});
    dense.projection("down", {hidden, ffn.dense_width});
  }
  if (!ffn.routed()) return;
  const int experts = ffn.routing.experts;
  mlp.add("gate.weight", TensorRole::control, {experts, hidden});
  mlp.add("gate.e_score_correction_bias", TensorRole::vector, {1, experts});
  mlp.tensors.back().optional = true;
  mlp.add("experts.gate_up_proj", TensorRole::experts,
          {(ffn.gated() ? 2 : 1) * ffn.expert_width, hidden, experts});
  mlp.add("experts.down_proj", TensorRole::experts, {hidden, ffn.expert_width, experts});
}

void add_layer_input(const Table& table, int hidden, int width) {
  table.add("embedding_proj.weight", TensorRole::control, {width, hidden});
  table.norm("norm", width);
  table.projection("gate", {width, hidden});
  table.projection("down", {hidden, width});
  table.norm("output_norm", hidden);
  table.add("stream_scale", TensorRole::norm, {1, 1});
}

void add_layer(const Table& table, const Plan& plan, const LayerPlan& layer) {
  table.input(plan, "input_layernorm", "attn_query");
  if (layer.recalls_ngrams)
    return table.add("convolution", TensorRole::vector, {1, plan.hidden * plan.ngrams.taps});
  table.input(plan, "post_attention_layernorm", "mlp_query");
  for (const std::string sublayer : {"attn", "mlp"}) {
    if (layer.output_norms) table.norm(sublayer + "_output_norm", plan.hidden);
    if (plan.streams == 1 || plan.residual_blocks) continue;
    table.add(sublayer + "_mix.weight", TensorRole::vector, {2 * plan.streams, plan.streams * plan.hidden});
    table.add(sublayer + "_mix.bias", TensorRole::vector, {1, 2 * plan.streams});
  }
  add_attention(table.under("self_attn."), plan, layer);
  add_ffn(table.under("mlp."), plan.hidden, layer.ffn);
  if (plan.layer_inputs.width > 0)
    add_layer_input(table.under("layer_input."), plan.hidden, plan.layer_inputs.width);
}

void add_drafter(const Table& table, const Plan& plan) {
  table.add("proj.weight", TensorRole::dense, {plan.hidden, plan.hidden});
  add_layer(table.under("layer."), plan, plan.layers.front());
  add_cache(table.under("layer.self_attn."), plan, plan.caches.front());
  table.norm("norm", plan.hidden);
}

}  // namespace

std::string layer_prefix(int layer) { return "model.layers." + std::to_string(layer) + "."; }

std::vector<TensorSpec> tensors_of(const Plan& plan) {
  std::vector<TensorSpec> tensors;
  const Table root{tensors, ""};
  root.add("model.embed_tokens.weight", TensorRole::embedding, {plan.vocab_size, plan.hidden});
  for (int layer = 0; layer < plan.layer_count(); ++layer) {
    add_layer(root.under(layer_prefix(layer)), plan, plan.layers[layer]);
  }
  for (const CachePlan& cache : plan.caches) {
    add_cache(root.under(layer_prefix(cache.layer) + "self_attn."), plan, cache);
  }
  if (plan.layer_inputs.width > 0) {
    root.add("model.layer_inputs.weight", TensorRole::embedding,
             {plan.vocab_size * plan.layer_count(), plan.layer_inputs.width});
  }
  if (plan.ngrams.lookups() > 0) {
    root.add("model.ngrams.weight", TensorRole::embedding, {plan.ngrams.table_rows(), plan.ngrams.dim});
  }
  root.input(plan, "model.norm", "model.output_query");
  if (!plan.tied_embeddings)
    root.add("lm_head.weight", TensorRole::embedding, {plan.vocab_size, plan.hidden});
  if (plan.drafter) add_drafter(root.under("mtp."), *plan.drafter);
  return tensors;
}

MatrixFormat format_for(const TensorSpec& tensor, const WeightFormats& formats, MatrixFormat stored) {
  if (formats.group_size < 32 || formats.group_size % 32 != 0) {
    fail(ErrorKind::invalid_argument, "the group size must be a multiple of 32, not ", formats.group_size);
  }
  // Only projections are ever multiplied without their zeros.
  if (tensor.role != TensorRole::dense) stored = {stored.type, stored.group};
  Quantization wanted = Quantization::none;
  if (tensor.role == TensorRole::experts) wanted = formats.experts;
  if (tensor.role == TensorRole::dense) wanted = formats.dense;
  // Four bits in the vocabulary's matrices cost more quality than anywhere else.
  if (tensor.role == TensorRole::embedding) {
    wanted = formats.dense == Quantization::int4 ? Quantization::int8 : formats.dense;
  }
  const int cols = tensor.shape.cols;
  switch (wanted) {
    case Quantization::none: return stored;
    case Quantization::fp8: return {DType::fp8, cols};
    case Quantization::int8: return {DType::int8, cols};
    case Quantization::int4: break;
  }
  const int group = std::gcd(formats.group_size, cols);
  return {DType::int4, group % 32 == 0 ? group : cols, stored.sparsity, stored.kept};
}

}  // namespace hysparse
