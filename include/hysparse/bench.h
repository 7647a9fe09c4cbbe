#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "hysparse/error.h"
#include "hysparse/options.h"

namespace hysparse {

// docs/cli.md says what each measures.
enum class Workload { lengths, edit, trace, mixed, clear, skipping };

struct BenchOptions {
  Workload workload = Workload::lengths;
  std::vector<int64_t> contexts{1024, 4096};
  std::vector<int> batches{1};
  int decode_tokens = 64;
  int64_t measure_up_to = 0;  // longer contexts are extrapolated; 0: none are
  int turns = 24;
  std::vector<std::string> modes{"off", "prefix", "full"};  // of reuse
  std::vector<std::string> methods;                         // of skipping
  int rounds = 3;
};

// Times an engine on random tokens, and returns a JSON object with its settings and `rows` of figures. Their
// names end in their unit: `_s`, `_per_s`, `_bytes`, or `_share` for a fraction. A preset or a bare
// config.json gets random weights.
HYSPARSE_API std::string run_benchmark(EngineOptions engine, BenchOptions options);

}  // namespace hysparse
