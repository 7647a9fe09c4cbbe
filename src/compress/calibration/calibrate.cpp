#include "hysparse/calibrate.h"

#include <algorithm>
#include <fstream>

#include "base/fail.h"
#include "compress/calibration/fitting.h"
#include "compress/calibration/search.h"

namespace hysparse {
namespace calibration {
namespace {

void check_options(const CalibrationOptions& options) {
  if (!(options.max_loss >= 0 && options.max_retrieval_loss >= 0))
    fail(ErrorKind::invalid_argument, "max_loss and max_retrieval_loss must be at least 0");
  if (options.reply_tokens < 0) fail(ErrorKind::invalid_argument, "reply_tokens must be at least 0");
  for (const std::vector<Passage>* passages : {&options.fitting, &options.trying, &options.checking}) {
    if (passages->empty())
      fail(ErrorKind::invalid_argument, "calibration needs passages to fit, try and check on");
    for (const Passage& passage : *passages) {
      if (std::ssize(passage.tokens) < kShortestPassage)
        fail(ErrorKind::invalid_argument, "a passage needs at least ", kShortestPassage, " tokens");
    }
  }
  if (std::ranges::any_of(options.facts,
                          [](const Fact& fact) { return fact.cue.empty() || fact.answer.empty(); }))
    fail(ErrorKind::invalid_argument, "a fact needs a cue and an answer");
}

EngineOptions for_trials(EngineOptions options) {
  options.policy = options.trace = options.cache_dir = "";
  options.reuse = Reuse::prefix;
  options.speculation = Speculation::off;
  options.max_batch = 1;
  if (options.chunk_size > 0) options.chunk_size = std::max(options.chunk_size, 2 * kTileRows);
  return options;
}

// All that a measurement depends on, besides its policy.
std::string circumstances_of(const LoadedModel& loaded, const Checkpoint& checkpoint,
                             const Quizzes& quizzes) {
  std::string text = concat(identity_of(loaded.options, &checkpoint, loaded.backend->traits()),
                            loaded.info.device_name, loaded.options.threads, ' ', loaded.options.chunk_size);
  for (const std::vector<Quiz>& set : quizzes.sets) {
    for (const Quiz& quiz : set) {
      for (const Token token : quiz.tokens) text += std::to_string(token) + ' ';
      text += ',';
    }
    text += ';';
  }
  return text;
}

// Removed at the end, unless it has been renamed.
struct DraftFile {
  explicit DraftFile(const std::filesystem::path& target) : path(target.string() + ".partial") {}
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;
  ~DraftFile() {
    std::error_code ignored;
    remove(path, ignored);
  }
  std::filesystem::path path;
};

}  // namespace
}  // namespace calibration

std::vector<Trial> calibrate(const EngineOptions& engine, const CalibrationOptions& options,
                             const CalibrationProgress& progress) {
  using namespace calibration;
  check_options(options);
  const std::optional<PolicyFile> start =
      options.start.empty() ? std::nullopt : std::optional(read_policy(options.start));
  const std::filesystem::path predictor =
      std::filesystem::path(options.output).replace_extension(".predictor.safetensors");
  const DraftFile draft(options.output);
  const DraftFile draft_predictor(predictor);
  std::ofstream file(draft.path);
  if (!file) fail(ErrorKind::invalid_argument, "cannot write ", options.output);

  if (!engine.student.empty()) fail(ErrorKind::invalid_argument, "a student cannot be calibrated");
  const LoadedModel loaded(for_trials(engine), ModelPart::whole);
  const Plan& plan = loaded.description.plan;
  const Checkpoint checkpoint(engine.model, plan, engine.lora);
  const Quizzes quizzes{{make_quizzes(options.fitting, options.facts),
                         make_quizzes(options.trying, options.facts),
                         make_quizzes(options.checking, options.facts)}};
  const int context = longest_of(quizzes[Set::trying]).context;
  const Observation seen = observe(loaded, window_for(context), quizzes[Set::fitting]);

  // Neurons are skipped in a second copy of the weights, which must leave room for the caches.
  const bool by_neuron = can_skip_neurons(checkpoint, without_mixture(engine.quantize)) &&
                         loaded.backend->free_bytes() > 4 * loaded.weights.bytes;
  const bool predicts = by_neuron && (!start || (start->policy.ffn && !start->policy.ffn->predictor.empty()));
  if (predicts) write_predictors(seen, plan, checkpoint, *loaded.backend, draft_predictor.path);
  Findings findings{
      plan, seen, context, selecting_layers(seen), by_neuron, predicts ? draft_predictor.path : ""};
  const auto sweeps = [&] { return sweeps_for(findings, start ? &*start : nullptr); };

  Journal journal(options.output + ".progress", circumstances_of(loaded, checkpoint, quizzes));
  Meter meter(loaded, checkpoint, quizzes, journal);
  Search search(meter, journal, options, progress);
  const std::vector<Sweep> unranked = sweeps();
  const bool selects = std::ranges::count(unranked, Part::selection, &Sweep::part) > 0;
  search.expect(unranked, selects ? static_cast<int>(findings.anchors.size()) : 0);
  if (selects) findings.anchors = search.rank_anchors(pooled_selection(findings.anchors, context / 32));
  Policy policy =
      search.run(sweeps(), seen.prompt_means.empty() ? std::nullopt : std::optional(fit_range(seen)));

  PolicyModel model{options.model_name, plan.layer_count(), "",
                    fingerprint_text(checkpoint.norm_fingerprint())};
  if (policy.ffn && !policy.ffn->predictor.empty()) {
    rename(draft_predictor.path, predictor);
    policy.ffn->predictor = predictor;
    model.fingerprint = fingerprint_text(checkpoint.fingerprint());
  }
  file << policy_text({policy, model});
  if (!file.flush()) fail(ErrorKind::invalid_argument, "cannot write ", options.output);
  rename(draft.path, options.output);
  journal.discard();
  return search.trials;
}

CalibrationData calibration_data(const std::string& policy) {
  const PolicyFile file = read_policy(policy);
  return {file.dataset, file.sample_count};
}

}  // namespace hysparse
