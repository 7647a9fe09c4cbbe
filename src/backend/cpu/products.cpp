#include "backend/cpu/products.h"

#include <algorithm>
#include <array>

namespace hysparse::cpu {
namespace {

constexpr int kRowMultiple = 12;           // whole tiles for both the float and the integer kernel
constexpr int64_t kLeastTaskWork = 32768;  // multiply-adds
constexpr int kTasksPerThread = 8;
constexpr int64_t kTileStride = int64_t{2} * kPanelWidth;

void add_paired_bias(const Kernels& kernels, const float* pairs, int width, int rows, float* tile) {
  std::array<float, kTileStride> bias{};
  for (int at = 0; at < 2 * width; ++at) bias[at % 2 * kPanelWidth + at / 2] = pairs[at];
  for (int row = 0; row < rows; ++row)
    kernels.add_scaled(bias.data(), 1, kTileStride, tile + row * kTileStride);
}

}  // namespace

void Products::run(std::span<const ProductJob> jobs) {
  plan_tasks(jobs);
  for (Worker& worker : workers_) worker.held = {};
  pool_.run(static_cast<int>(tasks_.size()),
            [&](int index, int worker) { run_task(tasks_[index], workers_[worker]); });
}

// Bringing weights into bf16 pays only for enough rows.
Products::Form Products::form_of(const ProductJob& job) const {
  if (job.exact) return Form::floats;
  const DType type = job.weight->format().type;
  const bool rounds = kernels_.round_row != nullptr && type != DType::f32 && job.rows > 2;
  if (!quantizes_inputs_of(*job.weight)) return rounds ? Form::rounded : Form::floats;
  return rounds && kernels_.rounded_beats_quantized && job.rows > 12 ? Form::rounded : Form::quantized;
}

void Products::plan_tasks(std::span<const ProductJob> jobs) {
  int64_t work = 0;
  for (const ProductJob& job : jobs) {
    work += int64_t{job.rows} * job.weight->panels() * kPanelWidth * job.weight->shape().cols;
  }
  const int64_t task_work = std::max(kLeastTaskWork, work / kTasksPerThread / pool_.size());
  tasks_.clear();
  for (const ProductJob& job : jobs) {
    if (job.rows == 0) continue;
    const int multiple = form_of(job) == Form::rounded ? 2 * kRoundedRows : kRowMultiple;
    const int blocks = ceil_div(job.rows, kMostProductRows / multiple * multiple);
    const int block = round_up(ceil_div(job.rows, blocks), multiple);
    const int panels = job.weight->panels();
    const int64_t panel_work = int64_t{std::min(block, job.rows)} * kPanelWidth * job.weight->shape().cols;
    const auto runs = static_cast<int>(ceil_div(panel_work * panels, task_work));
    const int run = round_up(ceil_div(panels, runs), job.weight->gated() ? 2 : 1);
    for (int row = 0; row < job.rows; row += block) {
      for (int panel = 0; panel < panels; panel += run) {
        tasks_.push_back({&job, row, std::min(block, job.rows - row), panel, std::min(panels, panel + run)});
      }
    }
  }
  // By rows first, so that products which share an input meet each block of it together.
  const auto is_gathered = [](const ProductJob& job) { return job.input_rows != nullptr; };
  if (jobs.size() > 1 && jobs[0].rows > kMostProductRows &&
      std::none_of(jobs.begin(), jobs.end(), is_gathered)) {
    std::stable_sort(tasks_.begin(), tasks_.end(),
                     [](const Task& a, const Task& b) { return a.first_row < b.first_row; });
  }
}

void Products::hold(const Block& block, int depth, Worker& worker) const {
  const int64_t groups = ceil_div(depth, kInputGroup);
  if (block.form == Form::rounded) {
    worker.rounded.reserve(ceil_div(block.rows, kRoundedRows) * groups * kRoundedTile);
  } else if (block.form == Form::quantized) {
    worker.quantized.reserve(block.rows * groups * kInputGroup);
    worker.scales.reserve(block.rows * groups);
  } else {
    worker.gathered.reserve(int64_t{block.rows} * depth);
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    const int64_t index = block.first_row + row;
    const float* input =
        block.input + (block.input_rows != nullptr ? block.input_rows[index] : index) * depth;
    if (block.form == Form::rounded) {
      kernels_.round_row(input, depth,
                         worker.rounded.data() + row / kRoundedRows * groups * kRoundedTile +
                             row % kRoundedRows * kInputGroup);
    } else if (block.form == Form::quantized) {
      kernels_.quantize(input, depth, worker.quantized.data() + row * groups * kInputGroup,
                        worker.scales.data() + row * groups);
    } else {
      std::copy_n(input, depth, worker.gathered.data() + row * depth);
    }
  }
  worker.held = block;
}

void Products::run_task(const Task& task, Worker& worker) const {
  const ProductJob& job = *task.job;
  const PanelWeight& weight = *job.weight;
  const int depth = weight.shape().cols;
  const Block block{job.input, job.input_rows, task.first_row, task.rows, form_of(job)};
  const bool in_place = block.form == Form::floats && block.input_rows == nullptr;
  if (!in_place && block != worker.held) hold(block, depth, worker);
  const float* input = in_place ? job.input + int64_t{task.first_row} * depth : worker.gathered.data();
  const QuantizedRows quantized{worker.quantized.data(), worker.scales.data(), ceil_div(depth, kInputGroup)};

  const auto multiply = [&](int index, float* target, int64_t stride) {
    const Panel panel = weight.panel(job.matrix, index, worker.panel);
    if (block.form == Form::rounded)
      return kernels_.multiply_rounded(worker.rounded.data(), task.rows, panel, 0, depth, target, stride);
    if (block.form == Form::quantized)
      return kernels_.multiply_quantized(quantized, task.rows, panel, target, stride);
    kernels_.multiply(input, task.rows, panel, target, stride);
  };

  float* const outputs = job.output + int64_t{task.first_row} * weight.outputs();
  int index = task.first_panel;
  // These kernels are so fast that their inputs must come from the second cache. Long rows go in slices.
  if (block.form == Form::rounded && task.rows > 2 * kRoundedRows && !weight.gated() && job.bias == nullptr &&
      weight.is_stored()) {
    const int end = std::min(task.end_panel, weight.outputs() / kPanelWidth);
    for (int first = 0; first < depth; first += kRoundedSlice) {
      for (index = task.first_panel; index < end; ++index) {
        kernels_.multiply_rounded(
            worker.rounded.data(), task.rows, weight.panel(job.matrix, index, worker.panel), first,
            std::min(depth, first + kRoundedSlice), outputs + int64_t{index} * kPanelWidth, weight.outputs());
      }
    }
  }
  float* tile = worker.tile.reserve(task.rows * kTileStride);
  for (const int step = weight.gated() ? 2 : 1; index < task.end_panel; index += step) {
    const int column = index / step * kPanelWidth;
    const int width = std::min(kPanelWidth, weight.outputs() - column);
    float* output = outputs + column;
    if (!weight.gated() && width == kPanelWidth && job.bias == nullptr) {
      multiply(index, output, weight.outputs());
      continue;
    }
    multiply(index, tile, kTileStride);
    if (weight.gated()) {
      multiply(index + 1, tile + kPanelWidth, kTileStride);
      if (job.bias != nullptr)
        add_paired_bias(kernels_, job.bias + int64_t{2} * column, width, task.rows, tile);
      kernels_.activate(job.activation, task.rows, tile);
    }
    kernels_.store_tile(tile, kTileStride, task.rows, width,
                        job.bias != nullptr && !weight.gated() ? job.bias + column : nullptr, output,
                        weight.outputs());
  }
}

}  // namespace hysparse::cpu
