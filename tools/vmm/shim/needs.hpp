#pragma once

// Which calls leave a sleeping program asleep. Any that is not listed wakes it.

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "shim/gate.hpp"

namespace vmm::run {

/// `name` has no version or stream suffix.
inline Need need_of(std::string_view name) {
  using Names = std::initializer_list<std::string_view>;
  const auto is_among = [&](Names names) { return std::ranges::find(names, name) != names.end(); };
  const auto starts_with = [&](Names prefixes) {
    return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
  };

  if (is_among({"cuGetErrorName", "cuGetErrorString", "cuDriverGetVersion"}) ||
      starts_with({"cuCheckpoint"})) {
    return Need::nothing;
  }
  if (is_among({"cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize"})) {
    return Need::progress;
  }
  const bool asks =
      starts_with({"cuDeviceGet", "cuCtxGet", "cuStreamGet", "cuOccupancy"}) ||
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

}  // namespace vmm::run
