#pragma once

#include <span>
#include <vector>

#include "cache/extents.h"
#include "model/model.h"

namespace hysparse {

// A sequence's window in the drafter's cache. It starts empty, since prefill never computes the rows that
// would fill it. Rotation is relative, so it counts positions for itself.
struct DraftWindow {
  Extents pages;
  std::vector<int32_t> ring;  // their slots
  int32_t position = 0;
};

// A sequence's rows in the model's last step.
struct DraftInput {
  DraftWindow* window = nullptr;
  int first_row = 0;
  std::span<const Token> drawn;  // from each row that counts
  Draw draw;                     // how the token to be guessed will be chosen
  std::vector<LogitEdit> edits;
};

// Runs a model's multi-token-prediction layer, as a small model with a cache of its own.
class Drafter final : public Hooks {
 public:
  // The model must outlive it, and it the windows. At most `windows` exist.
  Drafter(Backend& backend, const DrafterPlan& plan, Model& model, int chunk_rows, int windows,
          int token_count);

  bool replayable() const override { return true; }
  Rows keep_input(const Pass& pass, int rows) override;

  // For each input, the token after the last one drawn.
  std::vector<Token> guess(std::span<const DraftInput> inputs);

 private:
  void gather_states(std::span<const DraftInput> inputs);
  Segment segment_of(const DraftInput& input, const Demand& demand);

  Backend& backend_;
  const Plan& plan_;
  int source_;
  Buffer memory_;
  Activations states_;  // of the model's last step
  int window_;
  int ring_pages_;
  Model model_;
  PagePool pages_;
  CacheStorage storage_;
};

}  // namespace hysparse
