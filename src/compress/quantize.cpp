#include "hysparse/quantize.h"

#include <unistd.h>

#include <set>

#include "checkpoint/checkpoint.h"
#include "checkpoint/tensor_store.h"
#include "compress/compressed_tensors.h"

namespace hysparse {
namespace {

namespace fs = std::filesystem;

// A folder that takes its name only once it is complete.
class DraftFolder {
 public:
  explicit DraftFolder(const fs::path& target) : target_(fs::weakly_canonical(fs::absolute(target))) {
    if (!target_.has_filename()) target_ = target_.parent_path();
    if (exists(target_) && !(is_directory(target_) && is_empty(target_))) {
      fail(ErrorKind::invalid_argument, target.string(), " already exists and is not an empty folder");
    }
    draft_ = concat(target_.string(), ".partial-", getpid());
    create_directories(draft_);
  }
  DraftFolder(const DraftFolder&) = delete;
  DraftFolder& operator=(const DraftFolder&) = delete;
  ~DraftFolder() {
    std::error_code ignored;
    remove_all(draft_, ignored);
  }

  const fs::path& path() const { return draft_; }
  void publish() const { rename(draft_, target_); }

 private:
  fs::path target_;
  fs::path draft_;
};

// One stored matrix, and the weights that its rows become. Fused experts become many.
struct Conversion {
  TensorPart source;
  std::vector<QuantizedWeight> weights;
};

// Transformers expects one size of group throughout, so take the largest that suits every matrix.
WeightFormats with_common_group(const Plan& plan, WeightFormats formats) {
  for (const TensorSpec& tensor : tensors_of(plan)) {
    const MatrixFormat format = format_for(tensor, formats, {});
    if (is_grouped(format)) formats.group_size = format.group;
  }
  return formats;
}

std::vector<Conversion> plan_conversions(const TensorStore& store, const Plan& plan,
                                         const WeightFormats& formats) {
  std::vector<Conversion> conversions;
  for (const TensorSpec& tensor : tensors_of(plan)) {
    const MatrixFormat format = format_for(tensor, formats, {});
    // Other readers want the vocabulary's matrices as floats.
    if (!format.quantized() || tensor.role == TensorRole::embedding) continue;
    for (const TensorPart& source : store.parts_of(tensor)) {
      Conversion& conversion = conversions.emplace_back(Conversion{source, {}});
      const bool fused = !source.name.ends_with(".weight");
      for (const TensorPart& part : fused ? split_experts(source.name, source.shape) : std::vector{source}) {
        conversion.weights.push_back({part.name, part.shape, format});
      }
    }
  }
  return conversions;
}

std::vector<SafetensorsWriter::Entry> kept_tensors(const Safetensors& files,
                                                   const std::vector<Conversion>& conversions) {
  std::set<std::string> converted;
  for (const Conversion& conversion : conversions) converted.insert(conversion.source.name);
  std::vector<SafetensorsWriter::Entry> kept;
  for (const auto& [name, tensor] : files.all()) {
    if (!converted.contains(name)) kept.push_back({name, tensor.dtype, tensor.dimensions, tensor.bytes});
  }
  return kept;
}

// The tokenizer, the chat template, the licence and so on.
void copy_companions(const fs::path& model, const fs::path& output) {
  const std::set<fs::path> weight_files{".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5"};
  for (const fs::directory_entry& entry : fs::directory_iterator(model)) {
    const std::string name = entry.path().filename().string();
    if (!entry.is_regular_file() || weight_files.contains(entry.path().extension())) continue;
    if (name != "config.json" && !name.ends_with(".index.json")) fs::copy_file(entry.path(), output / name);
  }
}

void write_config(const fs::path& path, const Json& config) {
  if (std::ofstream(path) << config.dump(2) << '\n' << std::flush) return;
  throw fs::filesystem_error("cannot write", path, {errno, std::generic_category()});
}

void write_checkpoint(const TensorStore& store, const std::vector<Conversion>& conversions,
                      const fs::path& folder, const QuantizeProgress& progress) {
  const std::vector<SafetensorsWriter::Entry> kept = kept_tensors(store.files(), conversions);
  std::vector<SafetensorsWriter::Entry> entries = kept;
  std::vector<QuantizedWeight> weights;
  for (const Conversion& conversion : conversions) {
    for (const QuantizedWeight& weight : conversion.weights) {
      weights.push_back(weight);
      for (const SafetensorsWriter::Entry& entry : entries_of(weight)) entries.push_back(entry);
    }
  }
  write_config(folder / "config.json",
               store.config().whole.with("quantization_config", describe_quantization(weights, kept)));

  SafetensorsWriter writer(folder / "model.safetensors", entries);
  const auto report = [&] {
    if (progress) progress(writer.written_bytes(), writer.total_bytes());
  };
  for (const SafetensorsWriter::Entry& entry : kept) {
    writer.write(entry.name, store.files().at(entry.name).data().get());
    report();
  }
  for (const Conversion& conversion : conversions) {
    const Matrix source = store.open(conversion.source).read();
    int64_t row = 0;
    for (const QuantizedWeight& weight : conversion.weights) {
      write_weight(writer, weight, convert_matrix(rows_of(source, row, weight.shape), weight.format));
      row += weight.shape.rows;
      report();
    }
  }
}

}  // namespace

void quantize_checkpoint(const std::string& model, const std::string& output, const WeightFormats& formats,
                         const QuantizeProgress& progress) {
  const Plan plan = describe_model(model).plan;
  const Checkpoint checked(model, plan);
  const TensorStore store(model);
  if (store.config().whole["quantization_config"]) {
    fail(ErrorKind::invalid_argument, model, " is already quantised; start from its original weights");
  }
  if (!store.config().family->extra_file.empty()) {
    fail(ErrorKind::invalid_argument, "the family ", store.config().family->model_type,
         " has no compressed-tensors layout; quantise it on loading instead");
  }
  const std::vector<Conversion> conversions = plan_conversions(store, plan, with_common_group(plan, formats));
  if (conversions.empty()) {
    fail(ErrorKind::invalid_argument, "these formats quantise none of the weights of ", model);
  }
  try {
    const DraftFolder folder(output);
    copy_companions(model, folder.path());
    write_checkpoint(store, conversions, folder.path(), progress);
    folder.publish();
  } catch (const fs::filesystem_error& error) {
    fail(ErrorKind::invalid_argument, "cannot write ", output, ": ", error.code().message());
  }
}

}  // namespace hysparse
