#include "plan/tensors.h"

#include <numeric>

#include "base/fail.h"
#include "plan/mixture.h"

namespace hysparse {
namespace {

void add_layer(const TensorTable& table, const Plan& plan, int layer) {
  plan.for_each_sublayer(layer, [&](Site site, const auto& sublayer) { sublayer.add_tensors(site, table); });
}

void add_drafter(const TensorTable& table, const DrafterPlan& drafter) {
  const int hidden = drafter.plan->hidden;
  // Those two are halves of one stored matrix, which a quantised checkpoint could not hold.
  table.add("proj.weight", drafter.projects_embedding ? TensorRole::control : TensorRole::dense,
            {hidden, hidden});
  if (drafter.projects_embedding) {
    table.add("embedding_proj.weight", TensorRole::control, {hidden, hidden});
    table.norm("embedding_norm", hidden);
    table.norm("state_norm", hidden);
  }
  add_layer(table.under("layer."), *drafter.plan, 0);
  table.norm("norm", hidden);
}

}  // namespace

TensorSpec& TensorTable::add(const std::string& name, TensorRole role, MatrixShape shape) const {
  return tensors.emplace_back(TensorSpec{prefix + name, role, shape});
}

void TensorTable::norm(const std::string& name, int size) const {
  add(name + ".weight", TensorRole::norm, {1, size});
}

void TensorTable::projection(const std::string& name, MatrixShape shape, bool bias) const {
  add(name + "_proj.weight", TensorRole::dense, shape);
  if (bias) add(name + "_proj.bias", TensorRole::vector, {1, shape.rows});
}

void TensorTable::input(const Plan& plan, const std::string& norm_name, const std::string& query_name) const {
  if (!plan.residual_blocks) return norm(norm_name, plan.hidden);
  add(query_name, TensorRole::vector, {1, plan.hidden});
}

void TensorTable::junction(Site site, JunctionNames names) const {
  const Plan& plan = site.plan;
  const std::string name = names.prefix;
  input(plan, names.input_norm, name + "_query");
  if (plan.layers[site.layer].output_norms) norm(name + "_output_norm", plan.hidden);
  if (plan.streams == 1 || plan.residual_blocks) return;
  add(name + "_mix.weight", TensorRole::vector, {2 * plan.streams, plan.streams * plan.hidden});
  add(name + "_mix.bias", TensorRole::vector, {1, 2 * plan.streams});
}

std::string layer_prefix(int layer) { return "model.layers." + std::to_string(layer) + "."; }

std::vector<TensorSpec> tensors_of(const Plan& plan) {
  std::vector<TensorSpec> tensors;
  const TensorTable root{tensors, ""};
  root.add(kEmbeddingsName, TensorRole::embedding, {plan.vocab_size, plan.hidden});
  for (int layer = 0; layer < plan.layer_count(); ++layer)
    add_layer(root.under(layer_prefix(layer)), plan, layer);
  root.input(plan, "model.norm", "model.output_query");
  if (!plan.tied_embeddings) root.add(kHeadName, TensorRole::embedding, {plan.vocab_size, plan.hidden});
  if (plan.drafter) add_drafter(root.under(kDrafterPrefix), *plan.drafter);
  choose_mixture(plan, tensors);
  return tensors;
}

WeightFormats without_mixture(WeightFormats formats) {
  if (formats.group_size == 0) formats.group_size = 128;
  return formats;
}

MatrixFormat format_for(const TensorSpec& tensor, const WeightFormats& formats, MatrixFormat stored) {
  if (formats.group_size < 0 || formats.group_size % 32 != 0) {
    fail(ErrorKind::invalid_argument, "the group size must be a multiple of 32, not ", formats.group_size);
  }
  // Any other format would be larger, or round these weights a second time.
  if (bits_of(stored.type) < 8 && (!stored.sparse() || tensor.role == TensorRole::dense)) return stored;
  // Only projections are ever multiplied without their zeros.
  if (tensor.role != TensorRole::dense && stored.sparse()) stored = {stored.type, stored.group};
  Quantization wanted = Quantization::none;
  if (tensor.role == TensorRole::experts) wanted = formats.experts;
  if (tensor.role == TensorRole::dense) wanted = formats.dense;
  const bool mixes = formats.group_size == 0 && !stored.sparse();
  // Four bits in the vocabulary's matrices cost more quality than anywhere else.
  if (tensor.role == TensorRole::embedding) {
    wanted = formats.dense == Quantization::int4 && !mixes ? Quantization::int8 : formats.dense;
  }
  const int cols = tensor.shape.cols;
  switch (wanted) {
    case Quantization::none: return stored;
    case Quantization::fp8: return {DType::fp8, cols};
    case Quantization::int8: return {DType::int8, cols};
    case Quantization::int4: break;
  }
  if (mixes) return tensor.mixed;
  const int group = std::gcd(without_mixture(formats).group_size, cols);
  return {DType::int4, group % 32 == 0 ? group : cols, stored.sparsity, stored.kept};
}

}  // namespace hysparse
