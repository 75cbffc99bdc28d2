#include <cuda_runtime.h>
#include <catch2/catch_test_macros.hpp>
#include <future>
#include <type_traits>
#include <utility>

#include "support/bytes.hpp"
#include "support/child.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "vmm/detail/backend/cuda_driver.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

/// Replaces one of the driver's entry points for a scope.
template <class Function>
class Replaced {
 public:
  Replaced(Function& entry, std::type_identity_t<Function> stand_in) : entry_(entry) {
    real = std::exchange(entry, stand_in);
  }
  Replaced(const Replaced&) = delete;
  Replaced& operator=(const Replaced&) = delete;
  ~Replaced() { entry_ = real; }

  static inline Function real = nullptr;

 private:
  Function& entry_;
};

CUcontext current_cuda_context() {
  CUcontext context = nullptr;
  detail::CudaDriver::get().current_context(&context);
  return context;
}

/// Returns whether the bytes came back.
bool use_every_layer(const Device<Cuda>& gpu) {
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  const Buffer buffer = allocator.allocate(1000);
  upload(gpu, buffer, 1);
  allocator.deallocate_async(allocator.allocate_async(1000, stream), stream);
  allocator.deallocate_async(allocator.allocate_async(1000, nullptr), nullptr);
  allocator.trim();
  try {
    static_cast<void>(RawAllocation{gpu, 2 * gpu.memory_info().total});
    return false;
  } catch (const OutOfMemory&) {
    return static_cast<bool>(holds(gpu, buffer, 1));
  }
}

TEST_CASE("capability queries that fail mean unsupported and leave no error") {
  require_device();
  using Query = decltype(detail::CudaDriver::attribute);
  auto& driver = detail::CudaDriver::get();
  const Replaced attribute{driver.attribute, [](int* value, CUdevice_attribute asked, CUdevice on) {
                             *value = 1;
                             return asked == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
                                        ? Replaced<Query>::real(value, asked, on)
                                        : CUDA_ERROR_INVALID_VALUE;
                           }};
  const Replaced bus{driver.bus_id, [](char*, int, CUdevice) { return CUDA_ERROR_NOT_SUPPORTED; }};
  const Device<Cuda> gpu;
  CHECK_FALSE(gpu.capabilities().shareable);
  CHECK_FALSE(gpu.capabilities().rdma);
  CHECK(gpu.capabilities().numa_node == -1);
  CHECK_REFUSED((RawAllocation{gpu, 1, {.rdma = true}}), Cause::unavailable, "RDMA");
  CHECK(use_every_layer(gpu));
  CHECK(cudaPeekAtLastError() == cudaSuccess);
}

TEST_CASE("a device that offers everything and grants only descriptors can still share") {
  require_device();
  using Create = decltype(detail::CudaDriver::create);
  auto& driver = detail::CudaDriver::get();
  const Replaced attribute{driver.attribute, [](int* value, CUdevice_attribute, CUdevice) {
                             *value = 1;
                             return CUDA_SUCCESS;
                           }};
  const Replaced create{
      driver.create, [](Cuda::Handle* handle, std::size_t size, const CUmemAllocationProp* wanted,
                        unsigned long long flags) {
        return wanted->requestedHandleTypes > CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                   ? CUDA_ERROR_NOT_PERMITTED
                   : Replaced<Create>::real(handle, size, wanted, flags);
      }};
  CHECK_NOTHROW(RawAllocation{Device<Cuda>{}, 1, {.shareable = true}});
}

TEST_CASE("host memory comes from the thread's node if the driver refuses that of the device") {
  require_device();
  using Query = decltype(detail::CudaDriver::attribute);
  static constexpr int host_numa_id = 134;  // CUDA 12.0 has no name for this attribute.
  static constexpr int no_such_node = 1000;
  const Device<Cuda> gpu;
  if (!gpu.capabilities().offloading) SKIP("this device cannot offload");
  const Replaced attribute{detail::CudaDriver::get().attribute,
                           [](int* value, CUdevice_attribute asked, CUdevice on) {
                             const CUresult result = Replaced<Query>::real(value, asked, on);
                             if (static_cast<int>(asked) == host_numa_id) *value = no_such_node;
                             return result;
                           }};
  CHECK_NOTHROW(RawAllocation{gpu, 1, {.location = Location::host}});
}

TEST_CASE("a device with no virtual memory management is refused by name") {
  require_device();
  const Replaced attribute{detail::CudaDriver::get().attribute,
                           [](int*, CUdevice_attribute, CUdevice) { return CUDA_ERROR_UNKNOWN; }};
  CHECK_REFUSED(Device<Cuda>{}, Cause::unavailable, "no virtual memory management");
}

TEST_CASE("a thread with no current context can use the library and still has none") {
  const auto gpu = open_device();
  const auto [worked, after] = std::async(std::launch::async, [&] {
                                 const bool result = use_every_layer(gpu);
                                 return std::pair{result, current_cuda_context()};
                               }).get();
  CHECK(worked);
  CHECK(after == nullptr);
}

TEST_CASE("the caller's context and last error and capture mode are left alone") {
  const auto gpu = open_device();
  REQUIRE(cudaSetDevice(0) == cudaSuccess);
  CUcontext before = current_cuda_context();
  const cudaError_t earlier = cudaSetDevice(-1);
  REQUIRE(earlier != cudaSuccess);

  CHECK(use_every_layer(gpu));
  CHECK(cudaGetLastError() == earlier);
  CHECK(current_cuda_context() == before);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  REQUIRE(cudaThreadExchangeStreamCaptureMode(&mode) == cudaSuccess);
  CHECK(mode == cudaStreamCaptureModeGlobal);
}

TEST_CASE("child: open a device that is not visible", "[.child]") {
  parent_socket();
  CHECK(Device<Cuda>::count() == 0);
  CHECK_REFUSED(Device<Cuda>{}, Cause::unavailable, "there is no");
}

TEST_CASE("with no visible device the error says so") {
  Child child{"child: open a device that is not visible", {"CUDA_VISIBLE_DEVICES=-1"}};
  CHECK_BLANK(child.finish());
}

}  // namespace
}  // namespace vmm::test
