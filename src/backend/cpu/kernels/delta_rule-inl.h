// The gated delta rule, token by token. Chunks would take as many multiplications, which are all that count
// here.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

inline void convolve_silu(const float* const* inputs, const float* weights, int taps, int size,
                          float* output) {
  for (int at = 0; at < size; at += kLanes) {
    Floats sum = splat(0);
    for (int tap = 0; tap < taps; ++tap) {
      sum = hn::MulAdd(load_first(inputs[tap] + at, size - at, 0),
                       load_first(weights + int64_t{tap} * size + at, size - at, 0), sum);
    }
    store_first(hn::Mul(sum, sigmoid_of(sum)), size - at, output + at);
  }
}

// A matrix's columns do not meet, so a strip of them goes through all the tokens in the first cache. One pass
// over it writes for a token, and reads for its query and for the next token's key.
HWY_NOINLINE void delta_rule(const DeltaTask& task) {
  constexpr int kParts = kLanes >= 16 ? 4 : 2;
  Floats strip[DeltaRulePlan::kWidestHead][kParts];
  for (int first = 0; first < task.value_dim; first += kParts * kLanes) {
    const auto each_part = [&](auto visit) HWY_ATTR {
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) {
        const int col = first + part * kLanes;
        visit(part, std::min(col, task.value_dim), std::max(0, task.value_dim - col));
      }
    };
    Floats recalled[kParts];
    for (Floats& sum : recalled) sum = splat(0);
    for (int64_t i = 0; i < task.key_dim; ++i) {
      each_part([&](int part, int col, int count) HWY_ATTR {
        strip[i][part] =
            task.source != nullptr ? load_first(task.source + i * task.value_dim + col, count, 0) : splat(0);
        recalled[part] = hn::MulAdd(splat(task.keys[i]), strip[i][part], recalled[part]);
      });
    }
    for (int64_t row = 0; row < task.rows; ++row) {
      const float* query = task.queries + row * task.stride;
      const float* key = task.keys + row * task.stride;
      const float* next_key = row + 1 < task.rows ? key + task.stride : key;
      float* values = task.values + row * task.stride;
      const Floats decay = splat(task.decays[row * task.stride]);
      Floats change[kParts];
      Floats output[kParts];
      each_part([&](int part, int col, int count) HWY_ATTR {
        change[part] = hn::Mul(hn::NegMulAdd(decay, recalled[part], load_first(values + col, count, 0)),
                               splat(task.betas[row * task.stride]));
        output[part] = recalled[part] = splat(0);
      });
      for (int i = 0; i < task.key_dim; ++i) {
        const Floats written = splat(key[i]);
        const Floats asked = splat(query[i]);
        const Floats next = splat(next_key[i]);
#pragma GCC unroll 4
        for (int part = 0; part < kParts; ++part) {
          const Floats cell = hn::MulAdd(written, change[part], hn::Mul(decay, strip[i][part]));
          strip[i][part] = cell;
          output[part] = hn::MulAdd(asked, cell, output[part]);
          recalled[part] = hn::MulAdd(next, cell, recalled[part]);
        }
      }
      each_part([&](int part, int col, int count)
                    HWY_ATTR { store_first(output[part], count, values + col); });
    }
    for (int64_t i = 0; i < task.key_dim; ++i) {
      each_part([&](int part, int col, int count)
                    HWY_ATTR { store_first(strip[i][part], count, task.target + i * task.value_dim + col); });
    }
  }
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
