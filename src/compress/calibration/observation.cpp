#include "compress/calibration/observation.h"

#include <algorithm>
#include <cmath>

#include "compress/calibration/meter.h"

namespace hysparse::calibration {
namespace {

constexpr int kObservedTokens = 64;  // of the text of each quiz
constexpr int kSelectingRows = 8;    // of each step that scores
constexpr int kFfnInputRows = 2048;
constexpr int kExitsPerModel = 8;
constexpr SelectionPlan kProbe{32, 1, 16};

std::vector<float> log_probabilities(std::span<const float> logits, float cap) {
  std::vector<float> values(logits.begin(), logits.end());
  for (float& value : values) value = cap > 0 ? cap * std::tanh(value / cap) : value;
  const float peak = std::ranges::max(values);
  double mass = 0;
  for (const float value : values) mass += std::exp(value - peak);
  const auto normalizer = static_cast<float>(peak + std::log(mass));
  for (float& value : values) value -= normalizer;
  return values;
}

// Watches a run with a trace, which measures after every layer.
class Observer final : public Hooks {
 public:
  Observer(Backend& backend, const Plan& plan, const HeadPolicy& ends, int ffn_rows)
      : backend_(backend), plan_(plan), ends_(ends), ffn_rows_(ffn_rows) {
    seen.layers.resize(plan.layers.size());
    seen.exit_interval = ceil_div(plan.layer_count(), kExitsPerModel);
    seen.range_layer = std::max(0, plan.layer_count() / 4 - 1);
  }

  Observation seen;

  void begin(const Quiz& quiz, int32_t context) {
    quiz_ = &quiz;
    context_ = context;
    entropy_ = change_ = {};
    states_.clear();
    ffn_rows_left_.assign(plan_.layers.size(), ffn_rows_);
  }

  // Compares what the head makes of each layer's state with what it makes of the last one's.
  void end(const ModelWeights& weights, bool hard) {
    if (states_.empty()) return;
    const Floats final = logits_of(weights, states_.at(plan_.layer_count()));
    states_.erase(plan_.layer_count());
    std::vector<std::vector<float>> wanted;
    for (int row = 0; row < final.rows(); ++row)
      wanted.push_back(log_probabilities(final.row(row), plan_.logit_cap));
    for (const auto& [depth, state] : states_) {
      const Floats early = logits_of(weights, state);
      const auto samples = std::span(seen.depths[depth]).last(final.rows());
      for (int row = 0; row < final.rows(); ++row) {
        const std::vector<float> got = log_probabilities(early.row(row), plan_.logit_cap);
        for (size_t id = 0; id < got.size(); ++id)
          samples[row].gain += std::exp(wanted[row][id]) * (wanted[row][id] - got[id]);
      }
    }
    seen.hard.insert(seen.hard.end(), final.rows(), hard);
  }

  using Hooks::after;

  void after(Pass& pass, const Attend& op) override {
    if (scoring(pass) && op.window == 0 && is_ordinary(plan_)) probe_attention(op, seen.layers[pass.layer]);
  }

  void after(Pass& pass, const FeedForward& op) override {
    const int rows = std::min(op.input.rows, ffn_rows_left_[pass.layer]);
    if (rows == 0 || !op.dense) return;
    ffn_rows_left_[pass.layer] -= rows;
    seen.layers[pass.layer].ffn_inputs.append(
        download_floats(backend_, op.input.slice(op.input.rows - rows, rows)));
  }

  void after(Pass& pass, const MeasureUpdate& op) override {
    const int done = pass.layer + 1;
    std::vector<Progress> progress(op.sums.rows);
    backend_.download(progress.data(), op.output, static_cast<int64_t>(std::span(progress).size_bytes()));
    if (!scoring(pass)) {
      if (pass.layer == seen.range_layer) note_prompt(pass.step.spans_of(op.sums.rows).host, progress);
    } else if (done % seen.exit_interval == 0 || done == plan_.layer_count()) {
      const int rows = std::min(op.sums.rows, quiz_->text_end - pass.step.host_spans.front().first_position);
      if (rows <= 0) return;
      states_[done].append(download_floats(backend_, op.sums.slice(0, rows)));
      if (done == plan_.layer_count()) return;
      for (const Progress& row : std::span(progress).first(rows)) seen.depths[done].push_back({row});
    }
  }

 private:
  bool scoring(const Pass& pass) const { return pass.step.host_spans.front().first_position >= context_; }

  void note_prompt(std::span<const Span> spans, std::span<const Progress> progress) {
    for (const Span& span : spans) {
      for (int row = span.first_position == 0 ? 1 : 0; row < span.rows; ++row) {
        entropy_.add(progress[span.first_row + row].entropy);
        change_.add(progress[span.first_row + row].change);
      }
    }
    seen.prompt_means.push_back({static_cast<float>(entropy_.value()), static_cast<float>(change_.value())});
  }

  // Attends twice more: to select, and with every head frozen.
  void probe_attention(Attend op, LayerObservation& layer) {
    const int heads = op.cache.heads;
    const int rows = op.queries.rows;
    const Floats full = download_floats(backend_, op.output);
    const HeldRows output(backend_, op.output.type, rows, op.output.cols);
    op.output = output;
    op.entropies = {};

    const HeldRows slots(backend_, DType::f32, rows * heads, kProbe.capacity());
    const HeldRows counts(backend_, DType::f32, rows, heads);
    backend_.attend_select({op, kProbe, rows, {slots.as<int32_t>(), counts.as<int32_t>(), slots.cols}});
    layer.best_slots.resize(heads);
    for (int list = 0; list < rows * heads; ++list) {
      if (list / heads % ceil_div(rows, kSelectingRows) != 0) continue;
      int32_t count = 0;
      backend_.download(&count, counts.as<int32_t>() + list, sizeof count);
      std::vector<int32_t>& best = layer.best_slots[list % heads].emplace_back(count);
      backend_.download(best.data(), slots.row(list), static_cast<int64_t>(std::span(best).size_bytes()));
      std::ranges::sort(best);
    }

    const uint64_t every_head = ~uint64_t{0};
    const Buffer mask = backend_.allocate(sizeof every_head);
    backend_.upload(mask.get(), &every_head, sizeof every_head);
    std::vector<Span> spans(op.spans.host.begin(), op.spans.host.end());
    for (Span& span : spans) span.frozen_heads = reinterpret_cast<const uint64_t*>(mask.get());
    const auto span_bytes = static_cast<int64_t>(std::span(spans).size_bytes());
    const Buffer held_spans = backend_.allocate(span_bytes);
    backend_.upload(held_spans.get(), spans.data(), span_bytes);
    op.spans = {reinterpret_cast<const Span*>(held_spans.get()), spans, op.spans.context_bound};
    op.frozen = {0, ends_.first_tokens, ends_.recent_tokens};
    backend_.attend(op);
    const Floats frozen = download_floats(backend_, output);
    for (int row = 0; row < rows; ++row) {
      WindowEffect& effect =
          quiz_->recalls(spans.front().first_position + row) ? layer.on_answers : layer.on_text;
      effect.errors.resize(heads);
      for (int i = 0; i < full.cols; ++i) {
        effect.errors[i * heads / full.cols] += std::pow(full.row(row)[i] - frozen.row(row)[i], 2);
        effect.energy += std::pow(full.row(row)[i], 2);
      }
    }
  }

  Floats logits_of(const ModelWeights& weights, const Floats& state) {
    const HeldRows streams(backend_, DType::f32, state);
    const HeldRows normed(backend_, backend_.traits().activation_type, streams.rows, streams.cols);
    backend_.mix_norm({.streams = streams,
                       .norm_weight = weights.head_input.input_norm,
                       .epsilon = plan_.norm_epsilon,
                       .output = normed});
    return product(backend_, normed, *weights.head);
  }

  Backend& backend_;
  const Plan& plan_;
  const HeadPolicy& ends_;
  int ffn_rows_;  // to keep from each passage
  std::vector<int> ffn_rows_left_;
  const Quiz* quiz_ = nullptr;
  int32_t context_ = 0;
  Mean entropy_;
  Mean change_;
  std::map<int, Floats> states_;
};

}  // namespace

Observation observe(const LoadedModel& loaded, const HeadPolicy& ends, std::span<const Quiz> quizzes) {
  Runner runner(loaded, loaded.weights, {}, tokens_of({&longest_of(quizzes), 1}), spare_bytes(loaded));
  runner.follow({}, "/dev/null");
  Observer observer(*loaded.backend, loaded.description.plan, ends,
                    ceil_div(kFfnInputRows, static_cast<int>(quizzes.size())));
  runner.attach(observer);
  for (const Quiz& quiz : quizzes) {
    const int32_t context = std::max(quiz.context, quiz.text_end - kObservedTokens);
    observer.begin(quiz, context);
    runner.score(quiz.tokens, context, std::to_string(&quiz - quizzes.data()));
    observer.end(loaded.weights, quiz.hard);
  }
  return std::move(observer.seen);
}

}  // namespace hysparse::calibration
