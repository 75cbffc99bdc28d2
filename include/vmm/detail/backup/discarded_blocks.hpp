#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <utility>

#include "vmm/detail/backup/backup_block.hpp"

namespace vmm::detail {

/// By the offset of their windows.
using BackupBlocks = std::map<std::size_t, BackupBlock>;

inline std::size_t host_bytes_of(const BackupBlock& block) noexcept {
  const Extent* extent = block.extent();
  return extent != nullptr && extent->medium() == Medium::host ? extent->size() : 0;
}

/// Blocks that a background thread is to free, and that their backup can take back until it begins.
/// Thread-safe.
class DiscardedBlocks {
 public:
  /// Leaves `blocks` empty.
  explicit DiscardedBlocks(BackupBlocks& blocks) noexcept { blocks_.swap(blocks); }

  /// Only the first caller gets any.
  [[nodiscard]] BackupBlocks take() noexcept {
    return is_taken_.exchange(true) ? BackupBlocks{} : std::move(blocks_);
  }

 private:
  std::atomic<bool> is_taken_ = false;
  BackupBlocks blocks_;
};

}  // namespace vmm::detail
