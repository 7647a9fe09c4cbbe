#include "hysparse/prune.h"

#include <algorithm>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "checkpoint/stored_sparse.h"
#include "compress/channels.h"
#include "compress/input_energies.h"
#include "compress/rewrite.h"

namespace hysparse {
namespace {

double share_to_prune(const PruneOptions& options) {
  const double share = options.sparsity;
  if (!(share > 0 && share < 1))
    fail(ErrorKind::invalid_argument, "the sparsity must lie between 0 and 1, not ", share);
  if (share != 0.5 && options.pattern != PrunePattern::channel && options.pattern != PrunePattern::block)
    fail(ErrorKind::invalid_argument, "2:4 and 4:8 have a sparsity of 0.5, not ", share);
  return share;
}

Sparsity sparsity_of(PrunePattern pattern) {
  switch (pattern) {
    case PrunePattern::two_of_four: return Sparsity::two_of_four;
    case PrunePattern::four_of_eight: return Sparsity::four_of_eight;
    case PrunePattern::block: return Sparsity::blocks;
    case PrunePattern::channel: break;
  }
  return Sparsity::none;
}

// Plans every conversion first, so that a hopeless request is refused before the model runs.
class Pruner {
 public:
  Pruner(const EngineOptions& engine, const PruneOptions& options)
      : engine_(engine),
        options_(options),
        share_(share_to_prune(options)),
        checkpoint_(engine.model, describe_model(engine.model).plan),
        plan_(checkpoint_.plan()),
        store_(open_original_weights(engine.model)),
        config_(store_.config().whole),
        tensors_(tensors_of(plan_)) {
    const Family& family = *store_.config().family;
    if (!family.extra_file.empty())
      fail(ErrorKind::invalid_argument, "the family ", family.model_type, " cannot be pruned");
    if (options.pattern == PrunePattern::channel) {
      plan_channels();
    } else {
      plan_zeros(sparsity_of(options.pattern));
    }
  }

  void run(const std::vector<std::vector<Token>>& samples, const std::string& output,
           const QuantizeProgress& measuring, const QuantizeProgress& writing) {
    const DraftCheckpoint draft(output);
    energies_.emplace(engine_, checkpoint_, samples, measuring);
    draft.publish(engine_.model, store_, config_, conversions_, writing);
  }

 private:
  void plan_zeros(Sparsity sparsity) {
    const WeightFormats formats = formats_for(plan_);
    for (const TensorSpec& tensor : tensors_) {
      if (tensor.role != TensorRole::dense || !can_be_sparse(tensor.shape) ||
          store_.source_of(tensor).rearrange)
        continue;
      const MatrixFormat values = format_for(tensor, formats, {DType::bf16});
      const MatrixFormat format = sparse_format(values, sparsity, tensor.shape.cols, share_);
      convert(tensor, tensor.shape, options_.dense ? values : format,
              [this, &tensor, format](const Matrix& source) {
                return prune_matrix(source, format, energies_of(tensor));
              });
    }
    if (conversions_.empty()) {
      fail(ErrorKind::invalid_argument, engine_.model, " has no projection with a multiple of ",
           kSparseBlockSide, " outputs and of ", kSparseChunk, " inputs");
    }
    if (!options_.dense) config_ = config_.with(kSparsityKey, describe_sparsity(sparsity));
    quantize_the_rest(formats);
  }

  void plan_channels() {
    config_ = with_narrower_ffns(store_.config(), share_);
    const ModelConfig narrow_config(config_);
    Plan narrow_plan = narrow_config.family->translate(narrow_config.text);
    narrow_plan.tied_embeddings = plan_.tied_embeddings;
    if (!plan_.drafter) narrow_plan.drafter.reset();
    const WeightFormats formats = formats_for(narrow_plan);
    const std::vector<TensorSpec> narrow = tensors_of(narrow_plan);
    for (size_t index = 0; index < narrow.size(); ++index) {
      const TensorSpec& tensor = tensors_[index];
      const MatrixShape shape = narrow[index].shape;
      if (shape == tensor.shape) continue;
      if (tensor.role != TensorRole::dense)
        fail(ErrorKind::invalid_argument, engine_.model,
             " has only experts, whose channels cannot be pruned");
      const bool by_columns = shape.cols != tensor.shape.cols;
      const TensorSpec& down = down_projection_beside(tensor);
      const MatrixFormat format = format_for(narrow[index], formats, checkpoint_.read(tensor).format);
      convert(tensor, shape, format, [this, &down, shape, by_columns, format](const Matrix& source) {
        const int count = by_columns ? shape.cols : shape.rows;
        return select_neurons(source, strongest_neurons(checkpoint_.read(down), energies_of(down), count),
                              by_columns, format);
      });
    }
    if (conversions_.empty()) {
      fail(ErrorKind::invalid_argument, engine_.model, " has no dense FFN that a sparsity of ", share_,
           " makes narrower, in steps of 32 neurons");
    }
    quantize_the_rest(formats);
  }

  WeightFormats formats_for(const Plan& plan) const {
    const Quantization wanted = options_.int4 ? Quantization::int4 : Quantization::none;
    return with_common_group(plan, without_mixture({wanted, wanted, engine_.quantize.group_size}));
  }

  void convert(const TensorSpec& tensor, MatrixShape shape, MatrixFormat format,
               std::function<Matrix(const Matrix&)> make) {
    const TensorPart source = store_.parts_of(tensor).at(0);
    conversions_.push_back({source, {{source.name, shape, format}}, std::move(make)});
  }

  void quantize_the_rest(const WeightFormats& formats) {
    for (const Conversion& conversion : plan_quantization(store_, plan_, formats)) {
      const auto is_same = [&](const Conversion& other) {
        return other.source.name == conversion.source.name;
      };
      if (std::ranges::none_of(conversions_, is_same)) conversions_.push_back(conversion);
    }
  }

  const TensorSpec& down_projection_beside(const TensorSpec& tensor) const {
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
    return *std::ranges::find(tensors_, module.substr(0, module.rfind('.')) + ".down_proj.weight",
                              &TensorSpec::name);
  }

  // A matrix that the samples never reach goes by its weights alone.
  std::vector<float> energies_of(const TensorSpec& tensor) const {
    std::vector<float> energies = energies_->of(tensor.name);
    energies.resize(tensor.shape.cols, 1);
    return energies;
  }

  const EngineOptions& engine_;
  const PruneOptions& options_;
  double share_;
  Checkpoint checkpoint_;
  const Plan& plan_;
  TensorStore store_;
  Json config_;
  std::vector<TensorSpec> tensors_;
  std::vector<Conversion> conversions_;
  std::optional<InputEnergies> energies_;
};

}  // namespace

void prune_checkpoint(const EngineOptions& engine, const std::vector<std::vector<Token>>& samples,
                      const std::string& output, const PruneOptions& options,
                      const QuantizeProgress& measuring, const QuantizeProgress& writing) {
  Pruner(engine, options).run(samples, output, measuring, writing);
}

}  // namespace hysparse
