// The table of a plan's tensors. Names are those of a HySparse checkpoint; other families translate them.
#pragma once

#include <string>
#include <vector>

#include "base/matrix.h"
#include "hysparse/options.h"
#include "plan/plan.h"

namespace hysparse {

enum class TensorRole {
  norm,       // a vector near one
  vector,     // biases, sinks and the streams' mixing weights: always f32
  embedding,  // a matrix whose rows are looked up
  control,    // a small matrix that is never quantised: routers and head gates
  dense,
  experts,
};

struct TensorSpec {
  std::string name;
  TensorRole role = TensorRole::dense;
  MatrixShape shape;      // a vector is one row
  bool optional = false;  // zeros if the checkpoint lacks it
  int chosen = 1;         // of its matrices, those that one token uses
  MatrixFormat mixed;     // see plan/mixture.h
};

// The names of the tensors with which a sublayer reads the residual and adds to it.
struct JunctionNames {
  const char* prefix;
  const char* input_norm;
};
constexpr JunctionNames kMixerJunction{"attn", "input_layernorm"};
constexpr JunctionNames kFfnJunction{"mlp", "post_attention_layernorm"};

// Collects the tensors under one prefix.
struct TensorTable {
  std::vector<TensorSpec>& tensors;
  std::string prefix;

  TensorTable root() const { return {tensors, ""}; }
  TensorTable under(const std::string& name) const { return {tensors, prefix + name}; }
  TensorSpec& add(const std::string& name, TensorRole role, MatrixShape shape) const;
  void norm(const std::string& name, int size) const;
  void projection(const std::string& name, MatrixShape shape, bool bias = false) const;
  // A reader of the residual has a norm, or a query that mixes blocks.
  void input(const Plan& plan, const std::string& norm_name, const std::string& query_name) const;
  void junction(Site site, JunctionNames names) const;
};

constexpr const char* kDrafterPrefix = "mtp.";

std::vector<TensorSpec> tensors_of(const Plan& plan);

std::string layer_prefix(int layer);

constexpr const char* kEmbeddingsName = "model.embed_tokens.weight";
constexpr const char* kLastNormName = "model.norm.weight";
constexpr const char* kHeadName = "lm_head.weight";
inline const char* head_name(const Plan& plan) { return plan.tied_embeddings ? kEmbeddingsName : kHeadName; }

// For uses that cannot take the mixture, which has offsets and several widths.
WeightFormats without_mixture(WeightFormats formats);

// The format that `formats` asks for this tensor, or `stored` if it leaves the tensor alone.
MatrixFormat format_for(const TensorSpec& tensor, const WeightFormats& formats, MatrixFormat stored);

}  // namespace hysparse
