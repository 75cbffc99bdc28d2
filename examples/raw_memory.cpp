// Physical memory and addresses alone. These headers bring in no allocator and no arena.

#include <cstddef>

#include <vmm/backend/host.hpp>
#include <vmm/raw_allocation.hpp>
#include <vmm/reservation.hpp>

using namespace vmm::literals;

int main() {
  const vmm::Device<vmm::Host> gpu{0};
  const vmm::RawAllocation page{gpu, 2_MiB};
  vmm::Reservation range{gpu, 1_GiB};
  const vmm::Mapping mapping = range.map(512_MiB, page);

  gpu.fill(mapping.data(), std::byte{7}, mapping.size());
  std::byte seen{};
  gpu.copy(&seen, mapping.data(), 1);
  return seen == std::byte{7} ? 0 : 1;
}
