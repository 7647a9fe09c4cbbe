#pragma once

#include <cstdint>
#include <iomanip>
#include <string>

#include "base/fail.h"

namespace hysparse {

// Such as "2.69 GB".
inline std::string readable_bytes(int64_t bytes) {
  const bool large = bytes >= 1'000'000'000;
  return concat(std::fixed, std::setprecision(2), static_cast<double>(bytes) / (large ? 1e9 : 1e6),
                large ? " GB" : " MB");
}

}  // namespace hysparse
