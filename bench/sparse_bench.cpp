// Times one product with each sparse format, and with dense weights of the same shape, on random values.
// Arguments: cpu|cuda|portable OUTPUTS INPUTS ROWS...
#include <array>
#include <ctime>
#include <limits>

#include "base/rearranging.h"
#include "base/sparsity.h"
#include "kernel_bench.h"
#include "plan/cost.h"

namespace hysparse {
namespace {

struct Candidate {
  std::string name;
  Sparsity sparsity = Sparsity::none;
  double zeros = 0;
};

// Repeats a few rows, which is much quicker to make and no quicker to multiply.
Matrix make_matrix(MatrixShape shape, MatrixFormat values, const Candidate& candidate) {
  constexpr int kDistinctRows = 64;
  const Matrix dense = random_matrix({kDistinctRows, shape.cols}, values, 0.02F, 1);
  const MatrixFormat format = sparse_format(values, candidate.sparsity, shape.cols, candidate.zeros);
  const Matrix part =
      format.sparse() ? prune_matrix(dense, format, std::vector<float>(shape.cols, 1)) : dense;
  return stack_rows(std::vector(shape.rows / kDistinctRows, part), shape);
}

// The least of five, in the process's own time, which other programs disturb less than the clock.
double processor_milliseconds(Backend& /*backend*/, const std::function<void()>& call) {
  std::clock_t least = std::numeric_limits<std::clock_t>::max();
  for (int round = 0; round < 5; ++round) {
    const std::clock_t start = std::clock();
    call();
    least = std::min(least, std::clock() - start);
  }
  return 1000.0 * static_cast<double>(least) / CLOCKS_PER_SEC;
}

void time_candidate(Backend& backend, const Matrix& matrix, const std::string& name,
                    const std::vector<int>& row_counts) {
  // Enough copies that no cache holds them all.
  constexpr int64_t kRotatedBytes = 128 << 20;
  const int64_t bytes = matrix_bytes(matrix.shape, matrix.format);
  std::vector<std::unique_ptr<Weight>> weights(ceil_div(kRotatedBytes, bytes));
  for (auto& weight : weights) weight = backend.prepare(matrix, WeightUse::product);
  for (const int rows : row_counts) {
    Inputs inputs(backend);
    const Rows input = inputs.normal(backend.traits().activation_type, rows, matrix.shape.cols);
    const Rows output = inputs.normal(input.type, rows, matrix.shape.rows);
    const auto used = std::span(weights).first(rows <= 64 ? weights.size() : 1);
    const auto measure = backend.traits().device == Device::cpu ? processor_milliseconds : milliseconds;
    const double ms = measure(backend, [&] {
      for (const auto& weight : used)
        backend.linear({input, std::array{Product{weight.get(), nullptr, output}}});
    });
    print_result(concat(rows, " rows"), name, ms / static_cast<double>(used.size()),
                 2.0 * rows * static_cast<double>(matrix.shape.elements()), static_cast<double>(bytes));
  }
}

void time_all(const std::vector<std::string>& arguments) {
  if (arguments.size() < 4)
    fail(ErrorKind::invalid_argument, "the arguments are cpu|cuda|portable OUTPUTS INPUTS ROWS...");
  const MatrixShape shape{std::stoi(arguments[1]), std::stoi(arguments[2])};
  if (shape.rows % 64 != 0 || shape.cols % 128 != 0 || shape.rows <= 0 || shape.cols <= 0)
    fail(ErrorKind::invalid_argument, "the outputs are a multiple of 64, and the inputs of 128");
  std::vector<int> row_counts;
  for (size_t index = 3; index < arguments.size(); ++index) row_counts.push_back(std::stoi(arguments[index]));
  const auto backend = open_backend(arguments[0] == "cpu" ? Device::cpu : Device::cuda,
                                    {.threads = 1, .portable_kernels = arguments[0] == "portable"});
  for (const MatrixFormat values : {MatrixFormat{DType::bf16}, MatrixFormat{DType::int4, 128}}) {
    for (const Candidate& candidate : {Candidate{"dense"},
                                       {"2:4", Sparsity::two_of_four},
                                       {"4:8", Sparsity::four_of_eight},
                                       {"block 50%", Sparsity::blocks, 0.5},
                                       {"block 70%", Sparsity::blocks, 0.7},
                                       {"block 90%", Sparsity::blocks, 0.9}}) {
      time_candidate(*backend, make_matrix(shape, values, candidate),
                     concat(candidate.name, ", ", name_of(values.type)), row_counts);
    }
  }
}

}  // namespace
}  // namespace hysparse

int main(int count, char** arguments) {
  try {
    hysparse::time_all({arguments + 1, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
