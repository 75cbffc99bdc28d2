// A buffer that is dropped during an announced capture does not break it, and is freed afterwards.

#include <cstddef>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;

int main() {
  const vmm::Device<vmm::Host> gpu{0};
  const vmm::Stream stream{gpu};
  vmm::VmmAllocator allocator{gpu};
  const vmm::Buffer output = allocator.allocate(4_KiB, "output");
  vmm::Buffer unrelated = allocator.allocate(4_MiB, "other");

  vmm::Host::Graph graph;
  {
    const vmm::AnnouncedCapture announced{gpu.captures()};
    vmm::Host::begin_capture(stream);  // On a GPU: cudaStreamBeginCapture.
    stream.fill(output.data(), std::byte{1}, output.size());
    unrelated.reset();  // Returns at once.
    graph = vmm::Host::end_capture(stream);
  }  // Now it is freed.

  vmm::Host::launch(stream, graph);
  stream.synchronize();
  return allocator.stats("other").resident_bytes == 0 ? 0 : 1;
}
