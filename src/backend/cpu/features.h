#pragma once

namespace hysparse::cpu {

// What this processor has beyond Highway's targets, less the words in HYSPARSE_CPU_WITHOUT.
struct Features {
  bool avx512 = false;     // "avx512"
  bool byte_dots = false;  // "dot": VNNI at the width in use, or Arm's dot products
  bool bf16_dots = false;  // "bf16": AVX512-BF16
  bool amx = false;        // "amx"
};

// Only with `bf16` does it look for the last two, since AMX makes the kernel save more state for each thread.
Features find_features(bool bf16);

}  // namespace hysparse::cpu
