// Attention over tiles of keys that are first gathered into f32 rows, so that the arithmetic is the same
// for any cache format and any order of slots.

HWY_BEFORE_NAMESPACE();
namespace hysparse::cpu::HWY_NAMESPACE {

// Rows an odd number of cache lines apart spread over all of the cache's sets.
constexpr int tile_stride(int dim) { return round_up(dim, kPanelWidth) + 16; }

// Entries [first, first + count) of the list, padded with zeros to whole strips.
template <DType Type>
HWY_INLINE void gather_as(const void* entries, int dim, const KeyList& keys, int first, int count,
                          float* tile) {
  constexpr int kAhead = 8;
  const int64_t entry_bytes = bytes_of(Type, dim);
  const auto* base = static_cast<const std::byte*>(entries);
  for (int key = first; key < first + count; ++key, tile += tile_stride(dim)) {
    const std::byte* later = base + keys.entry(std::min(key + kAhead, keys.count - 1)) * entry_bytes;
    for (int byte = 0; byte < entry_bytes; byte += 64) hwy::Prefetch(later + byte);
    const std::byte* entry = base + keys.entry(key) * entry_bytes;
    int at = 0;
    for (; at + kStrip <= dim; at += kStrip) {
      store(load_as(Type, entry, at), tile + at);
      store(load_as(Type, entry, at + kLanes), tile + at + kLanes);
    }
    if (at == dim) continue;
    std::fill_n(tile + at, kStrip, 0.0F);
    decode(Type, entry + bytes_of(Type, at), dim - at, tile + at);
  }
}

HWY_NOINLINE void gather(const void* entries, int dim, const KeyList keys, int first, int count,
                         float* tile) {
  if (keys.cache->type == DType::f32) return gather_as<DType::f32>(entries, dim, keys, first, count, tile);
  if (keys.cache->type == DType::bf16) return gather_as<DType::bf16>(entries, dim, keys, first, count, tile);
  gather_as<DType::fp8>(entries, dim, keys, first, count, tile);
}

class StripAttention {
 public:
  StripAttention(const AttentionTask& task, const Softmax& softmax, Scratch<float>& scratch)
      : task_(task),
        softmax_(softmax),
        key_dim_(task.keys.cache->key_dim),
        value_dim_(task.keys.cache->value_dim),
        pairs_(task.tokens * task.heads),
        padded_pairs_(round_up(pairs_, kStrip)),
        scores_(scratch.reserve(kKeyTile * (kStrip + tile_stride(key_dim_) + tile_stride(value_dim_)) +
                                int64_t{padded_pairs_} * key_dim_)),
        keys_(scores_ + ptrdiff_t{kKeyTile} * kStrip),
        values_(keys_ + ptrdiff_t{kKeyTile} * tile_stride(key_dim_)),
        queries_(values_ + ptrdiff_t{kKeyTile} * tile_stride(value_dim_)) {}

  void run() {
    transpose_queries();
    for (int first = 0; first < task_.keys.count; first += kKeyTile) {
      const int count = std::min(kKeyTile, task_.keys.count - first);
      gather(task_.keys.cache->keys, key_dim_, task_.keys, first, count, keys_);
      gather(task_.keys.cache->values, value_dim_, task_.keys, first, count, values_);
      for (int pair = 0; pair < pairs_; pair += kStrip) attend_strip(pair, first, count);
    }
  }

 private:
  // To [strip, dim, pair], scaled.
  void transpose_queries() {
    std::fill_n(queries_ + int64_t{padded_pairs_ - kStrip} * key_dim_, kStrip * key_dim_, 0.0F);
    for (int pair = 0; pair < pairs_; ++pair) {
      const float* query =
          task_.queries + pair / task_.heads * task_.token_stride + int64_t{pair % task_.heads} * key_dim_;
      float* column = queries_ + int64_t{pair / kStrip} * kStrip * key_dim_ + pair % kStrip;
      for (int64_t at = 0; at < key_dim_; ++at) column[at * kStrip] = query[at] * task_.scale;
    }
  }

  // Pairs run along the lanes, so the softmax needs no sums across a vector.
  void attend_strip(int pair, int tile_first, int tile_count) {
    const int pairs = std::min(kStrip, pairs_ - pair);
    const int first_shift = task_.shift(pair / task_.heads);
    const int last_shift = task_.shift((pair + pairs - 1) / task_.heads);
    const int first = tile_first < task_.keys.leading
                          ? tile_first
                          : std::max(tile_first, task_.first_visible + first_shift);
    const int end = std::min(tile_first + tile_count, task_.last_visible + last_shift + 1);
    if (first >= end) return;
    const int stride = tile_stride(key_dim_);
    multiply_strip({keys_ + int64_t{first - tile_first} * stride, stride, 1,
                    queries_ + int64_t{pair} * key_dim_, kStrip, key_dim_, scores_, kStrip, false},
                   end - first);
    hide(pair, first, first, std::min(end, task_.first_visible + last_shift));
    hide(pair, first, std::max(first, task_.last_visible + first_shift + 1), end);
    if (task_.maxima != nullptr) record_maxima(pair, pairs, first, end - first);
    if (task_.squared) to_squared_logits(scores_, (end - first) * kStrip);
    float decays[kStrip];
    if (softmax_.moments != nullptr) {
      weigh_strip<true>(pair, end - first, decays);
    } else {
      weigh_strip<false>(pair, end - first, decays);
    }
    add_values(pair, pairs, decays, first - tile_first, end - first);
  }

  // Takes keys [from, to) away from the pairs that do not see them. The scores start at key `first`.
  void hide(int pair, int first, int from, int to) {
    if (from >= to) return;
    int32_t shifts[kStrip];
    for (int lane = 0, token = pair / task_.heads, head = pair % task_.heads; lane < kStrip; ++lane) {
      shifts[lane] = task_.shift(std::min(token, task_.tokens - 1));
      if (++head == task_.heads) head = 0, ++token;
    }
    for (int key = from; key < to; ++key) {
      const int last_seeing =
          key < task_.keys.leading ? std::numeric_limits<int>::max() : key - task_.first_visible;
      for (int lane = 0; lane < kStrip; lane += kLanes) {
        const Ints shift = hn::LoadU(kInts, shifts + lane);
        const auto hidden = hn::Or(hn::Gt(shift, hn::Set(kInts, last_seeing)),
                                   hn::Lt(shift, hn::Set(kInts, key - task_.last_visible)));
        float* scores = scores_ + ptrdiff_t{key - first} * kStrip + lane;
        store(hn::IfThenElse(hn::RebindMask(kFloats, hidden), splat(kMinusInfinity), load(scores)), scores);
      }
    }
  }

  HWY_INLINE void strip_maxima(int first, int end, float* maxima) const {
    Floats low = load(maxima);
    Floats high = load(maxima + kLanes);
    for (int64_t key = first; key < end; ++key) {
      low = hn::Max(low, load(scores_ + key * kStrip));
      high = hn::Max(high, load(scores_ + key * kStrip + kLanes));
    }
    store(low, maxima);
    store(high, maxima + kLanes);
  }

  float& maximum_of(int pair, int key) const {
    return task_.maxima[pair / task_.heads * task_.maxima_token_stride +
                        int64_t{pair % task_.heads} * task_.tiles + key / kMaximaTile];
  }

  void record_maxima(int pair, int pairs, int first, int count) const {
    float maxima[kKeyTile / kMaximaTile][kStrip];
    const int tiles = ceil_div(count, kMaximaTile);
    for (int tile = 0; tile < tiles; ++tile) {
      std::fill_n(maxima[tile], kStrip, kMinusInfinity);
      strip_maxima(tile * kMaximaTile, std::min(count, (tile + 1) * kMaximaTile), maxima[tile]);
    }
    for (int lane = 0; lane < pairs; ++lane) {
      float* target = &maximum_of(pair + lane, first);
      for (int tile = 0; tile < tiles; ++tile) target[tile] = maxima[tile][lane];
    }
  }

  // Turns scores into weights. `decays` gets what the earlier weights shrink by.
  template <bool Moments>
  void weigh_strip(int pair, int count, float* decays) {
    std::copy_n(softmax_.peaks + pair, kStrip, decays);
    strip_maxima(0, count, softmax_.peaks + pair);
    for (int lane = 0; lane < kStrip; lane += kLanes) {
      const Floats peak = load(softmax_.peaks + pair + lane);
      const Floats fall = hn::Sub(load(decays + lane), peak);
      const Floats decay = exp_of_negative(fall);
      const Floats earlier_mass = load(softmax_.masses + pair + lane);
      Floats mass = splat(0);
      Floats moment = splat(0);
      float* scores = scores_ + lane;
      for (int key = 0; key < count; ++key, scores += kStrip) {
        const Floats gap = hn::Sub(load(scores), peak);
        const Floats weight = exp_of_negative(gap);
        if constexpr (Moments) moment = hn::MulAdd(finite_gap(gap), weight, moment);
        store(weight, scores);
        mass = hn::Add(mass, weight);
      }
      if constexpr (Moments) {
        float* moments = softmax_.moments + pair + lane;
        store(hn::MulAdd(hn::MulAdd(earlier_mass, finite_gap(fall), load(moments)), decay, moment), moments);
      }
      store(hn::MulAdd(earlier_mass, decay, mass), softmax_.masses + pair + lane);
      store(decay, decays + lane);
    }
  }

  void add_values(int pair, int pairs, const float* decays, int first, int count) {
    const int64_t stride = softmax_.stride;
    float* sums = softmax_.sums + pair * stride;
    for (int lane = 0; lane < pairs; ++lane) {
      if (decays[lane] != 1)
        scale(sums + lane * stride, decays[lane], nullptr, value_dim_, sums + lane * stride);
    }
    const float* values = values_ + int64_t{first} * tile_stride(value_dim_);
    for (int at = 0; at < value_dim_; at += kStrip) {
      multiply_strip(
          {scores_, 1, kStrip, values + at, tile_stride(value_dim_), count, sums + at, stride, true}, pairs);
    }
  }

  const AttentionTask task_;
  const Softmax softmax_;
  const int key_dim_;
  const int value_dim_;
  const int pairs_;
  const int padded_pairs_;
  float* const scores_;
  float* const keys_;
  float* const values_;
  float* const queries_;
};

inline void attend(const AttentionTask& task, const Softmax& softmax, Scratch<float>& scratch) {
  const int pairs = task.tokens * task.heads;
  // Finite, so that a pair that sees nothing in a tile gets weights of 0, not NaN.
  std::fill_n(softmax.peaks, round_up(pairs, kStrip), std::numeric_limits<float>::lowest());
  std::fill_n(softmax.masses, round_up(pairs, kStrip), 0.0F);
  if (softmax.moments != nullptr) std::fill_n(softmax.moments, round_up(pairs, kStrip), 0.0F);
  std::fill_n(softmax.sums, int64_t{pairs} * softmax.stride, 0.0F);
  if (!suits_token_attention(task)) return StripAttention(task, softmax, scratch).run();
  if (task.keys.cache->type == DType::f32) return TokenAttention<DType::f32>(task, softmax).run();
  if (task.keys.cache->type == DType::bf16) return TokenAttention<DType::bf16>(task, softmax).run();
  TokenAttention<DType::fp8>(task, softmax).run();
}

// output[key] = combine(each head's query · key)
template <typename Combine>
HWY_INLINE void combine_scores(const float* queries, int heads, const KeyList& keys, float* output,
                               Scratch<float>& scratch, Combine combine) {
  const int dim = keys.cache->key_dim;
  float* tile = scratch.reserve(int64_t{kKeyTile} * (tile_stride(dim) + heads));
  float* scores = tile + ptrdiff_t{kKeyTile} * tile_stride(dim);
  for (int first = 0; first < keys.count; first += kKeyTile) {
    const int count = std::min(kKeyTile, keys.count - first);
    gather(keys.cache->keys, dim, keys, first, count, tile);
    dots({tile, tile_stride(dim), count}, {queries, dim, heads}, dim, scores);
    for (int64_t key = 0; key < count; ++key) output[first + key] = combine(scores + key * heads);
  }
}

inline void score_keys(const float* queries, int heads, float factor, const float* normalisers,
                       const KeyList& keys, float* output, Scratch<float>& scratch) {
  combine_scores(queries, heads, keys, output, scratch, [&](const float* scores) {
    float best = kMinusInfinity;
    for (int head = 0; head < heads; ++head) best = std::max(best, scores[head] * factor - normalisers[head]);
    return best;
  });
}

inline void match_keys(const float* queries, int heads, const KeyList& keys, float* output,
                       Scratch<float>& scratch) {
  combine_scores(queries, heads, keys, output, scratch, [&](const float* scores) {
    float sum = 0;
    for (int head = 0; head < heads; ++head) sum += std::max(scores[head], 0.0F);
    return sum;
  });
}

}  // namespace hysparse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
