#include <gtest/gtest.h>

#include <random>

#include "scheduler/scheduler.h"

namespace hysparse {
namespace {

using Offer = Scheduler::Offer;
using Stage = Scheduler::Stage;
using Ids = std::vector<JobId>;

Scheduler running(int jobs, int waiting) {
  Scheduler scheduler(jobs);
  for (int job = 0; job < jobs + waiting; ++job) scheduler.add();
  scheduler.admit([](JobId, bool) { return Offer::taken; });
  for (const JobId job : scheduler.in(Stage::loading)) scheduler.move_on(job);
  return scheduler;
}

TEST(Admission, GoesInOrderAndWaitsForRoom) {
  Scheduler scheduler(8);
  for (int job = 0; job < 4; ++job) scheduler.add();
  const std::array answers{Offer::deferred, Offer::taken, Offer::no_room, Offer::taken};
  std::vector<std::pair<JobId, bool>> offers;
  const auto offer = [&](JobId job, bool alone) {
    offers.emplace_back(job, alone);
    return answers.at(job);
  };
  scheduler.admit(offer);
  scheduler.admit(offer);
  EXPECT_EQ(offers, (decltype(offers){{0, true}, {1, true}, {2, false}}))
      << "none overtakes one that lacks room";
  scheduler.remove(1);
  EXPECT_TRUE(scheduler.could_admit());
}

TEST(Admission, TheYoungestGiveWayAndReturnFirst) {
  Scheduler scheduler = running(4, 1);
  Ids evicted;
  scheduler.make_room([&](JobId job) { return job != 1 || evicted.size() == 2; },
                      [&](JobId job, bool /*alone*/) { evicted.push_back(job); });
  EXPECT_EQ(evicted, (Ids{3, 2}));
  EXPECT_EQ(scheduler.in(Stage::waiting), (Ids{2, 3, 4}));
  EXPECT_FALSE(scheduler.could_admit());
  EXPECT_EQ(scheduler.preemptions(), 2);
}

TEST(Admission, AShortageFailsOnlyAJobThatIsAloneThreeTimes) {
  using Retry = Scheduler::Retry;
  Scheduler scheduler = running(2, 0);
  for (int time = 0; time < 5; ++time) EXPECT_EQ(scheduler.note_shortage(1), Retry::later);
  scheduler.remove(0);
  for (const Retry retry : {Retry::later, Retry::with_empty_cache, Retry::never}) {
    EXPECT_EQ(scheduler.note_shortage(1), retry);
    EXPECT_TRUE(scheduler.could_admit());
  }
}

TEST(Admission, EveryJobThatFitsAloneEnds) {
  constexpr int kMemory = 20;
  for (int seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    Scheduler scheduler(5);
    std::map<JobId, int> wanted, reached, held;
    for (int job = 0; job < 12; ++job) wanted[scheduler.add()] = 1 + static_cast<int>(random() % kMemory);
    const auto grow = [&](JobId job) {
      int others = 0;
      for (const auto& [other, pages] : held) others += other != job ? pages : 0;
      if (others + reached[job] + 1 > kMemory) return false;
      held[job] = reached[job] + 1;
      return true;
    };
    for (int step = 0; !wanted.empty(); ++step) {
      ASSERT_LT(step, 12 * kMemory + 1) << "seed " << seed;
      scheduler.admit([&](JobId job, bool /*alone*/) { return grow(job) ? Offer::taken : Offer::no_room; });
      for (const JobId job : scheduler.in(Stage::loading)) scheduler.move_on(job);
      scheduler.make_room(grow, [&](JobId job, bool /*alone*/) { held.erase(job); });
      for (const JobId job : scheduler.in(Stage::running)) {
        if (++reached[job] < wanted[job]) continue;
        scheduler.remove(job);
        wanted.erase(job);
        held.erase(job);
      }
    }
  }
}

}  // namespace
}  // namespace hysparse
