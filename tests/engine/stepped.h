#pragma once

#include "engine/batch.h"
#include "engine/loaded_model.h"
#include "support/models.h"

namespace hysparse::test {

// A batch that is stepped by hand.
struct Stepped {
  explicit Stepped(const EngineOptions& options, std::unique_ptr<Backend> backend = nullptr)
      : loaded(options, ModelPart::whole, std::move(backend)) {
    restart();
  }

  void restart() {
    batch.emplace(*loaded.backend, loaded.description.plan, loaded.weights, loaded.options, loaded.identity,
                  loaded.policy);
    loaded.info.cache_capacity = batch->capacity();
  }
  std::shared_ptr<Channel> add(const Request& request) {
    auto channel = std::make_shared<Channel>(std::make_shared<Doorbell>(), kSmallVocabulary, nullptr);
    batch->add(std::make_shared<Job>(request, channel, loaded.info, kSmallVocabulary));
    return channel;
  }
  Update finish(const std::shared_ptr<Channel>& channel) {
    while (batch->step()) continue;
    return channel->next(std::chrono::milliseconds(0)).value();
  }

  LoadedModel loaded;
  std::optional<Batch> batch;
};

}  // namespace hysparse::test
