#include "compress/calibration/journal.h"

#include <fstream>
#include <iomanip>
#include <iterator>
#include <sstream>

#include "base/fail.h"
#include "base/integers.h"

namespace hysparse::calibration {
namespace {

// Of the format and of the methods. It is part of every key, so other versions' lines are passed over.
constexpr uint64_t kJournalVersion = 1;

}  // namespace

// A line is a key, its values and a semicolon, which one that was cut short lacks.
Journal::Journal(std::filesystem::path path, const std::string& circumstances)
    : path_(std::move(path)), seed_(hash_of(circumstances, kJournalVersion)) {
  std::ifstream file(path_);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    if (uint64_t key = 0; line.ends_with(';') && words >> key)
      known_[key] = Values(std::istream_iterator<double>(words), {});
  }
}

const Journal::Values& Journal::recall(const std::string& subject, size_t count,
                                       const std::function<Values()>& measure) {
  const uint64_t key = hash_of(subject, seed_);
  Values& values = known_[key];
  if (values.size() == count) return values;
  values = measure();
  ++measured_;
  std::ofstream file(path_, std::ios::app);
  file << '\n' << key << std::setprecision(17);
  for (const double value : values) file << ' ' << value;
  if (!(file << " ;").flush()) fail(ErrorKind::invalid_argument, "cannot write ", path_.string());
  return values;
}

void Journal::discard() { remove(path_); }

}  // namespace hysparse::calibration
