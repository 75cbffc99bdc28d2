// Keeping memory usable that does not fit on the device.

#include <cstddef>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;

int main() {
  vmm::Device<vmm::Host> gpu{0};  // Or vmm::Cuda, or vmm::Hip.
  vmm::Quota quota{16_MiB};
  vmm::PausableArena arena{gpu, {.quota = quota}};

  vmm::Buffer experts = arena.allocate_with(12_MiB, "experts", {.chunk_size = 4_MiB});
  gpu.fill(experts.data(), std::byte{7}, experts.size());
  arena.offload("experts", 8_MiB);  // The same addresses and bytes, with 4 MiB on the device.
  arena.resume("experts");          // All on the device again.

  arena.configure("kv", {.overflow = true});
  vmm::Buffer kv = arena.allocate_with(8_MiB, "kv", {.chunk_size = 2_MiB});  // Half of it fits.
  const std::size_t overflowed = arena.stats("kv").offloaded_bytes;

  arena.pause("experts");
  arena.resume("kv");  // There is room now, and no work is queued on the tag.

  std::byte last{};
  arena.read_backup(&last, static_cast<std::byte*>(experts.data()) + experts.size() - 1, 1);
  const bool is_back = arena.stats("kv").offloaded_bytes == 0;
  return overflowed == 4_MiB && is_back && last == std::byte{7} ? 0 : 1;
}
