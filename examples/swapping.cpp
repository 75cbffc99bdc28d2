// Two models take turns in memory that holds one, and the weights of one are updated.

#include <cstddef>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;

int main() {
  const vmm::Device<vmm::Host> gpu{0};
  const vmm::Stream stream{gpu};
  // On a GPU, packing needs {.kernels = vmm::gpu_kernels()} as well.
  vmm::PausableArena arena{gpu, {.quota = vmm::Quota{8_MiB}}};

  arena.configure("chat", {.contents = vmm::Contents::frozen, .pack = true});
  const vmm::Buffer chat[] = {arena.allocate(4_MiB, "chat"), arena.allocate(4_MiB, "chat")};
  for (const vmm::Buffer& layer : chat) gpu.fill(layer.data(), std::byte{1}, layer.size());
  arena.pause("chat");
  const vmm::Buffer coder = arena.allocate(8_MiB, "coder");

  std::byte seen{};
  vmm::Transfer waking = arena.swap_async("coder", "chat");
  for (const vmm::Buffer& layer : chat) {
    waking.block(stream, layer);  // The stream waits for this layer alone.
    stream.copy(&seen, layer.data(), 1);
  }
  waking.wait();
  stream.synchronize();

  arena.unfreeze("chat");
  gpu.fill(chat[0].data(), std::byte{2}, chat[0].size());
  arena.freeze("chat");

  arena.swap("chat", "coder");
  std::byte saved{};
  arena.read_backup(&saved, chat[0].data(), 1);
  return seen == std::byte{1} && saved == std::byte{2} ? 0 : 1;
}
