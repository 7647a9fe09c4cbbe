#include "support/targets.h"

#include <cstdlib>
#include <iostream>

namespace hysparse::test {
namespace {

bool available(const std::string& name, Device device) {
  try {
    open_backend(device, {});
    return true;
  } catch (const Error& error) {
    const char* required = std::getenv("HYSPARSE_REQUIRE");
    if (error.kind() != ErrorKind::device || (required != nullptr && name == required)) throw;
    std::cerr << "Not testing " << name << ": " << error.what() << '\n';
    return false;
  }
}

}  // namespace

const std::vector<Target>& tuned_targets() {
  static const std::vector<Target> targets = [] {
    std::vector<Target> found;
    for (const auto& [name, device] :
         {std::pair<std::string, Device>{"cpu", Device::cpu}, {"cuda", Device::cuda}}) {
      if (!available(name, device)) continue;
      found.push_back({name + "_f32", device, {.precision = Precision::f32, .threads = 2}});
      found.push_back({name + "_bf16", device, {.precision = Precision::bf16, .threads = 1}});
      // On CUDA only bf16 has a second set of kernels.
      const Precision precision = device == Device::cuda ? Precision::bf16 : Precision::f32;
      found.push_back(
          {name + "_portable", device, {.precision = precision, .threads = 1, .portable_kernels = true}});
    }
    return found;
  }();
  return targets;
}

std::vector<Target> gpu_targets() {
  std::vector<Target> targets = tuned_targets();
  std::erase_if(targets, [](const Target& target) { return target.device != Device::cuda; });
  return targets;
}

std::vector<Target> exact_targets() {
  std::vector<Target> targets{{"reference", Device::reference, {.precision = Precision::f32}}};
  for (const Target& target : tuned_targets()) {
    if (target.options.precision == Precision::f32) targets.push_back(target);
  }
  return targets;
}

}  // namespace hysparse::test
