#include "model/skipping.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>

#include "base/fail.h"

namespace hysparse {

Skipping::Skipping(Backend& backend, const Plan& plan, Policy fitted, const Workspace& workspace,
                   int chunk_rows, const std::string& trace_path)
    : policy(std::move(fitted)),
      backend_(backend),
      plan_(plan),
      chunk_rows_(chunk_rows),
      selection_heads_(plan.layers.size()),
      depths_(plan.layers.size() + 1) {
  lay_out_memory(workspace);
  if (policy.selection) {
    selecting_plan_ = selecting_plan(plan, *policy.selection);
    for (const auto& [layer, heads] : policy.selection->heads) {
      const auto bytes = static_cast<int64_t>(std::span(heads).size_bytes());
      std::byte* memory = buffers_.emplace_back(backend.allocate(bytes)).get();
      backend.upload(memory, heads.data(), bytes);
      selection_heads_[layer] = reinterpret_cast<const int32_t*>(memory);
    }
  }
  if (trace_path.empty()) return;
  constexpr std::string_view kOpening = R"({"step": )";
  if (std::string line; std::filesystem::is_regular_file(trace_path) &&
                        std::getline(std::ifstream(trace_path), line) && !line.starts_with(kOpening))
    fail(ErrorKind::invalid_argument, trace_path,
         " exists and is not a trace: name another file, or remove it");
  trace_.open(trace_path, std::ios::app);
  if (!trace_) fail(ErrorKind::invalid_argument, "cannot write the trace to ", trace_path);
}

// The logits' memory is idle until the last layer has ended, so a policy takes none of its own unless the
// vocabulary is tiny. Steps that select are cut to the rows whose lists fit.
void Skipping::lay_out_memory(const Workspace& workspace) {
  constexpr int64_t kAlignedWords = 64;
  constexpr int64_t kLeastSelectingRows = 64;
  const int64_t rows = round_up<int64_t>(chunk_rows_, kAlignedWords);
  int64_t heads = 0;
  for (const LayerPlan& layer : plan_.layers)
    heads = std::max<int64_t>(heads, layer.reads().empty() ? 0 : layer.attention().heads);
  const int64_t lists =
      policy.selection ? plan_.cache_of(plan_.layers[policy.selection->anchors[0]]).heads : 0;
  if (const auto& selection = policy.selection) {
    const SelectionPlan plan = selection->keys.plan();
    selection_.capacity = selection->pooled ? pooled_capacity(plan, 1) : plan.capacity();
    selection_.tile = 1;
  }
  const int64_t list_words = lists * selection_.capacity;
  const int64_t fixed_words = rows * (heads + 3 + lists);
  const int64_t least_words =
      fixed_words + std::max(std::min<int64_t>(chunk_rows_, kLeastSelectingRows) * list_words,
                             policy.prefill ? SparsePrefill::least_words(plan_, policy.prefill->keys) : 0);
  const int64_t idle_words = int64_t{workspace.logit_rows} * plan_.vocab_size;
  void* memory = workspace.logits.data;
  if (idle_words < least_words)
    memory = buffers_.emplace_back(backend_.allocate(bytes_of(DType::f32, least_words))).get();

  entropies_ = static_cast<float*>(memory);
  progress_ = reinterpret_cast<Progress*>(entropies_ + rows * heads);
  words_ = reinterpret_cast<int32_t*>(progress_ + rows);
  selection_.counts = words_ + rows;
  selection_.slots = selection_.counts + rows * lists;
  const int64_t spare_words = std::max(idle_words, least_words) - fixed_words;
  if (policy.prefill)
    prefill_.emplace(backend_, plan_, policy.prefill->keys, chunk_rows_, selection_.slots, spare_words);
  if (list_words > 0)
    selecting_rows_ = static_cast<int>(std::min<int64_t>(chunk_rows_, spare_words / list_words));
}

std::vector<float> Skipping::tokens_wanted(const Segment& segment) const {
  std::vector<float> wanted;
  if (!selects(segment.phase) || policy.selection->keys.share == 0) return wanted;
  for (int32_t position = segment.first_position; position < segment.end(); ++position)
    wanted.push_back(hysparse::tokens_wanted(policy.selection->keys, segment.record->context, position));
  return wanted;
}

void Skipping::write_trace(Phase phase, int rows, std::span<const LayerTrace> layers) {
  constexpr std::array kPhases{"exact", "warmup", "prompt", "generated"};
  for (size_t index = 0; index < layers.size(); ++index) {
    const LayerTrace& layer = layers[index];
    if (layer.left.count == 0) continue;
    trace_ << R"({"step": )" << steps_ << R"(, "phase": ")" << kPhases.at(static_cast<size_t>(phase))
           << R"(", "rows": )" << rows << R"(, "layer": )" << index;
    for (const auto& [key, mean] : {std::pair{"skip_rate", layer.left},
                                    {"frozen_heads", layer.frozen_heads},
                                    {"skipped_keys", layer.skipped_keys},
                                    {"skipped_neurons", layer.skipped_neurons},
                                    {"skipped_experts", layer.skipped_experts},
                                    {"entropy", layer.entropy},
                                    {"exit_confidence", layer.confidence}}) {
      trace_ << ", \"" << key
             << "\": " << (mean.count > 0 && std::isfinite(mean.sum) ? concat(mean.value()) : "null");
    }
    trace_ << "}\n";
  }
  trace_.flush();
  ++steps_;
}

}  // namespace hysparse
