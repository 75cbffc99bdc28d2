// The life of the runtime, its devices, and each thread's state.

#include "stand_ins/hip/runtime.hpp"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <utility>

extern "C" {
vmm::stand_in::Controls vmm_hip_stand_in_controls;
}

#include "stand_ins/hip/addresses.hpp"

namespace vmm::stand_in {
namespace {

struct Refusal {
  hipError_t code;
};

std::array<std::size_t, device_count> bytes_in_use{};
std::atomic<bool> torn_down{false};
thread_local const char* entry_point = "a stream";

/// Like the real runtime's, it runs after the program's own exit handlers.
[[gnu::destructor]] void tear_down() { torn_down = true; }

void check_caller() {
  static const pid_t home = ::getpid();
  if (::getpid() != home) crash("called in a forked child");
  if (torn_down) crash("called after the runtime was torn down");
  if (this_thread().runs_stream_work) crash("called from a host function");
}

Profile read_profile() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets a variable once tests run.
  const char* value = std::getenv(profile_variable);
  const std::string chosen = value != nullptr ? value : "";
  for (const int version : {603, 604, 700, 701, 702, 714}) {
    if (chosen == std::to_string(version / 100) + "." + std::to_string(version % 100)) {
      return {version};
    }
  }
  crash(std::string{"set "} + profile_variable + " to 6.3, 6.4, 7.0, 7.1, 7.2 or 7.14");
}

}  // namespace

const Profile& profile() {
  static const Profile chosen = read_profile();
  return chosen;
}

Thread& this_thread() {
  thread_local Thread thread;
  return thread;
}

Controls& controls() { return vmm_hip_stand_in_controls; }

hipError_t serve(const char* name, const std::function<void(RuntimeLock&)>& body) {
  entry_point = name;
  check_caller();
  hipError_t result = hipSuccess;
  try {
    RuntimeLock lock{immortal<std::mutex>()};
    body(lock);
  } catch (const Refusal& refusal) {
    result = refusal.code;
  } catch (const std::bad_alloc&) {
    result = hipErrorOutOfMemory;
  } catch (const std::exception&) {
    result = hipErrorUnknown;
  }
  if (!profile().keeps_last_error || (result != hipSuccess && result != hipErrorNotReady)) {
    this_thread().last_error = result;
  }
  return result;
}

void refuse(hipError_t code) { throw Refusal{code}; }

void crash(const std::string& reason) {
  static_cast<void>(std::fprintf(stderr, "HIP stand-in: %s: %s\n", entry_point, reason.c_str()));
  std::abort();
}

bool is_doomed(std::atomic<int>& countdown) { return countdown > 0 && countdown.fetch_sub(1) == 1; }

DeviceCharge::DeviceCharge(int device, std::size_t size) : device_(device), size_(size) {
  return_unreferenced_memory();
  std::size_t& used = bytes_in_use.at(static_cast<std::size_t>(device));
  require(size <= device_bytes - used, hipErrorOutOfMemory);
  used += size;
}

DeviceCharge::~DeviceCharge() { bytes_in_use[static_cast<std::size_t>(device_)] -= size_; }

extern "C" {

hipError_t hipInit(unsigned flags) {
  return serve(__func__, [&](RuntimeLock&) { require(flags == 0); });
}

hipError_t hipRuntimeGetVersion(int* version) {
  return serve(__func__, [&](RuntimeLock&) {
    require(version != nullptr);
    constexpr int build = 53211;
    *version = profile().version / 100 * 10'000'000 + profile().version % 100 * 100'000 + build;
  });
}

hipError_t hipGetDeviceCount(int* count) {
  return serve(__func__, [&](RuntimeLock&) {
    require(count != nullptr);
    *count = device_count;
  });
}

hipError_t hipGetDevice(int* device) {
  return serve(__func__, [&](RuntimeLock&) {
    require(device != nullptr);
    *device = this_thread().device;
  });
}

hipError_t hipSetDevice(int device) {
  return serve(__func__, [&](RuntimeLock&) {
    require(is_device(device), hipErrorInvalidDevice);
    this_thread().device = device;
  });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  return serve(__func__, [&](RuntimeLock&) {
    require(is_device(device), hipErrorInvalidDevice);
    require(value != nullptr && attribute == hipDeviceAttributeVirtualMemoryManagementSupported);
    *value = 1;
  });
}

hipError_t hipDeviceGetPCIBusId(char* text, int size, int device) {
  return serve(__func__, [&](RuntimeLock&) {
    require(is_device(device), hipErrorInvalidDevice);
    require(text != nullptr && size > 0);
    require(std::snprintf(text, static_cast<std::size_t>(size), "ffff:%02x:00.0", device) < size);
  });
}

hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer) {
  return serve(__func__, [&](RuntimeLock&) {
    require(can != nullptr);
    require(is_device(device) && is_device(peer), hipErrorInvalidDevice);
    *can = are_peers(device, peer) ? 1 : 0;
  });
}

hipError_t hipMemGetInfo(std::size_t* free, std::size_t* total) {
  return serve(__func__, [&](RuntimeLock&) {
    return_unreferenced_memory();
    const std::size_t used = bytes_in_use.at(static_cast<std::size_t>(this_thread().device));
    if (free != nullptr) *free = device_bytes - used;
    if (total != nullptr) *total = device_bytes;
  });
}

hipError_t hipPeekAtLastError() {
  entry_point = __func__;
  check_caller();
  return this_thread().last_error;
}

hipError_t hipGetLastError() {
  entry_point = __func__;
  check_caller();
  return std::exchange(this_thread().last_error, hipSuccess);
}

const char* hipGetErrorName(hipError_t code) {
#define VMM_NAME(known) \
  if (code == (known)) return #known
  VMM_NAME(hipSuccess);
  VMM_NAME(hipErrorInvalidValue);
  VMM_NAME(hipErrorOutOfMemory);
  VMM_NAME(hipErrorInvalidDevice);
  VMM_NAME(hipErrorInvalidHandle);
  VMM_NAME(hipErrorIllegalState);
  VMM_NAME(hipErrorNotReady);
  VMM_NAME(hipErrorIllegalAddress);
  VMM_NAME(hipErrorContextIsDestroyed);
  VMM_NAME(hipErrorHostMemoryAlreadyRegistered);
  VMM_NAME(hipErrorHostMemoryNotRegistered);
  VMM_NAME(hipErrorNotSupported);
  VMM_NAME(hipErrorStreamCaptureUnsupported);
  VMM_NAME(hipErrorStreamCaptureInvalidated);
  VMM_NAME(hipErrorStreamCaptureImplicit);
  VMM_NAME(hipErrorStreamCaptureWrongThread);
  VMM_NAME(hipErrorCapturedEvent);
#undef VMM_NAME
  return "hipErrorUnknown";
}

const char* hipGetErrorString(hipError_t code) { return hipGetErrorName(code); }

}  // extern "C"
}  // namespace vmm::stand_in
