#include "checkpoint/unsupported.h"

#include <set>

#include "checkpoint/json.h"

namespace hysparse {

void refuse_other_forms(const std::filesystem::path& model) {
  namespace fs = std::filesystem;
  const auto refuse = [&](const auto&... parts) {
    fail(ErrorKind::checkpoint, model.string(), " ", parts...);
  };
  const char* pickle =
      "which is not supported. Take its safetensors or a GGUF, or load it in Transformers and call "
      "save_pretrained";
  std::error_code ignored;
  if (!is_directory(model, ignored)) {
    const fs::path kind = model.extension();
    if (kind == ".bin" || kind == ".pt" || kind == ".pth")
      refuse("is a PyTorch pickle or a GGML file from before GGUF, ", pickle);
    if (kind == ".safetensors") refuse("is one file of a checkpoint; give its folder");
    return;
  }
  std::set<fs::path> kinds;
  std::set<std::string> ggufs;
  for (const fs::directory_entry& entry : fs::directory_iterator(model, ignored)) {
    kinds.insert(entry.path().extension());
    if (entry.path().extension() == ".gguf") ggufs.insert(entry.path().filename());
  }
  if (exists(model / "adapter_config.json", ignored) && !exists(model / "config.json", ignored))
    refuse("is a LoRA adapter, not a model. Give it as --lora, and its base as --model");
  if (exists(model / "student.json", ignored))
    refuse("is a student. Give it as `student`, and its teacher as `model`");
  if (kinds.contains(".safetensors")) return;
  std::string names;
  for (const std::string& name : ggufs) names += concat(names.empty() ? "" : ", ", printable(name));
  if (!names.empty()) refuse("is a folder of GGUF files; give one of them: ", names);
  if (kinds.contains(".bin") || kinds.contains(".pth"))
    refuse("has its weights only as PyTorch pickles (.bin), ", pickle);
}

}  // namespace hysparse
