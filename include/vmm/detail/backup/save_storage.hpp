#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/backup/save_job.hpp"
#include "vmm/detail/backup/storage_planner.hpp"

namespace vmm::detail {

using Extents = std::vector<std::unique_ptr<Extent>>;

/// Lays out each job's block, whose codec has measured it, and decides which frames to copy.
inline void lay_out_blocks(std::span<const SaveJob> jobs) {
  for (const SaveJob& job : jobs) {
    BackupBlock& block = job.block();
    const bool was_plain = block.is_plain();
    block.lay_out(job.codec);
    // Only plain bytes that the device reaches directly can be updated frame by frame.
    const bool updatable = block.has_suitable_extent(*job.options) && was_plain &&
                           block.is_plain() && !block.needs_staging();
    if (!updatable) job.copy_all_frames();
  }
}

/// Sees that each job's block, which has been laid out, has a suitable extent.
///
/// Unpinning an old extent waits for the whole device. So a caller that has queued copies passes
/// `replaced`, which gets the old extents instead.
inline void provide_extents(BackupContext& context, std::span<const SaveJob> jobs,
                            const StoragePlanner::MakeRoom& make_room,
                            Extents* replaced = nullptr) {
  StoragePlanner planner;
  for (const SaveJob& job : jobs) {
    BackupBlock& block = job.block();
    if (block.has_suitable_extent(*job.options)) continue;
    const std::size_t size = block.new_extent_size();
    std::unique_ptr<Extent> old = job.backup->set_extent(block, nullptr);
    if (old && replaced != nullptr) replaced->push_back(std::move(old));
    planner.add(*job.backup, block, size, *job.options);
  }
  if (planner.entries().empty()) return;
  context.wait_for_storage();
  planner.allocate(context.tiers(), make_room);
  for (StoragePlanner::Entry& entry : planner.entries()) {
    entry.backup->set_extent(*entry.block, std::move(entry.request.extent));
  }
}

}  // namespace vmm::detail
