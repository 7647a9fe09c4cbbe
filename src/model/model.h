#pragma once

#include <span>
#include <vector>

#include "cache/storage.h"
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
        workspace_(backend, plan, chunk_rows),
        builder_(backend, plan),
        token_count_(token_count) {}

  // Runs one step to its end, and returns a token for each draw of each segment.
  std::vector<std::vector<ScoredToken>> run(std::span<const Segment> segments, const CacheStorage& storage);

 private:
  Backend& backend_;
  const Plan& plan_;
  ModelWeights weights_;
  Workspace workspace_;
  StepBuilder builder_;
  int token_count_;
};

}  // namespace hysparse
