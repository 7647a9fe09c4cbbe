#include "hysparse/attention.h"

#include <bit>
#include <mutex>
#include <vector>

#include "backend/backend.h"
#include "backend/streamed.h"

namespace hysparse {

struct AttentionKernels::State {
  std::mutex mutex;
  std::unique_ptr<Backend> backend;
  Buffer spans;
  int64_t span_bytes = 0;

  const Span* upload(std::span<const Span> host) {
    const auto bytes = static_cast<int64_t>(host.size_bytes());
    if (bytes > span_bytes) {
      spans = backend->allocate(bytes);
      span_bytes = bytes;
    }
    backend->upload(spans.get(), host.data(), bytes);
    return reinterpret_cast<const Span*>(spans.get());
  }
};

AttentionKernels::AttentionKernels(Device device, Precision precision, int threads, void* stream)
    : state_(std::make_unique<State>()) {
  state_->backend = open_backend(device, {.precision = precision, .threads = threads});
  if (auto* streamed = dynamic_cast<Streamed*>(state_->backend.get())) streamed->borrow_stream(stream);
}

AttentionKernels::~AttentionKernels() = default;

void AttentionKernels::run(const AttentionCall& call) {
  std::vector<Span> spans;
  for (int sequence = 0; sequence < call.batch; ++sequence) {
    const int32_t* slots = call.slots + int64_t{sequence} * call.length;
    spans.push_back({.first_row = sequence * call.rows,
                     .rows = call.rows,
                     .first_position = call.length - call.rows,
                     .growing_slots = slots,
                     .window_slots = slots});
  }
  const std::lock_guard lock(state_->mutex);
  Backend& backend = *state_->backend;
  const DType type = backend.traits().activation_type;
  const int rows = call.batch * call.rows;
  const auto bound = static_cast<int32_t>(std::bit_ceil<uint32_t>(call.length));
  const SelectionView selection{call.selected, call.counts, call.capacity};
  const Attend op{.queries = {call.queries, type, rows, call.heads * call.key_dim},
                  .spans = {state_->upload(spans), spans, bound},
                  .cache = {call.keys, call.values, backend.traits().cache_type, call.kv_heads, call.key_dim,
                            call.value_dim, int64_t{call.batch} * call.length},
                  .window = call.window,
                  .selection = call.top_k == 0 ? selection : SelectionView(),
                  .scale = call.scale,
                  .sinks = call.sinks,
                  .output = {call.output, type, rows, call.heads * call.value_dim}};
  if (call.top_k == 0) return backend.attend(op);
  backend.attend_select({op, {call.top_k, call.block, call.capacity - call.top_k}, rows, selection});
}

}  // namespace hysparse
