#include "folders.h"

#include <cstdlib>
#include <fstream>

namespace hysparse {

Folder::Folder(const std::string& original) {
  std::string name = std::filesystem::temp_directory_path() / "hysparse-XXXXXX";
  root_ = mkdtemp(name.data());
  if (!original.empty()) std::filesystem::copy("tests/data/" + original, root_);
}

Folder::~Folder() { remove_all(root_); }

std::string Folder::read(const std::string& file) const { return std::string(MappedFile(path(file)).text()); }

void Folder::write(const std::string& file, const std::string& bytes) const {
  std::filesystem::remove(path(file));
  std::ofstream(path(file), std::ios::binary) << bytes;
}

void Folder::configure(const std::string& members) const {
  Json config = Json::load(path("config.json"));
  const Json changes = Json::parse(concat("{", members, "}"), "the test");
  for (const std::string& key : changes.keys()) config = config.with(key, changes[key]);
  write("config.json", config.dump());
}

std::vector<RawTensor> Folder::tensors() const {
  const Safetensors files(root_);
  std::vector<RawTensor> tensors;
  for (const auto& [name, tensor] : files.all()) {
    tensors.push_back({name, tensor.dtype, tensor.dimensions,
                       std::string(tensor.file->text().substr(tensor.offset, tensor.bytes))});
  }
  return tensors;
}

void Folder::write_tensors(const std::vector<RawTensor>& tensors, const std::string& file) const {
  std::string header = R"({"__metadata__": {})";
  std::string data;
  for (const RawTensor& tensor : tensors) {
    header += concat(",\"", tensor.name, R"(": {"dtype": ")", tensor.dtype, R"(", "shape": )",
                     list_of(tensor.dimensions), R"(, "data_offsets": [)", data.size(), ",",
                     data.size() + tensor.bytes.size(), "]}");
    data += tensor.bytes;
  }
  write_safetensors(header + "}", data, file);
}

void Folder::write_safetensors(const std::string& header, const std::string& data,
                               const std::string& file) const {
  write(file, raw_bytes<uint64_t>({header.size()}) + header + data);
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), testing::Not(testing::HasSubstr("\n")));
    return error.what();
  }
  return "";
}

std::string load_error(const Folder& folder) {
  return error_of([&] { read_all(folder.path()); });
}

std::vector<Matrix> read_all(const std::string& folder) {
  const Checkpoint checkpoint(folder, describe_model(folder).plan);
  std::vector<Matrix> matrices;
  for (const TensorSpec& tensor : tensors_of(checkpoint.plan())) {
    matrices.push_back(checkpoint.read(tensor));
    EXPECT_EQ(matrices.back().shape, tensor.shape) << tensor.name;
  }
  return matrices;
}

}  // namespace hysparse
