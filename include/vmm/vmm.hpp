#pragma once

// Every layer, and `vmm::DefaultBackend`. The GPU kernels and interop/ are included apart.

#include "vmm/any_backend.hpp"
#include "vmm/arena_group.hpp"
#include "vmm/capture_gate.hpp"
#include "vmm/deep_sleep.hpp"
#include "vmm/default_backend.hpp"
#include "vmm/device.hpp"
#include "vmm/event.hpp"
#include "vmm/eviction_rank.hpp"
#include "vmm/host_registration.hpp"
#include "vmm/imported_buffer.hpp"
#include "vmm/parse_duration.hpp"
#include "vmm/parse_size.hpp"
#include "vmm/pausable_arena.hpp"
#include "vmm/raw_allocation.hpp"
#include "vmm/region.hpp"
#include "vmm/reservation.hpp"
#include "vmm/residency.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"
#include "vmm/weight_streamer.hpp"
