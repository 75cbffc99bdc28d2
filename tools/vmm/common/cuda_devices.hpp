#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "common/status.hpp"

namespace vmm::run {

/// It prints the UUIDs of CUDA's devices on one line, by ordinal. It is only for the NVML shim.
inline constexpr std::string_view cuda_devices_subcommand = "--cuda-devices";

/// For the driver's bytes. That of a MIG instance starts with "GPU" too.
inline Uuid uuid_from(std::span<const char, 16> bytes) {
  std::string text = "GPU";
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    const auto byte = static_cast<unsigned char>(bytes[i]);
    text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }
  return Uuid{text};
}

}  // namespace vmm::run
