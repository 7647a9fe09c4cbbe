#include "checkpoint/stored_integers.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/codes.h"
#include "base/parallel.h"

namespace hysparse {
namespace {

// A tensor of 32-bit words that need not be aligned.
class Words {
 public:
  explicit Words(const StoredTensor& tensor) : data_(tensor.data()) {}

  uint32_t operator[](int64_t index) const {
    uint32_t word = 0;
    std::memcpy(&word, data_.get() + index * sizeof(word), sizeof(word));
    return word;
  }

  // Number `index` of those that lie end to end in the words first, first + stride and so on.
  int field(int64_t first, int64_t stride, int bits, int64_t index) const {
    const int64_t word = first + index * bits / 32 * stride;
    const auto shift = static_cast<int>(index * bits % 32);
    const uint32_t rest = shift + bits > 32 ? (*this)[word + stride] << (32 - shift) : 0;
    return static_cast<int>(((*this)[word] >> shift | rest) & ((1U << bits) - 1));
  }

 private:
  std::shared_ptr<const std::byte> data_;
};

int64_t words_for(int64_t count, int bits) { return ceil_div(count * bits, 32); }

MatrixFormat integer_format(int bits, int cols, int group, bool zero_points) {
  const bool whole = cols % kCodeBlock == 0;
  const DType type = bits <= 4            ? DType::int4
                     : bits == 5 && whole ? DType::int5
                     : bits == 6 && whole ? DType::int6
                                          : DType::int8;
  return {.type = type, .group = group, .offsets = zero_points ? Offsets::zero_points : Offsets::none};
}

// The columns, sorted by their groups. Empty if they are so already, or if none has a group yet.
std::vector<int32_t> order_by_group(const StoredTensor* indices, int cols, int group) {
  if (indices == nullptr) return {};
  const Words groups(*indices);
  if (static_cast<int32_t>(groups[0]) == -1) return {};
  std::vector<int32_t> order(cols);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t col) { return groups[col]; });
  for (int col = 0; col < cols; ++col) {
    if (groups[order[col]] != static_cast<uint32_t>(col / group))
      indices->refuse("must give each group ", group, " columns");
  }
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

const StoredTensor* find_group_indices(const Safetensors& files, const std::string& name, int cols) {
  if (!files.has(name)) return nullptr;
  files.at(name).require("I32", {cols});
  return &files.at(name);
}

// code_at(row, col) and zero_at(row, group) give unsigned numbers of this many bits.
template <typename Code, typename Zero>
Matrix assemble(Matrix matrix, int bits, Code code_at, Zero zero_at) {
  constexpr int64_t kTogether = 128;  // rows, which a transposed layout keeps in one cache line
  const int cols = matrix.shape.cols;
  const int half = 1 << (bits - 1);
  const int shift = centre_of(matrix.format.type) - half;
  std::byte* data = matrix.allocate();
  in_parallel(matrix.shape.total_rows(), cols, [&](int64_t begin, int64_t end) {
    const int64_t stride = cols + 64;
    std::vector<uint8_t> codes(kTogether * stride);
    for (int64_t first = begin; first < end; first += kTogether) {
      const int64_t rows = std::min(kTogether, end - first);
      for (int start = 0; start < cols; start += kCodeBlock) {
        for (int64_t row = 0; row < rows; ++row) {
          for (int col = start; col < std::min(cols, start + kCodeBlock); ++col)
            codes[row * stride + col] =
                code_at(first + row, matrix.order.empty() ? col : matrix.order[col]) + shift;
        }
      }
      for (int64_t row = 0; row < rows; ++row)
        pack_codes(matrix.format.type, &codes[row * stride], cols, data + (first + row) * matrix.row_bytes());
    }
  });
  for (int64_t index = 0; index < std::ssize(matrix.offsets); ++index)
    matrix.offsets[index] =
        static_cast<float>(zero_at(index / matrix.groups(), index % matrix.groups()) - half);
  if (std::ranges::all_of(matrix.offsets, [](float zero) { return zero == 0; })) {
    matrix.offsets.clear();
    matrix.format.offsets = Offsets::none;
  }
  return matrix;
}

std::string module_prefix(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

}  // namespace

bool has_qweight(const Safetensors& files, const std::string& name) {
  return name.ends_with(".weight") && files.has(module_prefix(name) + "qweight");
}

StoredMatrix open_qweight(const Safetensors& files, const QuantizationScheme& scheme, const std::string& name,
                          MatrixShape shape) {
  const std::string prefix = module_prefix(name);
  const StoredTensor& values = files.at(prefix + "qweight");
  const StoredTensor& zeros = files.at(prefix + "qzeros");
  const StoredTensor& scales = files.at(prefix + "scales");
  if (scheme.qweight == QweightLayout::none)
    values.refuse("is quantised, but config.json has no quantization_config for AWQ or GPTQ");
  const bool awq = scheme.qweight == QweightLayout::awq;
  const int rows = shape.rows;
  // Some checkpoints choose the bits and the group for each matrix.
  const int bits = awq || values.has_shape({words_for(shape.cols, 4), rows}) ? 4
                   : values.has_shape({words_for(shape.cols, 2), rows})      ? 2
                                                                             : 8;
  const int64_t groups = scales.dimensions.size() == 2 ? scales.dimensions[0] : 0;
  if (groups == 0 || shape.cols % groups != 0)
    scales.refuse("does not divide rows of ", shape.cols, " weights into equal groups");
  const int64_t across = words_for(rows, bits);
  values.require("I32", awq ? Dimensions{shape.cols, across} : Dimensions{words_for(shape.cols, bits), rows});
  zeros.require("I32", {groups, across});
  scales.require_shape({groups, rows});
  const StoredTensor* indices = find_group_indices(files, prefix + "g_idx", shape.cols);
  const MatrixFormat format = integer_format(bits, shape.cols, static_cast<int>(shape.cols / groups), true);
  // The first version of GPTQ's layout subtracts one from each zero point.
  const uint32_t ones = scheme.qweight == QweightLayout::gptq ? ~0U / ((1U << bits) - 1) : 0;
  const std::vector<int32_t> order = order_by_group(indices, shape.cols, format.group);
  const auto read = [=, &values, &zeros, &scales] {
    Matrix matrix{.shape = shape, .format = format, .order = order};
    const std::vector<float> by_group = scales.floats();
    for (int64_t index = 0; index < rows * groups; ++index)
      matrix.scales.push_back(by_group[index % groups * rows + index / groups]);
    // AWQ has the even outputs in the low half of a word.
    const auto along_rows = [=](const Words& words, int64_t line, int64_t row, uint32_t added) {
      const int64_t bit = awq ? row % 2 * 16 + row % 8 / 2 * 4 : row * bits % 32;
      return static_cast<int>((words[line * across + row * bits / 32] + added) >> bit & ((1U << bits) - 1));
    };
    const Words codes(values);
    const Words points(zeros);
    return assemble(
        std::move(matrix), bits,
        [&](int64_t row, int col) {
          return awq ? along_rows(codes, col, row, 0) : codes.field(row, rows, bits, col);
        },
        [&](int64_t row, int64_t group) { return along_rows(points, group, row, ones); });
  };
  return {integer_format(bits, shape.cols, format.group, !scheme.symmetric), read, !order.empty()};
}

StoredMatrix open_packed(const Safetensors& files, const std::string& name, MatrixShape shape, int group,
                         std::function<std::vector<float>()> scales) {
  const StoredTensor& values = files.at(name + "_packed");
  int bits = 8;
  for (const int each : {2, 3, 7, 6, 5, 8, 4})
    bits = values.has_shape({shape.count, shape.rows, words_for(shape.cols, each)}) ? each : bits;
  const int64_t across = words_for(shape.cols, bits);
  values.require("I32", {shape.count, shape.rows, across});
  const int64_t groups = shape.cols / group;
  const StoredTensor* zeros = files.has(name + "_zero_point") ? &files.at(name + "_zero_point") : nullptr;
  const bool packed_zeros = zeros != nullptr && zeros->dtype != "I8";
  const int64_t down = packed_zeros ? words_for(shape.rows, bits) : shape.rows;
  if (zeros != nullptr) zeros->require(packed_zeros ? "I32" : "I8", {shape.count, down, groups});
  const StoredTensor* indices = find_group_indices(files, name + "_g_idx", shape.cols);
  const MatrixFormat format = integer_format(bits, shape.cols, group, zeros != nullptr);
  const std::vector<int32_t> order = order_by_group(indices, shape.cols, group);
  return {format,
          [=, &values, scales = std::move(scales)] {
            Matrix matrix{.shape = shape, .format = format, .scales = scales(), .order = order};
            if (bits == 4 && shape.cols % 8 == 0 && zeros == nullptr && matrix.order.empty()) {
              matrix.data = values.data();
              return matrix;
            }
            const Words codes(values);
            const Words points(packed_zeros ? *zeros : values);
            const std::vector<float> plain =
                zeros != nullptr && !packed_zeros ? zeros->floats() : std::vector<float>();
            return assemble(
                std::move(matrix), bits,
                [&](int64_t row, int col) { return codes.field(row * across, 1, bits, col); },
                [&](int64_t row, int64_t index) {
                  return packed_zeros ? points.field(row / shape.rows * down * groups + index, groups, bits,
                                                     row % shape.rows)
                                      : static_cast<int>(plain[row * groups + index]) + (1 << (bits - 1));
                });
          },
          !order.empty()};
}

}  // namespace hysparse
