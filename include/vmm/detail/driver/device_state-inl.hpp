#pragma once

#include <exception>
#include <memory>
#include <new>
#include <string>

#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/base/mutex.hpp"
#include "vmm/detail/driver/device_state.hpp"  // NOLINT(misc-header-include-cycle)

namespace vmm::detail {

VMM_INLINE void check_ordinal(const char* backend_name, int ordinal, int present) {
  if (ordinal >= 0 && ordinal < present) return;
  fail(Cause::unavailable, std::string("there is no ") + backend_name + " device " +
                               std::to_string(ordinal) + ": the machine has " +
                               std::to_string(present));
}

// NOLINTBEGIN(bugprone-empty-catch): nobody is left to tell.
VMM_INLINE void report_failure(const std::shared_ptr<const DeviceState>& device,
                               const std::exception_ptr& failure) noexcept try {
  if (!device->on_error) return;
  Mutex::when_unlocked([device, failure] {
    try {
      std::rethrow_exception(failure);
    } catch (const std::exception& error) {
      try {
        device->on_error(error);
      } catch (...) {
      }
    }
  });
} catch (const std::bad_alloc&) {
}
// NOLINTEND(bugprone-empty-catch)

}  // namespace vmm::detail
