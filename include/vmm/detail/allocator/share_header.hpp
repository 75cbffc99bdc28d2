#pragma once

#include <cstddef>
#include <cstdint>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// What goes over a socket before the descriptors of an export. Both ends are on one machine, so it
/// is sent as it lies in memory.
struct ShareHeader {
  static constexpr std::uint64_t expected_magic = 0x3165'7261'6873'6d76;  // "vmshare1"
  static constexpr std::uint64_t most_chunks = 1U << 16U;

  std::uint64_t magic = expected_magic;
  std::uint64_t size = 0;    ///< The buffer's own.
  std::uint64_t mapped = 0;  ///< All chunks together. The last may be shorter than the rest.
  std::uint64_t chunk_size = 0;

  [[nodiscard]] std::size_t chunks() const noexcept { return divide_up(mapped, chunk_size); }

  /// For a header that came from outside.
  void check() const {
    if (magic != expected_magic) {
      fail(Cause::damaged, "receive: the message is not a buffer that this version exported");
    }
    if (size == 0 || size > mapped || mapped > largest_size || chunk_size == 0 ||
        chunk_size > mapped || chunks() > most_chunks) {
      fail(Cause::damaged, "receive: the sizes in the message do not agree");
    }
  }
};

}  // namespace vmm::detail
