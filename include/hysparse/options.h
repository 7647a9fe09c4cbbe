#pragma once

#include <cstdint>
#include <string>

namespace hysparse {

enum class Device { automatic, cpu, cuda, reference };

// Precision of activations and caches. `automatic` is bf16 on CUDA and f32 elsewhere.
enum class Precision { automatic, f32, bf16 };

// `automatic` follows the precision.
enum class CachePrecision { automatic, fp8 };

enum class Quantization { none, fp8, int8, int4 };

// Which rows prefill computes. All three give the same answer.
enum class Prefill {
  demand,  // only the rows that something depends on
  exit,    // every row of the self-decoder
  all,     // every row of every layer
};

// What a request may take from earlier ones.
enum class Reuse {
  off,
  prefix,
  full,  // any range, wherever it now stands; `prefix` if the model does not allow that exactly
  // `full` if the model allows that. Else what survives an edit is kept anyway, which changes the output.
  splice,
};

// Whether an idle engine reads spliced contexts again, to make them exact.
enum class Repair { on, off };

// Whether steps check guesses at the next tokens. All give the same answer.
enum class Speculation {
  on,  // as many as pay
  off,
  always,  // all that there are, whatever they cost
};

// Quantisation applied while loading. It changes the model's output.
struct WeightFormats {
  Quantization dense = Quantization::none;
  Quantization experts = Quantization::none;
  // Columns that share a scale in plain INT4. With 0, `int4` is a mixture of four to six bits that loses
  // less.
  int group_size = 0;
};

struct EngineOptions {
  // A checkpoint folder or a GGUF file. With `random_weights`, a config.json or the name of a preset will do.
  std::string model;
  Device device = Device::automatic;
  Precision dtype = Precision::automatic;
  CachePrecision kv_dtype = CachePrecision::automatic;
  Prefill prefill = Prefill::demand;
  Reuse reuse = Reuse::full;
  WeightFormats quantize;
  bool quantize_activations = false;  // 8-bit inputs to quantised products: FP8 on CUDA, INT8 on the CPU
  bool random_weights = false;        // for timing a shape that has no checkpoint
  bool portable_kernels = false;      // avoid the kernels that only the newest hardware runs
  std::string rope_scaling;           // JSON that replaces the checkpoint's RoPE scaling
  int threads = 0;                    // 0: one for each core
  int chunk_size = 0;                 // most rows in a step; 0: the back end's choice
  int max_batch = 64;                 // requests that run at once
  int max_queue = 1024;               // requests that may wait
  int64_t max_context = 0;            // 0: the model's own limit
  int64_t memory_bytes = 0;           // for caches; 0: what the device has free
  int32_t token_count = 0;            // ids from here on are padding, and never sampled; 0: none are
  std::string cache_dir;              // where contexts survive restarts; empty: nowhere
  int64_t cache_dir_bytes = int64_t{16} << 30;
  Speculation speculation = Speculation::on;
  bool accept_pages = false;  // from a Prefiller; loading then hashes the weights
  std::string policy;         // a file that says what work to skip, which changes the output; empty: none
  std::string trace;          // where to write what the policy skips, as JSONL; empty: nowhere
  int splice_seam = 16;       // with Reuse::splice: tokens computed again after each edit...
  int splice_tail = 64;       // ...and at the prompt's end
  Repair repair = Repair::on;
  std::string lora;     // the folder of a PEFT adapter; empty: none
  std::string student;  // the folder of a student of `model`, which then runs in its place; empty: none
};

}  // namespace hysparse
