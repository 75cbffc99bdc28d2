#pragma once

#include <vmm/vmm.hpp>

extern template class vmm::VmmAllocator<vmm::DefaultBackend>;
extern template class vmm::PausableArena<vmm::DefaultBackend>;
