#include "backend/cpu/features.h"

#include <cstdlib>
#include <string_view>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace hysparse::cpu {

Features find_features([[maybe_unused]] bool bf16) {
  const char* unwanted = std::getenv("HYSPARSE_CPU_WITHOUT");
  [[maybe_unused]] const auto wanted = [&](std::string_view name) {
    return unwanted == nullptr || std::string_view(unwanted).find(name) == std::string_view::npos;
  };
  Features found;
#ifdef __x86_64__
  struct Registers {
    unsigned a = 0, b = 0, c = 0, d = 0;
  };
  const auto leaf = [](unsigned index) {
    Registers registers;
    __get_cpuid_count(7, index, &registers.a, &registers.b, &registers.c, &registers.d);
    return registers;
  };
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  found.avx512 = wanted("avx512") && __builtin_cpu_supports("avx512bw");
  found.byte_dots = wanted("dot") && (found.avx512 ? leaf(0).c & bit_AVX512VNNI : leaf(1).a & 1U << 4) != 0;
  found.bf16_dots = bf16 && found.avx512 && wanted("bf16") && (leaf(1).a & bit_AVX512BF16) != 0;
  found.amx = found.bf16_dots && wanted("amx") && (leaf(0).d & 1U << 22) != 0 &&
              syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#elif defined(__aarch64__)
  found.byte_dots = wanted("dot") && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return found;
}

}  // namespace hysparse::cpu
