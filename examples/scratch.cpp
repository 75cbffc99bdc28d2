// Scratch memory in stream order, under a quota that holds only one buffer of it.

#include <cstddef>
#include <utility>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;

int main() {
  const vmm::Device<vmm::Host> gpu{0};
  const vmm::Stream stream{gpu};

  vmm::Quota quota{vmm::parse_size("8 MiB")};
  vmm::VmmAllocator allocator{gpu, {.quota = quota}};
  for (int step = 0; step < 10; ++step) {
    vmm::Buffer scratch = allocator.allocate_async(6_MiB, stream, "scratch");
    stream.fill(scratch.data(), std::byte{1}, scratch.size());
    allocator.deallocate_async(std::move(scratch), stream);  // Returns at once.
  }
  stream.synchronize();
  allocator.trim();

  return quota.used() == 0 ? 0 : 1;
}
