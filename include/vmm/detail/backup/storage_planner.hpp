#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "vmm/detail/backup/backup.hpp"
#include "vmm/detail/backup/tier.hpp"

namespace vmm::detail {

/// Gets extents for blocks that have been laid out. It asks each tier once for all of them, so what
/// cannot be had is refused before any memory is touched.
class StoragePlanner {
 public:
  struct Entry {
    Backup* backup;
    BackupBlock* block;
    ExtentRequest request;
  };

  /// Called when a tier has no room. Returns whether it has made some, for another attempt.
  using MakeRoom = std::function<bool(const OutOfMemory&)>;

  /// Blocks of one backup must be added together, in order. One that stores nothing is left out.
  void add(Backup& backup, BackupBlock& block, std::size_t size, const TagOptions& options) {
    if (size == 0) return;
    entries_.push_back({&backup, &block, {size, &options, &backup}});
  }

  [[nodiscard]] std::span<Entry> entries() noexcept { return entries_; }

  /// Sets the `extent` of each entry's request, or throws.
  void allocate(const Tiers& tiers, const MakeRoom& make_room = {}) {
    for (std::size_t tier = 0; tier < tiers.size(); ++tier) {
      while (true) {
        try {
          ask(*tiers[tier], std::span{tiers}.subspan(tier + 1));
          break;
        } catch (const OutOfMemory& error) {
          if (!make_room || !make_room(error)) throw;
        }
      }
    }
    for (const Entry& entry : entries_) {
      // A block with no extent would be taken for one with nothing to store.
      if (entry.request.extent) continue;
      fail(Cause::invalid_state, "back up: a tier left a required request unanswered");
    }
  }

 private:
  void ask(Tier& tier, std::span<const std::unique_ptr<Tier>> later_tiers) {
    std::vector<ExtentRequest*> requests;
    for (Entry& entry : entries_) {
      ExtentRequest& request = entry.request;
      if (request.extent || !tier.accepts(*request.options)) continue;
      request.is_required = true;
      for (const auto& later : later_tiers) {
        if (later->accepts(*request.options)) request.is_required = false;
      }
      requests.push_back(&request);
    }
    if (!requests.empty()) tier.allocate(requests);
  }

  std::vector<Entry> entries_;
};

/// Throws unless a tag with these options could be stored.
inline void check_storage(const BackupContext& context, const TagOptions& options) {
  bool accepted = false;
  for (const auto& tier : context.tiers()) {
    if (!tier->accepts(options)) continue;
    tier->check(options);
    accepted = true;
  }
  if (!accepted) fail(Cause::invalid_argument, "there is no such storage");
}

}  // namespace vmm::detail
