#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cache/storage.h"
#include "model/skipping.h"
#include "model/step.h"
#include "model/weights.h"
#include "model/workspace.h"

namespace hysparse {

// A plan with its weights and working memory on one back end.
class Model {
 public:
  Model(Backend& backend, const Plan& plan, ModelWeights weights, int chunk_rows, int token_count)
      : backend_(backend),
        plan_(plan),
        weights_(std::move(weights)),
        workspace_(backend, plan, weights_, chunk_rows),
        builder_(backend, plan),
        chunk_rows_(chunk_rows),
        token_count_(token_count) {}

  // Lets segments be in other phases than the exact one.
  void follow(const Policy& policy, const std::string& trace_path);
  const Skipping* skipping() const { return skipping_ ? &*skipping_ : nullptr; }

  // They see every later step, after the policy, and must stay for as long as there are any.
  void attach(Hooks& hooks) { hooks_.push_back(&hooks); }

  const ModelWeights& weights() const { return weights_; }
  const Workspace& workspace() const { return workspace_; }

  // Runs one step to its end, and returns a token for each draw of each segment.
  std::vector<std::vector<ScoredToken>> run(std::span<const Segment> segments, const CacheStorage& storage);

 private:
  static uint64_t new_step_owner();
  // Segments of one phase.
  std::vector<std::vector<ScoredToken>> run_together(std::span<const Segment> segments,
                                                     const CacheStorage& storage);

  Backend& backend_;
  const Plan& plan_;
  ModelWeights weights_;
  Workspace workspace_;
  StepBuilder builder_;
  int chunk_rows_;
  int token_count_;
  std::optional<Skipping> skipping_;
  std::vector<Hooks*> hooks_;
  // A recorded step serves one model under one policy. Addresses cannot tell them apart, since a model and
  // its drafter can be given each other's.
  uint64_t step_owner_ = new_step_owner();
};

}  // namespace hysparse
