#pragma once

#include <cstddef>
#include <exception>
#include <memory>
#include <string_view>

#include "vmm/backend/backend.hpp"
#include "vmm/capture_gate.hpp"
#include "vmm/detail/base/process.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// What the copies of a `Device` share, apart from the backend's context.
struct DeviceState {
  std::string_view backend_name;
  int ordinal;
  std::size_t granularity;
  Capabilities capabilities;
  ErrorHandler on_error;
  CaptureGate captures;
  Process::Generation generation = Process::generation();
};

/// Throws unless `ordinal` is that of one of the `present` devices.
void check_ordinal(const char* backend_name, int ordinal, int present);

/// Hands `failure` to the device's error handler, as soon as this thread holds no `Mutex`.
void report_failure(const std::shared_ptr<const DeviceState>& device,
                    const std::exception_ptr& failure) noexcept;

}  // namespace vmm::detail

#ifndef VMM_COMPILED
#include "vmm/detail/driver/device_state-inl.hpp"
#endif
