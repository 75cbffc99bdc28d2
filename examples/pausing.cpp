// Choosing what a pause keeps and where, and what to do when memory runs out.

#include <cstddef>
#include <cstdio>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;

int main() {
  vmm::Device<vmm::Host> gpu{0};  // Or vmm::Cuda, or vmm::Hip.
  vmm::PausableArena arena{gpu};
  arena.configure("kv", {.contents = vmm::Contents::zero});
  vmm::Buffer weights = arena.allocate(8_MiB, "weights");  // Contents are kept by default.
  vmm::Buffer kv = arena.allocate(4_MiB, "kv");

  arena.pause();   // The device has its memory back.
  arena.resume();  // The same addresses, and the same weights.

  arena.configure("kv", {.contents = vmm::Contents::poison});
  arena.mark(kv.data(), sizeof(float), vmm::Mark::keep);  // A scale factor lives here.
  gpu.fill(kv.data(), std::byte{7}, kv.size());

  arena.set_max_host_bytes(4_MiB);
  arena.configure("weights", {.storage = vmm::Storage::spill, .directory = "."});

  arena.pause();
  arena.set_limit("weights", 2_MiB);
  try {
    arena.resume();
  } catch (const vmm::OutOfMemory& error) {
    std::puts(error.what());  // Both tags are still paused, and their backups whole.
    arena.set_limit("weights", vmm::unlimited);
    arena.resume();
  }

  std::byte seen[5] = {};
  gpu.copy(seen, kv.data(), sizeof seen);
  return seen[3] == std::byte{7} && seen[4] == vmm::poison_byte ? 0 : 1;
}
