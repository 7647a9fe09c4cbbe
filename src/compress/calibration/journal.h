#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace hysparse::calibration {

// Measurements, kept in a file as they are made, so that a run that was cut off need not repeat them.
class Journal {
 public:
  using Values = std::vector<double>;

  // It uses only what runs of the same `circumstances` have left.
  Journal(std::filesystem::path path, const std::string& circumstances);

  // `measure` must return `count` values.
  const Values& recall(const std::string& subject, size_t count, const std::function<Values()>& measure);
  // How often it has had to measure.
  int measured() const { return measured_; }
  void discard();

 private:
  std::filesystem::path path_;
  uint64_t seed_;
  std::map<uint64_t, Values> known_;
  int measured_ = 0;
};

}  // namespace hysparse::calibration
