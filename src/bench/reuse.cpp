// What reuse saves when a context grows or is edited.
#include <algorithm>
#include <deque>

#include "base/fail.h"
#include "bench/names.h"
#include "bench/workloads.h"

namespace hysparse::bench {
namespace {

// Each turn adds a short action and a long observation. A history that outgrows `context` is compacted: its
// oldest observations give way to short notes until a quarter of the context is free.
class AgentTrace {
 public:
  AgentTrace(Driver& driver, int64_t context, int turns)
      : driver_(driver),
        context_(context),
        action_(std::min<int64_t>(48, context / 8 / turns + 1)),
        parts_{driver.fresh(context / 32)} {}

  Prompt next() {
    parts_.push_back(driver_.fresh(action_));
    whole_.push_back(parts_.size());
    parts_.push_back(driver_.fresh(driver_.between(context_ / 16, context_ * 3 / 16)));
    if (std::ssize(joined()) < context_) return joined();
    for (; !whole_.empty() && std::ssize(joined()) > context_ * 3 / 4; whole_.pop_front())
      parts_[whole_.front()] = driver_.fresh(action_);
    return joined();
  }

 private:
  Prompt joined() const {
    Prompt all;
    for (const Prompt& part : parts_) all.insert(all.end(), part.begin(), part.end());
    return all;
  }

  Driver& driver_;
  int64_t context_;
  int64_t action_;  // tokens of a tool call, and of a note
  std::vector<Prompt> parts_;
  std::deque<size_t> whole_;  // the observations that remain
};

}  // namespace

void time_edits(Run& run) {
  constexpr int64_t kEdited = 16;
  Driver driver = run.open(run.engine, run.options.contexts.back());
  for (const int64_t context : run.options.contexts) {
    const int64_t appended = std::min<int64_t>(8192, context / 8);
    const int64_t length =
        std::max<int64_t>(1, std::min(context, driver.info().max_context - appended - kEdited - 1));
    Prompt prompt;
    double cold = 0;
    const auto change = [&](const std::string& name, int64_t place, int64_t removed, int64_t added) {
      prompt = driver.edited(std::move(prompt), place, removed, added);
      const auto [seconds, usage] = driver.first_token(prompt);
      if (cold == 0) cold = seconds;
      const int64_t computed = usage.prompt_tokens - usage.cached_tokens;
      run.rows.push_back(
          {{"change", name},
           {"context", std::ssize(prompt)},
           {"computed_tokens", computed},
           {"computed_share", static_cast<double>(computed) / static_cast<double>(prompt.size())},
           {"first_token_s", seconds},
           {"times_sooner", cold / seconds}});
    };
    change("cold", 0, 0, length);
    change("insert near the start", std::min<int64_t>(100, length / 8), 0, kEdited);
    change("delete in the middle", length / 2, kEdited, 0);
    change("replace near the end", length * 9 / 10, kEdited, kEdited);
    change(concat("append ", appended), std::ssize(prompt), 0, appended);
  }
}

void time_clearing(Run& run) {
  Driver driver = run.open(run.with_reuse(Reuse::splice), run.options.contexts.back());
  for (const int64_t context : run.options.contexts) {
    const Prompt whole = driver.fresh(std::min(context, driver.info().max_context - 1));
    driver.first_token(whole);
    const Prompt prompt = driver.edited(whole, std::min<int64_t>(200, context / 8), context / 10,
                                        std::min<int64_t>(10, context / 10));
    const double spliced = driver.first_token(prompt).seconds;
    const double exact = driver.first_token(prompt, true).seconds;
    run.rows.push_back({{"context", std::ssize(whole)},
                        {"spliced_s", spliced},
                        {"exact_s", exact},
                        {"times_sooner", exact / spliced}});
  }
}

void replay_trace(Run& run) {
  std::vector<Reuse> modes;
  for (const std::string& mode : run.options.modes) {
    const auto found = std::ranges::find(kReuseNames, mode);
    if (found == kReuseNames.end())
      fail(ErrorKind::invalid_argument, "reuse is off, prefix, full or splice, not '", mode, "'");
    modes.push_back(static_cast<Reuse>(found - kReuseNames.begin()));
  }
  const auto name = [](Reuse reuse) { return name_of(reuse, kReuseNames); };
  for (const Reuse mode : modes) {
    Driver driver = run.open(run.with_reuse(mode), run.options.contexts.back());
    for (const int64_t context : run.options.contexts) {
      AgentTrace trace(driver, context, run.options.turns);
      Usage all;
      double total = 0;
      double slowest = 0;
      for (int turn = 0; turn < run.options.turns; ++turn) {
        const auto [seconds, usage] = driver.first_token(trace.next());
        all.prompt_tokens += usage.prompt_tokens;
        all.cached_tokens += usage.cached_tokens;
        total += seconds;
        slowest = std::max(slowest, seconds);
      }
      run.rows.push_back(
          {{"reuse",
            concat(name(mode), mode == run.info.reuse ? "" : concat(" (gets ", name(run.info.reuse), ")"))},
           {"context", context},
           {"turns", run.options.turns},
           {"prompt_tokens", all.prompt_tokens},
           {"computed_tokens", all.prompt_tokens - all.cached_tokens},
           {"total_s", total},
           {"slowest_turn_s", slowest}});
    }
  }
}

}  // namespace hysparse::bench
