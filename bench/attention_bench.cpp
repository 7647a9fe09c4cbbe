// Times the attention operations on the GPU, on random data, and prints a JSON line for each case.
// Usage: attention_bench [hopper|portable [PART_OF_A_CASE_NAME]]
#include <numeric>

#include "kernel_bench.h"

namespace hysparse {
namespace {

// `entropy` and `frozen` are full attention that also reports entropies, or has every other KV head frozen.
enum class Kind { full, select, sparse, overlapping, window, entropy, frozen };

struct Shape {
  int heads, kv_heads, key_dim, value_dim;
  SelectionPlan plan;
};

constexpr Shape kHySparse2{64, 1, 256, 256, {1024, 1, 128}};
constexpr Shape kHySparse{64, 4, 192, 128, {1024, 64, 0}};
constexpr Shape kQwen3{32, 8, 128, 128, {1024, 1, 128}};
constexpr Shape kGemma4{8, 2, 512, 512};
constexpr Shape kNeedle{4, 1, 64, 64, {256, 1, 128}};
constexpr int kWindow = 128;

// The last `rows` positions of each sequence attend.
struct Case {
  std::string name;
  Kind kind;
  Shape shape;
  int rows;
  int length;
  int sequences = 1;

  bool is_sparse() const { return kind == Kind::sparse || kind == Kind::overlapping; }
};

const std::vector<Case> kCases{
    {"full 1525 x 128k", Kind::full, kHySparse2, 1525, 1 << 17},
    {"full 1 x 1M", Kind::full, kHySparse2, 1, 1 << 20},
    {"select 1 x 1M", Kind::select, kHySparse2, 1, 1 << 20},
    {"select 8 sequences x 1M", Kind::select, kHySparse2, 1, 1 << 20, 8},
    {"select 1024 x 128k", Kind::select, kHySparse2, 1024, 1 << 17},
    {"sparse 4096 x 1152 of 16k", Kind::sparse, kHySparse2, 4096, 1 << 14},
    {"sparse 4096 x 1152 of 128k", Kind::sparse, kHySparse2, 4096, 1 << 17},
    {"sparse 4096 x 1152 of 128k, overlapping", Kind::overlapping, kHySparse2, 4096, 1 << 17},
    {"sparse 1 x 1152", Kind::sparse, kHySparse2, 1, 1 << 17},
    {"window 16k", Kind::window, kHySparse2, 1 << 14, 1 << 14},
    {"window 1", Kind::window, kHySparse2, 1, 1 << 14},
    {"192/128 full 2048 x 128k", Kind::full, kHySparse, 2048, 1 << 17},
    {"192/128 select 1024 x 128k", Kind::select, kHySparse, 1024, 1 << 17},
    {"192/128 window 16k", Kind::window, kHySparse, 1 << 14, 1 << 14},
    {"128 full 8k x 8k", Kind::full, kQwen3, 1 << 13, 1 << 13},
    {"128 entropy 8k x 8k", Kind::entropy, kQwen3, 1 << 13, 1 << 13},
    {"128 frozen 8k x 8k", Kind::frozen, kQwen3, 1 << 13, 1 << 13},
    {"128 full 1 x 32k", Kind::full, kQwen3, 1, 1 << 15},
    {"128 frozen 1 x 32k", Kind::frozen, kQwen3, 1, 1 << 15},
    {"128 frozen 1 x 128k", Kind::frozen, kQwen3, 1, 1 << 17},
    {"128 full 1 x 128k", Kind::full, kQwen3, 1, 1 << 17},
    {"128 select 1 x 128k", Kind::select, kQwen3, 1, 1 << 17},
    {"128 sparse 1 x 1152", Kind::sparse, kQwen3, 1, 1 << 17},
    {"512 full 8k x 8k", Kind::full, kGemma4, 1 << 13, 1 << 13},
    {"512 full 1 x 128k", Kind::full, kGemma4, 1, 1 << 17},
    {"64 full 255 x 1M", Kind::full, kNeedle, 255, 1 << 20},
    {"64 window 64k", Kind::window, kNeedle, 1 << 16, 1 << 16},
};

// Each row draws one token from each equal part of its context, and has its recent ones. If rows overlap,
// each keeps this share of the choices of the one before.
constexpr double kOverlap = 0.6;
SelectionView random_selection(Inputs& inputs, const Case& test) {
  const SelectionPlan& plan = test.shape.plan;
  const int lists = test.rows * test.sequences * test.shape.kv_heads;
  std::mt19937 random(2);
  std::vector<int32_t> slots;
  for (int list = 0; list < lists; ++list) {
    const int candidates = test.length - test.rows + list / test.shape.kv_heads % test.rows + 1 - plan.recent;
    const int part = candidates / plan.tokens;
    for (int i = 0; i < plan.tokens; ++i) {
      const bool keeps =
          test.kind == Kind::overlapping && list > 0 && std::bernoulli_distribution(kOverlap)(random);
      slots.push_back(keeps ? slots[slots.size() - plan.capacity()]
                            : i * part + static_cast<int>(random() % part));
    }
    for (int i = 0; i < plan.recent; ++i) slots.push_back(candidates + i);
  }
  return {inputs.put(slots), inputs.put(std::vector<int32_t>(lists, plan.capacity())), plan.capacity()};
}

Attend attention_of(Inputs& inputs, const Case& test, DType cache_type, std::vector<Span>& spans) {
  const Shape& shape = test.shape;
  const int rows = test.rows * test.sequences;
  const int slot_count = test.length * test.sequences;
  std::vector<int32_t> slots(slot_count);
  std::iota(slots.begin(), slots.end(), 0);
  const int32_t* table = inputs.put(slots);
  const uint64_t* frozen_heads = inputs.put(std::vector<uint64_t>{0x55});
  for (int s = 0; s < test.sequences; ++s, table += test.length)
    spans.push_back({s * test.rows, test.rows, test.length - test.rows, 0, table, table, frozen_heads});

  Attend op;
  op.queries = inputs.normal(DType::bf16, rows, shape.heads * shape.key_dim);
  op.output = inputs.normal(DType::bf16, rows, shape.heads * shape.value_dim);
  op.spans = {inputs.put(spans), spans, test.length};
  op.cache = {inputs.normal(cache_type, slot_count, shape.kv_heads * shape.key_dim).data,
              inputs.normal(cache_type, slot_count, shape.kv_heads * shape.value_dim).data,
              cache_type,
              shape.kv_heads,
              shape.key_dim,
              shape.value_dim,
              slot_count};
  op.scale = 1 / std::sqrt(static_cast<float>(shape.key_dim));
  if (test.kind == Kind::window) op.window = kWindow;
  if (test.kind == Kind::frozen) op.frozen = {0, 4, kWindow};
  if (test.kind == Kind::entropy) op.entropies = inputs.normal(DType::f32, rows, shape.heads);
  if (test.is_sparse()) op.selection = random_selection(inputs, test);
  if (test.kind == Kind::window || test.is_sparse()) {
    op.sinks = inputs.normal(DType::f32, 1, shape.heads).as<float>();
    op.gates = inputs.normal(DType::bf16, rows, shape.heads);
  }
  return op;
}

// Counts only unmasked products, and each query, output and distinct entry once.
void report(const Case& test, const Attend& op, const std::string& kernels, double ms) {
  const Shape& shape = test.shape;
  const int reach = test.kind == Kind::window ? kWindow
                    : test.is_sparse()        ? shape.plan.capacity()
                                              : test.length;
  double reads = 0;
  for (int position = test.length - test.rows; position < test.length; ++position)
    reads += test.kind == Kind::frozen
                 ? (position + 1 + std::min(position + 1, op.frozen.first + kWindow)) / 2.0
                 : std::min(position + 1, reach);
  const double dims = test.sequences * (shape.key_dim + shape.value_dim);
  const double entries = std::min<double>(reads, test.length) * shape.kv_heads;
  const double bytes = dims * (entries * bits_of(op.cache.type) / 8 + 2.0 * test.rows * shape.heads);
  print_result(test.name + (op.cache.type == DType::fp8 ? ", fp8" : ""), kernels, ms,
               2 * reads * shape.heads * dims, bytes);
}

void run_case(Backend& backend, const Case& test, DType cache_type, const std::string& kernels) {
  Inputs inputs(backend);
  std::vector<Span> spans;
  AttendSelect op{attention_of(inputs, test, cache_type, spans), test.shape.plan};
  if (test.kind == Kind::select) {
    op.rows = op.attend.queries.rows;
    op.output = random_selection(inputs, test);
  }
  const auto call = [&] { op.rows > 0 ? backend.attend_select(op) : backend.attend(op.attend); };
  report(test, op.attend, kernels, milliseconds(backend, call));
}

void run_cases(const BackendOptions& options, const std::string& kernels, const std::string& filter) {
  const auto backend = open_backend(Device::cuda, options);
  for (const Case& test : kCases) {
    if (test.name.find(filter) == std::string::npos) continue;
    for (const DType type : {DType::bf16, DType::fp8}) run_case(*backend, test, type, kernels);
  }
}

}  // namespace
}  // namespace hysparse

int main(int count, char** arguments) {
  return hysparse::run_benchmark(count, arguments, hysparse::run_cases);
}
