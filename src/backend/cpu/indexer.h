#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/pool.h"
#include "backend/operations.h"

namespace hysparse::cpu {

// The operation Index. A span's groups are summarised once, and then each row is one task.
class Indexer {
 public:
  Indexer(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool), workers_(pool.size()) {}

  void run(const Index& op);

 private:
  struct alignas(64) Worker {
    std::vector<float> queries;
    std::vector<int32_t> candidates;
    std::vector<float> scores;
    std::vector<int32_t> best;
    Scratch<float> scratch;
  };

  void summarise(const Index& op, std::span<const int32_t> slots);
  void fill_pool(const Index& op, int length, int32_t* pool, Worker& worker) const;
  int select(const Index& op, int64_t row, std::span<const int32_t> slots, Worker& worker) const;

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<Worker> workers_;
  Scratch<float> summaries_;
  std::vector<int32_t> groups_;  // 0, 1, 2...: the summaries' slots
};

}  // namespace hysparse::cpu
