#pragma once

#include <cstddef>
#include <cstdint>

namespace vmm::detail {

/// The most bytes in a frame. No frame crosses a multiple of this address.
inline constexpr std::size_t frame_bytes = std::size_t{256} << 10;

/// A keyed summary of a frame's bytes.
struct Digest {
  std::uint64_t words[4] = {};

  friend bool operator==(const Digest&, const Digest&) = default;
};

/// A kernel cannot throw. If it cannot encode or decode a frame, it sets `packed_size` to this.
inline constexpr std::uint32_t coding_failed = ~std::uint32_t{0};

/// A run of device bytes that is digested and packed on its own. Kernels read and write tables of
/// frames in registered host memory, so they can run on a full device.
struct Frame {
  std::byte* data = nullptr;      ///< On the device, at any alignment.
  std::byte* packed = nullptr;    ///< The packed form, 16-byte aligned, as the device sees it.
  std::uint32_t size = 0;         ///< From 1 to `frame_bytes`.
  std::uint32_t packed_size = 0;  ///< A multiple of 16. Zero if the frame only repeats `pattern`.
  std::uint64_t pattern = 0;      ///< Byte i of such a frame is byte i % 8 of this.
  Digest digest;
};

}  // namespace vmm::detail
