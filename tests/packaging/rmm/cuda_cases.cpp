// RMM's containers and adaptors on a CudaResource. The arguments name cases to leave out.

#include "vmm/interop/cuda_resource.hpp"

#include <rmm/version_config.hpp>
#if RMM_VERSION_MAJOR < 26
#include <rmm/mr/device/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/device/pool_memory_resource.hpp>
#include <rmm/mr/device/statistics_resource_adaptor.hpp>
#else
#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#endif
#include <algorithm>
#include <cstddef>
#include <iostream>
#include <map>
#include <new>
#include <rmm/device_buffer.hpp>
#include <rmm/device_uvector.hpp>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "vmm/vmm.hpp"

#define EXPECT(...)                    \
  if (!static_cast<bool>(__VA_ARGS__)) \
  throw std::logic_error("line " + std::to_string(__LINE__) + ": " #__VA_ARGS__)

namespace {

using namespace vmm::literals;

#if RMM_VERSION_MAJOR < 26
using Pool = rmm::mr::pool_memory_resource<vmm::CudaResource>;
using Statistics = rmm::mr::statistics_resource_adaptor<vmm::CudaResource>;
using OnFailure = rmm::mr::failure_callback_resource_adaptor<vmm::CudaResource, std::bad_alloc>;
#else
using Pool = rmm::mr::pool_memory_resource;
using Statistics = rmm::mr::statistics_resource_adaptor;
using OnFailure = rmm::mr::failure_callback_resource_adaptor<std::bad_alloc>;
#endif

struct Rig {
  int failed_frees = 0;
  vmm::Device<vmm::Cuda> gpu{0, {.on_error = [this](const auto& /*error*/) { ++failed_frees; }}};
  vmm::PausableArena<vmm::Cuda> arena{gpu, {.quota = vmm::Quota{64_MiB}}};
  vmm::CudaResource resource{arena, "rmm"};
  vmm::Stream<vmm::Cuda> own_stream{gpu};
  cuda::stream_ref stream{own_stream.native()};

  void fill(rmm::device_buffer& buffer, int value) const {
    EXPECT(cudaMemsetAsync(buffer.data(), value, buffer.size(), stream.get()) == cudaSuccess);
  }

  [[nodiscard]] bool holds(const void* data, std::size_t size, int value) const {
    std::vector<char> seen(size);
    own_stream.copy(seen.data(), data, size);
    own_stream.synchronize();
    return std::ranges::all_of(seen, [&](char byte) { return byte == value; });
  }

  void pause_and_resume(std::size_t bytes_in_use) {
    EXPECT(arena.pause("rmm").released_bytes >= bytes_in_use);
    arena.resume("rmm");
  }
};

template <class Exception>
bool throws(const auto& call) {
  try {
    call();
  } catch (const Exception&) {
    return true;
  }
  return false;
}

void containers(Rig& rig) {
  for (const cuda::stream_ref stream :
       {rig.stream, cuda::stream_ref{cudaStream_t{}}, cuda::stream_ref{cudaStreamPerThread}}) {
    rmm::device_uvector<int> numbers{1'000'000, stream, rig.resource};
    const rmm::device_buffer empty{0, stream, rig.resource};
    numbers.set_element(999'999, 42, stream);
    rig.pause_and_resume(4'000'000);
    EXPECT(numbers.back_element(stream) == 42);
  }
}

void resizing(Rig& rig) {
  rmm::device_buffer buffer{1000, rig.stream, rig.resource};
  rig.fill(buffer, 1);
  buffer.resize(8_MiB, rig.stream);
  rig.pause_and_resume(8_MiB);
  buffer.resize(500, rig.stream);
  buffer.shrink_to_fit(rig.stream);
  EXPECT(rig.holds(buffer.data(), 500, 1));
  EXPECT(rig.arena.stats("rmm").live_bytes < 1_KiB);
}

void while_paused(Rig& rig) {
  const rmm::device_buffer buffer{4_MiB, rig.stream, rig.resource};
  rig.arena.pause("rmm");
  EXPECT(throws<vmm::Error>([&] { rmm::device_buffer{1, rig.stream, rig.resource}; }));
}

void statistics(Rig& rig) {
  Statistics counted{rig.resource};
  {
    rmm::device_buffer buffer{4_MiB, rig.stream, counted};
    rig.fill(buffer, 2);
    rig.pause_and_resume(4_MiB);
    EXPECT(rig.holds(buffer.data(), 4_MiB, 2));
    EXPECT(counted.get_bytes_counter().value == 4_MiB);
    EXPECT(rig.arena.stats("rmm").live_bytes == 4_MiB);
  }
  EXPECT(counted.get_bytes_counter().value == 0);
}

void pool(Rig& rig) {
  Pool pooled{rig.resource, 4_MiB};
  rmm::device_buffer first{1_MiB, rig.stream, pooled};
  rig.fill(first, 3);
  rig.pause_and_resume(4_MiB);
  rmm::device_buffer second{16_MiB, rig.stream, pooled};  // The pool grows.
  rig.fill(second, 4);
  rig.pause_and_resume(20_MiB);
  EXPECT(rig.holds(first.data(), 1_MiB, 3) && rig.holds(second.data(), 16_MiB, 4));
  EXPECT(rig.arena.stats("rmm").live_bytes == pooled.pool_size());
  EXPECT(throws<rmm::out_of_memory>([&] { rmm::device_buffer{1_GiB, rig.stream, pooled}; }));
}

void current_resource(Rig& rig) {
  vmm::PausableArena<vmm::Cuda>& arena = rig.arena;
  const cuda::stream_ref stream = rig.stream;
  vmm::CudaResource resource{arena, "rmm"};
#if RMM_VERSION_MAJOR < 26
  rmm::mr::set_current_device_resource_ref(resource);
#else
  rmm::mr::set_current_device_resource(resource);
#endif
  {
    rmm::device_uvector<float> values{1 << 20, stream};
    values.set_element(0, 0.5F, stream);
    arena.pause("rmm");
    EXPECT(arena.stats("rmm").live_bytes == 4_MiB);
    arena.resume("rmm");
    EXPECT(values.front_element(stream) == 0.5F);
  }
#if RMM_VERSION_MAJOR < 26
  rmm::mr::reset_current_device_resource_ref();
#else
  rmm::mr::reset_current_device_resource();
#endif
}

void out_of_memory(Rig& rig) {
  const vmm::Buffer other = rig.arena.allocate(48_MiB, "other");
  EXPECT(throws<std::bad_alloc>([&] { rmm::device_buffer{32_MiB, rig.stream, rig.resource}; }));
  const auto make_room = [&](std::size_t /*bytes*/, void* /*argument*/) {
    return rig.arena.pause("other").released_bytes > 0;
  };
  OnFailure retrying{rig.resource, make_room, nullptr};
  const rmm::device_buffer buffer{32_MiB, rig.stream, retrying};
  EXPECT(rig.arena.stats("rmm").live_bytes == 32_MiB);
}

}  // namespace

int main(int argc, char** argv) {
  const std::set<std::string> left_out{argv + 1, argv + argc};
  const std::map<std::string, void (*)(Rig&)> cases{{"containers", containers},
                                                    {"resizing", resizing},
                                                    {"while_paused", while_paused},
                                                    {"statistics", statistics},
                                                    {"pool", pool},
                                                    {"current_resource", current_resource},
                                                    {"out_of_memory", out_of_memory}};
  int failures = 0;
  for (const auto& [name, run] : cases) {
    std::cout << "RMM " << RMM_VERSION_MAJOR << '.' << RMM_VERSION_MINOR << ", " << name << ": ";
    try {
      if (!left_out.contains(name)) {
        Rig rig;
        run(rig);
        EXPECT(rig.arena.stats("rmm").live_buffers == 0 && rig.failed_frees == 0);
      }
      std::cout << (left_out.contains(name) ? "left out" : "passed") << '\n' << std::flush;
    } catch (const std::exception& error) {
      ++failures;
      std::cout << "FAILED: " << error.what() << '\n' << std::flush;
    }
  }
  return failures;
}
