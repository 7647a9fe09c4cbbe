#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace hysparse::test {

// A back end in one of its modes.
struct Target {
  std::string name;
  Device device = Device::reference;
  BackendOptions options;
};

inline void PrintTo(const Target& target, std::ostream* out) { *out << target.name; }

// Every mode of every tuned back end that this machine can run. The environment variable HYSPARSE_REQUIRE
// names a device whose absence is a failure.
const std::vector<Target>& tuned_targets();

// Those of them that compute in f32, and `reference`.
std::vector<Target> exact_targets();

// Those of them on a GPU, for cases whose size matters only there.
std::vector<Target> gpu_targets();

inline std::string target_name(const testing::TestParamInfo<Target>& info) { return info.param.name; }

}  // namespace hysparse::test
