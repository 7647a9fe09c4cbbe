#include "engine/loop.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "engine/validate.h"

namespace hysparse {
namespace {

// Positions are 32-bit, and rounded up to a power of two for a step's bound.
constexpr int64_t kLongestContext = int64_t{1} << 30;

// A hash of everything that decides a cache entry's bytes, beyond rounding.
uint64_t identity_of(const EngineOptions& options, const Checkpoint* checkpoint,
                     const BackendTraits& traits) {
  uint64_t identity = checkpoint != nullptr ? checkpoint->fingerprint() : 0;
  for (const char letter : checkpoint != nullptr ? options.rope_scaling
                                                 : concat(options.model, traits.name, options.rope_scaling)) {
    identity = random_bits(identity, static_cast<unsigned char>(letter));
  }
  for (const int setting : {static_cast<int>(traits.activation_type), static_cast<int>(traits.cache_type),
                            static_cast<int>(options.kv_dtype), static_cast<int>(options.quantize.dense),
                            static_cast<int>(options.quantize.experts), options.quantize.group_size,
                            options.quantize_activations ? static_cast<int>(traits.device) : -1}) {
    identity = random_bits(identity, setting);
  }
  return identity;
}

}  // namespace

BackendOptions backend_options(const EngineOptions& options) {
  return {options.dtype, options.threads, options.portable_kernels, options.quantize_activations};
}

Loop::Loop(EngineOptions options, std::unique_ptr<Backend> backend)
    : options_(std::move(options)), backend_(std::move(backend)) {
  validate(options_);
  model_ = describe_model(options_.model, options_.rope_scaling);
  const Plan& plan = model_.plan;
  if (options_.max_context > plan.max_context) {
    fail(ErrorKind::invalid_argument, "max_context is ", options_.max_context, ", but the model's limit is ",
         plan.max_context);
  }
  if (options_.token_count == 0 || options_.token_count > plan.vocab_size)
    options_.token_count = plan.vocab_size;
  const auto checkpoint =
      options_.random_weights ? nullptr : std::make_unique<Checkpoint>(options_.model, plan);
  if (!backend_) backend_ = open_backend(options_.device, backend_options(options_));
  const BackendTraits& traits = backend_->traits();

  ModelWeights weights = load_weights(*backend_, plan, checkpoint.get(), options_.quantize);
  info_.weight_bytes = weights.bytes;
  const uint64_t identity = options_.cache_dir.empty() ? 0 : identity_of(options_, checkpoint.get(), traits);
  batch_ = std::make_unique<Batch>(*backend_, plan, std::move(weights), options_, identity);

  info_.device = traits.device;
  info_.device_name = traits.name;
  info_.dtype = traits.cache_type == DType::f32 ? Precision::f32 : Precision::bf16;
  info_.reuse = batch_->reuse();
  info_.vocab_size = plan.vocab_size;
  info_.max_context =
      std::min(kLongestContext, options_.max_context > 0 ? options_.max_context : plan.max_context);
  info_.cache_capacity = batch_->capacity();
  info_.eos_tokens = model_.eos_tokens;
  thread_ = std::thread([this] { run(); });
}

Loop::~Loop() {
  stopping_ = true;
  doorbell_->ring();
  thread_.join();
}

std::shared_ptr<Channel> Loop::submit(Request request) {
  validate(request, info_, batch_->bytes_per_token());
  auto channel = std::make_shared<Channel>(doorbell_, options_.token_count);
  auto job = std::make_unique<Job>(std::move(request), channel, info_, options_.token_count);
  {
    const std::lock_guard lock(mutex_);
    if (stats_.running + stats_.waiting >= int64_t{options_.max_queue} + batch_->sequence_limit()) {
      fail(ErrorKind::queue_full, "the queue is full: ", stats_.running + stats_.waiting,
           " requests are running or waiting");
    }
    arrivals_.push_back(std::move(job));
    ++stats_.waiting;
  }
  doorbell_->ring();
  return channel;
}

EngineStats Loop::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Loop::run() {
  // Returns whether any job had arrived.
  const auto exchange = [this] {
    const std::lock_guard lock(mutex_);
    const bool any = !arrivals_.empty();
    for (auto& job : std::exchange(arrivals_, {})) batch_->add(std::move(job));
    stats_ = batch_->stats();
    return any;
  };
  while (!stopping_) {
    const bool busy = batch_->step();
    if (!exchange() && !busy) doorbell_->wait();
  }
  exchange();
  batch_->cancel_all();
}

}  // namespace hysparse
