#include "compress/calibration/quiz.h"

#include <algorithm>

#include "base/integers.h"

namespace hysparse::calibration {
namespace {

constexpr int kMostFacts = 8;
constexpr int32_t kUsuallyScored = 256;

Fact random_phrase(std::span<const Token> tokens, uint64_t seed) {
  Fact fact{std::vector<Token>(3), std::vector<Token>(5)};
  uint64_t drawn = 0;
  for (std::vector<Token>* part : {&fact.cue, &fact.answer}) {
    for (Token& token : *part) token = tokens[random_bits(seed, drawn++) % tokens.size()];
  }
  return fact;
}

// `used` counts the facts taken so far.
Quiz make_quiz(const Passage& passage, std::span<const Fact> facts, size_t& used) {
  const auto length = static_cast<int32_t>(passage.tokens.size());
  std::vector<Fact> own;
  int32_t asked = 0;
  for (; std::ssize(own) < kMostFacts && (facts.empty() || own.size() < facts.size()); ++used) {
    const Fact fact = facts.empty() ? random_phrase(passage.tokens, used) : facts[used % facts.size()];
    const int64_t size = std::ssize(fact.cue) + std::ssize(fact.answer);
    if (asked + size > length / 8) break;
    asked += static_cast<int32_t>(size);
    own.push_back(fact);
  }
  const int32_t scored = std::max(std::min(kUsuallyScored, length / 4), length / 64);
  Quiz quiz{.context = length - asked - scored, .text_end = length - asked, .hard = passage.hard};
  quiz.tokens.assign(passage.tokens.begin(), passage.tokens.begin() + quiz.text_end);

  // They are spread over the prompt but for its ends, which every method reads.
  const int32_t gap = (quiz.context * 3 / 4 - asked) / std::max(1, static_cast<int>(own.size()));
  int64_t place = quiz.context / 16 + static_cast<int32_t>(random_bits(used, 0) % gap);
  for (const Fact& fact : own) {
    std::ranges::copy(fact.answer, std::ranges::copy(fact.cue, quiz.tokens.begin() + place).out);
    place += std::ssize(fact.cue) + std::ssize(fact.answer) + gap;
  }
  // Asked for in the same order, one fact would lead to the next.
  std::ranges::reverse(own);
  for (const Fact& fact : own) {
    quiz.tokens.insert(quiz.tokens.end(), fact.cue.begin(), fact.cue.end());
    const auto first = static_cast<int32_t>(quiz.tokens.size());
    quiz.tokens.insert(quiz.tokens.end(), fact.answer.begin(), fact.answer.end());
    quiz.answers.push_back({first, static_cast<int32_t>(quiz.tokens.size())});
  }
  return quiz;
}

}  // namespace

bool Quiz::recalls(int32_t position) const {
  return std::ranges::any_of(
      answers, [&](Answer each) { return position + 1 >= each.first && position + 1 < each.end; });
}

std::vector<Quiz> make_quizzes(std::span<const Passage> passages, std::span<const Fact> facts) {
  std::vector<Quiz> quizzes;
  size_t used = 0;
  for (const Passage& passage : passages) quizzes.push_back(make_quiz(passage, facts, used));
  return quizzes;
}

const Quiz& longest_of(std::span<const Quiz> quizzes) {
  return *std::ranges::max_element(quizzes, {}, &Quiz::context);
}

}  // namespace hysparse::calibration
