#include "scheduler/scheduler.h"

#include <utility>

namespace hysparse {

JobId Scheduler::add() {
  jobs_[next_id_] = {};
  return list(Stage::waiting).emplace_back(next_id_++);
}

void Scheduler::move_on(JobId job) {
  Stage& stage = jobs_.at(job).stage;
  std::erase(list(stage), job);
  stage = static_cast<Stage>(static_cast<int>(stage) + 1);
  list(stage).push_back(job);
}

void Scheduler::remove(JobId job) {
  std::erase(list(jobs_.at(job).stage), job);
  jobs_.erase(job);
  full_ = false;
}

void Scheduler::restart(JobId job) {
  std::erase(list(std::exchange(jobs_.at(job).stage, Stage::waiting)), job);
  list(Stage::waiting).insert(list(Stage::waiting).begin(), job);
  full_ = false;
}

void Scheduler::admit(const std::function<Offer(JobId, bool alone)>& offer) {
  if (!could_admit()) return;
  for (const JobId job : in(Stage::waiting)) {
    const Offer answer = offer(job, admitted() == 0);
    if (answer == Offer::taken) move_on(job);
    if (answer == Offer::no_room) full_ = true;
    if (answer == Offer::failed || !could_admit()) return;
  }
}

void Scheduler::make_room(const std::function<bool(JobId)>& find_room, const Evict& evict) {
  const std::vector<JobId>& running = list(Stage::running);
  for (size_t next = 0; next < running.size();) {
    if (find_room(running[next])) {
      ++next;
    } else {
      preempt_youngest(evict);
    }
  }
}

void Scheduler::preempt_youngest(const Evict& evict) {
  const JobId youngest = list(Stage::running).back();
  evict(youngest, admitted() == 1);
  preempt(youngest);
}

void Scheduler::preempt(JobId job) {
  restart(job);
  full_ = admitted() > 0;
  ++preemptions_;
}

Scheduler::Retry Scheduler::note_shortage(JobId job) {
  preempt(job);
  const int shortages = admitted() == 0 ? ++jobs_.at(job).shortages : 0;
  return shortages < 2 ? Retry::later : shortages == 2 ? Retry::with_empty_cache : Retry::never;
}

}  // namespace hysparse
