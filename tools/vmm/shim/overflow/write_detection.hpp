#pragma once

// A GPU does not tell which pages have been written. But new memory holds zeros, and so does memory
// that a program has only cleared, so any other byte is a sign of use. A mistake here costs speed
// and never data, because a move copies every byte.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "shim/model/movable_chunks.hpp"

namespace vmm::run {

/// Reads a chunk that is on its device, up to its first byte that is not zero.
inline bool holds_data(const MovableChunk& chunk) {
  constexpr std::size_t first_step = std::size_t{64} << 10U;
  constexpr std::size_t largest_step = std::size_t{4} << 20U;
  std::vector<std::uint8_t> bytes;
  for (std::size_t offset = 0; offset < chunk.range.size; offset += bytes.size()) {
    bytes.resize(std::min(std::clamp(offset, first_step, largest_step), chunk.range.size - offset));
    check(LIBVMM(vmm_copy)(chunk.charge->device().arena(), bytes.data(),
                           pointer_to(chunk.range.start + offset), bytes.size()));
    const bool is_uniform = std::memcmp(bytes.data(), &bytes[1], bytes.size() - 1) == 0;
    if (!is_uniform || bytes[0] != 0) return true;
  }
  return false;
}

/// Samples offloaded chunks with the CPU, so that it takes nothing from the device or the link.
/// Each pass reads evenly spaced cache lines, and successive passes read all lines in the end.
class WriteSampler {
 public:
  /// Marks the chunks in which it finds data. `offloaded_bytes` sets the spacing. It stops early
  /// once `may_read` is false.
  template <class MayRead>
  void make_pass(MovableChunks& chunks, std::size_t offloaded_bytes, MayRead may_read) {
    const std::size_t spacing = std::bit_ceil(offloaded_bytes / line_size / lines_in_a_pass + 1);
    // An odd step reaches every line, and this one puts each pass in a large gap between the
    // others.
    const std::size_t first = ++passes_ * (spacing * 618 / 1000 | 1U) % spacing;
    chunks.visit_offloaded([&](MovableChunk& chunk) {
      if (!may_read()) return false;
      if (!chunk.is_written) chunk.is_written = finds_data(chunk, first, spacing);
      return true;
    });
  }

 private:
  static constexpr std::size_t line_size = 64;
  static constexpr std::size_t words_in_a_line = line_size / sizeof(std::uint64_t);
  /// At most. Each is a cache miss, so this bounds the time of a pass.
  static constexpr std::size_t lines_in_a_pass = std::size_t{1} << 18U;

  static bool finds_data(const MovableChunk& chunk, std::size_t first, std::size_t spacing) {
    const void* view = nullptr;
    std::size_t size = 0;
    check(LIBVMM(vmm_view_offloaded)(chunk.charge->device().arena(), pointer_to(chunk.range.start),
                                     chunk.range.size, &view, &size));
    const auto* words = static_cast<const volatile std::uint64_t*>(view);  // Kernels may write.
    std::uint64_t bits = 0;
    for (std::size_t line = first; line < size / line_size; line += spacing) {
      for (std::size_t i = 0; i < words_in_a_line; ++i) bits |= words[line * words_in_a_line + i];
    }
    return bits != 0;
  }

  std::size_t passes_ = 0;
};

}  // namespace vmm::run
