#include "backend/cuda/region.h"

#include <cuda.h>

#include <algorithm>
#include <vector>

#include "base/fail.h"

namespace hysparse::cuda {
namespace {

struct Driver {
  decltype(&cuMemGetAllocationGranularity) granularity =
      driver_function<decltype(granularity)>("cuMemGetAllocationGranularity");
  decltype(&cuMemAddressReserve) reserve = driver_function<decltype(reserve)>("cuMemAddressReserve");
  decltype(&cuMemAddressFree) unreserve = driver_function<decltype(unreserve)>("cuMemAddressFree");
  decltype(&cuMemCreate) create = driver_function<decltype(create)>("cuMemCreate");
  decltype(&cuMemRelease) release = driver_function<decltype(release)>("cuMemRelease");
  decltype(&cuMemMap) map = driver_function<decltype(map)>("cuMemMap");
  decltype(&cuMemUnmap) unmap = driver_function<decltype(unmap)>("cuMemUnmap");
  decltype(&cuMemSetAccess) allow = driver_function<decltype(allow)>("cuMemSetAccess");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check_driver(CUresult status) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) fail(ErrorKind::out_of_memory, "the GPU is out of memory");
  if (status != CUDA_SUCCESS) fail(ErrorKind::device, "CUDA cannot map memory: error ", status);
}

class DeviceRegion final : public Region {
 public:
  DeviceRegion(const Context& context, int64_t most_bytes) : context_(context) {
    memory_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    memory_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    check_driver(driver().granularity(&granule_, &memory_, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    size_ = round_up<size_t>(std::max<int64_t>(most_bytes, 1), granule_);
    check_driver(driver().reserve(&address_, size_, 0, 0, 0));
  }
  DeviceRegion(const DeviceRegion&) = delete;
  DeviceRegion& operator=(const DeviceRegion&) = delete;

  ~DeviceRegion() override {
    // Unmapping does not wait for kernels. Waiting for the whole device would spoil a graph that another
    // engine is recording.
    cudaStreamSynchronize(context_.stream);
    for (size_t i = 1; i < ends_.size(); ++i)
      driver().unmap(address_ + ends_[i - 1], ends_[i] - ends_[i - 1]);
    driver().unreserve(address_, size_);
  }

  std::byte* data() const override { return reinterpret_cast<std::byte*>(address_); }

  void extend(int64_t bytes) override {
    const size_t end = std::min(round_up<size_t>(bytes, granule_), size_);
    if (end <= ends_.back()) return;
    const CUdeviceptr start = address_ + ends_.back();
    const size_t added = end - ends_.back();
    CUmemGenericAllocationHandle handle = 0;
    check_driver(driver().create(&handle, added, &memory_, 0));
    const CUresult mapped = driver().map(start, added, 0, handle, 0);
    driver().release(handle);  // the mapping keeps it
    check_driver(mapped);
    const CUmemAccessDesc access{memory_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUresult allowed = driver().allow(start, added, &access, 1);
    if (allowed != CUDA_SUCCESS) driver().unmap(start, added);
    check_driver(allowed);
    ends_.push_back(end);
  }

 private:
  const Context& context_;
  CUmemAllocationProp memory_{};
  size_t granule_ = 0;
  size_t size_ = 0;
  CUdeviceptr address_ = 0;
  std::vector<size_t> ends_{0};  // of the mappings
};

}  // namespace

std::unique_ptr<Region> reserve_device(const Context& context, int64_t most_bytes) {
  return std::make_unique<DeviceRegion>(context, most_bytes);
}

}  // namespace hysparse::cuda
