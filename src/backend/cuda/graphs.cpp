#include "backend/cuda/graphs.h"

#include <algorithm>

namespace hysparse::cuda {

constexpr size_t kMaxGraphs = 64;

void Graphs::run(uint64_t key, const std::function<void()>& step) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    step();
    if (entries_.size() >= kMaxGraphs)
      entries_.erase(
          std::ranges::min_element(entries_, {}, [](const auto& pair) { return pair.second.last_use; }));
    entries_[key].last_use = ++clock_;
    return;
  }
  Entry& entry = found->second;
  if (!entry.graph || entry.scratch_version != context_.scratch_version()) {
    entry.graph = record(step);
    entry.scratch_version = context_.scratch_version();
  }
  entry.last_use = ++clock_;
  check(cudaGraphLaunch(entry.graph.get(), context_.stream));
}

Graphs::Executable Graphs::record(const std::function<void()>& step) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(context_.stream, cudaStreamCaptureModeRelaxed));
  try {
    step();
  } catch (...) {
    if (cudaStreamEndCapture(context_.stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(context_.stream, &graph));
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, graph);
  cudaGraphDestroy(graph);
  check(status);
  return {executable, cudaGraphExecDestroy};
}

}  // namespace hysparse::cuda
