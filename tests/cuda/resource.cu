#include <thrust/execution_policy.h>
#include <thrust/sort.h>
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "vmm/interop/cuda_resource.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

#if CCCL_VERSION < 3001000
using ErasedResource = cuda::mr::async_resource_ref<cuda::mr::device_accessible>;
#else
using ErasedResource = cuda::mr::resource_ref<cuda::mr::device_accessible>;
#endif

/// Thrust's scratch memory, from a resource of which only CCCL's interface is known.
struct ThrustScratch {
  using value_type = char;

#if CCCL_VERSION < 3001000
  char* allocate(std::size_t size) {
    return static_cast<char*>(resource.allocate_async(size, 256, stream));
  }
  void deallocate(char* data, std::size_t size) {
    resource.deallocate_async(data, size, 256, stream);
  }
#else
  char* allocate(std::size_t size) {
    return static_cast<char*>(resource.allocate(stream, size, 256));
  }
  void deallocate(char* data, std::size_t size) { resource.deallocate(stream, data, size, 256); }
#endif

  ErasedResource resource;
  cuda::stream_ref stream;
};

TEST_CASE("Thrust sorts with scratch memory from a tag") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  const Stream stream{gpu};
  CudaResource resource{allocator, "scratch"};
  std::vector<std::uint32_t> wanted(200'000);
  const Buffer buffer = allocator.allocate(wanted.size() * sizeof(std::uint32_t));
  upload(gpu, buffer, 1);
  gpu.copy(wanted.data(), buffer.data(), buffer.size());
  std::ranges::sort(wanted);

  ThrustScratch scratch{resource, stream.native()};
  auto* keys = static_cast<std::uint32_t*>(buffer.data());
  thrust::sort(thrust::cuda::par(scratch).on(stream.native()), keys, keys + wanted.size());
  stream.synchronize();
  CHECK(same_bytes(download(gpu, keys, buffer.size()), std::as_bytes(std::span{wanted})));
  CHECK(allocator.stats("scratch").live_buffers == 0);
  CHECK(allocator.stats("scratch").cached_bytes >= buffer.size());
}

TEST_CASE("the resource honours any alignment and reports a bad free") {
  const Reports reports;
  VmmAllocator allocator{open_device(reports.options())};
  const CudaResource resource{allocator};
  const Buffer first = allocator.allocate(1);
  for (const std::size_t alignment : {std::size_t{1}, 64_KiB, 4_MiB}) {
    void* data = resource.allocate_sync(100, alignment);
    CHECK(detail::address_of(data) % alignment == 0);
    CHECK(allocator.find(byte_at(data, 99)));
    resource.deallocate_sync(data, 100, alignment);
  }
  CHECK(allocator.stats().live_buffers == 1);
  CHECK(resource.allocate_sync(0, 4_KiB) == nullptr);
  CHECK_REFUSED(resource.allocate_sync(1, 3), Cause::invalid_argument, "power of two");
  CHECK(resource == CudaResource{allocator, "another tag"});

  CHECK(reports.messages().empty());
  resource.deallocate_sync(byte_at(first.data(), 256), 1);
  CHECK(reports.messages().size() == 1);
}

}  // namespace
}  // namespace vmm::test
