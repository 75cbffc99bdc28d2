// Three models are served from memory that holds two, and two arenas sleep as one.

#include <chrono>
#include <cstddef>
#include <map>
#include <string>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;
using namespace std::chrono_literals;

int main() {
  const vmm::Device<vmm::Host> gpu{0};
  const vmm::Stream stream{gpu};
  std::map<std::string, vmm::Buffer> weights;

  vmm::PausableArena arena{gpu, {.quota = vmm::Quota{8_MiB}}};
  vmm::Residency residency{arena};
  for (const std::string model : {"chat", "coder", "draft"}) {
    arena.configure(model, {.contents = vmm::Contents::frozen});
    arena.configure(model + "/kv", {.contents = vmm::Contents::zero});
    residency.add(model, {model, model + "/kv"});
    const vmm::Lease lease = residency.acquire(model);
    weights[model] = arena.allocate(4_MiB, model);  // Idle models make room for it.
    gpu.fill(weights[model].data(), std::byte{1}, 4_MiB);
  }

  std::byte seen{};
  {
    const vmm::Lease lease = residency.acquire("chat");  // Awake until the lease ends.
    gpu.copy(&seen, weights["chat"].data(), 1);
  }

  std::byte streamed{};
  vmm::Lease lease = residency.acquire_streamed("coder", {.timeout = 5s});
  lease.block(stream, weights["coder"]);  // The stream waits for this buffer alone.
  stream.copy(&streamed, weights["coder"].data(), 1);
  lease.end_after(stream);
  stream.synchronize();

  vmm::PausableArena arena0{gpu};
  vmm::PausableArena arena1{gpu};
  const vmm::Buffer shards[] = {arena0.allocate(2_MiB, "weights"),
                                arena1.allocate(2_MiB, "weights")};
  vmm::ArenaGroup<vmm::Host> ranks{{&arena0, &arena1}};
  ranks.pause("weights");
  ranks.resume("weights");  // If one has no room, both stay paused.

  return seen == std::byte{1} && streamed == seen ? 0 : 1;
}
