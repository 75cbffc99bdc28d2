#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "vmm/detail/arena/arena_impl.hpp"

namespace vmm::detail {

/// What an `ArenaGroup` forwards to: see there.
class GroupImpl {
 public:
  void add(const ArenaImpl& arena);
  [[nodiscard]] std::size_t size() const noexcept { return arenas_.size(); }

  /// As `ArenaImpl::run`.
  [[nodiscard]] std::vector<Report> run(const Tags* out, const Tags* in,
                                        const PauseOptions& options) const;

 private:
  std::vector<std::shared_ptr<ArenaState>> arenas_;
};

}  // namespace vmm::detail
