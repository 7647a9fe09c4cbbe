// Quantised checkpoints, read and written. Files from other writers are under tests/data/families.
#include "hysparse/quantize.h"

#include <cmath>
#include <numeric>

#include "checkpoint/stored_matrix.h"
#include "folders.h"

namespace hysparse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr WeightFormats kInt8{Quantization::int8, Quantization::int8};

// FP8 ones, so that the values read are the scales.
std::vector<RawTensor> ones(const std::string& name, int64_t rows, int64_t cols, const Dimensions& grid,
                            const std::vector<float>& scales) {
  return {{name, "F8_E4M3", {rows, cols}, std::string(rows * cols, 0x38)},
          {name + "_scale_inv", "F32", grid, raw_bytes(scales)}};
}

TEST(Blocks, MayBeRaggedAtBothEdges) {
  const Folder folder;
  folder.write_tensors(ones("w", 3, 3, {2, 2}, {1, 2, 3, 4}));
  const Safetensors files(folder.path());
  EXPECT_THAT(floats_of(open_matrix(files, {true, 2, 2}, "w", {3, 3}).read()),
              ElementsAre(1, 1, 2, 1, 1, 2, 3, 3, 4));
  EXPECT_THAT(error_of([&] {
                open_matrix(files, {true, 2, 4}, "w", {3, 3});
              }),
              HasSubstr("w_scale_inv has the shape"));
}

TEST(Blocks, FollowHeadsThatWereQuantisedFused) {
  std::vector<RawTensor> tensors = ones("k", 6, 1, {4, 1}, {1, 2, 3, 4});
  for (const RawTensor& tensor : ones("v", 4, 1, {2, 1}, {5, 6})) tensors.push_back(tensor);
  const Folder folder;
  folder.write_tensors(tensors);
  const Safetensors files(folder.path());
  const auto read = [&](const char* name, int rows) {
    return floats_of(open_matrix(files, {true, 2, 2}, name, {rows, 1}, {"k", 2, 3}).read());
  };
  EXPECT_THAT(read("k", 6), ElementsAre(1, 1, 2, 3, 3, 4));
  EXPECT_THAT(read("v", 4), ElementsAre(2, 5, 4, 6));
}

TEST(Quantize, WritesWhatQuantisingOnLoadGives) {
  using enum Quantization;
  for (const char* name : {"cases/hysparse2", "cases/odd-gated", "families/gemma3-multimodal"}) {
    for (const WeightFormats& formats :
         {WeightFormats{int4, int4, 32}, {fp8, int4, 32}, {int8, fp8}, {int4, int4}}) {
      const Folder source(name);
      const Folder output;
      quantize_checkpoint(source.path(), output.path(), formats);
      const std::vector<Matrix> before = read_all(source.path());
      const std::vector<Matrix> after = read_all(output.path());
      const std::vector<TensorSpec> tensors = tensors_of(source.plan());
      for (size_t index = 0; index < tensors.size(); ++index) {
        const bool kept = tensors[index].role == TensorRole::embedding &&
                          (formats.dense != int4 || formats.group_size != 0);
        const MatrixFormat format =
            format_for(tensors[index], kept ? WeightFormats{} : formats, before[index].format);
        EXPECT_EQ(after[index].format, format) << tensors[index].name;
        ASSERT_EQ(floats_of(after[index]), floats_of(convert_matrix(before[index], format)))
            << tensors[index].name;
      }
    }
  }
}

TEST(Quantize, UsesOneSizeOfGroup) {
  const Folder output;
  quantize_checkpoint("tests/data/families/qwen3", output.path(),
                      {.dense = Quantization::int4, .group_size = 128});
  const Json groups = Json::load(output.path("config.json"))["quantization_config"]["config_groups"];
  ASSERT_THAT(groups.keys(), ElementsAre("group_0"));
  EXPECT_EQ(groups["group_0"]["weights"]["group_size"].size(), 64);
}

TEST(Quantize, TheSearchLosesLessThanPlainRounding) {
  const Matrix source = random_matrix({64, 256}, {}, 1, 3);
  std::vector<float> values = floats_of(source);
  for (float& value : values) value *= std::fabs(value);  // with tails, as weights have
  const auto loss = [&](MatrixFormat format) {
    return std::transform_reduce(
        values.begin(), values.end(), floats_of(encode_matrix(values, source.shape, format)).begin(), 0.0,
        std::plus(), [](float one, float other) { return std::pow(one - other, 2); });
  };
  for (const DType type : {DType::int4, DType::int5, DType::int6}) {
    EXPECT_LT(loss({.type = type, .group = 256, .subgroup = 32, .offsets = Offsets::added}),
              0.85 * loss({type, 32}));
    EXPECT_LT(loss({.type = type, .group = 256, .subgroup = 16}), 0.85 * loss({type, 32}));
  }
}

TEST(Quantize, TheSearchKeepsConstantAndTinyRows) {
  for (const float value : {0.0F, -0.25F, 3.0F, 1e-38F}) {
    for (const Offsets offsets : {Offsets::none, Offsets::added}) {
      const MatrixFormat format{.type = DType::int5, .group = 64, .subgroup = 32, .offsets = offsets};
      EXPECT_THAT(floats_of(encode_matrix(std::vector(64, value), {1, 64}, format)),
                  testing::Each(testing::FloatNear(value, std::fabs(value) / 100 + 1e-37F)));
    }
  }
}

TEST(Quantize, CopiesTheTokenizerAndReportsProgress) {
  const Folder source("families/llama");
  source.write("tokenizer.json", "{}");
  source.write("pytorch_model.bin", "weights");
  const Folder parent;
  double share = 0;
  quantize_checkpoint(source.path(), parent.path("new/model/"), kInt8, [&](int64_t done, int64_t total) {
    EXPECT_GT(static_cast<double>(done) / total, share);
    share = static_cast<double>(done) / total;
  });
  EXPECT_EQ(share, 1);
  EXPECT_EQ(parent.read("new/model/tokenizer.json"), "{}");
  EXPECT_FALSE(std::filesystem::exists(parent.path("new/model/pytorch_model.bin")));
}

TEST(Quantize, LeavesNothingWhenInterrupted) {
  const Folder parent;
  const auto interrupt = [](int64_t, int64_t) { throw Error(ErrorKind::invalid_argument, "stop"); };
  EXPECT_EQ(error_of([&] {
              quantize_checkpoint("tests/data/families/llama", parent.path("out"), kInt8, interrupt);
            }),
            "stop");
  EXPECT_TRUE(std::filesystem::is_empty(parent.path()));
}

TEST(Quantize, RefusesBeforeWriting) {
  const Folder source("families/llama");
  const Folder output;
  const auto error = [](const std::string& model, const std::string& target, const WeightFormats& formats) {
    return error_of([&] { quantize_checkpoint(model, target, formats); });
  };
  EXPECT_THAT(error(source.path(), source.path(), kInt8), HasSubstr("already exists"));
  EXPECT_THAT(error(source.path(), source.path("config.json/out"), kInt8), HasSubstr("cannot write"));
  EXPECT_THAT(error(source.path(), output.path(), {.experts = Quantization::int4}),
              HasSubstr("none of the weights"));
  EXPECT_THAT(error(source.path(), output.path(), {.group_size = 48}), HasSubstr("multiple of 32"));
  EXPECT_THAT(error("tests/data/families/mimo", output.path(), kInt8), HasSubstr("already quantised"));
  EXPECT_THAT(error("tests/data/families/gpt-oss-floats", output.path(), {.experts = Quantization::int8}),
              HasSubstr("on loading instead"));
  EXPECT_THAT(error("tests/data/families/embla", output.path(), kInt8), HasSubstr("on loading instead"));
  EXPECT_TRUE(std::filesystem::is_empty(output.path()));
}

}  // namespace
}  // namespace hysparse
