// Safetensors files and folders: whole, sharded and broken.
#include <algorithm>
#include <fstream>

#include "checkpoint/stored_matrix.h"
#include "folders.h"

namespace hysparse {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr const char* kCase = "cases/hysparse2";
constexpr const char* kVictim = "model.layers.1.self_attn.q_proj.weight";

RawTensor& victim(std::vector<RawTensor>& tensors) {
  return *std::ranges::find(tensors, kVictim, &RawTensor::name);
}

void shard(const Folder& folder) {
  std::vector<RawTensor> shards[2];
  std::string places;
  int index = 0;
  for (const RawTensor& tensor : folder.tensors()) {
    places += concat(index == 0 ? "\"" : ",\"", tensor.name, "\": \"part", index % 2, ".safetensors\"");
    shards[index++ % 2].push_back(tensor);
  }
  std::filesystem::remove(folder.path("model.safetensors"));
  folder.write_tensors(shards[0], "part0.safetensors");
  folder.write_tensors(shards[1], "part1.safetensors");
  folder.write("model.safetensors.index.json", concat(R"({"weight_map": {)", places, "}}"));
}

uint64_t fingerprint_of(const Folder& folder, const std::string& rope_scaling = "") {
  return Checkpoint(folder.path(), describe_model(folder.path(), rope_scaling).plan).fingerprint();
}

TEST(Files, ShardsHoldTheSameTensors) {
  const Folder folder(kCase);
  const std::vector<Matrix> whole = read_all(folder.path());
  const uint64_t fingerprint = fingerprint_of(folder);
  shard(folder);
  const std::vector<Matrix> sharded = read_all(folder.path());
  for (size_t index = 0; index < whole.size(); ++index) {
    EXPECT_EQ(floats_of(sharded[index]), floats_of(whole[index]));
  }
  EXPECT_EQ(fingerprint_of(folder), fingerprint);
}

TEST(Files, BrokenIndexNamesTheShard) {
  const Folder folder(kCase);
  shard(folder);
  folder.write_tensors({}, "part1.safetensors");
  EXPECT_THAT(load_error(folder), AllOf(HasSubstr("part1.safetensors: tensor model."), HasSubstr("missing")));
  std::filesystem::remove(folder.path("part1.safetensors"));
  EXPECT_THAT(load_error(folder), HasSubstr("part1.safetensors: No such file"));
  folder.write("model.safetensors.index.json", R"({"weight_map": {"a": "../part0.safetensors"}})");
  EXPECT_THAT(load_error(folder), HasSubstr("in the same folder"));
}

TEST(Files, OnlyTiedEmbeddingsNeedNoHead) {
  const Folder folder("families/qwen3");
  EXPECT_EQ(load_error(folder), "");
  folder.configure(R"("tie_word_embeddings": false)");
  EXPECT_THAT(load_error(folder), HasSubstr("model.safetensors: tensor lm_head.weight is missing"));
}

TEST(Files, BadTensorIsNamedWithItsFile) {
  const std::vector<std::pair<std::function<void(RawTensor&)>, const char*>> faults{
      {[](RawTensor& tensor) { tensor.name = "other"; }, "is missing"},
      {[](RawTensor& tensor) { std::ranges::reverse(tensor.dimensions); },
       "[32, 128], but the model's settings imply [128, 32]"},
      {[](RawTensor& tensor) { tensor.bytes.pop_back(); }, "but its shape and type need"},
      {[](RawTensor& tensor) { tensor.dtype = "F8_E5M2"; }, "F8_E5M2, which is not supported"},
      {[](RawTensor& tensor) {
         tensor = {kVictim, "I8", {128, 32}, std::string(4096, 1)};
       },
       "no quantization_config"},
  };
  for (const auto& [damage, message] : faults) {
    const Folder folder(kCase);
    std::vector<RawTensor> tensors = folder.tensors();
    damage(victim(tensors));
    folder.write_tensors(tensors);
    EXPECT_THAT(error_of([&] { Checkpoint(folder.path(), folder.plan()); }),
                AllOf(HasSubstr("model.safetensors"), HasSubstr(kVictim), HasSubstr(message)));
  }
}

TEST(Files, CutOffFileIsNamed) {
  const Folder folder(kCase);
  const std::string whole = folder.read("model.safetensors");
  for (const size_t size :
       {size_t{0}, size_t{5}, size_t{8}, size_t{100}, whole.size() / 2, whole.size() - 1}) {
    folder.write("model.safetensors", whole.substr(0, size));
    EXPECT_THAT(load_error(folder), AllOf(HasSubstr("model.safetensors"), HasSubstr("cut off"))) << size;
  }
  EXPECT_THAT(load_error(folder), HasSubstr("tensor "));
}

TEST(Files, GitLfsPointerIsRecognised) {
  const Folder folder(kCase);
  folder.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n");
  EXPECT_THAT(load_error(folder), HasSubstr("model.safetensors is a Git LFS pointer"));
}

TEST(Files, MalformedHeadersAreRefused) {
  const auto entry = [](const char* shape, const char* offsets) {
    return concat(R"({"a\nb": {"dtype": "F32", "shape": )", shape, R"(, "data_offsets": )", offsets, "}}");
  };
  const Folder folder;
  for (const std::string& header : std::vector<std::string>{
           "[1]", "{", "\xff\n", R"({"a": 1})", R"({"a": {}})", entry("[1]", "[4, 0]"),
           entry("[1]", "[-4, 0]"), entry("[1]", "[0]"), entry("[-1]", "[0, 4]"), entry("[1.5]", "[0, 4]"),
           entry("[1e999]", "[0, 4]"), entry("[1]", "[18446744073709551611, 18446744073709551615]"),
           entry("[1]", "[9223372036854775803, 9223372036854775807]"),
           entry("[1073741824, 1073741824, 4]", "[0, 0]"),
           std::string(100000, '[') + std::string(100000, ']')}) {
    folder.write_safetensors(header, "12345678");
    EXPECT_THAT(error_of([&] { Safetensors{folder.path()}; }), HasSubstr("model.safetensors"))
        << header.substr(0, 99);
  }
  folder.write("model.safetensors", raw_bytes<uint64_t>({UINT64_MAX, 0}));
  EXPECT_THAT(error_of([&] { Safetensors{folder.path()}; }), HasSubstr("not a safetensors file"));
}

// Any other exception, or a sanitiser's report, fails the test.
TEST(Files, RandomDamageToAHeaderLoadsOrIsRefused) {
  const Folder folder("families/llama-compressed");
  const std::string whole = folder.read("model.safetensors");
  const size_t header_size = whole.find("}}");
  int refused = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    std::string damaged = whole;
    damaged[random_bits(seed, 0) % header_size] = "0189-,[]\"F"[random_bits(seed, 1) % 10];
    folder.write("model.safetensors", damaged);
    refused += load_error(folder).empty() ? 0 : 1;
  }
  EXPECT_GT(refused, 100);
}

TEST(Files, FingerprintFollowsWeightsConfigAndRotation) {
  const Folder folder("families/mistral");
  const uint64_t original = fingerprint_of(folder);
  EXPECT_NE(fingerprint_of(folder, R"({"rope_type": "linear", "factor": 2})"), original);
  std::vector<RawTensor> tensors = folder.tensors();
  victim(tensors).bytes.back() ^= 1;
  folder.write_tensors(tensors);
  const uint64_t edited = fingerprint_of(folder);
  EXPECT_NE(edited, original);
  folder.configure(R"("sliding_window": 17)");
  EXPECT_NE(fingerprint_of(folder), edited);
}

int64_t resident_kilobytes(const std::string& file) {
  std::ifstream maps("/proc/self/smaps");
  std::string word;
  while (maps >> word && !word.ends_with(file)) continue;
  while (maps >> word && word != "Rss:") continue;
  int64_t kilobytes = -1;
  maps >> kilobytes;
  return kilobytes;
}

TEST(Files, DroppedMatrixLeavesMemory) {
  const Folder folder;
  folder.write_tensors({{"big", "F32", {1024, 2048}, std::string(8 << 20, 1)}});
  const Safetensors files(folder.path());
  {
    const Matrix matrix = open_matrix(files, {}, "big", {1024, 2048}).read();
    EXPECT_GT(floats_of(matrix).back(), 0);
    EXPECT_GE(resident_kilobytes(folder.path("model.safetensors")), 8192);
  }
  EXPECT_LT(resident_kilobytes(folder.path("model.safetensors")), 1024);
}

}  // namespace
}  // namespace hysparse
