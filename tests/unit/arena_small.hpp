#pragma once

#include <cstddef>
#include <utility>

#include "suite/arena_rig.hpp"
#include "unit/small.hpp"
#include "vmm/detail/os/system_memory.hpp"

namespace vmm::test {

/// An arena on `small_machine`.
struct SmallRig : WatchedRig<Host> {
  /// The unit in which backups are stored and moved.
  static constexpr std::size_t window = 32 * small::page;

  explicit SmallRig(ArenaOptions options = {}) : WatchedRig(std::move(options), small_machine) {}
};

/// `bytes` as host memory or disk holds them.
inline std::size_t in_host_pages(std::size_t bytes) {
  return detail::round_up(bytes, detail::system_page_size());
}

}  // namespace vmm::test
