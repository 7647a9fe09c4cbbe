#include "backend/cpu/cpu_backend.h"

#include "base/fail.h"

namespace hysparse::cpu {
namespace {

constexpr int kChunkRows = 512;

}  // namespace

CpuBackend::CpuBackend(const BackendOptions& options)
    : kernels_(choose_kernels(options.portable_kernels, options.precision == Precision::bf16)),
      pool_(options.threads),
      traits_{
          Device::cpu, concat(kernels_.name, ", ", pool_.size(), pool_.size() == 1 ? " thread" : " threads"),
          DType::f32,  options.precision == Precision::bf16 ? DType::bf16 : DType::f32,
          kChunkRows,  0.3},
      products_(kernels_, pool_, options.quantize_activations),
      neuron_ffn_(kernels_, pool_, products_),
      attention_(kernels_, pool_),
      workers_(pool_.size()) {}

std::unique_ptr<Weight> CpuBackend::prepare(const Matrix& matrix, WeightUse use) {
  if (is_for_skipping(use)) return std::make_unique<NeuronWeight>(matrix, use, arena_, pool_);
  if (leaves_out_zeros(matrix.format, use)) return sparse_.prepare(matrix, use, arena_);
  return std::make_unique<PackedWeight>(matrix, use, arena_, pool_);
}

void CpuBackend::linear(const Linear& op) {
  sparse_.linear(op);
  jobs_.clear();
  for (const Product& product : op.products) {
    if (SparseProducts::owns(product.weight)) continue;
    jobs_.push_back({.weight = &PackedWeight::of(product.weight),
                     .input = op.input.as<float>(),
                     .rows = product.output.rows,
                     .output = product.output.as<float>(),
                     .bias = product.bias});
  }
  products_.run(jobs_);
}

}  // namespace hysparse::cpu

hysparse::Backend* hysparse_create_backend(const hysparse::BackendOptions& options) {
  return new hysparse::cpu::CpuBackend(options);
}
