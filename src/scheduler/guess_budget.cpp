#include "scheduler/guess_budget.h"

#include <algorithm>
#include <bit>

namespace hysparse {
namespace {

// A smaller gain would not make up for the host's work and for the estimates' errors.
constexpr double kLeastGain = 1.05;
// In steps. A cost that has not been met for long is assumed again, and so tried again.
constexpr int64_t kCostsLast = 2048;
constexpr int64_t kPlainStepsLast = 48;
constexpr int64_t kLeastBetweenProbes = 16;

int width_of(int guesses) { return static_cast<int>(std::bit_width<uint32_t>(guesses)); }

}  // namespace

std::optional<double> GuessBudget::measured(Key key) const {
  const auto found = samples_.find(key);
  if (found == samples_.end() || step_ - found->second.step > kCostsLast) return std::nullopt;
  std::array latest = found->second.latest;
  std::ranges::sort(latest);
  return std::max(latest[latest.size() / 2], 0.0);
}

// For want of its own, a size takes the cost of the nearest that has one.
double GuessBudget::cost_of(Key key) const {
  const auto [sequences, width] = key;
  if (width == 0) return measured(key).value_or(draft_cost_);
  constexpr int kFarthest = 8;
  for (int distance = 0; distance <= kFarthest; ++distance) {
    for (const int other : {std::max(1, width - distance), width + distance}) {
      if (const std::optional<double> cost = measured({sequences, other})) return *cost;
    }
  }
  return row_cost_ / (1 + row_cost_ * (sequences - 1));
}

void GuessBudget::add_sample(Key key, double cost) {
  if (!measured(key)) {
    const double expected = cost_of(key);
    samples_[key].latest.fill(expected);
  }
  Samples& samples = samples_[key];
  samples.latest[samples.count++ % samples.latest.size()] = cost;
  samples.step = step_;
}

double GuessBudget::plain_seconds(int sequences) const {
  double least = 0;
  for (const PlainStep& plain : plain_) {
    if (plain.sequences == sequences && (least == 0 || plain.seconds < least)) least = plain.seconds;
  }
  return least;
}

void GuessBudget::observe(int sequences, int guesses, double seconds) {
  ++step_;
  std::erase_if(plain_, [&](const PlainStep& plain) { return step_ - plain.step > kPlainStepsLast; });
  if (guesses == 0) {
    plain_.push_back({sequences, last_plain_ = step_, seconds});
  } else if (const double plain = plain_seconds(sequences); plain > 0) {
    add_sample({sequences, width_of(guesses)}, (seconds / plain - 1) / guesses);
  }
}

void GuessBudget::observe_draft(int sequences, double seconds) {
  if (const double plain = plain_seconds(sequences); plain > 0) add_sample({sequences, 0}, seconds / plain);
}

bool GuessBudget::worth_drafting(int sequences, double acceptance) const {
  const double cost = 1 + sequences * cost_of({sequences, width_of(sequences)}) + cost_of({sequences, 0});
  return 1 + acceptance > kLeastGain * cost;
}

std::vector<int> GuessBudget::grant(std::span<const std::vector<double>> chances, int most) const {
  const auto sequences = static_cast<int>(chances.size());
  std::vector<int> granted(sequences);
  // Now and then a step goes without, to measure the others by.
  if (step_ - last_plain_ >= kLeastBetweenProbes && plain_seconds(sequences) == 0) return granted;

  std::vector<std::pair<double, int>> ranked;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (const double chance : chances[sequence]) ranked.emplace_back(chance, sequence);
  }
  std::ranges::stable_sort(ranked, std::greater(), &std::pair<double, int>::first);
  most = std::min(most, static_cast<int>(ranked.size()));
  int best = 0;
  double best_gain = kLeastGain;
  double tokens = sequences;
  for (int guesses = 1; guesses <= most; ++guesses) {
    tokens += ranked[guesses - 1].first;
    // Few sizes are tried, since each has to be measured, and on a GPU recorded.
    if (!std::has_single_bit<uint32_t>(guesses + 1) && guesses != sequences && guesses != most) continue;
    const double gain = tokens / sequences / (1 + guesses * cost_of({sequences, width_of(guesses)}));
    if (gain > best_gain) std::tie(best, best_gain) = std::pair(guesses, gain);
  }
  for (int index = 0; index < best; ++index) ++granted[ranked[index].second];
  return granted;
}

}  // namespace hysparse
