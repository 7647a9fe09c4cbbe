#include "hysparse/bench.h"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <fstream>

#include "base/fail.h"
#include "bench/names.h"
#include "bench/workloads.h"
#include "checkpoint/gguf/file.h"

namespace hysparse {

namespace bench {
namespace {

std::string members_of(const Figures& figures) {
  std::string members;
  for (const Figure& figure : figures) members += concat(members.empty() ? "" : ", ", figure.text);
  return members;
}

std::string settings_of(const Run& run) {
  const EngineOptions& engine = run.engine;
  const WeightFormats& weights = engine.quantize;
  return concat(
      members_of({{"dtype", name_of(run.info.dtype, kPrecisionNames)},
                  {"prefill", name_of(engine.prefill, kPrefillNames)},
                  {"speculation", name_of(engine.speculation, kSpeculationNames)},
                  {"kv_dtype", name_of(engine.kv_dtype, kCachePrecisionNames)},
                  {"quantize", name_of(weights.dense, kFormatNames)}}),
      R"(, "quantize_experts": )",
      weights.experts != weights.dense ? concat('"', name_of(weights.experts, kFormatNames), '"') : "null",
      R"(, "quantize_activations": )", engine.quantize_activations ? "true" : "false", R"(, "threads": )",
      engine.threads > 0 ? concat(engine.threads) : "null");
}

}  // namespace

Figure::Figure(const char* name, double value)
    : text(concat('"', name, "\": ", std::isfinite(value) ? concat(std::scientific, value) : "null")) {}
Figure::Figure(const char* name, int64_t value) : text(concat('"', name, "\": ", value)) {}
Figure::Figure(const char* name, const std::string& value)
    : text(concat('"', name, "\": ", Json::string(value).dump())) {}

void reset_host_peak() {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;
}

int64_t host_peak_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kibibytes;
  }
  return 1024 * kibibytes;
}

}  // namespace bench

std::string run_benchmark(EngineOptions engine, BenchOptions options) {
  std::ranges::sort(options.contexts);
  std::ranges::sort(options.batches);
  if (options.contexts.empty() || options.batches.empty() ||
      std::min<int64_t>({options.contexts[0], options.batches[0], options.decode_tokens, options.turns,
                         options.rounds}) < 1)
    fail(ErrorKind::invalid_argument, "a benchmark's lengths and counts must be at least 1");
  if (const int needed = options.batches.back() + (options.workload == Workload::mixed ? 1 : 0);
      needed > engine.max_batch)
    fail(ErrorKind::invalid_argument, "a batch of ", options.batches.back(), " needs --max-batch ", needed);
  if (!std::filesystem::is_directory(engine.model) && !gguf::is_gguf(engine.model))
    engine.random_weights = true;
  // Random weights or prompts can make a model repeat itself, and every guess would be right.
  if (engine.speculation == Speculation::on) engine.speculation = Speculation::off;

  bench::Run run{engine, options};
  constexpr std::array kWorkloads{bench::time_lengths,  bench::time_edits,    bench::replay_trace,
                                  bench::time_arrivals, bench::time_clearing, bench::compare_skipping};
  kWorkloads.at(static_cast<size_t>(options.workload))(run);
  std::string rows;
  for (const bench::Figures& row : run.rows)
    rows += concat(rows.empty() ? "\n{" : ",\n{", bench::members_of(row), "}");
  return concat("{", bench::members_of({{"model", engine.model}, {"device", run.info.device_name}}),
                R"(, "random_weights": )", engine.random_weights ? "true" : "false", R"(, "settings": {)",
                bench::settings_of(run), R"(}, "limits": {)", bench::members_of(run.limits),
                R"(}, "rows": [)", rows, "]}");
}

}  // namespace hysparse
