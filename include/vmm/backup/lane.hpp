#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "vmm/backup/slab.hpp"
#include "vmm/event.hpp"
#include "vmm/stream.hpp"

namespace vmm::detail {

/// What one direction of a transfer needs from the driver. It takes no device memory, and is kept
/// for the next transfer.
template <Backend B>
struct Lane {
  explicit Lane(const Device<B>& device)
      : streams{Stream<B>{device}, Stream<B>{device}}, side(device) {}

  /// Kernels take turns on the two, so that the link does not idle between them.
  std::array<Stream<B>, 2> streams;
  Stream<B> side;  ///< For short work that must not queue behind copies.
  std::vector<Event<B>> events;
  std::shared_ptr<Slab<B>> table;  ///< Of `Frame`s, for the kernels.
};

}  // namespace vmm::detail
