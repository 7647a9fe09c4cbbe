#include "checkpoint/gguf/store.h"

#include <algorithm>
#include <cmath>

#include "base/rearranging.h"
#include "checkpoint/families/common.h"
#include "checkpoint/gguf/blocks.h"
#include "checkpoint/gguf/names.h"
#include "checkpoint/gguf/settings.h"

namespace hysparse::gguf {
namespace {

template <typename Change>
StoredMatrix changed(StoredMatrix stored, Change change) {
  return {stored.format, [read = std::move(stored.read), change] { return change(read()); }};
}

StoredMatrix with_rows_from(StoredMatrix stored, const IndexMap& source_of) {
  return changed(std::move(stored),
                 [source_of](const Matrix& matrix) { return gather_rows(matrix, matrix.shape, source_of); });
}

// A GGUF has the logarithms' negated exponentials.
Matrix log_rates(const Matrix& stored) {
  std::vector<float> values = floats_of(stored);
  for (float& value : values) value = std::log(-value);
  return encode_matrix(values, stored.shape, {});
}

bool is_module(const std::string& name, const char* module) {
  return name.find(concat(".", module, ".")) != std::string::npos;
}

}  // namespace

Store::Store(const std::filesystem::path& path, Plan plan)
    : file_(path), config_(config_of(file_)), plan_(std::move(plan)) {}

bool Store::has_drafter() const { return file_.has(name_for("mtp.fc.weight", plan_.layer_count())); }

bool Store::is(std::initializer_list<std::string_view> architectures) const {
  return std::ranges::count(architectures, file_.settings["general.architecture"].text()) > 0;
}

int Store::layer_of(const std::string& name) const {
  return name.starts_with(kDrafterPrefix) ? plan_.layer_count() : layer_in(name);
}

std::string Store::name_for(const std::string& original, int layer) const {
  const std::vector<std::string> names = names_for(original, layer);
  const auto found = std::ranges::find_if(names, [&](const std::string& name) { return file_.has(name); });
  return found != names.end() ? *found : names.empty() ? original : names.back();
}

Store::Share Store::share_for(const std::string& name, int layer) const {
  if (file_.has(name) || layer < 0) return {name};
  const auto in = [&](const char* own, const char* fused, int before, int after) {
    const std::string whole = replaced(name, own, fused);
    return is_module(name, own) && file_.has(whole) ? std::optional(Share{whole, before, after})
                                                    : std::nullopt;
  };
  const Plan& plan = layer < plan_.layer_count() ? plan_ : *plan_.drafter.value_or(DrafterPlan{}).plan;
  const LayerPlan& own = plan.layers[layer % plan_.layer_count()];
  std::vector<std::optional<Share>> shares;
  if (const auto* attention = own.find<AttentionPlan>()) {
    const CachePlan& cache = attention->cache(plan);
    const int queries =
        attention->heads * cache.key.dim + attention->gate_width(plan, attention->reads.front());
    const int keys = cache.heads * cache.key.dim;
    const int values = cache.heads * cache.value.dim;
    shares = {in("attn_q", "attn_qkv", 0, keys + values), in("attn_k", "attn_qkv", queries, values),
              in("attn_v", "attn_qkv", queries + keys, 0)};
  } else if (const auto* rule = own.find<DeltaRulePlan>()) {
    shares = {in("attn_qkv", "attn_qkv_gate", 0, rule->value_width()),
              in("attn_gate", "attn_qkv_gate", rule->channels(), 0),
              in("ssm_beta", "ssm_beta_alpha", 0, rule->value_heads),
              in("ssm_alpha", "ssm_beta_alpha", rule->value_heads, 0)};
  }
  for (const std::optional<Share>& share : shares) {
    if (share) return *share;
  }
  return {name};
}

StoredMatrix Store::open_rows(const Share& share, MatrixShape shape) const {
  const StoredTensor& tensor = file_.at(share.name);
  tensor.require_shape({shape.count, share.before + shape.rows + share.after, shape.cols});
  const BlockType& type = supported_type(tensor);
  if (shape.cols % type.size != 0) tensor.refuse("must be stored as floats");
  used_.insert(share.name);
  const StoredMatrix stored{type.format, [&tensor, shape, first = int64_t{share.before} * shape.cols] {
                              return read_rows(tensor, first, shape);
                            }};
  // Gemma 4 has its experts' scales under such a name too, and reads them itself.
  const std::string factor_name = replaced(share.name, ".weight", ".scale");
  const bool own_use = is({"gemma4"}) && is_module(share.name, "ffn_down_exps");
  if (type.name != "NVFP4" || !file_.has(factor_name) || own_use) return stored;
  const StoredTensor& factors = file_.tensors.at(factor_name);
  factors.require("F32", {shape.count});
  used_.insert(factor_name);
  return changed(stored, [&factors](Matrix matrix) {
    const std::vector<float> values = factors.floats();
    for (size_t index = 0; index < matrix.scales.size(); ++index)
      matrix.scales[index] = values[index * values.size() / matrix.scales.size()];
    return matrix;
  });
}

// Weights have each expert's gate and then its up projection. Biases come in pairs.
StoredMatrix Store::open_gate_up(const TensorSpec& tensor, int layer) const {
  const bool bias = tensor.role == TensorRole::vector;
  const auto name = [&](const char* part) {
    return concat("blk.", layer, ".ffn_", part, bias ? "_exps.bias" : "_exps.weight");
  };
  if (!bias && file_.has(name("gate_up"))) return open_rows({name("gate_up")}, tensor.shape);
  const MatrixShape whole = tensor.shape;
  const MatrixShape half = bias ? MatrixShape{whole.cols / 2, 1, whole.rows}
                                : MatrixShape{whole.rows / 2, whole.cols, whole.count};
  const StoredMatrix gates = open_rows({name("gate")}, half);
  const StoredMatrix ups = open_rows({name("up")}, half);
  return {gates.format, [=] {
            const std::array both{gates.read(), ups.read()};
            const int run = bias ? 1 : half.rows;
            std::vector<Matrix> parts;
            for (int64_t first = 0; first < half.total_rows(); first += run) {
              for (const Matrix& each : both) parts.push_back(rows_of(each, first, {run, half.cols}));
            }
            Matrix stacked = stack_rows(parts, {2 * half.rows, half.cols, half.count});
            stacked.shape = whole;
            return stacked;
          }};
}

StoredMatrix Store::in_original_order(StoredMatrix stored, const std::string& name, int layer,
                                      MatrixShape shape) const {
  // These rotate neighbouring dimensions, where the checkpoint rotates a head's two halves.
  if (is({"llama", "mistral3", "smollm3"}) && (is_module(name, "attn_q") || is_module(name, "attn_k"))) {
    return with_rows_from(stored, evens_first(plan_.caches.front().key.dim));
  }
  const auto* rule =
      layer >= 0 && layer < plan_.layer_count() ? plan_.layers[layer].find<DeltaRulePlan>() : nullptr;
  if (rule == nullptr) return stored;
  if (name.ends_with("ssm_a")) stored = changed(stored, log_rates);
  const int repeats = rule->value_heads / rule->key_heads;
  if (is({"qwen3next"}) || repeats == 1) return stored;
  // Qwen3.5's value heads take turns among the key heads there.
  const auto head = [repeats, keys = rule->key_heads](int64_t index) {
    return index % repeats * keys + index / repeats;
  };
  if (is_module(name, "ssm_out")) {
    return changed(stored, [head, dim = rule->value_dim](const Matrix& matrix) {
      return gather_columns(matrix, dim, head);
    });
  }
  const bool wide =
      is_module(name, "attn_qkv") || is_module(name, "attn_gate") || is_module(name, "ssm_conv1d");
  if (!wide && (name.find(".ssm_") == std::string::npos || is_module(name, "ssm_norm"))) return stored;
  const int dim = wide ? rule->value_dim : 1;
  return with_rows_from(stored, [head, dim, first = shape.rows - rule->value_heads * dim](int64_t row) {
    return row < first ? row : first + head((row - first) / dim) * dim + (row - first) % dim;
  });
}

StoredMatrix Store::open(const TensorSpec& tensor) const {
  const int layer = layer_of(tensor.name);
  if (tensor.name.find("experts.gate_up_proj") != std::string::npos) return open_gate_up(tensor, layer);
  TensorSource source = config_.locate(tensor);
  if (source.name.empty()) return source.applied_to({}, tensor.shape);
  const bool fused_by_head =
      source.name.ends_with("in_proj_qkvz.weight") && !file_.has(name_for(source.name, layer));
  if (fused_by_head || tensor.role == TensorRole::experts) source = {tensor.name};
  source.offset = 0;  // the converter has added it
  const std::string name = name_for(source.name, layer);
  if (tensor.optional && !file_.has(name)) return source.applied_to({}, tensor.shape);
  const MatrixShape shape = source.shape_for(tensor);
  // As a column, a vector is cut and reordered just as its matrix is.
  const bool column =
      shape.rows == 1 && tensor.role != TensorRole::control && tensor.role != TensorRole::dense;
  const MatrixShape upright = column ? MatrixShape{shape.cols, 1} : shape;
  const StoredMatrix stored =
      in_original_order(open_rows(share_for(name, layer), upright), name, layer, upright);
  return source.applied_to({changed(stored,
                                    [shape](Matrix matrix) {
                                      matrix.shape = shape;
                                      return matrix;
                                    })},
                           tensor.shape);
}

void Store::check_unused() const {
  for (const auto& [name, tensor] : file_.tensors) {
    if (used_.contains(name) || name == "rope_freqs.weight" || name.ends_with(".input_scale")) continue;
    // Drafters may go unused, and so do the keys and values of a layer that shares another's.
    const int64_t layer = name.starts_with("blk.") ? std::strtoll(name.c_str() + 4, nullptr, 10) : -1;
    const int drafters =
        file_.settings[file_.settings["general.architecture"].text() + ".nextn_predict_layers"].count_or(0);
    if (layer >= plan_.layer_count() && layer < plan_.layer_count() + drafters) continue;
    if (is({"gemma4"}) &&
        (is_module(name, "attn_k") || is_module(name, "attn_k_norm") || is_module(name, "attn_v")))
      continue;
    tensor.refuse("has no place in this architecture, so the file is of a variant that is not supported");
  }
}

}  // namespace hysparse::gguf
