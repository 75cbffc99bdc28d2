#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <utility>
#include <vector>

#include "vmm/detail/backup/backup.hpp"
#include "vmm/detail/backup/tier.hpp"

namespace vmm::detail {

/// Gets extents for blocks that have been laid out. It asks each tier once for all of them, so what
/// cannot be had is refused before any memory is touched.
class StoragePlanner {
 public:
  explicit StoragePlanner(BackupContext& context) noexcept : context_(context) {}

  /// Gives up the block's present extent. Blocks of one backup must be added together, in order.
  void add(Backup& backup, BackupBlock& block, const TagOptions& options) {
    backup.set_extent(block, nullptr);
    if (block.stored_size() == 0) return;
    // Encoded sizes drift as data changes, and a little room saves pinning again.
    const std::size_t size =
        block.stored_size() + (block.is_plain() ? 0 : block.stored_size() / 100);
    entries_.push_back({&backup, &block, {round_up(size, system_page_size()), &options, &backup}});
  }

  /// After a failure no block has an extent.
  void allocate() {
    if (entries_.empty()) return;
    context_.wait_for_background();  // What is on its way back counts against every limit.
    const Tiers& tiers = context_.tiers();
    for (auto tier = tiers.begin(); tier != tiers.end(); ++tier) {
      std::vector<ExtentRequest*> requests;
      for (Entry& entry : entries_) {
        ExtentRequest& request = entry.request;
        const auto accepts = [&](const auto& some) { return some->accepts(*request.options); };
        if (request.extent || !accepts(*tier)) continue;
        request.is_required = std::none_of(std::next(tier), tiers.end(), accepts);
        requests.push_back(&request);
      }
      if (!requests.empty()) (*tier)->allocate(requests);
    }
    // A block with no extent would be taken for one with nothing to store.
    if (!std::ranges::all_of(entries_,
                             [](const Entry& entry) { return entry.request.extent != nullptr; })) {
      fail(Cause::invalid_state, "back up: a tier left a required request unanswered");
    }
    for (Entry& entry : entries_) {
      entry.backup->set_extent(*entry.block, std::move(entry.request.extent));
    }
  }

 private:
  struct Entry {
    Backup* backup;
    BackupBlock* block;
    ExtentRequest request;
  };

  BackupContext& context_;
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
