// The command line's words for the engine's options, in the order of each enum.
#pragma once

#include <string>
#include <vector>

namespace hysparse::bench {

using Names = std::vector<std::string>;

inline const Names kPrecisionNames{"auto", "f32", "bf16"};
inline const Names kCachePrecisionNames{"auto", "fp8"};
inline const Names kPrefillNames{"demand", "exit", "all"};
inline const Names kReuseNames{"off", "prefix", "full", "splice"};
inline const Names kSpeculationNames{"on", "off", "always"};
inline const Names kFormatNames{"none", "fp8", "int8", "int4"};

template <typename Enum>
const std::string& name_of(Enum value, const Names& names) {
  return names.at(static_cast<size_t>(value));
}

}  // namespace hysparse::bench
