#pragma once

#include <exception>
#include <memory>
#include <utility>

#include "vmm/any_backend.hpp"  // NOLINT(misc-header-include-cycle)
#include "vmm/detail/base/inline.hpp"

namespace vmm::detail {

VMM_INLINE AnyDevice DeviceEraser::make(const std::shared_ptr<const DeviceState>& original,
                                        std::shared_ptr<const Driver> driver) {
  ErrorHandler on_error;  // Not a copy of the handler, which may have state of its own.
  if (original->on_error)
    on_error = [original](const std::exception& error) { original->on_error(error); };
  return {std::in_place,
          {{original->backend_name, original->ordinal, original->granularity,
            original->capabilities, std::move(on_error), original->captures, original->generation},
           std::move(driver)}};
}

}  // namespace vmm::detail
