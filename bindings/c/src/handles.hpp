#pragma once

#include <memory>
#include <string>
#include <type_traits>

#include "boundary.hpp"
#include "vmm/backend/host.hpp"
#include "vmm/vmm.hpp"

namespace vmm::c {

inline constexpr bool built_for_gpu = !std::is_same_v<DefaultBackend, Host>;

/// Defined in kernels.cu, if the build has a GPU compiler.
Kernels built_in_kernels();

/// `handle` is that of an arena, a transfer, a lease or a streamer.
void* stream_for(const auto& handle, void* stream) {
  if (handle.is_host && stream != nullptr) {
    throw Refusal{VMM_INVALID_ARGUMENT, "the host backend has only the null stream"};
  }
  return stream;
}

/// Calls `use` with the C++ object behind a handle.
template <class Handle, class Use>
auto with(Handle* handle, Use use) {
  return use(required(handle, "the handle").object);
}

template <class Handle, class Use>
vmm_status run(Handle* handle, Use use) noexcept {
  return guarded([&] { with(handle, use); });
}

template <class Handle, class T, class Use>
vmm_status ask(Handle* handle, T* result, Use use) noexcept {
  return produce(result, [&] { return with(handle, use); });
}

}  // namespace vmm::c

// NOLINTBEGIN(readability-identifier-naming)

struct vmm_arena {
  vmm::PausableArena<vmm::AnyBackend> object;
  bool is_host;
  std::string why_no_kernels = {};  ///< Empty if there are kernels.
  bool lasts = false;               ///< It belongs to the process.
};

struct vmm_transfer {
  vmm::Transfer<vmm::AnyBackend> object;
  bool is_host;
};

struct vmm_group {
  vmm::ArenaGroup<vmm::AnyBackend> object;
};

struct vmm_growable {
  vmm::GrowableBuffer<vmm::AnyBackend> object;
};

struct vmm_import {
  vmm::ImportedBuffer<vmm::AnyBackend> object;
};

struct vmm_lease {
  vmm::Lease<vmm::AnyBackend> object;
  bool is_host;
};

struct vmm_residency {
  vmm::Residency<vmm::AnyBackend> object;
  bool is_host;
};

struct vmm_streamer {
  vmm::WeightStreamer<vmm::AnyBackend> object;
  bool is_host;
};

struct vmm_layer_use {
  vmm::LayerUse object;
};

struct vmm_host_registration {
  vmm::HostRegistration<vmm::AnyBackend> object;
};

struct vmm_capture {
  vmm::AnnouncedCapture object;
};

struct vmm_capture_exclusion {
  vmm::CaptureExclusion object;
};

struct vmm_quota {
  vmm::Quota object;
};

struct vmm_buffer {
  std::shared_ptr<vmm::Buffer> memory;
  std::string_view backend;
  int device;
};

// NOLINTEND(readability-identifier-naming)

namespace vmm::c {

/// `needers` is the subject of the error's sentence, with its verb.
inline void require_kernels(const vmm_arena& arena, const char* needers) {
  if (arena.why_no_kernels.empty()) return;
  throw Refusal{VMM_UNAVAILABLE, needers + (" kernels: " + arena.why_no_kernels)};
}

inline constexpr std::size_t most_devices = 128;

/// For the tables that the process has by device. Throws if there can be no such device.
std::size_t index_of(int device);

/// The one that all arenas on that GPU have. It does not initialise the driver.
CaptureGate capture_gate_of(int device);

void report_to_default_handler(const std::exception& error);

/// `backend` is VMM_HOST or VMM_GPU. A GPU build has both, so that it is of use without a GPU.
Device<AnyBackend> open_device(vmm_backend backend, int ordinal,
                               ErrorHandler on_error = report_to_default_handler);

/// `automatic` is what VMM_AUTO stands for.
std::unique_ptr<vmm_arena> make_arena(int device, const vmm_arena_options* given,
                                      vmm_backend automatic);

}  // namespace vmm::c
