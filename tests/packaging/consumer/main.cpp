// Takes some bytes through a pause on Host, and prints the name of the default backend.

#include <cstddef>
#include <cstdlib>
#include <iostream>
#include <vector>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

int main() {
  using namespace vmm::literals;

  const vmm::Device<vmm::Host> device{0};
  vmm::PausableArena arena{device};
  vmm::Buffer weights = arena.allocate(1_MiB, "weights");
  const std::vector<std::byte> written(1_MiB, std::byte{42});
  device.copy(weights.data(), written.data(), written.size());

  arena.pause();
  arena.resume();

  std::vector<std::byte> read(written.size());
  device.copy(read.data(), weights.data(), read.size());
  std::cout << vmm::DefaultBackend::name << '\n';
  return read == written ? EXIT_SUCCESS : EXIT_FAILURE;
}
