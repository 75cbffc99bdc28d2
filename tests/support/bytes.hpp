#pragma once

#include <cstddef>
#include <cstdint>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "vmm/device.hpp"

namespace vmm::test {

using Bytes = std::vector<std::byte>;

/// Fills host memory with the seeded bytes that `write_pattern` puts on a device.
void fill_pattern(std::span<std::byte> bytes, std::uint64_t seed);
Bytes pattern(std::size_t size, std::uint64_t seed);

/// The result of a comparison, for `CHECK`. It prints as one short line.
struct Comparison {
  std::string difference;

  explicit operator bool() const noexcept { return difference.empty(); }
  friend std::ostream& operator<<(std::ostream& out, const Comparison& result) {
    return out << (result ? "the same bytes" : result.difference);
  }
};

Comparison same_bytes(std::span<const std::byte> got, std::span<const std::byte> wanted);

inline Bytes slice(const Bytes& bytes, std::size_t offset, std::size_t size) {
  return {bytes.data() + offset, bytes.data() + offset + size};
}

inline std::byte* byte_at(void* data, std::size_t offset) {
  return static_cast<std::byte*>(data) + offset;
}

// These block, and are not ordered after work on any stream but the default one.

template <Backend B>
void upload(const Device<B>& device, void* data, std::size_t size, std::uint64_t seed) {
  device.copy(data, pattern(size, seed).data(), size);
}

template <Backend B>
Bytes download(const Device<B>& device, const void* data, std::size_t size) {
  Bytes bytes(size);
  device.copy(bytes.data(), data, size);
  return bytes;
}

template <Backend B>
Comparison holds(const Device<B>& device, const void* data, std::size_t size, std::uint64_t seed) {
  return same_bytes(download(device, data, size), pattern(size, seed));
}

template <Backend B>
Comparison is_filled(const Device<B>& device, const void* data, std::size_t size, std::byte value) {
  return same_bytes(download(device, data, size), Bytes(size, value));
}

/// For the whole of anything with `data()` and `size()`.
template <Backend B, class Owner>
void upload(const Device<B>& device, const Owner& owner, std::uint64_t seed) {
  upload(device, owner.data(), owner.size(), seed);
}

template <Backend B, class Owner>
Comparison holds(const Device<B>& device, const Owner& owner, std::uint64_t seed) {
  return holds(device, owner.data(), owner.size(), seed);
}

}  // namespace vmm::test
