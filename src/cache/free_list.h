#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace hysparse {

// Gives out the lowest free number, so that runs stay contiguous and storage small.
class FreeList {
 public:
  int32_t used() const { return used_; }
  // No number in use is beyond this. It falls again, so memory that could not be had is not asked for again.
  int32_t end() const { return static_cast<int32_t>(taken_.size()); }

  int32_t take() {
    while (lowest_ < end() && taken_[lowest_]) ++lowest_;
    if (lowest_ == end()) taken_.push_back(true);
    taken_[lowest_] = true;
    ++used_;
    return lowest_++;
  }

  void give_back(int32_t number) {
    taken_[number] = false;
    --used_;
    while (!taken_.empty() && !taken_.back()) taken_.pop_back();
    lowest_ = std::min({lowest_, number, end()});
  }

 private:
  std::vector<bool> taken_;
  int32_t used_ = 0;
  int32_t lowest_ = 0;  // none below it is free
};

}  // namespace hysparse
