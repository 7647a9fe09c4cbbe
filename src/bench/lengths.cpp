// The first token, the rate of decoding and memory, over contexts and batches; and a prompt beside such a
// batch.
#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.h"
#include "bench/workloads.h"
#include "hysparse/cost.h"

namespace hysparse::bench {
namespace {

double prefill_flops(const Cost& cost, Prefill schedule) {
  return schedule == Prefill::demand ? cost.demand_flops
         : schedule == Prefill::exit ? cost.exit_flops
                                     : cost.all_flops;
}

// A batch reads shared weights once, and each expert once if any sequence picks it, under even routing.
double step_bytes(const Cost& cost, int batch) {
  const auto experts = static_cast<double>(cost.expert_bytes);
  const double picked =
      experts > 0 ? 1 - std::pow(1 - static_cast<double>(cost.active_expert_bytes) / experts, batch) : 0;
  return static_cast<double>(cost.decode_weight_bytes - cost.active_expert_bytes +
                             batch * cost.decode_cache_bytes) +
         experts * picked;
}

// Each prompt is timed alone, and its cache then serves the batches. Returns the FLOPs a second of prefill,
// if any ran.
double time_context(Run& run, Driver& driver, int64_t context, const DeviceLimits& limits) {
  const std::vector<int>& batches = run.options.batches;
  const int64_t headroom = Driver::headroom(run.options.decode_tokens, batches.back());
  const int64_t length = std::min(context, driver.info().max_context - headroom);
  if (length < 1)
    fail(ErrorKind::invalid_argument, "a context of ", driver.info().max_context,
         " tokens leaves no room to decode ", headroom);
  const auto fits = [&](int batch) { return batch * (length + headroom) <= driver.info().cache_capacity; };
  std::vector<Prompt> prompts;
  std::vector<double> seconds;
  int64_t cache_bytes = 0;
  for (const int batch : batches) {
    while (fits(batch) && std::ssize(prompts) < batch) {
      const Driver::Timing timing = driver.first_token(prompts.emplace_back(driver.fresh(length)));
      seconds.push_back(timing.seconds);
      cache_bytes = timing.usage.cache_bytes;
    }
  }
  const Cost cost = estimate_cost(run.engine, length).model;
  const double rate = seconds.empty() ? 0 : prefill_flops(cost, run.engine.prefill) / median(seconds);
  for (const int batch : batches) {
    if (!fits(batch)) {
      run.rows.push_back({{"context", length}, {"batch", batch}, {"note", "does not fit"}});
      continue;
    }
    const double step = driver.decode_together(std::span(prompts).first(batch), run.options.decode_tokens);
    run.rows.push_back({{"context", length},
                        {"batch", batch},
                        {"first_token_s", median(seconds)},
                        {"prefill_flops_per_s", rate},
                        {"decode_tokens_per_s", batch / step},
                        {"weight_bytes", driver.info().weight_bytes},
                        {"cache_bytes", batch * cache_bytes},
                        {"host_peak_bytes", host_peak_bytes()},
                        {"prefill_share", rate / limits.flops_per_second},
                        {"decode_share", step_bytes(cost, batch) / step / limits.bytes_per_second}});
  }
  return rate;
}

// The prompt's time to its first token, and the longest that one of the others then waited for a token.
std::pair<double, double> arrive(Driver& driver, const Prompt& prompt, std::span<const Prompt> others) {
  std::vector<Generation> generations = driver.start_decoding(others);
  double last = next_tokens(generations.front()).decode_seconds;
  Generation arrival = driver.engine().submit({.prompt = prompt, .max_tokens = 1});
  double gap = 0;
  Update news;
  // It goes on past the arrival's end, which costs the others time as well.
  for (int after_end = 0; after_end < 3; after_end += news.finish_reason ? 1 : 0) {
    const double seconds = next_tokens(generations.front()).decode_seconds;
    gap = std::max(gap, seconds - std::exchange(last, seconds));
    news = arrival.next(std::chrono::milliseconds(0)).value_or(news);
  }
  Driver::stop(generations);
  return {news.usage.prefill_seconds, gap};
}

}  // namespace

void time_lengths(Run& run) {
  const std::vector<int64_t>& contexts = run.options.contexts;
  const int64_t longest = run.options.measure_up_to > 0 ? run.options.measure_up_to : contexts.back();
  if (longest < contexts.front())
    fail(ErrorKind::invalid_argument, "nothing to extrapolate from: no context is ", longest,
         " tokens or shorter");
  const DeviceLimits limits = measure_limits(run.engine);
  run.limits = {{"flops_per_s", limits.flops_per_second}, {"bytes_per_s", limits.bytes_per_second}};
  reset_host_peak();
  Driver driver =
      run.open(run.with_reuse(Reuse::prefix), *std::prev(std::ranges::upper_bound(contexts, longest)));
  double rate = 0;
  for (const int64_t context : contexts) {
    if (context <= longest) {
      if (const double own = time_context(run, driver, context, limits); own > 0) rate = own;
    } else if (rate > 0) {
      const double flops = prefill_flops(estimate_cost(run.engine, context).model, run.engine.prefill);
      run.rows.push_back(
          {{"context", context}, {"batch", 1}, {"first_token_s", flops / rate}, {"note", "extrapolated"}});
    }
  }
}

void time_arrivals(Run& run) {
  constexpr int64_t kDecodingContext = 8192;
  Driver driver = run.open(run.with_reuse(Reuse::off), run.options.contexts.back());
  for (const int64_t context : run.options.contexts) {
    const Prompt prompt = driver.fresh(std::min(context, driver.info().max_context - 1));
    const double alone = driver.first_token(prompt).seconds;
    for (const int batch : run.options.batches) {
      std::vector<Prompt> others(batch);
      for (Prompt& other : others) other = driver.fresh(std::min(kDecodingContext, context / 4 + 1));
      const auto [seconds, gap] = arrive(driver, prompt, others);
      run.rows.push_back({{"context", std::ssize(prompt)},
                          {"decoding", batch},
                          {"first_token_alone_s", alone},
                          {"first_token_s", seconds},
                          {"times_slower", seconds / alone},
                          {"longest_gap_s", gap}});
    }
  }
}

}  // namespace hysparse::bench
