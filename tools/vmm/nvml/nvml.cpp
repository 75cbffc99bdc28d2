// Stands in for libnvidia-ml.so.1 under a limit, and makes its memory figures show the share. The
// loader finds all its other functions in the original, on which this library depends.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include "common/group_ledger.hpp"
#include "nvml/cuda_order.hpp"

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

/// `name` is NVML's, and `uuid` the same as the driver has it.
std::size_t limit_of_device(const Settings& settings, std::string_view name, const Uuid& uuid) {
  unsigned count = 0;
  bool has_one_limit = call_original("nvmlDeviceGetCount_v2", &count) == nvml_success;
  for (int ordinal = 1; std::cmp_less(ordinal, count); ++ordinal) {
    has_one_limit &= settings.limit_of(ordinal) == settings.limit_of(0);
  }
  if (has_one_limit && name == uuid.view() && !may_hide_devices()) return settings.limit_of(0);

  const CudaOrder order = cuda_order();
  if (!order) return settings.limit_of(max_devices);  // That has no variable of its own.
  const auto found = std::ranges::find(*order, uuid.view());
  if (found == order->end()) return unlimited;
  return settings.limit_of(static_cast<int>(found - order->begin()));
}

template <class Info>
int get_memory_info(const char* name, void* device, Info* info) noexcept try {
  const int result = call_original(name, device, info);
  std::array<char, 96> text{};
  // A deep sleep asks through nvidia-smi, and needs to know what is really free.
  if (result != nvml_success || !variable("VMM_WHOLE_DEVICE").empty() ||
      call_original("nvmlDeviceGetUUID", device, text.data(), unsigned{text.size()}) !=
          nvml_success) {
    return result;
  }
  const Settings settings = Settings::from_environment();
  const Uuid uuid{std::string{text.data()}.replace(0, 3, "GPU")};  // It may be "MIG".
  const std::size_t limit = limit_of_device(settings, text.data(), uuid);
  if (limit >= info->total) return result;
  info->total = limit;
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
