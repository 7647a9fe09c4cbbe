// Skipping policies as YAML. docs/skipping.md describes the format.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/matrix.h"
#include "plan/policy.h"

namespace hysparse {

constexpr int kPolicyVersion = 1;

// The model that a policy was calibrated for.
struct PolicyModel {
  std::string name;
  int layers = 0;
  std::string fingerprint;       // of exactly these weights; optional
  std::string norm_fingerprint;  // of them in any quantisation; optional
};

struct PolicyFile {
  Policy policy;  // the depth's bounds are 0 where the file has none
  std::optional<PolicyModel> model;
  std::string dataset;  // a path
  int sample_count = 0;
};

PolicyFile read_policy(const std::filesystem::path& path);
// Paths are written by their last part alone: such files lie beside the policy.
std::string policy_text(const PolicyFile& file);

// Checks a policy against a plan, and completes it. Errors name `origin` and the key.
Policy fit_policy(Policy policy, const Plan& plan, const std::string& origin);

// second * first stands in for a layer's gate matrix.
struct GatePredictor {
  Matrix first;
  Matrix second;
};

// One for each layer; empty matrices where the file has none.
std::vector<GatePredictor> read_predictors(const std::filesystem::path& path, const Plan& plan);

}  // namespace hysparse
