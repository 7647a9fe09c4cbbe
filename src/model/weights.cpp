#include "model/weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "base/units.h"
#include "checkpoint/policy_file.h"
#include "plan/cost.h"
#include "plan/entries.h"

namespace hysparse {
namespace {

// Loads tensors by name. One that the plan does not have gives null.
class Loader {
 public:
  Loader(Backend& backend, const Plan& plan, const Checkpoint* checkpoint, const WeightFormats& formats,
         ModelPart part, ModelWeights& weights)
      : backend_(backend), checkpoint_(checkpoint), formats_(formats), weights_(weights) {
    for (const TensorSpec& tensor : tensors_of(plan)) tensors_.emplace(tensor.name, tensor);
    if (part == ModelPart::entries) wanted_ = entry_tensors(plan);
  }

  void check_room() const {
    const int64_t needed = expected_bytes(formats_);
    const int64_t available = backend_.free_bytes();
    if (needed <= available) return;
    fail(ErrorKind::out_of_memory, "out of memory: the weights need ", readable_bytes(needed),
         " but the device has ", readable_bytes(available), " free; with --quantize they would take ",
         readable_bytes(expected_bytes({Quantization::int8, Quantization::int8})), " in int8 and ",
         readable_bytes(expected_bytes({Quantization::int4, Quantization::int4})), " in int4");
  }

  template <typename T>
  const T* put(const std::vector<T>& values) {
    const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
    const Buffer buffer = backend_.allocate(bytes);
    backend_.upload(buffer.get(), values.data(), bytes);
    return reinterpret_cast<const T*>(own(buffer, bytes));
  }

  const Weight* put(const Matrix& matrix) {
    if (!matrix.data) return nullptr;
    const std::shared_ptr<const Weight> weight = backend_.prepare(matrix, WeightUse::product);
    return own(weight, matrix_bytes(matrix.shape, weight->format()));
  }

  const float* vector(const std::string& name) {
    const TensorSpec* tensor = find(name);
    if (tensor == nullptr) return nullptr;
    const MatrixShape shape = tensor->shape;
    // What is left out still takes its seed, so that random weights are the same in each part.
    if (shape.rows > 1) ++seed_;
    if (left_out(name)) return nullptr;
    std::vector<float> values(shape.elements(), tensor->role == TensorRole::norm ? 1 : 0);
    if (checkpoint_ != nullptr || shape.rows > 1) {
      const Matrix matrix = checkpoint_ != nullptr ? checkpoint_->read(*tensor)
                                                   : random_matrix(shape, {}, deviation(shape), seed_);
      for (int64_t row = 0; row < shape.rows; ++row) matrix.decode_row(row, &values[row * shape.cols]);
    }
    return put(values);
  }

  // With `lower`, the rows of both tensors.
  const Weight* matrix(const std::string& name, WeightUse use = WeightUse::product,
                       const std::string& lower = "") {
    const TensorSpec* tensor = find(name);
    if (tensor == nullptr) return nullptr;
    ++seed_;
    if (left_out(name)) return nullptr;
    MatrixShape shape = tensor->shape;
    if (!lower.empty()) shape.rows *= 2;
    std::shared_ptr<const Weight> weight;
    if (checkpoint_ == nullptr) {
      // Embeddings of unit size keep the rows distinct through all the layers.
      weight = backend_.random_weight(shape, format_for(*tensor, formats_, {DType::bf16}), use,
                                      use == WeightUse::table ? 1 : deviation(shape), seed_);
    } else {
      Matrix stored = checkpoint_->read(*tensor);
      if (!lower.empty())
        stored = stack_rows(std::array{stored, checkpoint_->read(tensors_.at(lower))}, shape);
      weight = backend_.prepare(convert_matrix(stored, format_for(*tensor, formats_, stored.format)), use);
    }
    return own(weight, matrix_bytes(shape, weight->format()));
  }

  Projection projection(const std::string& name) {
    return {matrix(name + "_proj.weight"), vector(name + "_proj.bias"), vector(name + "_norm.weight")};
  }

  SublayerWeights sublayer(const std::string& name, const std::string& input_norm) {
    return {vector(name + "_mix.weight"), vector(name + "_mix.bias"), vector(input_norm),
            vector(name + "_output_norm.weight"), vector(name + "_query")};
  }

 private:
  static float deviation(MatrixShape shape) { return 1 / std::sqrt(static_cast<float>(shape.cols)); }

  bool left_out(const std::string& name) const { return wanted_ && !wanted_->contains(name); }

  const TensorSpec* find(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : &found->second;
  }

  template <typename T>
  const T* own(const std::shared_ptr<T>& object, int64_t bytes) {
    weights_.owned.push_back(object);
    weights_.bytes += bytes;
    return object.get();
  }

  // One tensor of each role stands for the others' stored type and sparsity, so that little is read.
  int64_t expected_bytes(const WeightFormats& formats) const {
    std::map<TensorRole, Matrix> examples;
    int64_t bytes = 0;
    for (const auto& [name, tensor] : tensors_) {
      if (left_out(name)) continue;
      const auto [found, is_first] = examples.try_emplace(tensor.role, Matrix{tensor.shape, {DType::bf16}});
      Matrix& example = found->second;
      if (is_first && checkpoint_ != nullptr) example.format = checkpoint_->read(tensor).format;
      const auto kept =
          static_cast<int>(int64_t{example.format.kept} * tensor.shape.cols / example.shape.cols);
      const MatrixFormat stored{example.format.type, 0, example.format.sparsity, kept};
      bytes += matrix_bytes(tensor.shape, format_for(tensor, formats, stored));
    }
    return bytes;
  }

  Backend& backend_;
  const Checkpoint* checkpoint_;
  WeightFormats formats_;
  ModelWeights& weights_;
  std::map<std::string, TensorSpec> tensors_;
  std::optional<std::set<std::string>> wanted_;  // nothing for all
  uint64_t seed_ = 0;
};

LayerInputWeights load_layer_input(Loader& load, const std::string& prefix) {
  return {load.projection(prefix + "embedding"),      load.vector(prefix + "norm.weight"),
          load.projection(prefix + "gate"),           load.projection(prefix + "down"),
          load.vector(prefix + "output_norm.weight"), load.vector(prefix + "stream_scale")};
}

// The dense FFN's neurons are skipped in groups of `skipped_group`, unless that is 0.
LayerWeights load_layer(Loader& load, const std::string& prefix, const LayerPlan& plan, int skipped_group) {
  const auto [gate_up, down] = skipped_group == 0 ? std::pair{WeightUse::gate_up, WeightUse::product}
                               : skipped_group == 1
                                   ? std::pair{WeightUse::gate_up_by_neuron, WeightUse::down_by_neuron}
                                   : std::pair{WeightUse::gate_up_by_group, WeightUse::down_by_group};
  const std::string attention = prefix + "self_attn.";
  const std::string mlp = prefix + "mlp.";
  const std::string dense = mlp + (plan.ffn.routed() ? "shared_expert." : "");
  LayerWeights layer{
      .attention = load.sublayer(prefix + "attn", prefix + "input_layernorm.weight"),
      .query = load.projection(attention + "q"),
      .output = load.projection(attention + "o"),
      .ffn = load.sublayer(prefix + "mlp", prefix + "post_attention_layernorm.weight"),
      .dense = {plan.ffn.gated() ? load.matrix(dense + "gate_proj.weight", gate_up, dense + "up_proj.weight")
                                 : load.matrix(dense + "up_proj.weight"),
                load.matrix(dense + "down_proj.weight", down)},
      .experts = {load.matrix(mlp + "experts.gate_up_proj",
                              plan.ffn.gated() ? WeightUse::gate_up : WeightUse::product),
                  load.matrix(mlp + "experts.down_proj")},
      .router = load.matrix(mlp + "gate.weight"),
      .router_bias = load.vector(mlp + "gate.e_score_correction_bias"),
      .input = load_layer_input(load, prefix + "layer_input."),
      .convolution = load.vector(prefix + "convolution")};
  for (size_t read = 0; read < plan.reads.size(); ++read) {
    const std::string name = attention + (read == 0 ? "" : "window_");
    layer.reads.push_back({load.vector(name + "sinks"), load.projection(name + "gate")});
  }
  return layer;
}

ModelWeights load_drafter(Loader& load, const Plan& plan, const ModelWeights& model) {
  ModelWeights weights{.embedding = model.embedding,
                       .layers = {load_layer(load, "mtp.layer.", plan.layers.front(), 0)},
                       .caches = {{.key = load.projection("mtp.layer.self_attn.k"),
                                   .value = load.projection("mtp.layer.self_attn.v")}},
                       .head_input = {.input_norm = load.vector("mtp.norm.weight")},
                       .head = model.head,
                       .boundary = load.matrix("mtp.proj.weight")};
  for (const Rotation& rotation : plan.rotations)
    weights.frequencies.push_back(load.put(rotation.frequencies));
  return weights;
}

}  // namespace

ModelWeights load_weights(Backend& backend, const Plan& plan, const Checkpoint* checkpoint,
                          const WeightFormats& formats, ModelPart part, const Policy& policy) {
  ModelWeights weights;
  Loader load(backend, plan, checkpoint, formats, part, weights);
  load.check_room();
  weights.embedding = load.matrix("model.embed_tokens.weight", WeightUse::table);
  for (int layer = 0; layer < plan.layer_count(); ++layer) {
    const bool thinned = policy.ffn && policy.ffn->most_groups_skipped(plan, layer) > 0;
    weights.layers.push_back(
        load_layer(load, layer_prefix(layer), plan.layers[layer], thinned ? policy.ffn->group_size : 0));
  }
  if (policy.ffn && !policy.ffn->predictor.empty()) {
    auto layer = weights.layers.begin();
    for (const GatePredictor& predictor : read_predictors(policy.ffn->predictor, plan)) {
      layer->predictor_first = load.put(predictor.first);
      layer++->predictor_second = load.put(predictor.second);
    }
  }
  for (const CachePlan& cache : plan.caches) {
    const std::string prefix = layer_prefix(cache.layer) + "self_attn.";
    weights.caches.push_back({load.vector(prefix + "kv_norm.weight"), load.vector(prefix + "kv_query"),
                              load.projection(prefix + "k"), load.projection(prefix + "v")});
  }
  for (const Rotation& rotation : plan.rotations)
    weights.frequencies.push_back(load.put(rotation.frequencies));
  weights.layer_inputs = load.matrix("model.layer_inputs.weight", WeightUse::table);
  weights.ngrams = load.matrix("model.ngrams.weight", WeightUse::table);
  weights.head_input.block_query = load.vector("model.output_query");
  weights.head_input.input_norm = load.vector("model.norm.weight");
  weights.head = plan.tied_embeddings ? weights.embedding : load.matrix("lm_head.weight");
  if (plan.drafter)
    weights.drafter = std::make_shared<ModelWeights>(load_drafter(load, *plan.drafter, weights));
  return weights;
}

}  // namespace hysparse
