#include "checkpoint/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/mapped_file.h"

namespace hysparse {
namespace {

using Value = nlohmann::json;

const Value& null_value() {
  static const Value null;
  return null;
}

// Copying and printing recurse, so depth must be bounded.
bool nests_within(const Value& value, int depth) {
  if (!value.is_structured()) return true;
  return depth > 0 && std::all_of(value.begin(), value.end(),
                                  [&](const Value& item) { return nests_within(item, depth - 1); });
}

}  // namespace

Json::Json() : value_(std::make_shared<Value>()) {}

Json Json::parse(std::string_view text, const std::string& origin) {
  Json json;
  json.origin_ = origin;
  try {
    json.value_ = std::make_shared<Value>(Value::parse(text));
  } catch (const Value::exception& error) {
    const std::string cause = error.what();
    json.refuse("is not valid JSON: ", printable(cause.substr(cause.find(']') + 2)));
  }
  if (!nests_within(*json.value_, 64)) json.refuse("is nested too deeply");
  return json;
}

Json Json::adopt(Value value, const std::string& origin) {
  Json json;
  json.origin_ = origin;
  json.value_ = std::make_shared<Value>(std::move(value));
  return json;
}

Json Json::load(const std::filesystem::path& file) { return parse(MappedFile(file).text(), file.string()); }

Json Json::string(const std::string& text) {
  Json json;
  json.value_ = std::make_shared<Value>(text);
  return json;
}

Json::operator bool() const { return !value_->is_null(); }
bool Json::is_list() const { return value_->is_array(); }
bool Json::is_object() const { return value_->is_object(); }
bool Json::is_number() const { return value_->is_number(); }
bool Json::has(const std::string& key) const { return value_->contains(key); }

Json Json::child(const Value& value, const std::string& step) const {
  Json json = *this;
  json.value_ = {value_, &value};
  json.path_ += step;
  return json;
}

Json Json::operator[](const std::string& key) const {
  if (*this) expect(is_object(), "an object");
  return child(has(key) ? value_->at(key) : null_value(), path_.empty() ? key : "." + key);
}

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  for (int index = 0, count = length(); index < count; ++index) items.push_back(item(index));
  return items;
}

int Json::length() const {
  expect(is_list(), "a list");
  return static_cast<int>(value_->size());
}

Json Json::item(int index) const { return child(value_->at(index), "[" + std::to_string(index) + "]"); }

std::vector<std::string> Json::keys() const {
  if (*this) expect(is_object(), "an object");
  std::vector<std::string> keys;
  for (auto entry = value_->begin(); entry != value_->end(); ++entry) keys.push_back(entry.key());
  return keys;
}

int64_t Json::integer(int64_t lowest, int64_t highest) const {
  const bool whole = value_->is_number_integer() &&
                     !(value_->is_number_unsigned() && value_->get<uint64_t>() > uint64_t{INT64_MAX});
  const int64_t value = whole ? value_->get<int64_t>() : 0;
  if (!whole || value < lowest || value > highest) {
    expect(false, concat("a whole number from ", lowest, " to ", highest));
  }
  return value;
}

double Json::number() const {
  expect(is_number(), "a number");
  return value_->get<double>();
}

double Json::positive() const {
  expect(number() > 0, "above zero");
  return number();
}

bool Json::flag_or(bool fallback) const {
  if (!*this) return fallback;
  expect(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

std::string Json::text() const {
  expect(value_->is_string(), "a string");
  return value_->get<std::string>();
}

int Json::choice(const std::vector<std::string_view>& names) const {
  const auto found = std::find(names.begin(), names.end(), text());
  if (found != names.end()) return static_cast<int>(found - names.begin());
  std::string known;
  for (const std::string_view name : names) known.append(known.empty() ? "" : ", ").append(name);
  refuse(excerpt(), " is not supported (supported: ", known, ")");
}

Json Json::with(const std::string& key, const Json& value) const {
  if (*this) expect(is_object(), "an object");
  auto copy = std::make_shared<Value>(*value_);
  (*copy)[key] = *value.value_;
  Json json = *this;
  json.value_ = copy;
  return json;
}

std::string Json::dump(int indent) const {
  return value_->dump(indent, ' ', false, Value::error_handler_t::replace);
}

void Json::require_version(int newest) const {
  if (size() > newest) refuse(size(), " needs a newer hysparse; this one reads version ", newest);
}

void Json::require_unset() const {
  if (value_->empty() || *value_ == false || *value_ == 0) return;
  refuse(excerpt(), " is not supported");
}

void Json::expect(bool satisfied, const std::string& kind) const {
  if (satisfied) return;
  if (!*this) refuse("is missing; it must be ", kind);
  refuse("must be ", kind, ", not ", excerpt());
}

std::string Json::excerpt() const {
  return value_->dump(-1, ' ', true, Value::error_handler_t::replace).substr(0, 80);
}

void Json::refuse_with(const std::string& problem) const {
  fail(ErrorKind::checkpoint, origin_, path_.empty() ? "" : ": ", printable(path_), " ", problem);
}

std::string printable(const std::string& text) {
  const std::string escaped = Value(text.substr(0, 200)).dump(-1, ' ', true, Value::error_handler_t::replace);
  return escaped.substr(1, escaped.size() - 2);
}

}  // namespace hysparse
