// It is compiled with VMM_COMPILED.

#include <cstddef>
#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

#ifdef MIXED
extern template class vmm::VmmAllocator<vmm::Host>;
extern template class vmm::PausableArena<vmm::Host>;
void pause_header_only(vmm::PausableArena<vmm::Host>& arena);
#endif

int main() {
  static_cast<void>(vmm::Device<vmm::DefaultBackend>::count());  // That backend must link too.
  vmm::PausableArena arena{vmm::Device<vmm::Host>{0}};
  arena.configure("weights", {.pack = true});
  const vmm::Buffer weights = arena.allocate(1, "weights");
  arena.fill(weights.data(), std::byte{7}, 1);
#ifdef MIXED
  pause_header_only(arena);
#else
  arena.pause();
#endif
  const bool was_paused = arena.is_paused("weights");
  arena.resume();
  std::byte seen{};
  arena.copy(&seen, weights.data(), 1);
  return was_paused && seen == std::byte{7} ? 0 : 1;
}
