#include "compress/calibration/meter.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "checkpoint/policy_file.h"

namespace hysparse::calibration {
namespace {

constexpr int kTokensPerPair = 5;

std::string subject_of(const char* what, const Policy& policy, Set set) {
  return concat(what, static_cast<int>(set), policy_text({policy}));
}

std::string salt_of(const Policy& policy, Set set) {
  return concat(static_cast<int>(set), hash_of(policy_text({prompt_part(policy)}), 0));
}

int64_t longest_quiz(const Quizzes& quizzes) {
  int64_t longest = 0;
  for (const std::vector<Quiz>& set : quizzes.sets)
    longest = std::max(longest, tokens_of({&longest_of(set), 1}));
  return longest;
}

Timing recall_timing(Journal& journal, const std::string& subject, const std::function<Timing()>& measure) {
  const Journal::Values& values = journal.recall(subject, 3, [&] {
    const Timing timing = measure();
    return Journal::Values{timing.full_seconds, timing.ratio, timing.noise};
  });
  return {values[0], values[1], values[2]};
}

// Until each has made so many tokens. The one that is behind takes the next step.
Pair race(Runner& own, Runner& full, size_t tokens) {
  const auto done = [](const Runner& runner) {
    return std::pair(runner.so_far().tokens.size(), runner.so_far().prefilled_tokens);
  };
  Pair pair;
  while (std::min(done(own), done(full)).first < tokens) {
    const bool own_turn = done(own) <= done(full);
    (own_turn ? pair.own_seconds : pair.full_seconds) += (own_turn ? own : full).step();
  }
  return pair;
}

}  // namespace

Policy prompt_part(Policy policy) {
  policy.selection.reset();
  if (policy.ffn && !policy.ffn->prefill) policy.ffn.reset();
  return policy;
}

int64_t spare_bytes(const LoadedModel& loaded) {
  const int64_t free = loaded.backend->free_bytes() * 2 / 3;
  return loaded.options.memory_bytes > 0 ? std::min(loaded.options.memory_bytes, free) : free;
}

int64_t tokens_of(std::span<const Quiz> quizzes) {
  int64_t tokens = 0;
  for (const Quiz& quiz : quizzes) tokens += std::ssize(quiz.tokens) + 2 * int64_t{kPageSlots};
  return tokens;
}

Meter::Meter(const LoadedModel& loaded, const Checkpoint& checkpoint, const Quizzes& quizzes,
             Journal& journal)
    : loaded_(loaded),
      checkpoint_(checkpoint),
      quizzes_(quizzes),
      journal_(journal),
      spare_bytes_(spare_bytes(loaded)),
      longest_(longest_quiz(quizzes)),
      full_(loaded, loaded.weights, {}, longest_, spare_bytes_ / 2) {
  spare_bytes_ -= std::min(spare_bytes_ / 2, bytes_for(loaded, longest_));
}

Runner& Meter::runner_for(const Policy& policy) {
  const Plan& plan = loaded_.description.plan;
  const bool by_neuron = policy.ffn && policy.ffn->skips_neurons();
  decltype(layout_) layout{
      {}, by_neuron ? policy.ffn->group_size : 0, by_neuron ? policy.ffn->predictor : ""};
  const Plan freezing = freezing_plan(plan, policy);
  for (const CachePlan& cache : freezing.caches) std::get<0>(layout).push_back(cache.recent);
  if (!own_ || layout != layout_) {
    own_.reset();
    const int64_t tokens = tokens_of(std::ranges::max(quizzes_.sets, {}, tokens_of));
    // Full compute keeps the usual layout of the weights, in which it is fastest.
    own_.emplace(loaded_,
                 by_neuron ? load_weights(*loaded_.backend, plan, &checkpoint_, loaded_.options.quantize,
                                          ModelPart::whole, policy)
                           : loaded_.weights,
                 policy, tokens + longest_, spare_bytes_);
    layout_ = layout;
  }
  own_->follow(policy);
  return *own_;
}

Meter::Scores Meter::score(const Policy& policy, Set set) {
  Runner& runner = runner_for(policy);
  Scores scores;
  for (const Quiz& quiz : quizzes_[set])
    scores.push_back(runner.score(quiz.tokens, quiz.context, salt_of(policy, set)));
  return scores;
}

Quality Meter::quality(const Policy& policy, Set set) {
  const Journal::Values& values = journal_.recall(subject_of("quality", policy, set), 3, [&] {
    if (!full_scores_.contains(set)) full_scores_[set] = score({}, set);
    const Scores scores = policy.skips() ? score(policy, set) : full_scores_[set];
    Mean logprob, retrieval, text_distance, answer_distance;
    for (size_t index = 0; index < scores.size(); ++index) {
      const Quiz& quiz = quizzes_[set][index];
      const std::vector<ScoredToken>& own = scores[index];
      const std::vector<ScoredToken>& full = full_scores_[set][index];
      for (int32_t i = 0; i < quiz.text_end - quiz.context; ++i) {
        logprob.add(own[i].logprob);
        text_distance.add(std::pow(own[i].logprob - full[i].logprob, 2) /
                          2);  // about the divergence, in nats
      }
      for (const Quiz::Answer answer : quiz.answers) {
        const auto probability = [&](const std::vector<ScoredToken>& tokens) {
          double sum = 0;
          for (int32_t i = answer.first; i < answer.end; ++i) sum += tokens[i - quiz.context].logprob;
          return std::exp(sum);
        };
        retrieval.add(probability(own));
        answer_distance.add(std::fabs(probability(own) - probability(full)));
      }
    }
    return Journal::Values{std::exp(-logprob.value()), retrieval.value(),
                           text_distance.value() + answer_distance.value()};
  });
  return {values[0], values[1], values[2]};
}

Timing Meter::first_token(const Policy& policy, Set set) {
  const Timing timing = recall_timing(journal_, subject_of("first", prompt_part(policy), set), [&] {
    Runner& own = runner_for(policy);
    const int first_round = rounds_;
    return time_pairs(2, 5, [&] {
      // A prompt that is cached cannot be timed. The first serves for scoring too.
      full_salt_ = concat("round ", rounds_);
      own.begin(longest_of(quizzes_[set]).prompt(), 1,
                rounds_++ == first_round ? salt_of(policy, set) : full_salt_);
      full_.begin(longest_of(quizzes_[set]).prompt(), 1, full_salt_);
      const Pair pair = race(own, full_, 1);
      own.finish();
      full_.finish();
      return pair;
    });
  });
  return prompt_part(policy).skips() ? timing : Timing{timing.full_seconds};
}

Timing Meter::later_tokens(const Policy& policy, Set set) {
  const Timing timing = recall_timing(journal_, subject_of("later", policy, set), [&] {
    constexpr int kMostPairs = 9;
    Runner& own = runner_for(policy);
    size_t tokens = 4;  // the first steps pay for being recorded
    const Quiz& quiz = longest_of(quizzes_[set]);
    const int most_tokens =
        std::min<int>(kMostPairs * kTokensPerPair + tokens, quiz.tokens.size() - quiz.context);
    own.begin(quiz.prompt(), most_tokens, salt_of(policy, set));
    full_.begin(quiz.prompt(), most_tokens, full_salt_);
    race(own, full_, tokens);
    const int most_pairs = static_cast<int>(most_tokens - tokens) / kTokensPerPair;
    Timing pairs = time_pairs(std::min(3, most_pairs), most_pairs,
                              [&] { return race(own, full_, tokens += kTokensPerPair); });
    own.finish();
    full_.finish();
    pairs.full_seconds /= kTokensPerPair;
    return pairs;
  });
  return policy.skips() ? timing : Timing{timing.full_seconds};
}

}  // namespace hysparse::calibration
