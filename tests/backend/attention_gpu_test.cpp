// Attention at the sizes where a GPU changes its method: wide tiles, many items for each block, split keys.
#include <algorithm>
#include <array>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_GPU_SUITE(GpuAttention);

constexpr std::array kGpuShapes{HeadShape{64, 1, 256, 256}, HeadShape{64, 4, 192, 128},
                                HeadShape{20, 4, 128, 128}, HeadShape{12, 2, 64, 64},
                                HeadShape{24, 2, 512, 512}};
constexpr int kGpuRoundings = 8;

std::string describe(const HeadShape& shape, bool fp8) {
  return concat(shape.heads, " heads of ", shape.key_dim, ", fp8 ", fp8);
}

// Enough for two or three wide tiles on each SM of an H100.
int many_rows(const HeadShape& shape) { return 37001 / shape.heads; }

// The output of each span's last row and of every `stride`th before it. Only those need run on `reference`.
Floats attend_sampled(Rig& rig, AttentionRig& made, int stride) {
  std::vector<Span> samples;
  for (const Span& span : made.spans) {
    for (int i = (span.rows - 1) % stride; i < span.rows; i += stride) {
      Span& sample = samples.emplace_back(span);
      sample.first_row += i;
      sample.first_position += i;
      sample.rows = 1;
    }
  }
  Attend op = made.op;
  if (rig->traits().device == Device::reference) op.spans.host = samples;
  rig->attend(op);
  std::vector<Floats> rows;
  for (const Span& sample : samples) rows.push_back(rig.get(op.output.slice(sample.first_row, 1)));
  return join(rows);
}

TEST_P(GpuAttention, ManyRows) {
  for (const HeadShape& shape : kGpuShapes) {
    for (const bool fp8 : {false, true}) {
      SCOPED_TRACE(describe(shape, fp8));
      expect_agreement(kGpuRoundings, [&](Rig& rig) {
        const int rows = many_rows(shape) / 2;
        AttentionRig made(rig, shape, {{rows + 333, rows}, {77, 70}, {500, 1}}, fp8);
        return attend_sampled(rig, made, rows / 6 | 1);
      });
    }
  }
}

TEST_P(GpuAttention, ManyRowsOfAWindow) {
  for (const HeadShape& shape : kGpuShapes) {
    for (const bool fp8 : {false, true}) {
      SCOPED_TRACE(describe(shape, fp8));
      expect_agreement(kGpuRoundings, [&](Rig& rig) {
        const int rows = many_rows(shape);
        AttentionRig made(rig, shape, {{rows + 20, rows}, {900, 3}}, fp8, 128);
        made.op.sinks = rig.put(rig.normal(shape.heads, 2));
        made.op.gates = rig.input(made.op.output.rows, shape.heads);
        return attend_sampled(rig, made, rows / 20 | 1);
      });
    }
  }
}

// All that skipping asks, at once, in wide tiles and in split keys. The first span leaves out every other
// row.
TEST_P(GpuAttention, FrozenHeadsGapsAndEntropies) {
  for (const HeadShape& shape : kGpuShapes) {
    for (const Tail tail : {Tail{many_rows(shape) + 333, many_rows(shape) / 2}, Tail{4203, 1}}) {
      SCOPED_TRACE(concat(describe(shape, false), ", ", tail.rows, " rows"));
      const auto [actual, expected] = both([&](Rig& rig) {
        AttentionRig made(rig, shape, {tail, {777, 2}}, false);
        const int rows = made.op.queries.rows;
        made.spans[0].first_position -= tail.rows - 1;
        std::vector<int32_t> positions{775, 776};
        for (int row = 0; row < tail.rows; ++row)
          positions.insert(positions.end() - 2, made.spans[0].first_position + 2 * row);
        made.spans[0].frozen_heads = rig.put(std::vector<uint64_t>{0b1101});
        made.spans[1].frozen_heads = rig.put(std::vector<uint64_t>{0b0010});
        made.op.spans.data = rig.put(made.spans);
        made.op.spans.positions = rig.put(positions);
        made.op.frozen = {0, 5, 200};
        made.op.scale *= 3;
        made.op.sinks = rig.put(rig.normal(shape.heads, 4));
        made.op.entropies = rig.output(rows, shape.heads, DType::f32);
        const Floats outputs = attend_sampled(rig, made, tail.rows / 6 | 1);
        return std::pair{outputs, rig.get(made.op.entropies.slice(tail.rows - 1, 1))};
      });
      expect_close(actual.first, expected.first, tolerance(kGpuRoundings));
      expect_close(actual.second, expected.second, 1e-3);
    }
  }
}

TEST_P(GpuAttention, ManyRowsOfSelections) {
  constexpr int kCapacity = 400;
  for (const HeadShape& shape : kGpuShapes) {
    for (const bool fp8 : {false, true}) {
      SCOPED_TRACE(describe(shape, fp8));
      expect_agreement(kGpuRoundings, [&](Rig& rig) {
        AttentionRig made(rig, shape, {{900, 301}}, fp8);
        std::vector<int32_t> slots;
        std::vector<int32_t> counts;
        for (int i = 0; i < made.op.queries.rows * shape.kv_heads; ++i) {
          counts.push_back(i % 7 == 0 ? 0 : static_cast<int>(rig.random()() % (kCapacity + 1)));
          std::sample(made.slots[0].begin(), made.slots[0].begin() + kCapacity + i % 2 * 500,
                      std::back_inserter(slots), counts.back(), rig.random());
          slots.resize(counts.size() * kCapacity, 1 << 30);
        }
        made.op.selection = {rig.put(slots), rig.put(counts), kCapacity};
        made.op.sinks = rig.put(rig.normal(shape.heads, 2));
        return attend_sampled(rig, made, 23);
      });
    }
  }
}

TEST_P(GpuAttention, SplitKeys) {
  for (const HeadShape& shape : kGpuShapes) {
    for (const bool fp8 : {false, true}) {
      SCOPED_TRACE(describe(shape, fp8));
      expect_agreement(kGpuRoundings, [&](Rig& rig) {
        AttentionRig made(rig, shape, {{4203, 41}}, fp8);
        return attend_sampled(rig, made, 31);
      });
    }
  }
}

// Scores that span hundreds of powers of two, so that a row's maximum keeps leaping and splits differ wildly.
TEST_P(GpuAttention, SharpScores) {
  for (const HeadShape& shape : kGpuShapes) {
    for (const Tail tail : {Tail{1500, 1}, Tail{700, 300}}) {
      SCOPED_TRACE(concat(describe(shape, false), ", ", tail.rows, " rows"));
      expect_agreement(kGpuRoundings, [&](Rig& rig) {
        AttentionRig made(rig, shape, {tail}, false);
        made.op.scale *= 16;
        made.op.sinks = rig.put(rig.normal(shape.heads, 100));
        return attend_sampled(rig, made, 71);
      });
    }
  }
}

TEST_P(GpuAttention, OneLongContextAmongManyShortOnes) {
  std::vector<Tail> tails;
  for (int i = 0; i < 70; ++i) tails.push_back({i == 40 ? 40001 : 1 + 11 * i, 1});
  for (const bool fp8 : {false, true}) {
    expect_agreement(kGpuRoundings, [&](Rig& rig) {
      AttentionRig made(rig, {4, 1, 64, 64}, tails, fp8);
      made.op.sinks = rig.put(rig.normal(4, 2));
      return attend_sampled(rig, made, 1);
    });
  }
}

// A race between a kernel's warps shows as a rare difference. Small heads leave them the least slack.
TEST_P(GpuAttention, RepeatsBitForBit) {
  constexpr int kRepeats = 200;
  for (const bool fp8 : {false, true}) {
    Rig rig(backend(), backend().traits());
    AttentionRig made(rig, kGpuShapes[3], {{4203, 41}}, fp8);
    const Rows first = made.op.output;
    rig->attend(made.op);
    const Rows later = rig.output(kRepeats * first.rows, first.cols);
    for (int i = 0; i < kRepeats; ++i) {
      made.op.output = later.slice(i * first.rows, first.rows);
      rig->attend(made.op);
    }
    const int64_t bytes = bytes_of(first.type, int64_t{first.rows} * first.cols);
    const auto expected = rig.get(first.as<char>(), bytes);
    const auto actual = rig.get(later.as<char>(), kRepeats * bytes);
    for (int i = 0; i < kRepeats; ++i)
      ASSERT_TRUE(std::equal(expected.begin(), expected.end(), actual.begin() + i * bytes)) << "fp8 " << fp8;
  }
}

// The cache's entries move to the end of one with over 2^32 elements.
void move_far(Rig& rig, AttentionRig& made, std::vector<Buffer>& buffers) {
  CacheView& cache = made.op.cache;
  const int64_t width = int64_t{cache.heads} * cache.key_dim;
  const auto shift = static_cast<int32_t>((int64_t{1} << 32) / width);
  const int64_t bytes = bytes_of(cache.type, cache.slots * width);
  const int64_t skipped = bytes_of(cache.type, shift * width);
  // Keys and values share the unused slots.
  std::byte* memory = buffers.emplace_back(rig->allocate(skipped + 2 * bytes)).get();
  rig->copy(memory + skipped, cache.keys, bytes);
  rig->copy(memory + skipped + bytes, cache.values, bytes);
  cache.keys = memory;
  cache.values = memory + bytes;
  cache.slots += shift;
  for (int32_t& slot : made.slots[0]) slot += shift;
  made.spans[0].growing_slots = rig.put(made.slots[0]);
  made.op.spans.data = rig.put(made.spans);
}

TEST_P(GpuAttention, SelectsAndReadsPastTwoToThe32Elements) {
  if (backend().free_bytes() < int64_t{18} << 30) GTEST_SKIP() << "needs 18 GiB of GPU memory";
  for (const bool fp8 : {false, true}) {
    expect_agreement(kGpuRoundings, [&](Rig& rig) {
      AttentionRig made(rig, kGpuShapes[0], {{900, 2}}, fp8);
      std::vector<Buffer> buffers;
      if (rig->traits().device != Device::reference) move_far(rig, made, buffers);
      const SelectionPlan plan{4, 1, 8};
      const SelectionView selection{rig.put(std::vector<int32_t>(2 * plan.capacity())),
                                    rig.put(std::vector<int32_t>(2)), plan.capacity()};
      rig->attend_select({made.op, plan, 2, selection});
      const Floats full = rig.get(made.op.output);
      made.op.selection = selection;
      rig->attend(made.op);
      return join({full, rig.get(made.op.output)});
    });
  }
}

}  // namespace
}  // namespace hysparse::test
