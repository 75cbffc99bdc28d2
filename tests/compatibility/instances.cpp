#include "instances.hpp"

// In one source file.
template class vmm::VmmAllocator<vmm::DefaultBackend>;
template class vmm::PausableArena<vmm::DefaultBackend>;
