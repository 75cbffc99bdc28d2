#pragma once

// Compiles the library. Define VMM_COMPILED for all of a program's files, and include this header
// in exactly one of them; the others then see only declarations, and compile quickly. That file
// needs the same VMM_BACKEND_CUDA or VMM_BACKEND_HIP as the others.

#include "vmm/detail/base/require_cpp20.hpp"
// After that check, so that C++17 gets one error.
#include "vmm/detail/base/inline.hpp"

#ifdef VMM_HEADER_ONLY
#error "<vmm/implementation.hpp> needs VMM_COMPILED to be defined before any header of vmm"
#endif

// NOLINTNEXTLINE(misc-definitions-in-headers)
void vmm::detail::include_vmm_implementation_hpp_in_exactly_one_file() {}

#include "vmm/detail/allocator/allocator_impl-inl.hpp"
#include "vmm/detail/allocator/exported_buffer-inl.hpp"
#include "vmm/detail/allocator/growable_impl-inl.hpp"
#include "vmm/detail/arena/arena_impl-inl.hpp"
#include "vmm/detail/arena/transfer_impl-inl.hpp"
#include "vmm/detail/backend/host-inl.hpp"
#include "vmm/detail/base/error-inl.hpp"
#include "vmm/detail/driver/any_backend-inl.hpp"
#include "vmm/detail/driver/capture_queue-inl.hpp"
#include "vmm/detail/driver/device_state-inl.hpp"
#include "vmm/detail/group/group_impl-inl.hpp"
#include "vmm/detail/quota/quota_impl-inl.hpp"
#include "vmm/detail/region/checked_region-inl.hpp"
#include "vmm/detail/region/region_impl-inl.hpp"
#include "vmm/detail/residency/residency_impl-inl.hpp"
#include "vmm/detail/streaming/streamer_impl-inl.hpp"

template std::shared_ptr<const vmm::detail::Driver> vmm::detail::make_driver<vmm::Host>(
    const vmm::Host::Context&);

#ifdef VMM_BACKEND_CUDA
#include "vmm/detail/backend/cuda-inl.hpp"
template std::shared_ptr<const vmm::detail::Driver> vmm::detail::make_driver<vmm::Cuda>(
    const vmm::Cuda::Context&);
#endif

#ifdef VMM_BACKEND_HIP
#include "vmm/detail/backend/hip-inl.hpp"
template std::shared_ptr<const vmm::detail::Driver> vmm::detail::make_driver<vmm::Hip>(
    const vmm::Hip::Context&);
#endif
