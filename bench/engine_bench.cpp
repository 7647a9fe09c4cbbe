// `hysparse bench --json` for a machine that has no Python, with the same options for the engine's speed.
#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <span>
#include <sstream>

#include "bench/names.h"
#include "hysparse/bench.h"

namespace hysparse {
namespace {

using Setter = std::function<void(const std::string&)>;

template <typename Enum>
Setter choice(Enum& target, std::vector<std::string> names) {
  return [&target, names](const std::string& value) {
    const auto found = std::ranges::find(names, value);
    if (found == names.end()) throw std::invalid_argument("unknown value " + value);
    target = static_cast<Enum>(found - names.begin());
  };
}

template <typename Number>
void parse(const std::string& text, Number& target) {
  size_t digits = 0;
  const int64_t number = std::stoll(text, &digits);
  const std::string unit = text.substr(digits);
  if (!unit.empty() && unit != "k" && unit != "M") throw std::invalid_argument("cannot read " + text);
  target = static_cast<Number>(number << (unit == "k" ? 10 : unit == "M" ? 20 : 0));
}

void parse(const std::string& text, std::string& target) { target = text; }

template <typename T>
void parse(const std::string& text, std::vector<T>& target) {
  target.clear();
  std::istringstream parts(text);
  for (std::string part; std::getline(parts, part, ',');) parse(part, target.emplace_back());
}

template <typename T>
Setter value(T& target) {
  return [&target](const std::string& text) { parse(text, target); };
}

std::string run(std::span<char*> arguments) {
  EngineOptions engine;
  BenchOptions options;
  const std::map<std::string, Setter> setters{
      {"--model", value(engine.model)},
      {"--device", choice(engine.device, {"auto", "cpu", "cuda", "reference"})},
      {"--dtype", choice(engine.dtype, bench::kPrecisionNames)},
      {"--kv-dtype", choice(engine.kv_dtype, bench::kCachePrecisionNames)},
      {"--prefill", choice(engine.prefill, bench::kPrefillNames)},
      {"--reuse", choice(engine.reuse, bench::kReuseNames)},
      {"--speculation", choice(engine.speculation, bench::kSpeculationNames)},
      {"--quantize", choice(engine.quantize.dense, bench::kFormatNames)},
      {"--quantize-experts", choice(engine.quantize.experts, bench::kFormatNames)},
      {"--group-size", value(engine.quantize.group_size)},
      {"--policy", value(engine.policy)},
      {"--rope-scaling", value(engine.rope_scaling)},
      {"--max-context", value(engine.max_context)},
      {"--max-batch", value(engine.max_batch)},
      {"--threads", value(engine.threads)},
      {"--chunk-size", value(engine.chunk_size)},
      {"--context", value(options.contexts)},
      {"--batch", value(options.batches)},
      {"--decode-tokens", value(options.decode_tokens)},
      {"--measure-up-to", value(options.measure_up_to)},
      {"--turns", value(options.turns)},
      {"--modes", value(options.modes)},
      {"--methods", value(options.methods)},
      {"--rounds", value(options.rounds)}};
  const std::map<std::string, bool*> flags{{"--quantize-activations", &engine.quantize_activations},
                                           {"--portable-kernels", &engine.portable_kernels}};
  for (size_t index = 0; index < arguments.size(); ++index) {
    const std::string word = arguments[index];
    if (flags.contains(word)) {
      *flags.at(word) = true;
    } else if (setters.contains(word) && index + 1 < arguments.size()) {
      setters.at(word)(arguments[++index]);
    } else {
      choice(options.workload, {"lengths", "edit", "trace", "mixed", "clear", "skipping"})(word);
    }
  }
  if (engine.model.empty())
    throw std::invalid_argument("usage: engine_bench [WORKLOAD] --model MODEL [OPTION]...");
  if (std::ranges::count(arguments, std::string("--quantize-experts")) == 0)
    engine.quantize.experts = engine.quantize.dense;
  return run_benchmark(engine, options);
}

}  // namespace
}  // namespace hysparse

int main(int count, char** arguments) try {
  std::cout << hysparse::run(std::span(arguments, count).subspan(1)) << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
