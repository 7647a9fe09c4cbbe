#include "checkpoint/student.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "plan/policy.h"

namespace hysparse {
namespace {

Json load_student_settings(const std::filesystem::path& folder) {
  constexpr int kVersion = 1;
  if (std::error_code ignored; !exists(folder / "student.json", ignored))
    fail(ErrorKind::checkpoint, folder.string(), " is not a student: a folder with student.json");
  Json settings = Json::load(folder / "student.json");
  settings["version"].require_version(kVersion);
  return settings;
}

[[noreturn]] void refuse_teacher(const std::filesystem::path& folder, const Json& settings) {
  fail(ErrorKind::checkpoint, folder.string(), " is a student of ", printable(settings["teacher"].text()),
       ", and the model's weights are not those that it was made from");
}

// The biases stand in for the key and the value that a sink lacks.
CachePlan with_biases(CachePlan cache, int window) {
  cache.window = window;
  cache.key.bias = cache.value.bias = true;
  return cache;
}

CachePlan bridged(const CachePlan& original, int source) {
  CachePlan cache = with_biases(original, 0);
  cache.source = source;
  cache.prefix = "bridge_";
  cache.key.norm = false;
  cache.key.rotation = kNoRotation;
  return cache;
}

}  // namespace

Plan student_plan(Plan teacher, const std::filesystem::path& folder) {
  const Json settings = load_student_settings(folder);
  if (!is_ordinary(teacher) || std::ssize(teacher.caches) != teacher.layer_count() ||
      settings["num_hidden_layers"].size() != teacher.layer_count()) {
    refuse_teacher(folder, settings);
  }
  const int window = settings["sliding_window"].size();
  const auto source = static_cast<int>(settings["source_layer"].integer(0, teacher.layer_count() - 1));
  const bool source_rotates = teacher.caches[source].key.rotation != kNoRotation;
  std::set<int64_t> global;
  for (const Json& layer : settings["global_layers"].items())
    global.insert(layer.integer(source + (source_rotates ? 1 : 0), teacher.layer_count() - 1));

  Plan plan = std::move(teacher);
  plan.max_context = settings["max_context"].size();
  for (const CachePlan& original : std::exchange(plan.caches, {})) {
    AttentionPlan& attention = plan.layers[original.layer].attention();
    const int rotation = attention.reads.front().rotation;
    attention.query_bias = attention.output_bias = true;
    attention.reads.clear();
    const auto add_read = [&](const CachePlan& cache) {
      attention.reads.push_back({.cache = static_cast<int>(plan.caches.size()),
                                 .rotation = cache.grows() ? kNoRotation : rotation,
                                 .sink = true,
                                 .gate = Gate::head,
                                 .gate_bias = true});
      plan.caches.push_back(cache);
    };
    const bool is_global = global.contains(original.layer);
    if (is_global && original.layer == source) {
      add_read(with_biases(original, 0));
      continue;
    }
    if (is_global) add_read(bridged(original, source));
    add_read(with_biases(original, original.grows() ? window : std::min(window, original.window)));
  }
  return plan;
}

std::unique_ptr<Adapter> open_student(const std::filesystem::path& folder, const ModelConfig& teacher,
                                      const std::vector<TensorSpec>& tensors, const Matrix& last_norm) {
  const Json settings = load_student_settings(folder);
  Safetensors files = Safetensors::single_file(folder / "student.safetensors");
  // Training changes the norm, and a quantised copy only rounds it.
  const auto near = [](float one, float other) { return std::abs(one - other) <= std::abs(one) / 128; };
  if (!std::ranges::equal(files.at(kLastNormName).floats(), floats_of(last_norm), near))
    refuse_teacher(folder, settings);
  return std::make_unique<Adapter>(settings, std::move(files), teacher, tensors);
}

}  // namespace hysparse
