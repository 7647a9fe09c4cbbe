#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace hysparse::cpu {

// Working memory that starts on a cache line and only ever grows.
template <typename T>
class Scratch {
 public:
  // Growing loses the contents.
  T* reserve(int64_t count) {
    if (count > capacity_) {
      data_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
      capacity_ = count;
    }
    return data();
  }

  T* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Release {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Release> data_;
  int64_t capacity_ = 0;
};

}  // namespace hysparse::cpu
