// NVML, as far as PyTorch needs it to count devices and to word an out-of-memory error, and as
// `vmm run` needs it for a limit. It does not initialise the driver.

#include <cstdint>
#include <cstdio>

#include "cuda_stand_in/driver/settings.hpp"

namespace vmm::cuda_stand_in {

enum class NvmlResult : int { success = 0, not_supported = 3 };

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

NvmlResult nvmlInit() { return NvmlResult::success; }
NvmlResult nvmlInit_v2() { return NvmlResult::success; }

NvmlResult nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(configured_device_count());
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetHandleByPciBusId_v2(const char* /*bus*/, void** device) {
  *device = nullptr;
  return NvmlResult::success;
}

// A handle is the device's index.
NvmlResult nvmlDeviceGetIndex(std::uintptr_t device, unsigned* index) {
  *index = static_cast<unsigned>(device);
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetUUID(std::uintptr_t device, char* text, unsigned size) {
  std::snprintf(text, size, "GPU-00000000-0000-0000-0000-%012zx", device);
  return NvmlResult::success;
}

/// It gives the total, the free and the used bytes of a device that nobody uses.
NvmlResult nvmlDeviceGetMemoryInfo(std::uintptr_t /*device*/, unsigned long long* bytes) {
  bytes[0] = bytes[1] = settings().capacity;
  bytes[2] = 0;
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count,
                                                void* /*processes*/) {
  *count = 0;
  return NvmlResult::success;
}

// PyTorch asserts that these exist.
NvmlResult nvmlDeviceGetNvLinkRemoteDeviceType() { return NvmlResult::not_supported; }
NvmlResult nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NvmlResult::not_supported; }
NvmlResult nvmlDeviceGetGpuFabricInfoV() { return NvmlResult::not_supported; }
NvmlResult nvmlSystemGetCudaDriverVersion_v2() { return NvmlResult::not_supported; }

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
}  // namespace vmm::cuda_stand_in
