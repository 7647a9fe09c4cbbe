// Policies that skip a stated share of a model's work, whatever its weights, and what they save.
#pragma once

#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "bench/driver.h"
#include "checkpoint/checkpoint.h"
#include "compress/safetensors_writer.h"
#include "hysparse/cost.h"
#include "plan/cost.h"

namespace hysparse::bench {

// NAME:SHARE[:NUMBER]. docs/cli.md lists the names.
struct Method {
  std::string name;
  double share = 0;
  int number = 0;

  static Method parse(const std::string& text) {
    Method method{text.substr(0, text.find(':'))};
    const int fields =
        std::sscanf(text.c_str() + method.name.size(), ":%lf:%d", &method.share, &method.number);
    const bool known = method.skips_depth() || method.skips_neurons() || method.name == "heads" ||
                       method.name == "prefill" || (method.selects() && fields == 2);
    if (text != "none" &&
        !(known && fields > 0 && method.share > 0 && method.share < 1 && method.number >= 0))
      fail(ErrorKind::invalid_argument, "'", text,
           "' is not a method with a share between 0 and 1, such as fixed:0.4");
    return method;
  }

  bool skips_depth() const { return name == "fixed" || name == "dynamic"; }
  bool selects() const { return name == "selection" || name == "pooled"; }
  bool skips_neurons() const { return name == "neurons" || name == "groups" || name == "threshold"; }
};

// For a model whose layers are all alike.
class StatedPolicies {
 public:
  StatedPolicies(EngineOptions options, std::filesystem::path folder)
      : options_(std::move(options)),
        folder_(std::move(folder)),
        plan_(describe_model(options_.model).plan),
        layer_(plan_.layers.front()) {
    if (layer_.find<AttentionPlan>() == nullptr)
      fail(ErrorKind::invalid_argument, "these methods need a model whose layers all attend");
    cache_ = plan_.cache_of(layer_);
  }

  // Writes the policy, and returns the options that use it. `length` is that of the prompts to come.
  EngineOptions options_for(const Method& method, int length) const {
    return method.name == "none" ? options_ : with_policy(text_of(method, length));
  }

  // `options` are the method's. `depths` counts tokens by the layers that they went through; those that left
  // count as being of mean position.
  double share_of_flops_saved(const Method& method, const EngineOptions& options,
                              const std::vector<int64_t>& depths, int length) const {
    const CostReport cost = estimate_cost(options, length);
    if (!method.skips_depth())
      return 1 - cost.with_policy.value_or(cost.model).demand_flops / cost.model.demand_flops;
    const double row =
        2.0 * plan_.hidden * (2 * queries() + 3 * layer_.ffn().dense_width) + 2.0 * queries() * length;
    // Prefill spares its rows the last layer in any case.
    return row * layers_left_out(depths, plan_.layer_count() - 1) * length / cost.model.demand_flops;
  }

  // Of one sequence's step of decoding. A predictor's bytes are not taken off: they are a cost of deciding.
  double share_of_bytes_saved(const Method& method, const EngineOptions& options,
                              const std::vector<int64_t>& depths, int length) const {
    const CostReport report = estimate_cost(options, length);
    const Cost& cost = report.model;
    const double layers = plan_.layer_count();
    const double cache = static_cast<double>(cost.decode_cache_bytes) / layers;
    const double ffn_matrix = bytes_of_matrix(layer_.ffn().dense_width);
    auto saved =
        static_cast<double>(cost.decode_cache_bytes - report.with_policy.value_or(cost).decode_cache_bytes);
    if (method.skips_depth())
      saved = layers_left_out(depths, plan_.layer_count()) *
              (2 * bytes_of_matrix(queries()) + 3 * ffn_matrix + cache);
    if (method.skips_neurons()) saved = layers * method.share * (method.number > 0 ? 3 : 2) * ffn_matrix;
    return saved / static_cast<double>(cost.decode_weight_bytes + cost.decode_cache_bytes);
  }

 private:
  static constexpr int kFirstTokens = 4;
  static constexpr int kRecentTokens = 256;
  static constexpr int kChecksBefore = 4;  // layers at which a dynamic depth decides before its typical exit

  int queries() const { return layer_.attention().heads * cache_.key.dim; }
  int depth_of(const Method& method) const {
    return static_cast<int>(std::lround((1 - method.share) * plan_.layer_count()));
  }
  int frozen_heads(const Method& method) const {
    return static_cast<int>(std::lround(method.share * cache_.heads));
  }
  static int64_t selected(const Method& method, int length) {
    return std::lround((1 - method.share) * length);
  }

  double bytes_of_matrix(int rows) const {
    const TensorSpec tensor{.shape = {rows, plan_.hidden}};
    return static_cast<double>(
        matrix_bytes(tensor.shape, format_for(tensor, options_.quantize, {DType::bf16})));
  }

  // The mean over the tokens.
  static double layers_left_out(const std::vector<int64_t>& depths, int layers) {
    int64_t left_out = 0;
    for (int depth = 0; depth < std::min<int64_t>(layers, std::ssize(depths)); ++depth)
      left_out += depths[depth] * (layers - depth);
    return static_cast<double>(left_out) /
           static_cast<double>(std::max<int64_t>(1, std::reduce(depths.begin(), depths.end())));
  }

  EngineOptions with_policy(const std::string& text) const {
    EngineOptions options = options_;
    options.policy = folder_ / "policy.yaml";
    std::ofstream(options.policy) << text << '\n';
    return options;
  }

  std::string text_of(const Method& method, int length) const {
    if (method.name == "fixed")
      return concat("strategy: fixed\nmax_layers: ", depth_of(method), "\nexit_criteria: {decode: true}");
    if (method.name == "dynamic") {
      return concat(
          "min_layers: ", std::max(1, depth_of(method) - kChecksBefore),
          "\nexit_criteria: {decode: true, mutual_information_gain: ", typical_gain(depth_of(method), length),
          "}", method.number > 0 ? concat("\ncalibration: {bucket_size: ", method.number, "}") : "");
    }
    if (method.skips_neurons()) {
      const std::string rule = method.name == "threshold"
                                   ? concat("activation_threshold: ", threshold_for(method.share))
                                   : concat("top_k_share: ", 1 - method.share);
      if (method.number > 0) write_predictor(method.number);
      return concat("ffn: {", rule, ", group_size: ", method.name == "groups" ? 16 : 1,
                    method.number > 0 ? ", predictor: predictor.safetensors}" : "}");
    }
    if (method.name == "heads") {
      const std::string heads = list_of(spread(frozen_heads(method), cache_.heads));
      std::string text = concat("attention:\n  first_tokens: ", kFirstTokens,
                                "\n  recent_tokens: ", kRecentTokens, "\n  frozen_heads:");
      for (int layer = 0; layer < plan_.layer_count(); ++layer) text += concat("\n    ", layer, ": ", heads);
      return text;
    }
    if (method.name == "prefill")
      return concat("selection: {prefill: {share: ", 1 - method.share, ", max_tokens: ", length,
                    ", recent_tokens: ", kRecentTokens, "}}");
    return concat("selection: {anchors: ", list_of(spread(method.number, plan_.layer_count())),
                  ", max_tokens: ", selected(method, length), ", recent_tokens: ", kRecentTokens,
                  method.name == "pooled" ? ", pooled: true}" : "}");
  }

  static Dimensions spread(int count, int64_t over) {
    Dimensions places;
    for (int i = 0; i < count; ++i) places.push_back(i * over / count);
    return places;
  }

  // The threshold that this share of the scores is below, if the gates are normal with a deviation of one.
  static double threshold_for(double share) {
    std::vector<float> scores(1 << 18);
    double squares = 0;
    for (size_t i = 0; i < scores.size(); ++i) {
      float gate = -6;
      for (size_t term = 0; term < 12; ++term) gate += random_unit(i, term);
      scores[i] = std::fabs(gate / (1 + std::exp(-gate)));
      squares += scores[i] * scores[i];
    }
    std::ranges::sort(scores);
    const auto count = static_cast<double>(scores.size());
    return scores.at(static_cast<size_t>(share * count)) / std::sqrt(squares / count);
  }

  // The mean estimate of the gain after so many layers, from the trace of a prompt in which nothing leaves.
  double typical_gain(int layers, int length) const {
    EngineOptions options = with_policy("exit_criteria: {mutual_information_gain: 1.0e-30}");
    options.trace = folder_ / "trace.jsonl";
    std::filesystem::remove(options.trace);
    {
      Request request{.prompt = Prompt(length), .max_tokens = 1};
      for (int i = 0; i < length; ++i)
        request.prompt[i] = static_cast<Token>(random_bits(1, i) % plan_.vocab_size);
      Engine(options).submit(request).wait();
    }
    std::ifstream trace(options.trace);
    double gain = 0;
    for (std::string line; std::getline(trace, line);) {
      const Json record = Json::parse(line, options.trace);
      if (record["layer"].number() == layers - 1)
        gain += -std::log(record["exit_confidence"].number()) * record["rows"].number() / length;
    }
    return gain;
  }

  void write_predictor(int rank) const {
    std::vector<SafetensorsWriter::Entry> entries{{"version", "F32", {1}, sizeof(float)}};
    const std::vector<std::pair<std::string, Matrix>> parts{
        {".first", random_matrix({rank, plan_.hidden}, {DType::bf16},
                                 1 / std::sqrt(static_cast<float>(plan_.hidden)), 1)},
        {".second", random_matrix({layer_.ffn().dense_width, rank}, {DType::bf16},
                                  1 / std::sqrt(static_cast<float>(rank)), 2)}};
    for (int layer = 0; layer < plan_.layer_count(); ++layer) {
      for (const auto& [name, matrix] : parts)
        entries.push_back({concat("layers.", layer, name),
                           "BF16",
                           {matrix.shape.rows, matrix.shape.cols},
                           2 * matrix.shape.elements()});
    }
    SafetensorsWriter writer(folder_ / "predictor.safetensors", entries);
    const float version = 1;
    writer.write("version", &version);
    for (size_t i = 1; i < entries.size(); ++i)
      writer.write(entries[i].name, parts[(i - 1) % 2].second.data.get());
  }

  EngineOptions options_;
  std::filesystem::path folder_;
  Plan plan_;
  LayerPlan layer_;
  CachePlan cache_;
};

}  // namespace hysparse::bench
