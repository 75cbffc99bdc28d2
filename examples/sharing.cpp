// Weights that another process maps. Both ends of the socket are in this one, for brevity.

#include <sys/socket.h>

#include <cstddef>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;

int main() {
  const vmm::Device<vmm::Host> gpu{0};
  vmm::VmmAllocator allocator{gpu};
  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) != 0) return 1;

  // In the exporter:
  allocator.set_properties("weights", {.shareable = true});
  vmm::Buffer weights = allocator.allocate(4_MiB, "weights");
  allocator.export_buffer(weights.data()).send(sockets[0]);

  // In the importer:
  vmm::ImportedBuffer view{gpu, vmm::ExportedBuffer::receive(sockets[1]), vmm::Access::read};

  gpu.fill(weights.data(), std::byte{7}, weights.size());
  std::byte seen{};
  gpu.copy(&seen, view.data(), 1);
  return seen == std::byte{7} ? 0 : 1;
}
