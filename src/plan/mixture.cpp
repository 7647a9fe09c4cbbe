#include "plan/mixture.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "plan/cost.h"

namespace hysparse {
namespace {

using Members = std::vector<TensorSpec*>;

// Those whose bits are raised together.
struct Classes {
  Members head, tables, entries, mixers;
  std::map<int, Members, std::greater<>> ffns;  // by layer, from the last
};

// The layouts of Q4_K, Q5_K and Q6_K, which have the fastest kernels.
MatrixFormat format_with(const TensorSpec& tensor, int bits) {
  const int cols = tensor.shape.cols;
  if (bits == 8) return {DType::int8, cols};
  return {.type = bits == 4   ? DType::int4
                  : bits == 5 ? DType::int5
                              : DType::int6,
          .group = cols % 256 == 0 ? 256 : cols,
          .subgroup = bits == 6 ? 16 : 32,
          .offsets = bits == 6 ? Offsets::none : Offsets::added};
}

// Q4_K_M gives six bits to the head, and to half of the values' and down projections. Rows that are not a
// multiple of 256 get more.
double bits_in_q4_k_m(const TensorSpec& tensor, bool is_head) {
  const bool whole = tensor.shape.cols % 256 == 0;
  const double low = whole ? 4.5 : 5.5;
  const double high = whole ? 6.5625 : 8.5;
  const bool favoured =
      tensor.name.find("down_proj") != std::string::npos || tensor.name.ends_with("v_proj.weight");
  return is_head ? high : favoured ? 0.53 * low + 0.47 * high : low;
}

Members& class_of(const TensorSpec& tensor, bool is_head, Classes& classes) {
  const std::string& name = tensor.name;
  if (tensor.role == TensorRole::embedding) return is_head ? classes.head : classes.tables;
  if (name.ends_with("k_proj.weight") || name.ends_with("v_proj.weight")) return classes.entries;
  if (name.find(".mlp.") == std::string::npos) return classes.mixers;
  const size_t digits = name.find_first_of("0123456789");
  return classes.ffns[digits != std::string::npos ? std::stoi(name.substr(digits)) : -1];
}

}  // namespace

void choose_mixture(const Plan& plan, std::vector<TensorSpec>& tensors) {
  Classes classes;
  double room = 0;
  for (TensorSpec& tensor : tensors) {
    const bool looked_up = tensor.role == TensorRole::embedding;
    if (!looked_up && tensor.role != TensorRole::dense && tensor.role != TensorRole::experts) continue;
    tensor.mixed = {looked_up ? DType::int8 : DType::int4, tensor.shape.cols};
    if (tensor.shape.cols % 32 != 0) continue;
    const bool is_head = tensor.name == head_name(plan);
    tensor.mixed = format_with(tensor, is_head ? 6 : 4);
    class_of(tensor, is_head, classes).push_back(&tensor);
    room += bits_in_q4_k_m(tensor, is_head) / 8 * static_cast<double>(tensor.shape.elements()) -
            static_cast<double>(matrix_bytes(tensor.shape, tensor.mixed));
  }
  const auto raise = [&](const Members& members, int bits) {
    int64_t more = 0;
    for (const TensorSpec* each : members)
      more += matrix_bytes(each->shape, format_with(*each, bits)) - matrix_bytes(each->shape, each->mixed);
    if (static_cast<double>(more) > room) return;
    room -= static_cast<double>(more);
    for (TensorSpec* each : members) each->mixed = format_with(*each, bits);
  };
  const auto raise_ffns = [&](int bits) {
    if (classes.ffns.contains(0)) raise(classes.ffns[0], bits);
    for (const auto& [layer, members] : classes.ffns) raise(members, bits);
  };
  // In the order of what a bit gained in SmolLM2 and SmolLM3, by their Fisher information.
  raise(classes.entries, 5);
  raise(classes.mixers, 5);
  raise(classes.entries, 6);
  raise_ffns(5);
  raise(classes.tables, 5);
  raise(classes.head, 8);
  raise_ffns(6);
}

}  // namespace hysparse
