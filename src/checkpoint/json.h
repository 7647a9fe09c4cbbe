#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "base/fail.h"

namespace hysparse {

// An immutable JSON value that knows where it stands, so that every error names its file and key.
// A missing key reads as null, and null as absent.
class Json {
 public:
  Json();
  static Json parse(std::string_view text, const std::string& origin);
  static Json adopt(nlohmann::json value, const std::string& origin);
  static Json load(const std::filesystem::path& file);
  static Json string(const std::string& text);

  explicit operator bool() const;
  bool is_list() const;
  bool is_object() const;
  bool is_number() const;
  bool has(const std::string& key) const;  // even if it is null

  Json operator[](const std::string& key) const;
  Json operator[](const char* key) const { return (*this)[std::string(key)]; }
  Json or_else(const Json& other) const { return *this || !other ? *this : other; }
  std::vector<Json> items() const;
  int length() const;
  Json item(int index) const;
  std::vector<std::string> keys() const;

  int64_t integer(int64_t lowest, int64_t highest) const;
  int size(int highest = kLargestSize) const { return static_cast<int>(integer(1, highest)); }
  int size_or(int fallback, int highest = kLargestSize) const { return *this ? size(highest) : fallback; }
  int count_or(int fallback) const { return *this ? static_cast<int>(integer(0, kLargestSize)) : fallback; }
  double number() const;
  double number_or(double fallback) const { return *this ? number() : fallback; }
  double positive() const;
  double positive_or(double fallback) const { return *this ? positive() : fallback; }
  bool flag_or(bool fallback) const;
  std::string text() const;
  std::string text_or(const std::string& fallback) const { return *this ? text() : fallback; }
  // The index of this string among `names`. Any other is refused by name.
  int choice(const std::vector<std::string_view>& names) const;

  // A copy of this object with one key set.
  Json with(const std::string& key, const Json& value) const;
  std::string dump(int indent = -1) const;

  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    refuse_with(concat(parts...));
  }
  // Refuses a feature, unless it is absent, false, zero or empty.
  void require_unset() const;
  // Refuses a format's version that is newer than this program's.
  void require_version(int newest) const;

 private:
  static constexpr int kLargestSize = 1 << 24;

  Json child(const nlohmann::json& value, const std::string& step) const;
  void expect(bool satisfied, const std::string& kind) const;
  std::string excerpt() const;
  [[noreturn]] void refuse_with(const std::string& problem) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string origin_;
  std::string path_;
};

// Text from a file, made safe for a one-line message.
std::string printable(const std::string& text);

}  // namespace hysparse
