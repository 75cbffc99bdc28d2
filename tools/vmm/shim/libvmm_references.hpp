#pragma once

#include <map>
#include <mutex>
#include <string_view>

#include "shim/cuda_libraries.hpp"

namespace vmm::run {

/// The references to primary contexts that the program holds through libvmm, whose calls of the
/// driver go round the gate and the handlers. It is thread-safe.
class LibvmmReferences {
 public:
  /// While one exists, what its thread retains is the shim's own, and is not counted.
  class OfShim {
   public:
    OfShim() noexcept { is_of_shim = true; }
    OfShim(const OfShim&) = delete;
    OfShim& operator=(const OfShim&) = delete;
    ~OfShim() { is_of_shim = false; }
  };

  /// What libvmm gets when it looks up a function of the driver.
  static void* function_for(std::string_view name, void* real) {
    if (name == "cuDevicePrimaryCtxRetain") return reinterpret_cast<void*>(retain);
    if (name == "cuDevicePrimaryCtxRelease") return reinterpret_cast<void*>(release);
    return real;
  }

  [[nodiscard]] static int count(CUdevice device) { return add(device, 0); }

 private:
  static CUresult retain(CUcontext* context, CUdevice device) {
    const CUresult result = REAL(cuDevicePrimaryCtxRetain)(context, device);
    if (result == CUDA_SUCCESS && !is_of_shim) add(device, 1);
    return result;
  }

  static CUresult release(CUdevice device) {
    const CUresult result = REAL(cuDevicePrimaryCtxRelease)(device);
    if (result == CUDA_SUCCESS && !is_of_shim) add(device, -1);
    return result;
  }

  static int add(CUdevice device, int change) {
    static std::mutex mutex;
    static auto* const counts = new std::map<CUdevice, int>;
    const std::lock_guard lock{mutex};
    return (*counts)[device] += change;
  }

  static inline thread_local bool is_of_shim = false;
};

}  // namespace vmm::run
