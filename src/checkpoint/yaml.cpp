#include "checkpoint/yaml.h"

#include <yaml-cpp/yaml.h>

#include <cmath>
#include <iomanip>
#include <set>
#include <utility>

#include "checkpoint/mapped_file.h"

namespace hysparse {
namespace {

constexpr size_t kLargestYaml = 1 << 20;
constexpr int kDeepestYaml = 16;

class YamlToJson {
 public:
  explicit YamlToJson(std::string origin) : origin_(std::move(origin)) {}

  std::string text;

  void add(const YAML::Node& node, int depth) {  // NOLINT(misc-no-recursion): the depth is limited
    // Aliases can repeat a part without end.
    if (depth > kDeepestYaml || text.size() > 4 * kLargestYaml)
      fail(ErrorKind::invalid_argument, origin_, " is nested too deeply, or repeats too much");
    if (!node.IsMap() && !node.IsSequence()) {
      text += scalar(node);
      return;
    }
    std::set<std::string> keys;
    const char* separator = "";
    text += node.IsMap() ? '{' : '[';
    for (const auto& item : node) {
      text += std::exchange(separator, ",");
      if (node.IsMap()) {
        const std::string& key = item.first.Scalar();
        if (!keys.insert(key).second)
          fail(ErrorKind::invalid_argument, origin_, ": the key ", printable(key), " stands twice");
        text += Json::string(key).dump() + ':';
      }
      add(node.IsMap() ? item.second : static_cast<const YAML::Node&>(item), depth + 1);
    }
    text += node.IsMap() ? '}' : ']';
  }

 private:
  static std::string scalar(const YAML::Node& node) {
    if (!node.IsScalar()) return "null";
    const bool quoted = node.Tag() == "!";
    if (double number = 0; !quoted && YAML::convert<double>::decode(node, number) && std::isfinite(number))
      return concat(std::setprecision(17), number);
    if (bool flag = false; !quoted && YAML::convert<bool>::decode(node, flag)) return flag ? "true" : "false";
    return Json::string(node.Scalar()).dump();
  }

  std::string origin_;
};

}  // namespace

Json load_yaml(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  if (mapped.text().size() > kLargestYaml) fail(ErrorKind::invalid_argument, file.string(), " is over 1 MiB");
  YamlToJson converter(file.string());
  try {
    converter.add(YAML::Load(std::string(mapped.text())), 0);
  } catch (const YAML::Exception& error) {
    fail(ErrorKind::invalid_argument, file.string(), ", line ", error.mark.line + 1, ": ",
         printable(error.msg));
  }
  return Json::parse(converter.text, file.string());
}

}  // namespace hysparse
