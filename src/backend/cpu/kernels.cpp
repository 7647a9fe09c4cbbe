#include "backend/cpu/kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "backend/cpu/features.h"
#include "base/codes.h"

// Every further target is another compilation of this file. Scalable vectors cannot be kept in arrays.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#endif
#define HWY_TARGET_INCLUDE "backend/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>

// Each of these builds on those before it. They have no include guards, being read once for each target.
// clang-format off
#include "backend/cpu/kernels/vectors-inl.h"
#include "backend/cpu/kernels/formats-inl.h"
#include "backend/cpu/kernels/codes-inl.h"
#include "backend/cpu/kernels/product-inl.h"
#include "backend/cpu/kernels/integer_product-inl.h"
#include "backend/cpu/kernels/byte_dots-inl.h"
#include "backend/cpu/kernels/bf16_product-inl.h"
#include "backend/cpu/kernels/neurons-inl.h"
#include "backend/cpu/kernels/sparse_product-inl.h"
#include "backend/cpu/kernels/neuron_tiles-inl.h"
#include "backend/cpu/kernels/integer_neurons-inl.h"
#include "backend/cpu/kernels/token_attention-inl.h"
#include "backend/cpu/kernels/attention-inl.h"
#include "backend/cpu/kernels/delta_rule-inl.h"
// clang-format on

namespace hysparse::cpu::HWY_NAMESPACE {

void fill_table([[maybe_unused]] Features features, Kernels* target) {
  [[maybe_unused]] Kernels& table = *target = {
      .name = hwy::TargetName(HWY_TARGET),
      .sum_of_squares = sum_of_squares,
      .dots = dots,
      .scale = scale,
      .add_scaled = add_scaled,
      .rotate = rotate,
      .sigmoid = sigmoid,
      .maximum = maximum,
      .exponentials = exponentials,
      .activate = activate,
      .activate_all = activate_all,
      .store_tile = store_tile,
      .multiply = multiply,
      .quantize = quantize,
      .multiply_quantized = multiply_quantized,
      .multiply_sparse = multiply_sparse,
      .dot_neurons = dot_neurons,
      .add_neurons = add_neurons,
      .dot_nibbles = dot_nibbles,
      .add_nibbles = add_nibbles,
      .widen_neurons = widen_neurons,
      .dot_tile = dot_tile,
      .add_tile = add_tile,
      .count_below = count_below,
      .mask_not_below = mask_not_below,
      .attend = attend,
      .score_keys = score_keys,
      .match_keys = match_keys,
      .convolve_silu = convolve_silu,
      .delta_rule = delta_rule,
  };
#ifdef HYSPARSE_BYTE_DOTS
  if (features.byte_dots) {
    table.name += HWY_ARCH_X86 ? " with VNNI" : " with dot products";
    table.multiply_quantized = multiply_by_dots;
  }
#endif
#if HWY_ARCH_X86 && HWY_TARGET == HWY_AVX3
  if (features.bf16_dots) {
    table.name += features.amx ? " and AMX" : " and bf16";
    table.round_row = round_row;
    table.multiply_rounded = features.amx ? multiply_rounded<Amx> : multiply_rounded<Bf16Dots>;
    table.rounded_beats_quantized = features.amx;
  }
#endif
}

}  // namespace hysparse::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace hysparse::cpu {

HWY_EXPORT(fill_table);

Kernels choose_kernels(bool portable, bool bf16) {
  Kernels table{};
  Features features = portable ? Features() : find_features(bf16);
  if (portable) {
    HWY_STATIC_DISPATCH(fill_table)(features, &table);
    return table;
  }
#if HWY_ARCH_X86 && (HWY_TARGETS & HWY_AVX2)
  // Highway may have no kernels for the widest vectors, or they may not be wanted.
  if (features.avx512 && (hwy::SupportedTargets() & HWY_TARGETS & HWY_AVX3) == 0) features = {};
  if (!features.avx512 && (hwy::SupportedTargets() & HWY_AVX2) != 0) {
    N_AVX2::fill_table(features, &table);
    return table;
  }
#endif
  HWY_DYNAMIC_DISPATCH(fill_table)(features, &table);
  return table;
}

}  // namespace hysparse::cpu
#endif
