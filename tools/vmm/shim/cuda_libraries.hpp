#pragma once

// The real driver and libvmm. The shim is preloaded into every process of a program, so it loads
// them only at the first call.

#include <cuda.h>
#include <dlfcn.h>
#include <link.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "common/entry_library.hpp"
#include "common/settings.hpp"
#include "common/text.hpp"
#include "vmm.h"

// The driver's names are expanded, so `cuMemFree` is version 2.
#define VMM_QUOTED(name) #name
#define REAL(name)                     \
  reinterpret_cast<decltype(&(name))>( \
      ::vmm::run::Function<::vmm::run::in_driver, VMM_QUOTED(name)>::get())
#define LIBVMM(name) \
  reinterpret_cast<decltype(&(name))>(::vmm::run::Function<::vmm::run::in_libvmm, #name>::get())

// The library that has loaded the shim defines it.
extern "C"
    [[gnu::weak, gnu::visibility("default")]] const vmm::run::EntryLibrary vmm_run_entry_library;

namespace vmm::run {

/// What a call of the program fails with.
struct Failure : std::runtime_error {
  Failure(CUresult result, const std::string& message) : runtime_error(message), code(result) {}

  CUresult code;
};

/// A device or its limit lacks the room, which the program may be able to make by offloading.
struct OutOfRoom : Failure {
  OutOfRoom(int ordinal, std::size_t needed, const std::string& message)
      : Failure(CUDA_ERROR_OUT_OF_MEMORY, message), device(ordinal), bytes(needed) {}

  int device;
  std::size_t bytes;
  /// All that the call has asked for, with any part that would have been offloaded.
  std::size_t requested_bytes = bytes;
};

/// The device itself lacks the room, which other programs may be able to give.
struct Shortage : OutOfRoom {
  Shortage(int ordinal, std::size_t needed)
      : OutOfRoom(ordinal, needed,
                  "there is no room for " + format_size(needed) + " on device " +
                      std::to_string(ordinal)) {}

  bool is_from_plain_allocation = false;  ///< The call is `cuMemAlloc`.
};

inline void* load(std::string_view path, int flags) {
  void* library = ::dlopen(std::string{path}.c_str(), RTLD_NOW | RTLD_LOCAL | flags);
  if (library == nullptr) throw std::runtime_error{::dlerror()};  // NOLINT(concurrency-mt-unsafe)
  return library;
}

inline void* driver() {
  // The driver's uses of its own functions must not come to the shim. NVIDIA's are bound already,
  // and must be spared the flag: it would also keep them from a preloaded malloc, but not libc.
  static void* const library =
      load(vmm_run_entry_library.driver.view(),
           vmm_run_entry_library.driver_imports_itself != 0 ? RTLD_DEEPBIND : 0);
  return library;
}

inline void* libvmm() {
  static void* const library = load(vmm_run_entry_library.libvmm.view(), 0);
  return library;
}

inline bool is_in_libvmm(const void* code) {
  static const std::uintptr_t base = [] {
    Dl_info info{};
    ::dladdr(::dlsym(libvmm(), "vmm_version"), &info);
    return reinterpret_cast<std::uintptr_t>(info.dli_fbase);
  }();
  // Unlike `dladdr`, this does not search the symbols of the caller, which can be a huge library.
  const auto has_code = [](dl_phdr_info* library, std::size_t /*size*/, void* address) {
    for (int i = 0; library->dlpi_addr == base && i < library->dlpi_phnum; ++i) {
      const auto& segment = library->dlpi_phdr[i];
      if (reinterpret_cast<std::uintptr_t>(address) - base - segment.p_vaddr < segment.p_memsz)
        return 1;
    }
    return 0;
  };
  return ::dl_iterate_phdr(has_code, const_cast<void*>(code)) != 0;
}

inline CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

/// `missing` stands in if the library has no such function. If that is null too, this throws.
inline void* function_in(void* library, const char* name, CUresult (*missing)()) {
  if (void* function = ::dlsym(library, name)) return function;
  if (missing == nullptr) throw std::runtime_error{std::string{"libvmm has no "} + name};
  return reinterpret_cast<void*>(missing);
}

inline void* in_driver(const char* name) { return function_in(driver(), name, not_supported); }
inline void* in_libvmm(const char* name) { return function_in(libvmm(), name, nullptr); }

/// The list of all functions that the shim uses of the two libraries.
struct UsedFunction {
  /// `dlsym` waits while another thread is in `dlopen`, and that thread may be waiting at the gate.
  /// So none is left for a sleep or a wake to look up.
  static void look_up_all() {
    for (const UsedFunction* each = last; each != nullptr; each = each->previous) each->get();
  }

  static inline const UsedFunction* last = nullptr;

  void* (*get)();
  const UsedFunction* previous = std::exchange(last, this);
};

template <std::size_t Size>
struct FunctionName {
  // NOLINTNEXTLINE(*-avoid-c-arrays, *-explicit-*): a string literal becomes a template's argument.
  constexpr FunctionName(const char (&name)[Size]) : text(std::to_array(name)) {}

  std::array<char, Size> text;
};

/// It is looked up once.
template <void* (*Find)(const char*), FunctionName Name>
struct Function {
  static void* get() {
    static_cast<void>(&listed);  // Only a member that is used exists.
    static void* const function = Find(Name.text.data());
    return function;
  }

  static inline const UsedFunction listed{get};
};

inline void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  REAL(cuGetErrorString)(result, &reason);
  throw Failure{result, std::string{call} + ": " + (reason != nullptr ? reason : "it failed")};
}

inline void check(vmm_status status) {
  if (status == VMM_OK) return;
  const vmm_error& error = *LIBVMM(vmm_last_error)();
  switch (status) {
    case VMM_DRIVER: throw Failure{static_cast<CUresult>(error.code), error.message};
    case VMM_OUT_OF_MEMORY: throw Failure{CUDA_ERROR_OUT_OF_MEMORY, error.message};
    case VMM_UNAVAILABLE: throw Failure{CUDA_ERROR_NOT_SUPPORTED, error.message};
    case VMM_INVALID_ARGUMENT: throw Failure{CUDA_ERROR_INVALID_VALUE, error.message};
    default: throw Failure{CUDA_ERROR_ILLEGAL_STATE, error.message};
  }
}

/// For a call that takes `bytes` of a device.
inline void check(vmm_status status, int device, std::size_t bytes) {
  if (status == VMM_OUT_OF_MEMORY && LIBVMM(vmm_last_error)()->resource == VMM_RESOURCE_DEVICE) {
    throw Shortage{device, bytes};
  }
  check(status);
}

/// Nothing if the thread has no context.
inline std::optional<int> current_device_if_any() {
  CUdevice device = 0;
  return REAL(cuCtxGetDevice)(&device) == CUDA_SUCCESS ? std::optional{device} : std::nullopt;
}

inline int current_device() {
  CUdevice device = 0;
  check(REAL(cuCtxGetDevice)(&device), "cuCtxGetDevice");
  return device;
}

inline void* pointer_to(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace vmm::run
