// Stands in for libnvidia-ml.so.1, and makes its memory figures say what the driver's say under
// `vmm run`. The loader finds all its other functions in the original, on which this library
// depends.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <string>
#include <string_view>

#include "common/free_memory.hpp"
#include "common/group_ledger.hpp"
#include "common/text.hpp"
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

/// Whether the variables, which go by CUDA's ordinals, give some devices another limit than others.
bool has_limits_by_device() {
  for (int ordinal = 0; ordinal < max_devices; ++ordinal) {
    if (Settings::limit_in_variables(ordinal) != Settings::limit_in_variables(max_devices))
      return true;
  }
  return false;
}

/// `name` is NVML's, and `uuid` the same as the driver has it. A device that CUDA does not show
/// this process has no limit.
std::size_t limit_of_device(std::size_t option, std::string_view name, const Uuid& uuid) {
  // No device has this ordinal, so it has no variable of its own.
  const std::size_t general = std::min(option, Settings::limit_in_variables(max_devices));
  const bool is_surely_visible = name == uuid.view() && !may_hide_devices();
  if (!has_limits_by_device() && (general == unlimited || is_surely_visible)) return general;
  unsigned count = 0;
  if (is_surely_visible && call_original("nvmlDeviceGetCount_v2", &count) == nvml_success &&
      count == 1) {
    return std::min(option, Settings::limit_in_variables(0));
  }

  const CudaOrder order = cuda_order();
  if (!order) return general;
  const auto found = std::ranges::find(*order, uuid.view());
  if (found == order->end()) return unlimited;
  return std::min(option, Settings::limit_in_variables(static_cast<int>(found - order->begin())));
}

/// The process need not have started CUDA. It takes no lock, since it may be a forked child.
template <class Info>
void correct_for_program(Info& info, std::string_view name) {
  const Settings own = Settings::from_environment();
  const Uuid uuid{std::string{name}.replace(0, 3, "GPU")};  // It may be "MIG".
  GroupLedger& ledger = GroupLedger::of(Token{own.group});
  const std::size_t limit = limit_of_device(ledger.changes().limit.value_or(own.limit), name, uuid);
  MemoryFigures shown = MemoryFigures{info.free, info.total}
                            .with_turns(list_processes(), uuid)
                            .with_limit(limit, ledger.charged(ledger.column_of(uuid)));
  // What the driver reserves is neither used nor free, and is no part of a limit.
  const bool is_limited = shown.total < info.total;
  const Bytes reserved = is_limited ? 0 : excess(info.total, info.used + info.free);
  if constexpr (requires { info.reserved; }) {
    if (is_limited) info.reserved = 0;
  }
  if (own.overflow != 0)
    shown = shown.with_overflow(own.overflow, ledger.charged(ledger.overflow_column_of(uuid)));
  info.used = excess(shown.total - reserved, shown.free);
  info.free = shown.free;
  info.total = shown.total;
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
  correct_for_program(*info, text.data());
  return result;
} catch (const std::exception& error) {
  static std::atomic<bool> has_warned = false;
  if (!has_warned.exchange(true)) warn(std::string{"NVML's memory is unknown: "} + error.what());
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
