#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "vmm/detail/backup/save_job.hpp"
#include "vmm/detail/backup/storage_planner.hpp"

namespace vmm::detail {

/// Lays out each job's block, whose codec has measured it, and sees that it has a suitable extent.
inline void provide_extents(BackupContext& context, std::span<const SaveJob> jobs,
                            const StoragePlanner::MakeRoom& make_room) {
  StoragePlanner planner;
  for (const SaveJob& job : jobs) {
    BackupBlock& block = job.block();
    const bool was_plain = block.is_plain();
    block.lay_out(job.codec);
    const bool keeps_extent = block.has_suitable_extent(*job.options);
    if (!keeps_extent) {
      const std::size_t size = block.new_extent_size();
      job.backup->set_extent(block, nullptr);
      planner.add(*job.backup, block, size, *job.options);
    }
    // Only plain bytes that the device reaches directly can be updated frame by frame.
    const bool updatable = keeps_extent && was_plain && block.is_plain() && !block.needs_staging();
    if (!updatable) job.copy_all_frames();
  }
  if (planner.entries().empty()) return;
  context.wait_for_storage();
  planner.allocate(context.tiers(), make_room);
  for (StoragePlanner::Entry& entry : planner.entries()) {
    entry.backup->set_extent(*entry.block, std::move(entry.request.extent));
  }
}

}  // namespace vmm::detail
