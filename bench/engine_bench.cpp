// Times the engine from token ids, with no Python, and prints a JSON line for each scenario.
//
//   engine_bench MODEL [SETTING=VALUE]... SCENARIO...
//
// Settings: device, dtype, prefill, kv, dense, experts, group, activations=1, portable=1, threads, chunk,
// context, reuse, rope (JSON).
// A MODEL that is not a folder or a GGUF gets random weights. Scenarios, with N tokens:
//   prefill:N    time to the first token
//   decode:N:B   B different contexts decode together; shared:N:B is the same with one context read B times
//   edit:N       time to the first token after an edit in the middle, and after appending 8192 tokens
//   clear:N      the same after the first of ten results is cleared: with reuse=splice, and from the prefix
//   mixed:N      gaps between the tokens of 32 sequences at 8192 while a prompt of N arrives
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "engine_driver.h"
#include "hysparse/cost.h"

namespace hysparse {
namespace {

using namespace std::chrono_literals;

class Bench : EngineDriver {
 public:
  explicit Bench(const EngineOptions& options) : EngineDriver(options), options_(options) {
    // Loads kernels and sizes scratch memory.
    first_token(fresh(std::min<int64_t>(engine().info().max_context - 8,
                                        engine().info().device == Device::cuda ? 20000 : 600)));
  }

  std::map<std::string, double> run(const std::string& name, int64_t length, int count) {
    if (name == "prefill") return prefill(length);
    if (name == "decode" || name == "shared") return decode(length, count, name == "shared");
    if (name == "edit") return edit(length);
    if (name == "clear") return clear(length);
    if (name == "mixed") return mixed(length);
    throw std::invalid_argument("unknown scenario " + name);
  }

 private:
  // A context that is already cached: the one that `prefill` read, if it has this length.
  const std::vector<Token>& cached(int64_t length) {
    if (std::ssize(latest_) != length) prefill(length);
    return latest_;
  }

  std::map<std::string, double> prefill(int64_t length) {
    latest_ = fresh(length);
    const double seconds = prefill_seconds_ = first_token(latest_);
    const Cost cost = estimate_cost(options_, length).model;
    const double flops =
        std::vector{cost.demand_flops, cost.exit_flops, cost.all_flops}[static_cast<int>(options_.prefill)];
    return {{"seconds", seconds}, {"tflops", flops / seconds / 1e12}};
  }

  std::map<std::string, double> decode(int64_t length, int count, bool shared) {
    std::vector<std::vector<Token>> prompts{cached(length)};
    while (std::ssize(prompts) < count) {
      prompts.push_back(shared ? prompts.front() : fresh(length));
      if (!shared) first_token(prompts.back());
    }
    const auto [step, running, depths] = decode_together(prompts, 64);
    const Cost cost = estimate_cost(options_, length).model;
    std::map<std::string, double> figures{
        {"step_ms", step * 1e3}, {"tokens_per_s", running / step}, {"running", running}};
    if (count == 1)
      figures["gb_per_s"] =
          static_cast<double>(cost.decode_weight_bytes + cost.decode_cache_bytes) / step / 1e9;
    return figures;
  }

  std::map<std::string, double> edit(int64_t length) {
    std::vector<Token> prompt = cached(length);
    const std::vector<Token> insertion = fresh(37);
    prompt.insert(prompt.erase(prompt.begin() + length / 2, prompt.begin() + length / 2 + 100),
                  insertion.begin(), insertion.end());
    const double edited = first_token(prompt);
    const std::vector<Token> more = fresh(8192);
    prompt.insert(prompt.end(), more.begin(), more.end());
    return {{"edit_s", edited}, {"append_s", first_token(prompt)}};
  }

  std::map<std::string, double> clear(int64_t length) {
    constexpr int kOpening = 200;
    std::vector<Token> prompt = cached(length);
    const std::vector<Token> note = fresh(10);
    prompt.insert(prompt.erase(prompt.begin() + kOpening, prompt.begin() + kOpening + length / 10),
                  note.begin(), note.end());
    const double spliced = first_token(prompt);
    return {{"spliced_s", spliced}, {"prefix_s", first_token(prompt, true)}};
  }

  std::map<std::string, double> mixed(int64_t length) {
    cached(length);
    std::vector<Generation> generations;
    for (int i = 0; i < 32; ++i) generations.push_back(start_decoding(fresh(8192)));
    for (Generation& generation : generations) await_tokens(generation, 4);
    const std::vector<Token> prompt = fresh(length);
    double last = generations.front().next().usage.decode_seconds;
    Generation arrival = engine().submit({.prompt = prompt, .max_tokens = 1});
    double longest_gap = 0;
    Update news;
    // It goes on past the arrival's end, which costs the others time as well.
    for (int after_end = 0; after_end < 3; after_end += news.finish_reason ? 1 : 0) {
      const double seconds = generations.front().next().usage.decode_seconds;
      longest_gap = std::max(longest_gap, seconds - last);
      last = seconds;
      news = arrival.next(0ms).value_or(news);
    }
    stop(generations);
    return {{"longest_gap_ms", longest_gap * 1e3},
            {"seconds", news.usage.prefill_seconds},
            {"alone_s", prefill_seconds_}};
  }

  EngineOptions options_;
  std::vector<Token> latest_;
  double prefill_seconds_ = 0;
};

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() < 2)
    throw std::invalid_argument("usage: engine_bench MODEL [SETTING=VALUE]... SCENARIO...");
  EngineOptions options{
      .model = arguments[0],
      .random_weights = !std::filesystem::is_directory(arguments[0]) && !arguments[0].ends_with(".gguf")};
  std::string settings;
  std::vector<std::string> scenarios;
  for (auto argument = arguments.begin() + 1; argument != arguments.end(); ++argument) {
    const size_t equals = argument->find('=');
    if (equals == std::string::npos) {
      scenarios.push_back(*argument);
    } else {
      set(options, argument->substr(0, equals), argument->substr(equals + 1));
      settings += (settings.empty() ? "" : " ") + *argument;
    }
  }
  Bench bench(options);
  for (const std::string& scenario : scenarios) {
    std::vector<std::string> parts;
    std::istringstream text(scenario);
    for (std::string part; std::getline(text, part, ':');) parts.push_back(part);
    const auto figures =
        bench.run(parts.at(0), std::stoll(parts.at(1)), parts.size() > 2 ? std::stoi(parts[2]) : 1);
    std::printf(R"({"model": "%s", "settings": "%s", "scenario": "%s")", options.model.c_str(),
                settings.c_str(), scenario.c_str());
    for (const auto& [name, value] : figures) std::printf(R"(, "%s": %.4g)", name.c_str(), value);
    std::printf("}\n");
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace hysparse

int main(int argc, char** argv) try {
  hysparse::run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
