#include "support/models.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>

#include "base/fail.h"
#include "plan/tensors.h"

namespace hysparse::test {
namespace {

std::string write_config(const ScratchFolder& folder, const std::string& members) {
  const auto path = folder.path() / "config.json";
  std::ofstream(path)
      << R"({"model_type": "hysparse", "vocab_size": )" << kSmallVocabulary
      << R"(, "rope_theta": 100.0, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "eos_token_id": null,
                             "intermediate_size": 20, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, )"
      << members << "}";
  return path;
}

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "hysparse-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

std::string write_random_config(const ScratchFolder& folder, std::mt19937& random) {
  const auto one_of = [&](const std::vector<std::string>& choices) {
    return choices[random() % choices.size()];
  };
  std::string types;
  std::string bridges;
  bool any_full = false;
  for (int layer = 0, count = between(random, 1, 7); layer < count; ++layer) {
    const std::string type =
        one_of({"sliding", "sliding", "full", any_full ? "sparse" : "sliding", any_full ? "sparse" : "full"});
    types += concat(layer > 0 ? ", " : "", '"', type, "_attention\"");
    if (type == "full" && any_full && random() % 4 != 0) {
      bridges += concat(bridges.empty() ? "" : ", ", '"', layer, "\": ", between(random, 0, layer - 1));
    }
    any_full = any_full || type == "full";
  }
  const int kv_heads = between(random, 1, 2);
  const int block = between(random, 1, 4);
  return write_config(
      folder,
      concat(R"("layer_types": [)", types, R"(], "kv_bridge": {)", bridges, R"(}, "hidden_size": )",
             between(random, 9, 24), R"(, "num_key_value_heads": )", kv_heads, R"(, "num_attention_heads": )",
             kv_heads * between(random, 1, 3), R"(, "head_dim": )", one_of({"8", "12", "16"}),
             R"(, "v_head_dim": )", one_of({"5", "8", "16"}), R"(, "rotary_dim": )", one_of({"4", "8"}),
             R"(, "sliding_window": )", between(random, 1, 9), R"(, "global_rope_theta": )",
             one_of({"null", "null", "900.0"}), R"(, "sparse_block_size": )", block, R"(, "sparse_top_k": )",
             block * between(random, 1, 6), R"(, "sparse_local": ")", one_of({"forced", "gated", "none"}),
             R"(", "attention_gate": ")", one_of({"head", "element"}), R"(", "residual_streams": )",
             between(random, 1, 4), R"(, "first_k_dense_replace": )", between(random, 0, 1),
             R"(, "shared_expert_intermediate_size": )", one_of({"0", "12"}), R"(, "tie_word_embeddings": )",
             one_of({"true", "false"})));
}

std::string write_small_hysparse2(const ScratchFolder& folder) {
  return write_config(folder, R"(
      "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention", "sparse_attention"],
      "kv_bridge": {"4": 2}, "hidden_size": 16, "num_key_value_heads": 1, "num_attention_heads": 2, "head_dim": 8, "v_head_dim": 8,
      "rotary_dim": 4, "sliding_window": 6, "global_rope_theta": null, "sparse_block_size": 1, "sparse_top_k": 8,
      "sparse_local": "forced", "attention_gate": "head", "residual_streams": 2, "first_k_dense_replace": 0,
      "shared_expert_intermediate_size": 0, "tie_word_embeddings": false)");
}

std::string write_ordinary_config(const ScratchFolder& folder, int layers, int full_layers) {
  return write_file(
      folder.path() / "config.json",
      concat(R"({"model_type": "qwen2", "vocab_size": )", kSmallVocabulary,
             R"(, "hidden_size": 24, "intermediate_size": 64, "num_attention_heads": 6, "head_dim": 8,
      "num_key_value_heads": 3, "max_position_embeddings": 4096, "eos_token_id": null, "rope_theta": 100.0,
      "use_sliding_window": true, "sliding_window": 7, "num_hidden_layers": )",
             layers, R"(, "max_window_layers": )", full_layers, "}"));
}

std::string write_file(const std::filesystem::path& path, const std::string& text) {
  std::ofstream(path, std::ios::binary) << text;
  return path;
}

void write_weights(const std::filesystem::path& folder, const Plan& plan, uint64_t seed) {
  std::string header;
  std::string data;
  for (const TensorSpec& tensor : tensors_of(plan)) {
    const MatrixShape shape = tensor.shape;
    const Matrix matrix =
        random_matrix(shape, {}, shape.rows == 1 ? 1 : 1.5F / std::sqrt(static_cast<float>(shape.cols)),
                      random_bits(seed, data.size()));
    const bool vector =
        shape.rows == 1 && (tensor.role == TensorRole::norm || tensor.role == TensorRole::vector);
    const std::string dims = concat(tensor.role == TensorRole::experts ? concat(shape.count, ',') : "",
                                    vector ? "" : concat(shape.rows, ','), shape.cols);
    header += concat(header.empty() ? '{' : ',', '"', tensor.name, R"(":{"dtype":"F32","shape":[)", dims,
                     R"(],"data_offsets":[)", data.size(), ',', data.size() + 4 * shape.elements(), "]}");
    data.append(reinterpret_cast<const char*>(matrix.data.get()), 4 * shape.elements());
  }
  header += '}';
  const uint64_t size = header.size();
  std::ofstream(folder / "model.safetensors", std::ios::binary)
          .write(reinterpret_cast<const char*>(&size), sizeof size)
      << header << data;
}

std::vector<Token> random_tokens(std::mt19937& random, int count) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = between(random, 0, kSmallVocabulary - 1);
  return tokens;
}

std::vector<std::string> folders_in(const std::string& parent) {
  std::vector<std::string> folders;
  for (const auto& entry : std::filesystem::directory_iterator(parent)) {
    if (std::filesystem::exists(entry.path() / "config.json")) folders.push_back(entry.path());
  }
  std::sort(folders.begin(), folders.end());
  return folders;
}

}  // namespace hysparse::test
