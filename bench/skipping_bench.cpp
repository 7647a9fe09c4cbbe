// Times the engine without a policy and then with each method, and prints a JSON line for each method and
// work.
//
//   skipping_bench MODEL [SETTING=VALUE]... WORK... METHOD...
//
// MODEL and the settings are engine_bench's, with steps=N of decoding (64) and the best of repeats=N (3).
// Works, with N tokens:
//   prefill:N            the time to the first token
//   decode:N[:B]         a step of B different contexts
// Methods, which skip the share S:
//   fixed:S              of the layers
//   dynamic:S[:ROWS]     about that of the layers, by a threshold; survivors go in buckets of ROWS
//   neurons:S[:RANK]     of the FFNs' neurons, chosen from the gate or by a random predictor of this rank
//   groups:S[:RANK]      the same in groups of 16
//   threshold:S[:RANK]   the same for single neurons, by a threshold; the share holds for random weights only
//   heads:S              of the KV heads
//   selection:S:ANCHORS  of the keys, in the layers after each anchor
//   none                 nothing, once more, to show the noise
// `yield` is the share of the time saved over the share of the FLOPs (prefill) or bytes (decode) saved.
#include <malloc.h>

#include <cstdio>
#include <map>
#include <sstream>

#include "backend/backend.h"
#include "skipping_policies.h"

namespace hysparse {
namespace {

struct Work {
  std::string text;
  bool decodes = false;
  int length = 0;
  int count = 1;
};

struct Measurement {
  double seconds = 0;
  std::vector<int64_t> depths;
  double peak_bytes = 0;
};

// The most memory in use since `restart`. A GPU back end never frees memory while an engine lasts.
class PeakMemory {
 public:
  explicit PeakMemory(Device device)
      : backend_(open_backend(device, {.threads = 1})), free_(backend_->free_bytes()) {}

  static void restart() {
    malloc_trim(0);
    std::ofstream("/proc/self/clear_refs") << 5;
  }

  double bytes() const {
    if (backend_->traits().device == Device::cuda) return static_cast<double>(free_ - backend_->free_bytes());
    std::ifstream status("/proc/self/status");
    double kibibytes = 0;
    for (std::string word; status >> word;) {
      if (word == "VmHWM:") status >> kibibytes;
    }
    return 1024 * kibibytes;
  }

 private:
  std::unique_ptr<Backend> backend_;
  int64_t free_;
};

class Comparison {
 public:
  explicit Comparison(const std::vector<std::string>& arguments)
      : options_{.model = arguments.at(0), .random_weights = !std::filesystem::is_directory(arguments[0])} {
    for (const std::string& argument : std::span(arguments).subspan(1)) take(argument);
    if (works_.empty()) throw std::invalid_argument("name a work, such as decode:1024");
    int64_t tokens = 0;
    for (const Work& work : works_)
      tokens = std::max(tokens, int64_t{work.count} * (work.length + 4 * steps_ + 256));
    // The same for every policy, and little enough not to hide a difference in the rest. It allows for f32.
    const int64_t cache_bytes = estimate_cost(options_, tokens).model.cache_bytes;
    options_.memory_bytes = 2 * cache_bytes + (int64_t{64} << 20);
  }

  void run(const std::filesystem::path& folder) {
    const StatedPolicies policies(options_, folder);
    const PeakMemory memory(options_.device);
    std::map<std::string, Measurement> exact;
    for (const auto& [text, method] : methods_) {
      const EngineOptions options = policies.options_for(method, works_.front().length);
      PeakMemory::restart();
      EngineDriver driver(options);
      for (const Work& work : works_) {
        Measurement measured = measure(driver, work);
        measured.peak_bytes = memory.bytes();
        const Measurement& baseline = exact.emplace(work.text, measured).first->second;
        const double saved = work.decodes
                                 ? policies.share_of_bytes_saved(method, measured.depths, work.length)
                                 : policies.share_of_flops_saved(measured.depths, work.length);
        print(text, work, measured, baseline, work.count == 1 ? saved : 0);
      }
    }
  }

 private:
  void take(const std::string& argument) {
    if (const size_t equals = argument.find('='); equals != std::string::npos) {
      const std::string key = argument.substr(0, equals);
      const std::string value = argument.substr(equals + 1);
      if (key != "steps" && key != "repeats") return set(options_, key, value);
      (key == "steps" ? steps_ : repeats_) = std::max(1, std::stoi(value));
      return;
    }
    std::istringstream text(argument);
    std::string name, first, second;
    for (std::string* part : {&name, &first, &second}) std::getline(text, *part, ':');
    const int number = second.empty() ? 0 : std::stoi(second);
    if (name == "prefill" || name == "decode") {
      works_.push_back({argument, name == "decode", std::stoi(first), std::max(number, 1)});
    } else {
      methods_.emplace_back(argument, Method{name, first.empty() ? 0 : std::stod(first), number});
    }
  }

  Measurement measure(EngineDriver& driver, const Work& work) const {
    // Decoding then finds its contexts cached, and prefill its kernels loaded.
    std::vector<std::vector<Token>> prompts;
    for (int i = 0; i < work.count; ++i) driver.first_token(prompts.emplace_back(driver.fresh(work.length)));
    std::vector<Measurement> repeats;
    while (std::ssize(repeats) < repeats_) {
      if (work.decodes) {
        const EngineDriver::Decoding decoding = driver.decode_together(prompts, steps_);
        repeats.push_back({decoding.step_seconds, decoding.depths});
      } else {
        const std::vector<int64_t> before = driver.engine().stats().skipping.depths;
        repeats.push_back({driver.first_token(driver.fresh(work.length)), driver.depths_since(before)});
      }
    }
    return std::ranges::min(repeats, {}, &Measurement::seconds);
  }

  static void print(const std::string& method, const Work& work, const Measurement& measured,
                    const Measurement& baseline, double work_saved) {
    const double time_saved = 1 - measured.seconds / baseline.seconds;
    std::printf(
        R"({"method": "%s", "work": "%s", "ms": %.4g, "tokens_per_s": %.5g, "peak_mb": %.0f, "speed_up": %.3f)",
        method.c_str(), work.text.c_str(), 1e3 * measured.seconds,
        (work.decodes ? work.count : work.length) / measured.seconds, measured.peak_bytes / 1e6,
        baseline.seconds / measured.seconds);
    if (work_saved > 0)
      std::printf(R"(, "time_saved": %.3f, "work_saved": %.3f, "yield": %.2f)", time_saved, work_saved,
                  time_saved / work_saved);
    std::printf("}\n");
    std::fflush(stdout);
  }

  EngineOptions options_;
  int steps_ = 64;
  int repeats_ = 3;
  std::vector<Work> works_;
  std::vector<std::pair<std::string, Method>> methods_{{"none", {"none"}}};
};

}  // namespace
}  // namespace hysparse

int main(int argc, char** argv) {
  return hysparse::with_policy_folder([&](const std::filesystem::path& folder) {
    if (argc < 3)
      throw std::invalid_argument("usage: skipping_bench MODEL [SETTING=VALUE]... WORK... METHOD...");
    hysparse::Comparison({argv + 1, argv + argc}).run(folder);
  });
}
