// What a model keeps of a sequence: entries for every token, entries for a window, and recurrent state.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

namespace hysparse {

constexpr int kNoRotation = -1;
constexpr int kNoCache = -1;

// A factor of 1 + gain * ln(1 + floor(position / period)).
struct Growth {
  double gain = 0;
  int32_t period = 1;

  double at(int32_t position) const { return 1 + gain * std::log1p(std::floor(1.0 * position / period)); }
  bool operator==(const Growth&) const = default;
};

// Turns dimensions d and d + frequencies.size() by position * frequencies[d]; leaves the rest alone.
struct Rotation {
  std::vector<double> frequencies;
  double amplitude = 1;  // multiplies the cosine and the sine
  Growth growth;         // so does this; only for queries

  bool operator==(const Rotation&) const = default;
};

// How one kind of head is finished after its projection: normalised, then rotated.
struct HeadPlan {
  int dim = 0;
  bool bias = false;
  bool norm = false;           // RMS norm over the head, with a weight
  int rotation = kNoRotation;  // index into Plan::rotations
};

// Keys and values, kept for every token or for a window of them.
struct CachePlan {
  int layer = 0;   // whose weights project them
  int source = 0;  // whose input they are projected from; an earlier layer if bridged
  int window = 0;  // tokens read, counting the reader itself; 0 if the cache grows
  int heads = 0;
  HeadPlan key;
  HeadPlan value;
  int recent = 0;               // if it grows, but heads can freeze and then keep only this many last tokens
  bool one_projection = false;  // that of the keys gives the values too
  bool rounded = false;         // to NVFP4
  int unrounded = kNoCache;     // if so, perhaps a cache with only its first head's keys, as they were before
  std::string prefix;           // of its tensors' names, if its layer has other keys and values too

  bool grows() const { return window == 0; }
  bool bridged() const { return source != layer; }
  int entry_elements() const { return heads * (key.dim + value.dim); }
};

// What one sublayer carries from each token to the next, in f32. It cannot be cut back to an earlier token.
struct RecurrentPlan {
  int64_t elements = 0;
};

}  // namespace hysparse
