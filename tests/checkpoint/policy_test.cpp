#include <gtest/gtest.h>

#include <fstream>

#include "base/fail.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/policy_file.h"
#include "checkpoint/stored_matrix.h"
#include "support/models.h"

namespace hysparse::test {
namespace {

class PolicyFiles : public testing::Test {
 protected:
  Policy load(const std::string& text) const {
    return fit_policy(read_policy(write_file(folder.path() / "p.yaml", text)).policy, plan, "p.yaml");
  }

  ScratchFolder folder;
  Plan plan = describe_model(write_ordinary_config(folder, 40, 38)).plan;
};

constexpr const char* kHandWritten = R"(max_layers: 40
min_layers: 16
strategy: dynamic
attention: {entropy_threshold: 0.85, max_head_skip_ratio: 0.6}
ffn: {activation_threshold: 0.3, max_neuron_skip_ratio: 0.7}
exit_criteria: {mutual_information_gain: 0.02}
calibration: {dataset: eval_long_docs.jsonl, sample_count: 500, bucket_size: 512}
)";

TEST_F(PolicyFiles, AHandWrittenOneLoadsHoweverItWasSaved) {
  const Policy policy = load(kHandWritten);
  EXPECT_EQ(policy.depth->min_layers, 16);
  EXPECT_EQ(policy.depth->least_gain, 0.02F);
  EXPECT_EQ(policy.heads->most_frozen_of(3), 1);
  EXPECT_EQ(policy.ffn->most_groups_skipped(plan, 39), 44);
  EXPECT_EQ(policy.bucket_size, 512);

  std::string windows = "\xEF\xBB\xBF# mine\r\n";
  std::string utf16 = "\xFF\xFE";
  for (const char letter : std::string(kHandWritten)) {
    windows += letter == '\n' ? std::string(" \r\n") : std::string(1, letter);
    utf16 += {letter, '\0'};
  }
  for (const std::string& text : {windows, utf16})
    EXPECT_EQ(policy_text({load(text)}), policy_text({policy}));
}

TEST_F(PolicyFiles, VersionOneOpensWhole) {
  const PolicyFile file = read_policy("tests/data/policies/version-1.yaml");
  std::ostringstream stored;
  stored << std::ifstream("tests/data/policies/version-1.yaml").rdbuf();
  EXPECT_EQ(policy_text(file), stored.str());
  EXPECT_EQ(file.policy.selection->heads.at(3), (std::vector{2, 0, 1}));
  EXPECT_EQ(file.policy.depth->estimate_after(20).entropy_power, -0.5F);

  const std::vector<GatePredictor> predictors = read_predictors(file.policy.ffn->predictor, plan);
  EXPECT_EQ(predictors[2].first.shape.rows, 0);
  EXPECT_EQ(floats_of(predictors[3].first).at(47), 47);
  EXPECT_EQ(floats_of(predictors[3].second).at(127), -31.75);
}

TEST_F(PolicyFiles, APrefillInheritsItsBudgetAndSurvivesWriting) {
  const Policy both = load(
      "selection: {anchors: [0], pooled: true, max_tokens: 512, recent_tokens: 70, prefill: {share: 0.2, "
      "max_tokens: 40000}}");
  EXPECT_EQ(both.prefill->keys, (KeyBudget{0.2F, 0, 40000, 70}));
  const Policy alone = load("selection: {max_tokens: 512, prefill: true}");
  EXPECT_FALSE(alone.selection);
  EXPECT_EQ(alone.prefill->keys.max_tokens, 512);
  for (const Policy& policy : {both, alone}) {
    const Policy again = load(policy_text({policy}));
    EXPECT_EQ(again.prefill, policy.prefill);
    EXPECT_EQ(policy_text({again}), policy_text({policy}));
  }
}

TEST_F(PolicyFiles, AFaultIsNamed) {
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {"atention: {}", "atention is not a key"},
           {"ffn: {threshold: 1}", "ffn.threshold is not a key"},
           {"attention: {entropy_threshold: 85}", "attention.entropy_threshold must be from 0 to 1"},
           {"attention: {entropy_threshold: '0,85'}", "attention.entropy_threshold"},
           {"attention: {entropy_threshold: .nan}", "attention.entropy_threshold"},
           {"attention: 3", "attention"},
           {"max_layers: 41", "max_layers is 41, but the model has 40"},
           {"{max_layers: 10, min_layers: 11}", "min_layers"},
           {"strategy: quick", "strategy"},
           {"strategy: fixed", "needs max_layers"},
           {"version: 2", "newer"},
           {"min_layers: 2\nmin_layers: 3", "min_layers stands twice"},
           {"ffn:\n\tgroup_size: [", "line 2"},
           {"ffn: {top_k_share: [0.5, 0.5]}", "ffn.top_k_share has 2 values"},
           {"ffn: {top_k_share: 0.5, group_size: 8}", "ffn.group_size"},
           {"ffn: {expert_mass: 0.5}", "mixture of experts"},
           {"selection: {anchors: [3, 1]}", "selection.anchors must ascend"},
           {"selection: {anchors: [39]}", "only a window"},
           {"selection: {anchors: [0], heads: {1: [0]}}", "selection.heads must list 3"},
           {"selection: {anchors: [0], pooled: true, entropy_weight: 1}", "selection.pooled"},
           {"selection: {prefill: {shar: 0.1}}", "selection.prefill.shar is not a key"},
           {"selection: {prefill: {min_tokens: 2000}}", "selection.prefill.min_tokens is 2000"},
           {"attention: {frozen_heads: {1: [3]}}", "KV head 3"},
           {"attention: {frozen_heads: {one: [0]}}", "layer's number"},
           {"a: &a [*a, *a]", "nested too deeply"}}) {
    try {
      load(text);
      ADD_FAILURE() << text;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
      EXPECT_NE(std::string(error.what()).find("p.yaml"), std::string::npos) << error.what();
    }
  }
}

}  // namespace
}  // namespace hysparse::test
