// A KV cache that grows in place.

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;

int main() {
  const vmm::Device<vmm::Host> gpu{0};
  vmm::VmmAllocator allocator{gpu};

  vmm::GrowableBuffer cache = allocator.allocate_growable(64_GiB, "kv");  // Only addresses.
  const void* address = cache.data();
  cache.resize(4_MiB);
  cache.commit_ahead(4_MiB);  // On another thread, so that the next resize is quick.
  cache.resize(8_MiB);
  cache.decommit(0, 2_MiB);  // The oldest tokens have left the window.

  return cache.data() == address && cache.committed_bytes() == 6_MiB ? 0 : 1;
}
