#pragma once

#include "vmm/default_backend.hpp"
#include "vmm/device.hpp"

namespace vmm::test {

using NativeStream = DefaultBackend::Stream;

/// Skips the test where there is no device, or fails it if `VMM_REQUIRE_GPU` is defined.
void require_device();

/// Device 0, after `require_device`.
Device<DefaultBackend> open_device(DeviceOptions options = {});

}  // namespace vmm::test
