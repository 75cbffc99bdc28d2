// NVML, as far as PyTorch needs it to count devices and to word an out-of-memory error, and as
// `vmm run` needs it. It does not initialise the driver.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "stand_ins/cuda/driver/capacity.hpp"
#include "stand_ins/cuda/driver/settings.hpp"

namespace vmm::cuda_stand_in {

enum class NvmlResult : int { success = 0, invalid_argument = 2, not_supported = 3, not_found = 6 };

namespace {

// The handle of a board is its index. Those of MIG instances follow.
constexpr std::uintptr_t first_mig_handle = max_devices;

bool is_mig_handle(std::uintptr_t device) { return device >= first_mig_handle; }

std::string name_of_handle(std::uintptr_t device) {
  const auto board = static_cast<int>(device % first_mig_handle);
  return is_mig_handle(device) ? name_of_mig_instance(board) : name_of_board(board);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

NvmlResult nvmlInit() { return NvmlResult::success; }
NvmlResult nvmlInit_v2() { return NvmlResult::success; }

NvmlResult nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(board_count());
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetHandleByIndex_v2(unsigned index, std::uintptr_t* device) {
  if (index >= static_cast<unsigned>(board_count())) return NvmlResult::invalid_argument;
  *device = index;
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetHandleByPciBusId_v2(const char* id, std::uintptr_t* device) {
  const char* bus = std::strchr(id, ':');
  if (bus == nullptr) return NvmlResult::invalid_argument;
  return nvmlDeviceGetHandleByIndex_v2(static_cast<unsigned>(std::strtoul(bus + 1, nullptr, 16)),
                                       device);
}

NvmlResult nvmlDeviceGetHandleByUUID(const char* name, std::uintptr_t* device) {
  const int board = board_named(name);
  if (board < 0) return NvmlResult::not_found;
  *device = static_cast<std::uintptr_t>(board) + (name[0] == 'M' ? first_mig_handle : 0);
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetIndex(std::uintptr_t device, unsigned* index) {
  *index = is_mig_handle(device) ? 0 : static_cast<unsigned>(device);
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetUUID(std::uintptr_t device, char* text, unsigned size) {
  std::snprintf(text, size, "%s", name_of_handle(device).c_str());
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetMigMode(std::uintptr_t /*device*/, unsigned* current, unsigned* pending) {
  *current = *pending = uses_mig() ? 1 : 0;
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetMaxMigDeviceCount(std::uintptr_t /*device*/, unsigned* count) {
  *count = uses_mig() ? 1 : 0;
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetMigDeviceHandleByIndex(std::uintptr_t device, unsigned index,
                                               std::uintptr_t* instance) {
  if (!uses_mig() || index != 0 || is_mig_handle(device)) return NvmlResult::not_found;
  *instance = first_mig_handle + device;
  return NvmlResult::success;
}

NvmlResult nvmlDeviceIsMigDeviceHandle(std::uintptr_t device, unsigned* answer) {
  *answer = is_mig_handle(device) ? 1 : 0;
  return NvmlResult::success;
}

NvmlResult nvmlDeviceGetDeviceHandleFromMigDeviceHandle(std::uintptr_t instance,
                                                        std::uintptr_t* device) {
  if (!is_mig_handle(instance)) return NvmlResult::invalid_argument;
  *device = instance - first_mig_handle;
  return NvmlResult::success;
}

/// It gives the total, the free and the used bytes. It sees what the driver has handed out only
/// through VMM_CUDA_STAND_IN_SHARED.
NvmlResult nvmlDeviceGetMemoryInfo(std::uintptr_t device, unsigned long long* bytes) {
  bytes[0] = settings().capacity;
  bytes[1] = capacity().free_on_board(static_cast<int>(device % first_mig_handle));
  bytes[2] = bytes[0] - bytes[1];
  return NvmlResult::success;
}

/// It gives the total, the reserved, the free and the used bytes, after a version.
NvmlResult nvmlDeviceGetMemoryInfo_v2(std::uintptr_t device, unsigned long long* bytes) {
  nvmlDeviceGetMemoryInfo(device, bytes + 2);
  bytes[1] = std::exchange(bytes[2], 0);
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
