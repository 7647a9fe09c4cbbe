// Which jobs hold memory, and which give it up. Integers only: the caller does what is decided.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

namespace hysparse {

using JobId = int64_t;

class Scheduler {
 public:
  // A job goes through these in order, and back to the first if it is pre-empted.
  enum class Stage { waiting, loading, running, saving };
  enum class Offer {
    taken,
    deferred,  // it lets later ones go first
    no_room,
    failed,  // and the caller has dealt with it
  };
  enum class Retry { later, with_empty_cache, never };

  explicit Scheduler(int32_t most_admitted) : most_admitted_(most_admitted) {}

  // Oldest first. A copy, since its jobs may move meanwhile.
  std::vector<JobId> in(Stage stage) const { return stages_.at(static_cast<size_t>(stage)); }
  int64_t count(Stage stage) const { return std::ssize(stages_.at(static_cast<size_t>(stage))); }
  int64_t admitted() const { return std::ssize(jobs_) - count(Stage::waiting); }
  bool could_admit() const { return count(Stage::waiting) > 0 && !full_ && admitted() < most_admitted_; }
  int64_t preemptions() const { return preemptions_; }

  JobId add();
  void move_on(JobId job);
  void remove(JobId job);
  // It waits again, before all others.
  void restart(JobId job);

  // Offers places in order, until one job finds no room. None is then offered until a job has left.
  void admit(const std::function<Offer(JobId, bool alone)>& offer);

  using Evict = std::function<void(JobId, bool alone)>;
  // Pre-empts the youngest running jobs until the others have room.
  void make_room(const std::function<bool(JobId)>& find_room, const Evict& evict);
  void preempt_youngest(const Evict& evict);
  // An allocation for it has failed, and it waits again. If it was alone, it gets two more tries.
  Retry note_shortage(JobId job);

 private:
  struct Entry {
    Stage stage = Stage::waiting;
    int shortages = 0;
  };

  std::vector<JobId>& list(Stage stage) { return stages_.at(static_cast<size_t>(stage)); }
  void preempt(JobId job);

  int32_t most_admitted_;
  std::map<JobId, Entry> jobs_;
  std::array<std::vector<JobId>, 4> stages_;
  JobId next_id_ = 0;
  bool full_ = false;
  int64_t preemptions_ = 0;
};

}  // namespace hysparse
