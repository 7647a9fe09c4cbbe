// What policies save. The methods take turns with the exact engine, since a machine's speed wanders.
#include <cstdlib>
#include <map>

#include "bench/stated_policies.h"
#include "bench/workloads.h"

namespace hysparse::bench {
namespace {

class TemporaryFolder {
 public:
  TemporaryFolder() {
    if (mkdtemp(path.data()) == nullptr) fail(ErrorKind::invalid_argument, "cannot create ", path);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string path = std::filesystem::temp_directory_path() / "hysparse-XXXXXX";
};

// Of one method at one work, with a time for each round.
struct Samples {
  std::vector<double> seconds;
  double work_saved = 0;
  int64_t peak_bytes = 0;
};

// By batch; 0 stands for the prefill.
using Measurements = std::map<int, Samples>;

void measure(Run& run, const StatedPolicies& policies, const Method& method, int length, Measurements& all) {
  const EngineOptions options = policies.options_for(method, length);
  reset_host_peak();
  const int64_t free = free_memory(options);
  Driver driver = run.open(options, length);
  const auto note = [&](int batch, double seconds, double saved) {
    all[batch].seconds.push_back(seconds);
    all[batch].work_saved = saved;
    // A GPU back end never frees memory while an engine lasts.
    all[batch].peak_bytes = run.info.device == Device::cuda ? free - free_memory(options) : host_peak_bytes();
  };
  std::vector<Prompt> prompts{driver.fresh(length)};
  const double first_token = driver.first_token(prompts.front()).seconds;
  note(0, first_token, policies.share_of_flops_saved(method, options, driver.depths(), length));
  for (const int batch : run.options.batches) {
    while (std::ssize(prompts) < batch) driver.first_token(prompts.emplace_back(driver.fresh(length)));
    const double step = driver.decode_together(prompts, run.options.decode_tokens);
    note(batch, step,
         batch == 1 ? policies.share_of_bytes_saved(method, options, driver.depths(), length) : 0);
  }
}

}  // namespace

void compare_skipping(Run& run) {
  std::vector<std::string> methods = run.options.methods;
  methods.insert(methods.begin(), "none");
  for (const std::string& method : methods) Method::parse(method);
  const TemporaryFolder folder;
  const StatedPolicies policies(run.engine, folder.path);
  for (const int64_t context : run.options.contexts) {
    std::vector<Measurements> measured(methods.size());
    for (int round = 0; round < run.options.rounds; ++round) {
      for (size_t index = 0; index < methods.size(); ++index)
        measure(run, policies, Method::parse(methods[index]), static_cast<int>(context), measured[index]);
    }
    for (const auto& [batch, exact] : measured.front()) {
      for (size_t index = 0; index < methods.size(); ++index) {
        const Samples& own = measured[index][batch];
        std::vector<double> ratios;
        std::ranges::transform(own.seconds, exact.seconds, std::back_inserter(ratios), std::divides());
        Figures row{{"context", context},
                    {"work", batch == 0 ? "prefill" : concat("decode ", batch)},
                    {"method", methods[index]},
                    {"tokens_per_s", static_cast<double>(batch == 0 ? context : batch) / median(own.seconds)},
                    {"time_saved_share", 1 - median(ratios)},
                    {"peak_bytes", own.peak_bytes}};
        if (own.work_saved > 0)
          row.insert(row.end(), {{"work_saved_share", own.work_saved},
                                 {"yield", (1 - median(ratios)) / own.work_saved}});
        run.rows.push_back(row);
      }
    }
  }
}

}  // namespace hysparse::bench
