#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "plan/plan.h"

namespace hysparse {

// Recurrent state in a back end's memory. A slot holds that of all sublayers, one after another.
class StateStorage {
 public:
  StateStorage(Backend& backend, const Plan& plan, int32_t slots);

  StateView view(int state) const { return {data(0) + offsets_[state], offsets_.back()}; }
  int64_t slot_bytes() const { return bytes_of(DType::f32, offsets_.back()); }

  void reserve(int32_t slots);
  void reserve_all() { reserve(limit_); }

  std::vector<std::byte> read(int32_t slot) const;
  void write(int32_t slot, std::span<const std::byte> bytes);

 private:
  float* data(int64_t slot) const {
    return reinterpret_cast<float*>(region_->data()) + slot * offsets_.back();
  }

  Backend& backend_;
  std::vector<int64_t> offsets_{0};  // of each state, and then of the next slot
  int32_t limit_;
  int32_t reserved_ = 0;
  std::unique_ptr<Region> region_;
};

}  // namespace hysparse
