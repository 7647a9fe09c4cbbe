#pragma once

#include <cstdint>
#include <memory>

#include "hysparse/engine.h"
#include "model/weights.h"

namespace hysparse {

BackendOptions backend_options(const EngineOptions& options);

// A hash of the weights, or of their description if there is no checkpoint, and of how they are run.
uint64_t identity_of(const EngineOptions& options, const Checkpoint* checkpoint, const BackendTraits& traits);

// As a policy records its model.
std::string fingerprint_text(uint64_t fingerprint);

// The described one, as the files and any student change it. There may be no checkpoint.
Plan plan_to_run(const EngineOptions& options, const Plan& described, const Checkpoint* checkpoint);

// The one that the options name, fitted to the plan. With no checkpoint, it may be of any weights.
Policy policy_for(const EngineOptions& options, const Plan& plan, const Checkpoint* checkpoint);

// Checked options, the back end that they name, and the model's weights in it.
struct LoadedModel {
  // With no `given` back end, it opens one.
  LoadedModel(EngineOptions wanted, ModelPart part, std::unique_ptr<Backend> given = nullptr);

  EngineOptions options;
  ModelDescription description;
  Policy policy;
  std::unique_ptr<Backend> backend;
  ModelWeights weights;
  // A hash of all that decides a cache entry's bytes, beyond rounding. 0 if entries never leave or arrive.
  uint64_t identity = 0;
  EngineInfo info;  // but for what depends on the caches
};

}  // namespace hysparse
