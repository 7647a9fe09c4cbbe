#include "backend/cpu/packed_weight.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/fail.h"

namespace hysparse::cpu {
namespace {

template <int Cell>
void copy_cells(const std::byte* source, int64_t source_step, std::byte* target, int64_t target_step,
                int64_t bytes) {
  for (; bytes >= Cell; bytes -= Cell, source += source_step, target += target_step) {
    std::memcpy(target, source, Cell);
  }
  if (bytes > 0) std::memcpy(target, source, bytes);
}

// Exchanges the bits of `mask` with those `distance` above them.
uint32_t exchange_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t difference = (word ^ word >> distance) & mask;
  return word ^ difference ^ difference << distance;
}

// Between nibbles in the order 0 1 2 3 4 5 6 7 and a panel's 0 4 1 5 2 6 3 7.
uint32_t weave_nibbles(uint32_t word) { return exchange_bits(exchange_bits(word, 0xff00, 8), 0xf000f0, 4); }
uint32_t unweave_nibbles(uint32_t word) { return exchange_bits(exchange_bits(word, 0xf000f0, 4), 0xff00, 8); }

// Calls visit(the Matrix's array, the panel's, its type there, its entries for each output).
template <typename Source, typename Visit>
void for_each_array(Source& matrix, const Panel& panel, Visit visit) {
  const auto offer = [&](auto& values, const std::byte* array, DType type, int count) {
    if (!values.empty()) visit(values, const_cast<std::byte*>(array), type, count);
  };
  offer(matrix.scales, panel.scales.groups, panel.scales.type, matrix.groups());
  offer(matrix.offsets, panel.offsets.groups, panel.offsets.type, matrix.groups());
  offer(matrix.subscales, panel.scales.subgroups, DType::int8, matrix.subgroups());
  offer(matrix.suboffsets, panel.offsets.subgroups, DType::int8, matrix.subgroups());
}

void put(DType type, const float* values, int count, std::byte* target) {
  encode(type, values, count, target);
}
void put(DType /*type*/, const int8_t* values, int count, std::byte* target) {
  std::memcpy(target, values, count);
}
void get(DType type, const std::byte* source, float& value) { decode(type, source, 1, &value); }
void get(DType /*type*/, const std::byte* source, int8_t& value) { std::memcpy(&value, source, 1); }

}  // namespace

DType narrowest_type(std::span<const float> values, std::initializer_list<DType> types) {
  const auto holds_all = [&](DType type) {
    std::array<uint16_t, 1024> stored{};
    std::array<float, 1024> again{};
    for (size_t first = 0; first < values.size(); first += stored.size()) {
      const std::span part = values.subspan(first, std::min(stored.size(), values.size() - first));
      encode(type, part.data(), std::ssize(part), stored.data());
      decode(type, stored.data(), std::ssize(part), again.data());
      if (!std::equal(part.begin(), part.end(), again.begin())) return false;
    }
    return true;
  };
  const auto* found = std::ranges::find_if(types, holds_all);
  return found != types.end() ? *found : DType::f32;
}

std::shared_ptr<std::byte> WeightArena::allocate(int64_t bytes) {
  constexpr int64_t kBlockBytes = int64_t{64} << 20;
  bytes = round_up(bytes, 64);
  if (used_ + bytes > size_) {
    const int64_t size = std::max(bytes, kBlockBytes);
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
      fail(ErrorKind::out_of_memory, "out of memory: cannot allocate ", size, " bytes");
    madvise(memory, size, MADV_HUGEPAGE);
    block_.reset(static_cast<std::byte*>(memory), [size](std::byte* block) { munmap(block, size); });
    size_ = size;
    used_ = 0;
  }
  used_ += bytes;
  return {block_, block_.get() + used_ - bytes};
}

PanelWeight::PanelWeight(const Matrix& source, bool gated, DType scale_type)
    : Weight(source.shape, source.format),
      gated_(gated),
      scale_type_(scale_type),
      offset_type_(format().offsets == Offsets::added ? narrowest_type(source.offsets, {DType::f16})
                                                      : DType::int8),
      word_bytes_(bytes_of(format().type, round_up<int64_t>(shape().cols, kInputGroup) * kPanelWidth)),
      factor_bytes_(
          round_up(kPanelWidth * (bytes_of(scale_type_, source.groups()) +
                                  bytes_of(offset_type_, source.offsets.empty() ? 0 : source.groups()) +
                                  int64_t{source.subgroups()} * (source.suboffsets.empty() ? 1 : 2)),
                   64)) {}

// The factors come first, so that reading the panel before prefetches them.
Panel PanelWeight::panel_at(const std::byte* memory, int index) const {
  const int width = gated_ ? kPanelWidth : std::min(kPanelWidth, outputs() - index * kPanelWidth);
  Panel panel{memory + factor_bytes_, {}, {}, format(), shape().cols, width, panel_bytes()};
  const auto take = [&](DType type, int columns) {
    return std::exchange(memory,
                         memory + bytes_of(type, columns != 0 ? shape().cols / columns * kPanelWidth : 0));
  };
  panel.scales = {take(scale_type_, format().group), scale_type_, take(DType::int8, format().subgroup)};
  panel.offsets = {take(offset_type_, format().offsets != Offsets::none ? format().group : 0), offset_type_,
                   memory};
  return panel;
}

PackedWeight::PackedWeight(const Matrix& source, WeightUse use, WeightArena& arena, Pool& pool)
    : PanelWeight(source, use == WeightUse::gate_up,
                  narrowest_type(source.scales, {DType::bf16, DType::f16})),
      data_(arena.allocate(panel_bytes() * panels() * shape().count)) {
  pool.run(shape().count * panels(),
           [&](int index, int) { pack_panel(source, index / panels(), index % panels()); });
}

Panel PackedWeight::panel(int matrix, int index, Scratch<std::byte>& /*scratch*/) const {
  return panel_at(data_.get() + (int64_t{matrix} * panels() + index) * panel_bytes(), index);
}

void PackedWeight::pack_panel(const Matrix& source, int matrix, int index) {
  std::byte* memory = data_.get() + (int64_t{matrix} * panels() + index) * panel_bytes();
  std::byte* words = memory + factor_bytes_;
  const int first_output = (gated_ ? index / 2 : index) * kPanelWidth;
  const int width = std::min(kPanelWidth, outputs() - first_output);
  const int64_t first_row =
      int64_t{matrix} * shape().rows + (gated_ ? index % 2 * outputs() : 0) + first_output;
  const int64_t cell = cell_bytes(format().type);
  const auto copy = cell == 2 ? copy_cells<2> : copy_cells<4>;
  for (int column = 0; column < width; ++column)
    copy(source.row(first_row + column), cell, words + column * cell, cell * kPanelWidth, source.row_bytes());
  for_each_array(source, panel_at(memory, index),
                 [&]<typename T>(const std::vector<T>& values, std::byte* array, DType type, int count) {
                   for (int64_t entry = 0; entry < count; ++entry) {
                     std::array<T, kPanelWidth> line{};
                     for (int column = 0; column < width; ++column)
                       line[column] = values[(first_row + column) * count + entry];
                     put(type, line.data(), kPanelWidth, array + bytes_of(type, entry * kPanelWidth));
                   }
                 });
  if (bits_of(format().type) != 4) return;
  auto* nibbles = reinterpret_cast<uint32_t*>(words);
  std::transform(nibbles, nibbles + word_bytes_ / 4, nibbles, weave_nibbles);
}

void PackedWeight::decode_row(int row, float* values) const {
  const int index = row / kPanelWidth;
  const Panel source = panel_at(data_.get() + index * panel_bytes(), index);
  const int column = row % kPanelWidth;
  const int64_t cell = cell_bytes(format().type);
  Matrix single{{1, shape().cols}, format()};
  std::vector<uint32_t> words(word_bytes_ / kPanelWidth / 4);
  single.allocate();
  single.data = {single.data, reinterpret_cast<const std::byte*>(words.data())};
  (cell == 2 ? copy_cells<2> : copy_cells<4>)(source.words + column * cell, cell * kPanelWidth,
                                              reinterpret_cast<std::byte*>(words.data()), cell,
                                              word_bytes_ / kPanelWidth);
  if (bits_of(format().type) == 4) std::ranges::transform(words, words.begin(), unweave_nibbles);
  for_each_array(single, source, [&](auto& own, const std::byte* array, DType type, int count) {
    for (int64_t entry = 0; entry < count; ++entry)
      get(type, array + bytes_of(type, entry * kPanelWidth + column), own[entry]);
  });
  single.decode_row(0, values);
}

}  // namespace hysparse::cpu
