#include "cache/storage.h"

#include <gtest/gtest.h>

#include <numeric>

#include "base/integers.h"

namespace hysparse::test {
namespace {

TEST(Storage, EntriesSurviveGrowth) {
  Plan plan;
  for (int i = 0; i < 21; ++i) {
    CachePlan& cache = plan.caches.emplace_back();
    cache.heads = 1 + i % 2;
    cache.key.dim = 3;
    cache.value.dim = 1 + i % 3;
    cache.window = i % 5 == 0 ? 8 : 0;
  }
  const auto backend = open_backend(Device::reference, {});
  CacheStorage storage(*backend, plan, DType::f32, 1 << 20, 1 << 20);
  std::vector<int32_t> slots;
  std::vector<std::byte> entries;
  for (const int64_t needed : {10, 1500, 4000}) {
    storage.reserve(needed, needed / 2);
    EXPECT_EQ(storage.read(slots), entries);
    slots.resize(needed);
    std::iota(slots.begin(), slots.end(), 0);
    entries.resize(storage.read(slots).size());
    for (size_t i = 0; i < entries.size(); ++i) entries[i] = static_cast<std::byte>(random_bits(needed, i));
    storage.write(slots, entries, 0, std::ssize(slots));
    EXPECT_EQ(storage.read(slots), entries);
  }
}

}  // namespace
}  // namespace hysparse::test
