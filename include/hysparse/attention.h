// The engine's attention kernels, on another framework's memory.
#pragma once

#include <cstdint>
#include <memory>

#include "hysparse/error.h"
#include "hysparse/options.h"

namespace hysparse {

// Causal attention of the last `rows` tokens of each of `batch` equally long sequences. Arrays are dense, on
// the kernels' device, and aligned to 16 bytes. They have the kernels' precision, except that the CPU's
// queries and outputs are always f32.
struct AttentionCall {
  int batch = 0;
  int rows = 0;
  int length = 0;
  int heads = 0;
  int kv_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  float scale = 0;
  void* queries = nullptr;         // [batch, rows, heads, key_dim]
  void* keys = nullptr;            // [batch, length, kv_heads, key_dim]
  void* values = nullptr;          // [batch, length, kv_heads, value_dim]
  void* output = nullptr;          // [batch, rows, heads, value_dim]
  const float* sinks = nullptr;    // [heads]; optional
  const int32_t* slots = nullptr;  // the numbers from 0 to batch * length - 1
  int window = 0;                  // if not 0, only so many tokens

  // An optional selection, in which token t of sequence b is b * length + t. It is written if `top_k` is not
  // 0, and else only its tokens are attended to.
  int32_t* selected = nullptr;  // [batch, rows, kv_heads, capacity]
  int32_t* counts = nullptr;    // [batch, rows, kv_heads]
  int capacity = 0;             // when writing, top_k and then the most recent tokens
  int top_k = 0;
  int block = 1;
};

// Thread-safe. On CUDA, `run` only queues work on `stream`, a cudaStream_t of the first GPU.
class HYSPARSE_API AttentionKernels {
 public:
  AttentionKernels(Device device, Precision precision, int threads, void* stream);
  ~AttentionKernels();

  void run(const AttentionCall& call);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace hysparse
