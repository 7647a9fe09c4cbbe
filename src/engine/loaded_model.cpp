#include "engine/loaded_model.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/integers.h"
#include "checkpoint/json.h"
#include "checkpoint/mapped_file.h"
#include "checkpoint/policy_file.h"
#include "checkpoint/student.h"
#include "engine/validate.h"
#include "plan/entries.h"

namespace hysparse {
namespace {

// Positions are 32-bit, and rounded up to a power of two for a step's bound.
constexpr int64_t kLongestContext = int64_t{1} << 30;

uint64_t identity_with(const Policy& policy, uint64_t identity) {
  if (!policy.skips()) return identity;
  std::string text = policy_text({policy});
  if (policy.prefill) text += concat(kTileRows, ' ', kRowsPerSample, ' ', kPooledBlock);
  if (policy.ffn && !policy.ffn->predictor.empty()) text += MappedFile(policy.ffn->predictor).text();
  return hash_of(text, identity);
}

bool describes(const PolicyModel& model, const Plan& plan, const Checkpoint* checkpoint) {
  if (model.layers != plan.layer_count()) return false;
  return checkpoint == nullptr ||
         ((model.fingerprint.empty() || model.fingerprint == fingerprint_text(checkpoint->fingerprint())) &&
          (model.norm_fingerprint.empty() ||
           model.norm_fingerprint == fingerprint_text(checkpoint->norm_fingerprint())));
}

}  // namespace

uint64_t identity_of(const EngineOptions& options, const Checkpoint* checkpoint,
                     const BackendTraits& traits) {
  uint64_t identity =
      checkpoint != nullptr
          ? hash_of(options.rope_scaling, checkpoint->fingerprint())
          : hash_of(concat("random ", options.model, options.student, traits.name, options.rope_scaling), 0);
  // A mixture is other weights than any group size gives. Without INT4, the size makes no difference.
  const WeightFormats& formats = options.quantize;
  const bool int4 = formats.dense == Quantization::int4 || formats.experts == Quantization::int4;
  const int group_size = (int4 ? formats : without_mixture(formats)).group_size;
  for (const int setting : {static_cast<int>(traits.activation_type), static_cast<int>(traits.cache_type),
                            static_cast<int>(options.kv_dtype), static_cast<int>(options.quantize.dense),
                            static_cast<int>(options.quantize.experts), group_size,
                            options.quantize_activations ? static_cast<int>(traits.device) : -1}) {
    identity = random_bits(identity, setting);
  }
  return identity;
}

std::string fingerprint_text(uint64_t fingerprint) { return concat(std::hex, fingerprint); }

Plan plan_to_run(const EngineOptions& options, const Plan& described, const Checkpoint* checkpoint) {
  if (checkpoint != nullptr) return checkpoint->plan();
  return options.student.empty() ? described : student_plan(described, options.student);
}

Policy policy_for(const EngineOptions& options, const Plan& plan, const Checkpoint* checkpoint) {
  if (options.policy.empty()) return {};
  const PolicyFile file = read_policy(options.policy);
  if (file.model && !describes(*file.model, plan, checkpoint)) {
    fail(ErrorKind::invalid_argument, options.policy, " was calibrated for another model, ",
         printable(file.model->name), "; `hysparse calibrate --from` adapts it to this one");
  }
  return fit_policy(file.policy, plan, options.policy);
}

BackendOptions backend_options(const EngineOptions& options) {
  return {options.dtype, options.threads, options.portable_kernels, options.quantize_activations};
}

LoadedModel::LoadedModel(EngineOptions wanted, ModelPart part, std::unique_ptr<Backend> given)
    : options(std::move(wanted)), backend(std::move(given)) {
  validate(options);
  description = describe_model(options.model, options.rope_scaling);
  const Plan& plan = description.plan;
  if (options.speculation == Speculation::off || part == ModelPart::entries || !options.policy.empty() ||
      !options.trace.empty()) {
    description.plan.drafter.reset();
  }
  if (options.token_count == 0 || options.token_count > plan.vocab_size)
    options.token_count = plan.vocab_size;
  const auto checkpoint = options.random_weights ? nullptr
                                                 : std::make_unique<Checkpoint>(
                                                       options.model, plan, options.lora, options.student);
  description.plan = plan_to_run(options, plan, checkpoint.get());
  if (options.max_context > plan.max_context) {
    fail(ErrorKind::invalid_argument, "max_context is ", options.max_context, ", but the model's limit is ",
         plan.max_context);
  }
  policy = policy_for(options, plan, checkpoint.get());
  if (policy.skips() && (part == ModelPart::entries || options.accept_pages))
    fail(ErrorKind::invalid_argument, "a skipping policy cannot be combined with prefill workers");
  if (!plan.recurrent.empty() && (part == ModelPart::entries || options.accept_pages))
    fail(ErrorKind::invalid_argument,
         "a model with recurrent layers cannot have prefill workers; use replicas");
  if (!backend) backend = open_backend(options.device, backend_options(options), &info.why_not_cuda);
  const BackendTraits& traits = backend->traits();

  weights = load_weights(*backend, plan, checkpoint.get(), options.quantize, part, policy);
  if (part == ModelPart::entries || options.accept_pages || !options.cache_dir.empty())
    identity = identity_with(policy, identity_of(options, checkpoint.get(), traits));

  info.device = traits.device;
  info.device_name = traits.name;
  info.dtype = traits.cache_type == DType::f32 ? Precision::f32 : Precision::bf16;
  info.vocab_size = plan.vocab_size;
  info.max_context =
      std::min(kLongestContext, options.max_context > 0 ? options.max_context : plan.max_context);
  info.overlap = entry_overlap(plan);
  info.weight_bytes = weights.bytes;
  info.eos_tokens = description.eos_tokens;
}

}  // namespace hysparse
