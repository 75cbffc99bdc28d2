// The guide's first program.

#include <cstddef>
#include <cstdio>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

int main() {
  using namespace vmm::literals;

  const vmm::Device<vmm::Host> gpu{0};
  vmm::PausableArena arena{gpu};
  arena.configure("kv", {.contents = vmm::Contents::zero});
  const vmm::Buffer weights = arena.allocate(8_MiB, "weights");  // Contents are kept by default.
  const vmm::Buffer kv = arena.allocate(4_MiB, "kv");
  gpu.fill(weights.data(), std::byte{7}, weights.size());

  const vmm::Report report = arena.pause();
  std::printf("gave back %zu bytes, and saved %zu\n", report.released_bytes, report.saved_bytes);
  arena.resume();

  std::byte seen{};
  gpu.copy(&seen, weights.data(), 1);
  return seen == std::byte{7} ? 0 : 1;
}
