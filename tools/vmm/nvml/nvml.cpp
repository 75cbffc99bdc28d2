// Stands in for libnvidia-ml.so.1 under a limit, and makes its memory figures show the share. The
// loader finds all its other functions in the original, on which this library depends.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <exception>
#include <optional>
#include <sstream>
#include <string>

#include "common/group_ledger.hpp"

namespace vmm::run {
namespace {

using Bytes = unsigned long long;

constexpr int nvml_success = 0;
constexpr int nvml_function_not_found = 13;
constexpr int nvml_unknown_error = 999;

/// As `nvmlMemory_t` and `nvmlMemory_v2_t`.
struct MemoryInfo {
  Bytes total, free, used;
};
struct MemoryInfoV2 {
  unsigned version;
  Bytes total, reserved, free, used;
};

template <class... Arguments>
int call_original(const char* name, Arguments... arguments) {
  static void* const original = ::dlopen(VMM_ORIGINAL_NVML, RTLD_LAZY | RTLD_NOLOAD);
  void* function = original != nullptr ? ::dlsym(original, name) : nullptr;
  if (function == nullptr) return nvml_function_not_found;
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

/// CUDA's ordinal, found without starting CUDA. Empty if the program cannot use the device.
std::optional<int> ordinal_of(unsigned index, const Uuid& uuid) {
  const std::string visible = variable("CUDA_VISIBLE_DEVICES");
  if (visible.empty()) return static_cast<int>(index);
  std::istringstream items{visible};
  int ordinal = 0;
  for (std::string item; std::getline(items, item, ','); ++ordinal) {
    const bool is_uuid = item.starts_with("GPU-") && uuid.view().starts_with(item);
    if (is_uuid || item == std::to_string(index)) return ordinal;
  }
  return std::nullopt;
}

template <class Info>
int get_memory_info(const char* name, void* device, Info* info) noexcept try {
  const int result = call_original(name, device, info);
  unsigned index = 0;
  std::array<char, 96> text{};
  // A deep sleep asks through nvidia-smi, and needs to know what is really free.
  if (result != nvml_success || !variable("VMM_WHOLE_DEVICE").empty() ||
      call_original("nvmlDeviceGetIndex", device, &index) != nvml_success ||
      call_original("nvmlDeviceGetUUID", device, text.data(), unsigned{text.size()}) !=
          nvml_success) {
    return result;
  }
  const Settings settings = Settings::from_environment();
  const Uuid uuid{text.data()};
  const std::optional<int> ordinal = ordinal_of(index, uuid);
  if (!ordinal || settings.limit_of(*ordinal) >= info->total) return result;
  info->total = settings.limit_of(*ordinal);
  info->used = std::min<Bytes>(charged_by_group(Token{settings.group}, uuid), info->total);
  info->free = info->total - info->used;
  if constexpr (requires { info->reserved; }) info->reserved = 0;
  return result;
} catch (const std::exception&) {
  return nvml_unknown_error;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

[[gnu::visibility("default")]] int nvmlDeviceGetMemoryInfo(void* device, void* info) {
  return get_memory_info("nvmlDeviceGetMemoryInfo", device, static_cast<MemoryInfo*>(info));
}

[[gnu::visibility("default")]] int nvmlDeviceGetMemoryInfo_v2(void* device, void* info) {
  return get_memory_info("nvmlDeviceGetMemoryInfo_v2", device, static_cast<MemoryInfoV2*>(info));
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace vmm::run
