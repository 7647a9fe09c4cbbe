// skipping_bench's comparison for a CPU whose speed wanders. All the engines are open at once, on one thread
// each, and take short turns. Times are the processor's, and each figure is the median over the rounds.
//
//   cpu_skipping_bench MODEL [SETTING=VALUE]... ROUNDS WORK METHOD...
//
// The arguments are skipping_bench's, but the sequences of a batch share their prompt.
#include <cstdio>
#include <ctime>
#include <deque>
#include <utility>

#include "skipping_policies.h"

namespace hysparse {
namespace {

constexpr int kStepsInTurn = 6;

// NAME[:FIRST[:SECOND]]
Method parse_parts(const std::string& text) {
  Method parts{text.substr(0, text.find(':'))};
  std::sscanf(text.c_str() + parts.name.size(), ":%lf:%d", &parts.share, &parts.number);
  return parts;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

class Contender {
 public:
  explicit Contender(const EngineOptions& options) : driver_(options) {}

  void prefill(int length) {
    start();
    driver_.first_token(driver_.fresh(length));
    finish(1);
  }

  void decode(int length, int batch) {
    if (prompt_.empty()) driver_.first_token(prompt_ = driver_.fresh(length));
    std::vector<Generation> generations;
    for (int i = 0; i < batch; ++i) generations.push_back(driver_.start_decoding(prompt_));
    EngineDriver::await_tokens(generations.back(), 1);  // until then, the statistics lack the prompt
    const int64_t first = generations.back().next().usage.completion_tokens;
    start();
    int64_t last = first;
    while (last < first + kStepsInTurn) last = generations.back().next().usage.completion_tokens;
    finish(last - first);
    EngineDriver::stop(generations);
  }

  std::vector<double> seconds;
  std::vector<int64_t> depths;  // in the last turn

 private:
  void start() {
    depths = driver_.engine().stats().skipping.depths;
    started_ = std::clock();
  }

  void finish(int64_t steps) {
    seconds.push_back(static_cast<double>(std::clock() - started_) / CLOCKS_PER_SEC /
                      static_cast<double>(steps));
    const std::vector<int64_t> before = std::exchange(depths, driver_.engine().stats().skipping.depths);
    for (size_t depth = 0; depth < before.size(); ++depth) depths[depth] -= before[depth];
  }

  EngineDriver driver_;
  std::vector<Token> prompt_;
  std::clock_t started_ = 0;
};

void compare(std::deque<std::string> arguments, const std::filesystem::path& folder) {
  const auto take = [&] {
    const std::string first = arguments.at(0);
    arguments.pop_front();
    return first;
  };
  EngineOptions options{.model = take()};
  options.device = Device::cpu;
  options.threads = 1;
  while (arguments.at(0).find('=') != std::string::npos) {
    const std::string setting = take();
    set(options, setting.substr(0, setting.find('=')), setting.substr(setting.find('=') + 1));
  }
  const int rounds = std::stoi(take());
  const Method work = parse_parts(take());
  const auto length = static_cast<int>(work.share);
  const int batch = std::max(1, work.number);
  const bool decodes = choose<int>(work.name, {"prefill", "decode"}) == 1;
  arguments.push_front("none");

  const StatedPolicies policies(options, folder);
  std::deque<Contender> contenders;
  for (const std::string& method : arguments)
    contenders.emplace_back(policies.options_for(parse_parts(method), length));
  for (int round = 0; round < rounds; ++round) {
    for (Contender& contender : contenders)
      decodes ? contender.decode(length, batch) : contender.prefill(length);
  }
  for (size_t index = 0; index < contenders.size(); ++index) {
    const Contender& contender = contenders[index];
    std::vector<double> ratios(rounds);
    std::ranges::transform(contender.seconds, contenders[0].seconds, ratios.begin(), std::divides());
    const double work_saved =
        decodes ? policies.share_of_bytes_saved(parse_parts(arguments[index]), contender.depths, length)
                : policies.share_of_flops_saved(contender.depths, length);
    std::printf(R"({"method": "%s", "tokens_per_s": %.1f, "time_saved": %.3f, "work_saved": %.3f})"
                "\n",
                arguments[index].c_str(), (decodes ? batch : length) / median(contender.seconds),
                1 - median(ratios), work_saved);
  }
}

}  // namespace
}  // namespace hysparse

int main(int argc, char** argv) {
  return hysparse::with_policy_folder([&](const std::filesystem::path& folder) {
    if (argc < 5)
      throw std::invalid_argument("usage: cpu_skipping_bench MODEL [SETTING=VALUE]... ROUNDS WORK METHOD...");
    hysparse::compare({argv + 1, argv + argc}, folder);
  });
}
