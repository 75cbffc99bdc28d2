// The library behind vmm::compiled: all that does not depend on the backend.

#ifndef VMM_COMPILED
#error "Define VMM_COMPILED, here and in every file that uses this library."
#endif

#include "vmm/detail/allocator/allocator_impl-inl.hpp"
#include "vmm/detail/allocator/growable_impl-inl.hpp"
#include "vmm/detail/arena/arena_impl-inl.hpp"
#include "vmm/detail/arena/transfer_impl-inl.hpp"
#include "vmm/detail/group/group_impl-inl.hpp"
#include "vmm/detail/quota/quota_impl-inl.hpp"
#include "vmm/detail/region/region_impl-inl.hpp"
#include "vmm/detail/residency/residency_impl-inl.hpp"
