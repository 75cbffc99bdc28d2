#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "vmm/detail/arena/arena_impl.hpp"

namespace vmm::detail {

class TagSelection;

/// What an `ArenaGroup` forwards to: see there.
class GroupImpl {
 public:
  void add(const ArenaImpl& arena);
  [[nodiscard]] std::size_t size() const noexcept { return arenas_.size(); }

  /// As `ArenaImpl::run`.
  [[nodiscard]] std::vector<Report> run(const Tags* out, const Tags* in,
                                        const PauseOptions& options) const;
  [[nodiscard]] std::vector<Report> resume(const Tags& tags) const;
  [[nodiscard]] std::vector<Report> offload(const Tags& tags, std::size_t bytes) const;

 private:
  void require_known(const Tags& tags, const char* operation) const;
  [[nodiscard]] std::vector<Report> run(const TagSelection& selection,
                                        const PauseOptions& options) const;

  std::vector<std::shared_ptr<ArenaState>> arenas_;
};

}  // namespace vmm::detail
