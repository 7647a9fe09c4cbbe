#pragma once

#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

namespace hysparse {

// Writes a safetensors file one tensor at a time, in any order, so that the whole is never in memory.
class SafetensorsWriter {
 public:
  struct Entry {
    std::string name;
    std::string dtype;
    Dimensions dimensions;
    int64_t bytes = 0;
  };

  SafetensorsWriter(std::filesystem::path path, std::vector<Entry> entries);

  // Takes as many bytes as the entry of that name declared.
  void write(const std::string& name, const void* data);

  int64_t written_bytes() const { return written_bytes_; }
  int64_t total_bytes() const { return total_bytes_; }

 private:
  struct Place {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  void put(int64_t offset, const void* data, int64_t bytes);

  std::filesystem::path path_;
  std::ofstream file_;
  std::map<std::string, Place> places_;
  int64_t data_start_ = 0;
  int64_t written_bytes_ = 0;
  int64_t total_bytes_ = 0;
};

}  // namespace hysparse
