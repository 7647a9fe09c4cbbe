#include "backend/cpu/packed_weight.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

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

DType narrowest_exact_type(const std::vector<float>& scales) {
  const auto fits_bf16 = [](float scale) { return (std::bit_cast<uint32_t>(scale) & 0xffff) == 0; };
  return std::all_of(scales.begin(), scales.end(), fits_bf16) ? DType::bf16 : DType::f32;
}

}  // namespace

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

PanelWeight::PanelWeight(const Matrix& source, bool gated)
    : Weight(source.shape, source.format),
      gated_(gated),
      scale_type_(narrowest_exact_type(source.scales)),
      word_bytes_(bytes_of(format().type, round_up<int64_t>(shape().cols, kInputGroup) * kPanelWidth)),
      scale_bytes_(bytes_of(scale_type_, int64_t{source.groups()} * kPanelWidth)) {}

// The scales come first, so that reading the panel before prefetches them.
Panel PanelWeight::panel_at(const std::byte* memory, int index) const {
  const int width = gated_ ? kPanelWidth : std::min(kPanelWidth, outputs() - index * kPanelWidth);
  return {memory + scale_bytes_, memory, format().type, scale_type_, shape().cols, format().group, width};
}

PackedWeight::PackedWeight(const Matrix& source, WeightUse use, WeightArena& arena, Pool& pool)
    : PanelWeight(source, use == WeightUse::gate_up),
      data_(arena.allocate(panel_bytes() * panels() * shape().count)) {
  pool.run(shape().count * panels(),
           [&](int index, int) { pack_panel(source, index / panels(), index % panels()); });
}

Panel PackedWeight::panel(int matrix, int index, Scratch<std::byte>& /*scratch*/) const {
  return panel_at(data_.get() + (int64_t{matrix} * panels() + index) * panel_bytes(), index);
}

void PackedWeight::pack_panel(const Matrix& source, int matrix, int index) {
  std::byte* scales = data_.get() + (int64_t{matrix} * panels() + index) * panel_bytes();
  std::byte* words = scales + scale_bytes_;
  const int first_output = (gated_ ? index / 2 : index) * kPanelWidth;
  const int64_t first_row =
      int64_t{matrix} * shape().rows + (gated_ ? index % 2 * outputs() : 0) + first_output;
  const int64_t cell = cell_bytes(format().type);
  const auto copy = cell == 2 ? copy_cells<2> : copy_cells<4>;
  for (int column = 0; column < std::min(kPanelWidth, outputs() - first_output); ++column) {
    const int64_t row = first_row + column;
    copy(source.row(row), cell, words + column * cell, cell * kPanelWidth, source.row_bytes());
    for (int group = 0, groups = source.groups(); group < groups; ++group) {
      encode(scale_type_, &source.scales[row * groups + group], 1,
             scales + bytes_of(scale_type_, group * kPanelWidth + column));
    }
  }
  if (bits_of(format().type) != 4) return;
  auto* nibbles = reinterpret_cast<uint32_t*>(words);
  std::transform(nibbles, nibbles + word_bytes_ / 4, nibbles, weave_nibbles);
}

void PackedWeight::decode_row(int row, float* values) const {
  const int index = row / kPanelWidth;
  const Panel source = panel_at(data_.get() + index * panel_bytes(), index);
  const int column = row % kPanelWidth;
  const int64_t cell = cell_bytes(source.type);
  const auto copy = cell == 2 ? copy_cells<2> : copy_cells<4>;
  for (int first = 0; first < source.depth; first += kInputGroup) {
    std::array<uint32_t, kInputGroup> stored{};
    copy(source.words + bytes_of(source.type, first) * kPanelWidth + column * cell, cell * kPanelWidth,
         reinterpret_cast<std::byte*>(stored.data()), cell, bytes_of(source.type, kInputGroup));
    if (bits_of(source.type) == 4)
      std::transform(stored.begin(), stored.end(), stored.begin(), unweave_nibbles);
    const int count = std::min(kInputGroup, source.depth - first);
    decode(source.type, stored.data(), count, values + first);
    if (!format().quantized()) continue;
    float scale = 0;
    decode(scale_type_, source.scales + bytes_of(scale_type_, first / source.group * kPanelWidth + column), 1,
           &scale);
    for (int at = first; at < first + count; ++at) values[at] *= scale;
  }
}

}  // namespace hysparse::cpu
