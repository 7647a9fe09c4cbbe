// Attention of one token whose heads are too few to fill a strip. Memory is its limit, so it reads the cache
// in place, and fetches values while it scores keys, and the next keys while it sums values.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

constexpr int kHeadsAtOnce = 4;

inline bool suits_token_attention(const AttentionTask& task) {
  const CacheView& cache = *task.keys.cache;
  return task.tokens == 1 && task.heads <= 2 * kHeadsAtOnce && cache.key_dim % kStrip == 0 &&
         cache.value_dim % kStrip == 0;
}

template <DType Type>
class TokenAttention {
 public:
  TokenAttention(const AttentionTask& task, const Softmax& softmax)
      : task_(task), softmax_(softmax), cache_(*task.keys.cache) {}

  HWY_NOINLINE void run() {
    locate(cache_.keys, cache_.key_dim, 0, keys_);
    for (int first = 0; first < task_.keys.count; first += kKeyTile) {
      const int count = std::min(kKeyTile, task_.keys.count - first);
      locate(cache_.values, cache_.value_dim, first, values_);
      for (int head = 0; head < task_.heads; head += kHeadsAtOnce) score(head, count);
      for (int head = 0; head < task_.heads; ++head) weigh(head, first, count);
      locate(cache_.keys, cache_.key_dim, first + kKeyTile, keys_);
      for (int head = 0; head < task_.heads; head += kHeadsAtOnce) add_values(head, count);
    }
  }

 private:
  static constexpr int kElementBytes = bits_of(Type) / 8;

  // Past the end of the list, its last entry stands in.
  void locate(const void* entries, int64_t dim, int first, const std::byte** tile) const {
    KeyList keys = task_.keys;
    keys.cache = &cache_;
    for (int key = 0; key < kKeyTile && keys.count > 0; ++key) {
      tile[key] = static_cast<const std::byte*>(entries) +
                  keys.entry(std::min(first + key, keys.count - 1)) * dim * kElementBytes;
    }
  }

  void score(int first_head, int count) {
    const int dim = cache_.key_dim;
    const float* queries[kHeadsAtOnce];
    for (int head = 0; head < kHeadsAtOnce; ++head) {
      queries[head] = task_.queries + int64_t{std::min(first_head + head, task_.heads - 1)} * dim;
    }
    for (int key = 0; key < count; key += 2) {
      for (int byte = 0; byte < cache_.value_dim * kElementBytes; byte += 64) {
        hwy::Prefetch(values_[key] + byte);
        hwy::Prefetch(values_[key + 1] + byte);
      }
      Floats sums[kHeadsAtOnce][2];
      for (auto& pair : sums) pair[0] = pair[1] = splat(0);
#pragma GCC unroll 2
      for (int at = 0; at < dim; at += kLanes) {
        const Floats even = load_as(Type, keys_[key], at);
        const Floats odd = load_as(Type, keys_[key + 1], at);
#pragma GCC unroll 4
        for (int head = 0; head < kHeadsAtOnce; ++head) {
          const Floats query = load(queries[head] + at);
          sums[head][0] = hn::MulAdd(query, even, sums[head][0]);
          sums[head][1] = hn::MulAdd(query, odd, sums[head][1]);
        }
      }
#pragma GCC unroll 4
      for (int head = 0; head < kHeadsAtOnce; ++head) {
        scores_[first_head + head][key] = sum_of(sums[head][0]);
        scores_[first_head + head][key + 1] = sum_of(sums[head][1]);
      }
    }
  }

  static float moment(const float* scores, float peak, int count) {
    Floats sum = splat(0);
    for (int at = 0; at < count; at += kLanes) {
      const Floats gap =
          finite_gap(hn::Sub(load_first(scores + at, count - at, kMinusInfinity), splat(peak)));
      sum = hn::MulAdd(gap, exp_of_negative(gap), sum);
    }
    return sum_of(sum);
  }

  void weigh(int head, int first, int count) {
    float* scores = scores_[head];
    scale(scores, task_.scale, nullptr, count, scores);
    for (int key = 0; task_.maxima != nullptr && key < count; key += kMaximaTile) {
      task_.maxima[int64_t{head} * task_.tiles + (first + key) / kMaximaTile] =
          maximum(scores + key, std::min(kMaximaTile, count - key));
    }
    if (task_.squared) to_squared_logits(scores, count);
    const float peak = std::max(softmax_.peaks[head], maximum(scores, count));
    const float decay = hn::GetLane(exp_of_negative(splat(softmax_.peaks[head] - peak)));
    if (softmax_.moments != nullptr) {
      const float gap = hn::GetLane(finite_gap(splat(softmax_.peaks[head] - peak)));
      softmax_.moments[head] =
          (softmax_.moments[head] + softmax_.masses[head] * gap) * decay + moment(scores, peak, count);
    }
    softmax_.peaks[head] = peak;
    softmax_.masses[head] = softmax_.masses[head] * decay + exponentials(scores, peak, 1, count, scores);
    float* sums = softmax_.sums + int64_t{head} * softmax_.stride;
    if (decay != 1) scale(sums, decay, nullptr, cache_.value_dim, sums);
  }

  void add_values(int first_head, int count) {
    for (int at = 0; at < cache_.value_dim; at += kStrip) {
      const int key_byte = std::min(at, cache_.key_dim - 1) * kElementBytes;
      Floats sums[kHeadsAtOnce][2];
      for (auto& pair : sums) pair[0] = pair[1] = splat(0);
      for (int key = 0; key < count; ++key) {
        hwy::Prefetch(keys_[key] + key_byte);
        const Floats low = load_as(Type, values_[key], at);
        const Floats high = load_as(Type, values_[key], at + kLanes);
#pragma GCC unroll 4
        for (int head = 0; head < kHeadsAtOnce; ++head) {
          const Floats weight = splat(scores_[first_head + head][key]);
          sums[head][0] = hn::MulAdd(weight, low, sums[head][0]);
          sums[head][1] = hn::MulAdd(weight, high, sums[head][1]);
        }
      }
#pragma GCC unroll 4
      for (int head = 0; head < kHeadsAtOnce; ++head) {
        if (first_head + head >= task_.heads) break;
        float* total = softmax_.sums + int64_t{first_head + head} * softmax_.stride + at;
        store(hn::Add(load(total), sums[head][0]), total);
        store(hn::Add(load(total + kLanes), sums[head][1]), total + kLanes);
      }
    }
  }

  const AttentionTask task_;
  const Softmax softmax_;
  const CacheView cache_;
  const std::byte* keys_[kKeyTile];
  const std::byte* values_[kKeyTile];
  float scores_[2 * kHeadsAtOnce][kKeyTile];
};

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
