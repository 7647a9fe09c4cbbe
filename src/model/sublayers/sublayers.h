// One `load_sublayer` for each kind, in the file of its name.
#pragma once

#include <memory>
#include <string>

#include "model/loader.h"
#include "model/pass.h"

namespace hysparse {

struct Loading {
  Loader& load;
  Site site;
  std::string prefix;  // of the layer's tensors
  const Policy& policy;
  ModelWeights& weights;
};

using Loaded = std::shared_ptr<const Sublayer>;

Loaded load_sublayer(const Loading& at, const AttentionPlan& plan);
Loaded load_sublayer(const Loading& at, const DeltaRulePlan& plan);
Loaded load_sublayer(const Loading& at, const NgramPlan& plan);
Loaded load_sublayer(const Loading& at, const FfnPlan& plan);
Loaded load_sublayer(const Loading& at, const LayerInputPlan& plan);
Loaded load_sublayer(const Loading& at, const StreamScalePlan& plan);

// In embedding.cpp: what fills the streams of a model, and of its drafter.
const Weight* embedding_table(Loader& load);
Loaded load_embedding(Loader& load, const ModelWeights& model);
Loaded load_draft_input(Loader& load, const DrafterPlan& plan, const ModelWeights& model);

}  // namespace hysparse
