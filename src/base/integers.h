#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace hysparse {

template <typename T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

constexpr uint64_t scramble(uint64_t z) {
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
  return z ^ (z >> 31);
}

// SplitMix64: a stateless generator, so that a draw depends only on its seed and index.
constexpr uint64_t random_bits(uint64_t seed, uint64_t index) {
  return scramble(seed + (index + 1) * 0x9e3779b97f4a7c15ULL);
}

// In [0, 1).
constexpr float random_unit(uint64_t seed, uint64_t index) {
  return static_cast<float>(random_bits(seed, index) >> 40) * 0x1p-24F;
}

constexpr uint64_t hash_of(std::string_view text, uint64_t seed) {
  for (const char letter : text) seed = random_bits(seed, static_cast<unsigned char>(letter));
  return seed;
}

}  // namespace hysparse
