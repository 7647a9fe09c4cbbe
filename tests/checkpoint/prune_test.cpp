#include "hysparse/prune.h"

#include <algorithm>
#include <numeric>

#include "base/sparsity.h"
#include "checkpoint/stored_matrix.h"
#include "folders.h"

namespace hysparse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

void prune_into(const std::string& model, const Folder& output, const PruneOptions& options) {
  std::vector<Token> sample(24);
  std::iota(sample.begin(), sample.end(), 3);
  prune_checkpoint({.model = model, .device = Device::reference}, {sample}, output.path(), options);
}

TEST(Pruning, KeepsTheWeightsThatWeighMostWithTheirInputs) {
  std::vector<float> weights(size_t{4} * 32);
  for (size_t at = 0; at < weights.size(); ++at) weights[at] = static_cast<float>(1 + at % 8);
  std::vector<float> energies(32, 1);
  energies[0] = 10000;
  const auto start_of_row = [&](Sparsity sparsity, double zeros) {
    const MatrixFormat format = sparse_format({DType::bf16}, sparsity, 32, zeros);
    std::vector<float> values =
        floats_of(prune_matrix(encode_matrix(weights, {4, 32}, {}), format, energies));
    values.resize(8);
    return values;
  };
  EXPECT_THAT(start_of_row(Sparsity::two_of_four, 0.5), ElementsAre(1, 0, 0, 4, 0, 0, 7, 8));
  EXPECT_THAT(start_of_row(Sparsity::four_of_eight, 0.5), ElementsAre(1, 0, 0, 0, 0, 6, 7, 8));
  EXPECT_THAT(start_of_row(Sparsity::blocks, 0.9), ElementsAre(1, 2, 3, 4, 0, 0, 0, 0));
}

TEST(Pruning, CompactAndDenseFormsHoldTheSameWeights) {
  for (const std::string model :
       {"families/qwen2", "families/gemma4", "families/mimo-resaved", "cases/odd-gated", "cases/hysparse2",
        "families/qwen3.5", "families/kolibri"}) {
    for (PruneOptions options : {PruneOptions{PrunePattern::two_of_four},
                                 {PrunePattern::four_of_eight, 0.5, true},
                                 {PrunePattern::block, 0.7, model == "families/qwen2"}}) {
      SCOPED_TRACE(concat(model, ", pattern ", static_cast<int>(options.pattern)));
      const Folder compact;
      const Folder dense;
      prune_into("tests/data/" + model, compact, options);
      options.dense = true;
      prune_into("tests/data/" + model, dense, options);
      const std::vector<Matrix> ours = read_all(compact.path());
      const std::vector<Matrix> theirs = read_all(dense.path());
      for (size_t index = 0; index < ours.size(); ++index) {
        ASSERT_EQ(floats_of(ours[index]), floats_of(theirs[index])) << "tensor " << index;
        EXPECT_FALSE(theirs[index].format.sparse());
      }
      EXPECT_TRUE(std::ranges::any_of(ours, [](const Matrix& matrix) { return matrix.format.sparse(); }));
    }
  }
}

TEST(Pruning, ChannelsLeaveNarrowerFfns) {
  for (const std::string model : {"families/gemma3-multimodal", "families/gemma4", "families/mimo-resaved",
                                  "cases/odd-gated", "families/qwen3.5", "families/gemma4-moe"}) {
    SCOPED_TRACE(model);
    const Folder output;
    prune_into("tests/data/" + model, output, {PrunePattern::channel, 0.5, model == "families/mimo-resaved"});
    EXPECT_EQ(load_error(output), "");
    EXPECT_EQ(output.plan().layers[0].ffn().dense_width, 32);  // from 64, or a shared expert's 80
  }
}

TEST(Pruning, RefusesWhatItCannotDo) {
  const std::string llama = "tests/data/families/llama";
  const auto refusal = [](const std::string& model, const PruneOptions& options) {
    const Folder output;
    std::string message = error_of([&] { prune_into(model, output, options); });
    EXPECT_TRUE(std::filesystem::is_empty(output.path()));
    return message;
  };
  EXPECT_THAT(refusal(llama, {PrunePattern::two_of_four, 0.7}), HasSubstr("have a sparsity of 0.5"));
  EXPECT_THAT(refusal(llama, {PrunePattern::block, 1}), HasSubstr("between 0 and 1"));
  EXPECT_THAT(refusal(llama, {PrunePattern::channel, 0.1}), HasSubstr("steps of 32"));
  EXPECT_THAT(refusal("tests/data/families/gpt-oss-floats", {PrunePattern::channel, 0.5}),
              HasSubstr("only experts"));
  EXPECT_THAT(refusal(llama + "-compressed", {}), HasSubstr("already quantised"));
  EXPECT_THAT(refusal("tests/data/sparse-weights/version-1/2-4", {}), HasSubstr("already pruned"));
}

TEST(Pruning, BrokenCompactFilesAreRefused) {
  const auto error_after = [](const std::string& pattern, const std::string& suffix,
                              const std::function<void(RawTensor&)>& damage) {
    const Folder folder("sparse-weights/version-1/" + pattern);
    std::vector<RawTensor> tensors = folder.tensors();
    damage(*std::ranges::find(tensors, "model.layers.0.mlp.up_proj.weight" + suffix, &RawTensor::name));
    folder.write_tensors(tensors);
    return load_error(folder);
  };
  for (const std::string pattern : {"2-4", "4-8-int4", "block-int4"}) {
    for (const char byte : {'\x00', '\xff'}) {
      EXPECT_THAT(error_after(pattern, "_mask", [&](RawTensor& mask) { mask.bytes.back() = byte; }),
                  HasSubstr("breaks its pattern"));
    }
    EXPECT_THAT(error_after(pattern, "_kept",
                            [](RawTensor& kept) {
                              kept.dimensions = {kept.dimensions[0] / 2, kept.dimensions[1] * 2};
                            }),
                HasSubstr("the model's settings imply"));
  }
  // As many weights as it should have, but all in one window.
  EXPECT_THAT(error_after("2-4", "_mask", [](RawTensor& mask) { mask.bytes[0] = '\x0f'; }),
              HasSubstr("breaks its pattern in row 0"));

  const Folder folder("sparse-weights/version-1/2-4");
  folder.configure(R"("sparse_weights": {"version": 2, "pattern": "2:4"})");
  EXPECT_THAT(load_error(folder), HasSubstr("needs a newer hysparse"));
  folder.configure(R"("sparse_weights": null)");
  EXPECT_THAT(load_error(folder), HasSubstr("has no sparse_weights"));
}

}  // namespace
}  // namespace hysparse
