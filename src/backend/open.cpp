#include <dlfcn.h>

#include <filesystem>

#include "backend/backend.h"
#include "backend/reference/reference.h"
#include "base/fail.h"

namespace hysparse {
namespace {

std::filesystem::path module_folder() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&module_folder), &library);
  return std::filesystem::absolute(library.dli_fname).parent_path();
}

std::unique_ptr<Backend> open_module(const std::string& name, const BackendOptions& options) {
  static const std::filesystem::path folder = module_folder();
  const auto path = folder / ("libhysparse_" + name + ".so");
  if (!std::filesystem::exists(path))
    fail(ErrorKind::device, "hysparse was built without its ", name, " back end");
  // Never closed: errors and buffers that it made may outlive the back end.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* create = module != nullptr ? dlsym(module, "hysparse_create_backend") : nullptr;
  if (create == nullptr) {
    const std::string why = dlerror();
    fail(ErrorKind::device, "cannot load the ", name, " back end: ", why,
         why.starts_with("libcublas") ? "; install CUDA's cuBLAS, or the extra hysparse[cuda13] or [cuda12]"
                                      : "");
  }
  return std::unique_ptr<Backend>(reinterpret_cast<decltype(&hysparse_create_backend)>(create)(options));
}

}  // namespace

std::unique_ptr<Backend> open_backend(Device device, const BackendOptions& options,
                                      std::string* why_not_cuda) {
  switch (device) {
    case Device::reference: return std::make_unique<ReferenceBackend>(options);
    case Device::cpu: return open_module("cpu", options);
    case Device::cuda: return open_module("cuda", options);
    case Device::automatic: break;
  }
  try {
    return open_module("cuda", options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::device) throw;
    if (why_not_cuda != nullptr) *why_not_cuda = error.what();
    return open_module("cpu", options);
  }
}

}  // namespace hysparse
