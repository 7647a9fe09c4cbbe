#include "backend/cuda/context.h"

#include <algorithm>

#include "backend/cuda/region.h"
#include "base/fail.h"

namespace hysparse::cuda {
namespace {

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, 0));
  return value;
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  if (status == cudaErrorMemoryAllocation) fail(ErrorKind::out_of_memory, "the GPU is out of memory");
  fail(ErrorKind::device, "CUDA failed: ", cudaGetErrorString(status));
}

Buffer allocate_device(int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total));
    fail(ErrorKind::out_of_memory, "the GPU is out of memory: cannot allocate ", bytes, " bytes with ", free,
         " of ", total, " free");
  }
  check(status);
  return {static_cast<std::byte*>(memory), [](std::byte* pointer) { cudaFree(pointer); }};
}

Context::Context(const BackendOptions& options) {
  int devices = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&devices); status != cudaSuccess)
    fail(ErrorKind::device, "no usable CUDA GPU: ", cudaGetErrorString(status));
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8) fail(ErrorKind::device, "no usable CUDA GPU: compute capability ", major, " is below 8");
  sm_count = attribute(cudaDevAttrMultiProcessorCount);
  shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  hopper = major == 9 && !options.portable_kernels;
  overlap_launches = major >= 9 && !options.portable_kernels;
  counters_ = allocate_device(kCounters * sizeof(uint32_t));
  check(cudaMemset(counters_.get(), 0, kCounters * sizeof(uint32_t)));
  check(cudaStreamSynchronize(nullptr));
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
}

Context::~Context() { cudaStreamDestroy(stream); }

Buffer Context::allocate_weight(int64_t bytes) {
  std::shared_ptr<Region> region = weights_.lock();
  if (!region) {
    size_t free = 0;
    check(cudaMemGetInfo(&free, &weights_room_));
    weights_ = region = reserve_device(*this, static_cast<int64_t>(weights_room_));
    weights_end_ = 0;
  }
  const int64_t end = weights_end_ + round_up(bytes, 2048);
  if (end > static_cast<int64_t>(weights_room_)) check(cudaErrorMemoryAllocation);
  // compute-sanitizer takes a bulk copy that spans two mappings for a fault. So those are large, and a plain
  // block, of at most 2048 bytes, lies in one.
  region->extend(round_up(end, int64_t{32} << 20));
  return {region, region->data() + std::exchange(weights_end_, end)};
}

void* Arena::reserve(int64_t bytes) {
  if (bytes > bytes_ || !buffer_) {
    constexpr int64_t kGranule = int64_t{16} << 20;
    ++moves_;
    buffer_.reset();  // waits for the kernels that use it
    bytes_ = round_up(bytes + bytes / 8 + 1, kGranule);
    buffer_ = allocate_device(bytes_);
  }
  return buffer_.get();
}

}  // namespace hysparse::cuda
