#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/backup/copy_engine.hpp"
#include "vmm/detail/backup/pinner.hpp"
#include "vmm/detail/backup/storage_planner.hpp"
#include "vmm/detail/base/parallel_jobs.hpp"

namespace vmm::detail {

/// Moves backups to other tiers, as they are stored and without the device. Until all are copied,
/// each keeps its old extent.
class BackupMover {
 public:
  explicit BackupMover(BackupContext& context) noexcept : context_(context) {}

  /// Takes the blocks that `options` do not allow where they are. The options must outlive this.
  void add(Backup& backup, const TagOptions& options) {
    for (auto& [window, block] : backup.blocks()) {
      if (block.extent() == nullptr || block.extent()->is_allowed_by(options)) continue;
      if (block.is_saved() || block.has_digests()) {
        planner_.add(backup, block, block.new_extent_size(), options);
      } else {
        empty_.push_back({&backup, &block, {}});
      }
    }
  }

  /// Returns the bytes moved.
  std::size_t run() {
    const std::span<StoragePlanner::Entry> moves = planner_.entries();
    context_.wait_for_storage();
    planner_.allocate(context_.tiers());
    pin_new_extents();
    ParallelJobs{moves.size(), CopyEngine::staging_threads,
                 [&](std::size_t move, std::size_t /*thread*/) { copy(moves[move]); }}
        .wait_for(moves.size());

    std::size_t bytes = 0;
    for (StoragePlanner::Entry& move : moves) {
      bytes += move.block->stored_size();
      move.backup->replace_extent(*move.block, std::move(move.request.extent));
    }
    for (const StoragePlanner::Entry& entry : empty_) {
      entry.backup->replace_extent(*entry.block, nullptr);
    }
    return bytes;
  }

 private:
  void pin_new_extents() {
    std::vector<PinnedBuffer*> buffers;
    for (const StoragePlanner::Entry& move : planner_.entries()) {
      if (PinnedBuffer* buffer = move.request.extent->buffer()) buffers.push_back(buffer);
    }
    Pinner pinner{context_, buffers};
    for (std::size_t i = 0; i < buffers.size(); ++i) pinner.pin_next();
  }

  static void copy(const StoragePlanner::Entry& move) {
    Extent& from = *move.block->extent();
    Extent& to = *move.request.extent;
    const std::size_t size = move.block->stored_size();
    if (from.buffer() != nullptr) return to.write({from.buffer()->data(), size});
    if (to.buffer() != nullptr) return from.read({to.buffer()->data(), size});
    const HostPages staging{size};
    from.read({staging.data(), size});
    to.write({staging.data(), size});
  }

  BackupContext& context_;
  StoragePlanner planner_;
  std::vector<StoragePlanner::Entry> empty_;  // Their extents hold nothing yet, and just go.
};

}  // namespace vmm::detail
