#pragma once

#include <string>
#include <vector>

#include "bench/driver.h"
#include "hysparse/bench.h"

namespace hysparse::bench {

// A member of a JSON object.
struct Figure {
  Figure(const char* name, double value);
  Figure(const char* name, int64_t value);
  Figure(const char* name, int value) : Figure(name, int64_t{value}) {}
  Figure(const char* name, const std::string& value);

  std::string text;
};

using Figures = std::vector<Figure>;

// Contexts and batches ascend.
struct Run {
  EngineOptions engine;
  BenchOptions options;
  EngineInfo info;  // of the last engine that it opened
  Figures limits;
  std::vector<Figures> rows;

  Driver open(const EngineOptions& own, int64_t longest) {
    Driver driver(own, longest);
    info = driver.info();
    return driver;
  }
  EngineOptions with_reuse(Reuse reuse) const {
    EngineOptions changed = engine;
    changed.reuse = reuse;
    return changed;
  }
};

void time_lengths(Run& run);
void time_arrivals(Run& run);
void time_edits(Run& run);
void time_clearing(Run& run);
void replay_trace(Run& run);
void compare_skipping(Run& run);

// The most that the process has had resident, since the last reset.
void reset_host_peak();
int64_t host_peak_bytes();

}  // namespace hysparse::bench
