// Measures each method alone, expects their effects to add up, and checks the best sums on other text.
#include "hysparse/calibrate.h"

#include <algorithm>
#include <array>
#include <fstream>

#include "base/fail.h"
#include "compress/calibration/candidates.h"
#include "compress/calibration/fitting.h"
#include "compress/calibration/runner.h"
#include "plan/cost.h"

namespace hysparse {
namespace calibration {
namespace {

constexpr int kMostChecks = 4;
constexpr int kLargestDefaultChunk = 16384;
constexpr double kLeastSpeedup = 1.03;  // less is lost in the noise of timing
constexpr double kRetrievalSlack = 0.05;

// Settings of different parts, and the sum of what they did alone.
struct Combination {
  Candidate candidate;
  double loss = 0;
  double lost_retrieval = 0;
  double saved_share = 0;  // of the time
};

class Search {
 public:
  Search(EngineOptions engine, const CalibrationOptions& options, const CalibrationProgress& progress)
      : engine_(std::move(engine)), options_(options), progress_(progress) {}

  std::vector<Trial> trials;

  Policy run(const std::vector<Ladder>& ladders, const std::optional<CalibratedRange>& range) {
    total_ = 2 + kMostChecks;
    for (const Ladder& ladder : ladders) total_ += static_cast<int>(ladder.rungs.size());
    std::vector<Combination> combinations = combine(climb(ladders));
    std::ranges::stable_sort(combinations, std::greater(), &Combination::saved_share);
    double budget = options_.max_loss;
    int checks = 0;
    for (Combination& combination : combinations) {
      if (combination.saved_share < 1 - 1 / kLeastSpeedup || checks == kMostChecks) break;
      if (combination.loss > budget || combination.lost_retrieval > kRetrievalSlack) continue;
      if (checks++ == 0) measure("full compute", {}, true);
      combination.candidate.policy.range = range;
      Trial& trial = measure("combination", combination.candidate, true);
      const bool good =
          trial.loss <= options_.max_loss && trial.retrieval >= baseline_.retrieval - kRetrievalSlack;
      trial.chosen = good && trial.speedup >= kLeastSpeedup;
      if (trial.chosen) return combination.candidate.policy;
      // Its neighbours would fail in the same way.
      if (!good) budget = std::min(budget, combination.loss - options_.max_loss / kMostChecks);
    }
    return {};
  }

 private:
  double seconds_of(const Trial& trial) const {
    return trial.first_token_seconds + options_.reply_tokens * trial.token_seconds;
  }

  Trial& measure(const std::string& method, const Candidate& candidate, bool held_out) {
    if (!runner_ || !runner_->serves(candidate.policy)) {
      runner_.emplace(engine_, candidate.policy);
      // The first steps pay for allocations and lazy loading.
      runner_->reply(longest_of(options_.trying).tokens, 2);
    }
    Trial trial = runner_->measure(candidate.policy, held_out ? options_.checking : options_.trying);
    if (!candidate.policy.skips()) baseline_ = trial;
    trial.method = method;
    trial.setting = candidate.setting;
    trial.held_out = held_out;
    trial.loss = trial.perplexity / baseline_.perplexity - 1;
    trial.speedup = seconds_of(baseline_) / seconds_of(trial);
    ++done_;
    if (progress_) progress_(trial, done_, total_);
    return trials.emplace_back(trial);
  }

  // The settings of each part that saved time. A gain in quality is taken for noise.
  std::array<std::vector<Combination>, 3> climb(const std::vector<Ladder>& ladders) {
    std::array<std::vector<Combination>, 3> parts;
    measure("full compute", {}, false);
    for (const Ladder& ladder : ladders) {
      const int end = done_ + static_cast<int>(ladder.rungs.size());
      for (const Candidate& rung : ladder.rungs) {
        // A trial that fell back would show full compute's quality as the method's.
        Candidate unguarded = rung;
        unguarded.policy.min_confidence = 0;
        const Trial& trial = measure(ladder.method, unguarded, false);
        if (trial.speedup >= kLeastSpeedup) {
          parts.at(static_cast<size_t>(ladder.part))
              .push_back({{ladder.method + ": " + rung.setting, rung.policy},
                          std::max(0.0, trial.loss),
                          std::max(0.0, baseline_.retrieval - trial.retrieval),
                          1 - 1 / trial.speedup});
        }
        if (trial.loss > std::max(0.1, 2 * options_.max_loss)) break;
      }
      done_ = end;
    }
    return parts;
  }

  static std::vector<Combination> combine(const std::array<std::vector<Combination>, 3>& parts) {
    std::vector<Combination> all(1);
    for (const std::vector<Combination>& settings : parts) {
      for (const Combination& so_far : std::vector(all)) {
        for (const Combination& next : settings) {
          const std::string& words = so_far.candidate.setting;
          all.push_back({{words + (words.empty() ? "" : "; ") + next.candidate.setting,
                          combined(so_far.candidate.policy, next.candidate.policy)},
                         so_far.loss + next.loss,
                         so_far.lost_retrieval + next.lost_retrieval,
                         so_far.saved_share + next.saved_share});
        }
      }
    }
    return all;
  }

  EngineOptions engine_;
  const CalibrationOptions& options_;
  const CalibrationProgress& progress_;
  std::optional<Runner> runner_;
  Trial baseline_;
  int done_ = 0;
  int total_ = 0;
};

// Returns the tokens of the largest set.
int64_t check_options(const CalibrationOptions& options) {
  if (!(options.max_loss >= 0)) fail(ErrorKind::invalid_argument, "max_loss must be at least 0");
  if (options.reply_tokens < 0) fail(ErrorKind::invalid_argument, "reply_tokens must be at least 0");
  int64_t most = 0;
  for (const std::vector<Passage>* passages : {&options.fitting, &options.trying, &options.checking}) {
    if (passages->empty())
      fail(ErrorKind::invalid_argument, "calibration needs passages to fit, try and check on");
    int64_t tokens = 0;
    for (const Passage& passage : *passages) {
      if (std::ssize(passage.tokens) < kShortestPassage)
        fail(ErrorKind::invalid_argument, "a passage needs at least ", kShortestPassage, " tokens");
      tokens += std::ssize(passage.tokens) + 2 * int64_t{kPageSlots};
    }
    most = std::max(most, tokens);
  }
  return most;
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
  const int64_t tokens = check_options(options);
  const std::optional<PolicyFile> start =
      options.start.empty() ? std::nullopt : std::optional(read_policy(options.start));
  const Plan plan = describe_model(engine.model, engine.rope_scaling).plan;
  const Checkpoint checkpoint(engine.model, plan, engine.lora);
  const std::filesystem::path predictor =
      std::filesystem::path(options.output).replace_extension(".predictor.safetensors");
  const DraftFile draft(options.output);
  const DraftFile draft_predictor(predictor);
  std::ofstream file(draft.path);
  if (!file) fail(ErrorKind::invalid_argument, "cannot write ", options.output);

  EngineOptions settings = engine;
  settings.policy = settings.trace = settings.cache_dir = "";
  settings.reuse = Reuse::prefix;
  settings.speculation = Speculation::off;
  settings.max_batch = 1;
  // Enough to keep one set's prompts for the next policy, and no more.
  int64_t enough = growing_entry_bytes(plan, DType::f32) * (tokens + tokens / 4) +
                   window_entry_bytes(plan, DType::f32) * 4 *
                       (std::max(engine.chunk_size, kLargestDefaultChunk) + longest_window(plan));
  if (!plan.recurrent.empty()) enough += enough / 2 + 6 * recurrent_bytes(plan);  // states get a third
  settings.memory_bytes = engine.memory_bytes > 0 ? std::min(engine.memory_bytes, enough) : enough;

  std::vector<Ladder> ladders;
  std::optional<CalibratedRange> range;
  {
    const Observation seen = observe(settings, plan, {}, options.fitting);
    const bool by_neuron = can_skip_neurons(checkpoint, without_mixture(engine.quantize));
    const bool predicts =
        by_neuron && (!start || (start->policy.ffn && !start->policy.ffn->predictor.empty()));
    if (predicts)
      write_predictors(seen, plan, checkpoint, *open_backend(settings.device, backend_options(settings)),
                       draft_predictor.path);
    ladders = ladders_for(plan, seen, context_of(longest_of(options.trying)),
                          predicts ? draft_predictor.path : "", start ? &*start : nullptr);
    std::erase_if(ladders, [&](const Ladder& ladder) {
      const std::optional<FfnPolicy>& ffn = ladder.rungs.front().policy.ffn;
      return !by_neuron && ffn && ffn->skips_neurons();
    });
    if (!seen.prompt_means.empty()) range = fit_range(seen);
  }
  Search search(settings, options, progress);
  Policy policy = search.run(ladders, range);

  if (policy.ffn && !policy.ffn->predictor.empty()) {
    rename(draft_predictor.path, predictor);
    policy.ffn->predictor = predictor;
  }
  file << policy_text(
      {policy, PolicyModel{options.model_name, plan.layer_count(), fingerprint_text(checkpoint)}});
  if (!file.flush()) fail(ErrorKind::invalid_argument, "cannot write ", options.output);
  rename(draft.path, options.output);
  return search.trials;
}

CalibrationData calibration_data(const std::string& policy) {
  const PolicyFile file = read_policy(policy);
  return {file.dataset, file.sample_count};
}

}  // namespace hysparse
