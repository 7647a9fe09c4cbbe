#pragma once

#include "cache/storage.h"
#include "model/skipping.h"
#include "model/step.h"
#include "model/weights.h"
#include "model/workspace.h"

namespace hysparse {

// The one forward pass: from a step's tokens to cache entries and, in the workspace, its results.
class Forward {
 public:
  Forward(Backend& backend, const Plan& plan, const ModelWeights& weights, const Workspace& workspace,
          const CacheStorage& storage, const Step& step, SkippingStep* skipping = nullptr)
      : backend_(backend),
        plan_(plan),
        weights_(weights),
        work_(workspace),
        storage_(storage),
        step_(step),
        skipping_(skipping) {}

  // Ids from `token_count` on are never drawn.
  void run(int token_count);

 private:
  void add_boundary();
  void find_angles();
  void begin_sublayer(const SublayerWeights& weights, int rows, const Rows& unit = {});
  void store_bridged(int layer);
  void project(int layer);
  void attend(int layer);
  void feed_forward(int layer);
  void let_policy_finish(int layer);
  void draw_tokens(int token_count);

  // In forward_lookups.cpp.
  void finish_embedding();
  void mix_blocks(const float* query, const Rows& output, bool add_update);
  void add_layer_input(int layer);
  void recall_ngrams(int layer);

  // Adds a cache's two products to `products`, and returns the operation that then stores them.
  RotateStore prepare_store(int cache, std::vector<Product>& products) const;
  int rows_that_read_selection(int layer) const;
  Rows unit_of(int layer, int rows) const;
  Rows queries(int layer, size_t read) const;
  Rows gates(int layer, size_t read) const;
  Rows angles(int rotation, int rows) const;

  Backend& backend_;
  const Plan& plan_;
  const ModelWeights& weights_;
  const Workspace& work_;
  const CacheStorage& storage_;
  const Step& step_;
  SkippingStep* skipping_;  // null if nothing is skipped; else it shrinks the step as rows leave
  const SublayerWeights* unfinished_ = nullptr;  // the sublayer begun last
  int unfinished_rows_ = 0;                      // whose update from it is not yet in the streams
  int open_blocks_ = 0;
  int update_block_ = 0;  // the residual block that the update goes to
  SelectionView selection_;
};

}  // namespace hysparse
