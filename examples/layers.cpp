// The layers under the allocator: physical memory, addresses, and the mappings between them.

#include <cstddef>

#include <vmm/backend/host.hpp>
#include <vmm/region.hpp>
#include <vmm/reservation.hpp>

using namespace vmm::literals;

int main() {
  const vmm::Device<vmm::Host> gpu{0};

  // One page at two addresses, read-only at the second.
  vmm::RawAllocation page{gpu, 2_MiB};
  vmm::Reservation range{gpu, 1_GiB};
  vmm::Mapping writable = range.map(0, page);
  vmm::Mapping readable = range.map(512_MiB, page, vmm::Access::read);

  // A region keeps track of such mappings for you.
  vmm::Region region{gpu, 1_GiB, {.chunk_size = 2_MiB}};
  region.commit(0, 6_MiB);
  region.decommit(2_MiB, 2_MiB);

  gpu.fill(writable.data(), std::byte{7}, 1);
  std::byte seen{};
  gpu.copy(&seen, readable.data(), 1);
  return seen == std::byte{7} && region.committed_bytes() == 4_MiB ? 0 : 1;
}
