// It is compiled without VMM_COMPILED, and linked with files that have it.

#include <vmm/backend/host.hpp>
#include <vmm/pausable_arena.hpp>

template class vmm::VmmAllocator<vmm::Host>;
template class vmm::PausableArena<vmm::Host>;

void pause_header_only(vmm::PausableArena<vmm::Host>& arena) { arena.pause(); }
