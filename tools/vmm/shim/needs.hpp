#pragma once

// What each function of the driver needs, by its name.

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "shim/gate.hpp"

namespace vmm::run {

using FunctionNames = std::initializer_list<std::string_view>;

inline bool starts_with_any(std::string_view name, FunctionNames prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

/// The listed calls leave a sleeping program asleep, and any other wakes it. `name` has no version
/// or stream suffix, here and next.
inline Need need_of(std::string_view name) {
  const auto is_among = [&](FunctionNames names) {
    return std::ranges::find(names, name) != names.end();
  };

  if (is_among({"cuGetErrorName", "cuGetErrorString", "cuDriverGetVersion"}) ||
      starts_with_any(name, {"cuCheckpoint"})) {
    return Need::nothing;
  }
  if (is_among({"cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize"})) {
    return Need::progress;
  }
  const bool asks =
      starts_with_any(name, {"cuDeviceGet", "cuCtxGet", "cuStreamGet", "cuOccupancy"}) ||
      is_among({"cuInit", "cuGetExportTable", "cuDeviceTotalMem", "cuDeviceComputeCapability",
                "cuDeviceCanAccessPeer", "cuDevicePrimaryCtxGetState", "cuMemGetInfo",
                "cuMemGetAllocationGranularity", "cuMemPoolGetAttribute", "cuStreamQuery",
                "cuStreamIsCapturing", "cuEventQuery", "cuEventElapsedTime"});
  const bool chooses_context =
      is_among({"cuCtxSetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent",
                "cuDevicePrimaryCtxRetain", "cuThreadExchangeStreamCaptureMode"});
  // So that a program can end in its sleep.
  const bool tidies_up = is_among(
      {"cuMemFree", "cuMemFreeHost", "cuMemHostUnregister", "cuMemUnmap", "cuMemRelease",
       "cuMemAddressFree", "cuStreamDestroy", "cuEventDestroy", "cuGraphDestroy",
       "cuGraphExecDestroy", "cuModuleUnload", "cuLibraryUnload", "cuDevicePrimaryCtxRelease"});
  return asks || chooses_context || tidies_up ? Need::context : Need::memory;
}

/// Whether other programs can help when it runs out of memory, and it is safe to call again.
inline bool may_take_device_memory(std::string_view name) {
  const FunctionNames prefixes{
      "cuCtxSetLimit",       "cuEventCreate",        "cuFuncLoad",
      "cuFuncSetAttribute",  "cuGraphUpload",        "cuGraphInstantiate",
      "cuKernelGetFunction", "cuKernelSetAttribute", "cuLaunchCooperativeKernel",
      "cuLaunchKernel",      "cuLibraryGet",         "cuLibraryLoad",
      "cuModuleGet",         "cuModuleLoad",         "cuStreamCreate",
      "cuArrayCreate",       "cuArray3DCreate"};
  return starts_with_any(name, prefixes);
}

/// The CUDA runtime makes several of these calls for each kernel. Each has at most three
/// arguments, and takes no device memory. `name` has its version.
constexpr bool is_frequent_query(std::string_view name) {
  const FunctionNames names{"cuCtxGetCurrent",     "cuCtxSetCurrent",
                            "cuCtxGetDevice",      "cuCtxGetDevice_v2",
                            "cuStreamIsCapturing", "cuDevicePrimaryCtxGetState"};
  return std::ranges::find(names, name) != names.end();
}

}  // namespace vmm::run
