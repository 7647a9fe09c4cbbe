#include "compress/rewrite.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <set>

#include "base/rearranging.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/stored_sparse.h"
#include "compress/mixture_tensors.h"
#include "compress/sparse_tensors.h"

namespace hysparse {
namespace {

namespace fs = std::filesystem;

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

std::vector<SafetensorsWriter::Entry> entries_for(const NewWeight& weight) {
  if (weight.format.sparse()) return sparse_entries_of(weight);
  if (weight.format.subgroup != 0) return mixture_entries_of(weight);
  if (weight.format.quantized()) return entries_of(weight);
  const DType type = weight.format.type;
  const char* dtype = type == DType::f32 ? "F32" : type == DType::f16 ? "F16" : "BF16";
  return {
      {weight.name, dtype, {weight.shape.rows, weight.shape.cols}, bytes_of(type, weight.shape.elements())}};
}

void write_matrix(SafetensorsWriter& writer, const NewWeight& weight, const Matrix& matrix) {
  if (weight.format.sparse()) return write_sparse_weight(writer, weight, matrix);
  if (weight.format.subgroup != 0) return write_mixture_weight(writer, weight, matrix);
  if (weight.format.quantized()) return write_weight(writer, weight, matrix);
  writer.write(weight.name, matrix.data.get());
}

void write_files(const TensorStore& store, Json config, const std::vector<Conversion>& conversions,
                 const fs::path& folder, const QuantizeProgress& progress) {
  const std::vector<SafetensorsWriter::Entry> kept = kept_tensors(store.files(), conversions);
  std::vector<SafetensorsWriter::Entry> entries = kept;
  std::vector<NewWeight> quantized;
  for (const Conversion& conversion : conversions) {
    for (const NewWeight& weight : conversion.weights) {
      if (weight.format.quantized() && !weight.format.sparse()) quantized.push_back(weight);
      for (const SafetensorsWriter::Entry& entry : entries_for(weight)) entries.push_back(entry);
    }
  }
  const bool mixed =
      std::ranges::any_of(quantized, [](const NewWeight& each) { return each.format.subgroup != 0; });
  if (!quantized.empty())
    config = config.with("quantization_config",
                         mixed ? describe_mixture() : describe_quantization(quantized, kept));
  write_config(folder / "config.json", config);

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
    for (const NewWeight& weight : conversion.weights) {
      write_matrix(writer, weight,
                   conversion.make ? conversion.make(source)
                                   : convert_matrix(rows_of(source, row, weight.shape), weight.format));
      row += weight.shape.rows;
      report();
    }
  }
}

constexpr std::string_view kDraftSuffix = ".partial-";

// A draft is locked for as long as its writer lives, so one that can be locked was left by a kill.
void remove_abandoned_drafts(const fs::path& target) {
  const std::string prefix = concat(target.filename().string(), kDraftSuffix);
  for (const fs::directory_entry& entry : fs::directory_iterator(target.parent_path())) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix) || name.size() == prefix.size() ||
        name.find_first_not_of("0123456789", prefix.size()) != std::string::npos) {
      continue;
    }
    const int folder = open(entry.path().c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0) continue;
    if (std::error_code ignored; flock(folder, LOCK_EX | LOCK_NB) == 0) remove_all(entry.path(), ignored);
    close(folder);
  }
}

template <typename Action>
void blaming(const std::string& output, Action action) {
  try {
    action();
  } catch (const fs::filesystem_error& error) {
    fail(ErrorKind::invalid_argument, "cannot write ", output, ": ", error.code().message());
  }
}

}  // namespace

TensorStore open_original_weights(const std::string& model) {
  if (gguf::is_gguf(model))
    fail(ErrorKind::invalid_argument, model, " is a GGUF; start from the folder of its original weights");
  TensorStore store(model);
  if (store.config().whole["quantization_config"]) {
    fail(ErrorKind::invalid_argument, model, " is already quantised; start from its original weights");
  }
  if (store.config().whole[kSparsityKey]) {
    fail(ErrorKind::invalid_argument, model, " is already pruned; start from its original weights");
  }
  return store;
}

WeightFormats with_common_group(const Plan& plan, WeightFormats formats) {
  if (formats.group_size == 0) return formats;
  for (const TensorSpec& tensor : tensors_of(plan)) {
    const MatrixFormat format = format_for(tensor, formats, {});
    if (is_grouped(format)) formats.group_size = format.group;
  }
  return formats;
}

std::vector<Conversion> plan_quantization(const TensorStore& store, const Plan& plan,
                                          const WeightFormats& formats) {
  std::vector<Conversion> conversions;
  std::set<std::string> sources;  // one may hold several of the plan's tensors
  for (const TensorSpec& tensor : tensors_of(plan)) {
    const MatrixFormat format = format_for(tensor, formats, {});
    // Fewer readers take the vocabulary's matrices quantised, but a mixture cannot keep to its size
    // otherwise.
    const bool mixes = formats.dense == Quantization::int4 && formats.group_size == 0;
    if (!format.quantized() || (tensor.role == TensorRole::embedding && !mixes)) continue;
    if (tensor.role == TensorRole::experts && store.source_of(tensor).rearrange) {
      fail(ErrorKind::invalid_argument, "the experts of ", store.config().family->model_type,
           " have no compressed-tensors layout; quantise them on loading instead");
    }
    for (const TensorPart& source : store.parts_of(tensor)) {
      if (!sources.insert(source.name).second) continue;
      Conversion& conversion = conversions.emplace_back(Conversion{source, {}});
      const bool fused = !source.name.ends_with(".weight");
      for (const TensorPart& part : fused ? split_experts(source.name, source.shape) : std::vector{source}) {
        MatrixFormat own = format;
        if (format.group == tensor.shape.cols && !is_grouped(format)) own.group = part.shape.cols;
        conversion.weights.push_back({part.name, part.shape, own});
      }
    }
  }
  return conversions;
}

DraftCheckpoint::DraftCheckpoint(std::string output) : output_(std::move(output)) {
  blaming(output_, [&] {
    target_ = fs::weakly_canonical(fs::absolute(output_));
    if (!target_.has_filename()) target_ = target_.parent_path();
    if (exists(target_) && !(is_directory(target_) && is_empty(target_))) {
      fail(ErrorKind::invalid_argument, output_, " already exists and is not an empty folder");
    }
    create_directories(target_.parent_path());
    remove_abandoned_drafts(target_);
    draft_ = concat(target_.string(), kDraftSuffix, getpid());
    create_directory(draft_);
    lock_ = open(draft_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    flock(lock_, LOCK_EX);
  });
}

DraftCheckpoint::~DraftCheckpoint() {
  std::error_code ignored;
  remove_all(draft_, ignored);
  close(lock_);
}

void DraftCheckpoint::publish(const std::string& model, const TensorStore& store, const Json& config,
                              const std::vector<Conversion>& conversions,
                              const QuantizeProgress& progress) const {
  blaming(output_, [&] {
    copy_companions(model, draft_);
    write_files(store, config, conversions, draft_, progress);
    rename(draft_, target_);
  });
}

}  // namespace hysparse
