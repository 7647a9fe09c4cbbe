#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/batch.h"
#include "engine/loaded_model.h"

namespace hysparse {

// Loads a model, and owns the thread that steps its batch.
class Loop {
 public:
  // With no `backend`, it opens the one that the options name.
  explicit Loop(EngineOptions options, std::unique_ptr<Backend> backend = nullptr);
  ~Loop();

  std::shared_ptr<Channel> submit(Request request);
  const EngineInfo& info() const { return loaded_.info; }
  EngineStats stats() const;
  // Before the first request. See Model::attach.
  void attach(Hooks& hooks) { batch_.attach(hooks); }

 private:
  void run();

  LoadedModel loaded_;
  Batch batch_;
  std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  std::atomic<bool> stopping_ = false;

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Job>> arrivals_;
  EngineStats stats_;

  std::thread thread_;
};

}  // namespace hysparse
