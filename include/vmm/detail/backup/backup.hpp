#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "vmm/detail/backup/backup_block.hpp"
#include "vmm/detail/backup/backup_context.hpp"
#include "vmm/detail/backup/discarded_blocks.hpp"
#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// The sizes of the extents of some backups, and all that has ever been copied to them.
struct BackupUsage {
  std::atomic<std::size_t> host_bytes{0};
  std::atomic<std::size_t> disk_bytes{0};
  std::atomic<std::size_t> saved_bytes{0};

  std::atomic<std::size_t>& of(Medium medium) noexcept {
    return medium == Medium::host ? host_bytes : disk_bytes;
  }
};

/// The saved bytes of some consecutive device memory, as a block for each window that has any. It
/// knows offsets only: the saver and the loader are told the address. Not thread-safe.
class Backup {
 public:
  using Blocks = BackupBlocks;

  Backup(std::shared_ptr<BackupContext> context, BackupUsage& usage) noexcept
      : context_(std::move(context)), usage_(usage) {}
  Backup(const Backup&) = delete;
  Backup& operator=(const Backup&) = delete;
  ~Backup() { discard(); }

  [[nodiscard]] std::size_t window_size() const noexcept { return context_->window_size(); }
  [[nodiscard]] Blocks& blocks() noexcept { return blocks_; }

  void count_saved(std::size_t bytes) noexcept { usage_.saved_bytes += bytes; }

  /// Null if the window around `offset` has none.
  [[nodiscard]] BackupBlock* block_at(std::size_t offset) noexcept {
    const auto found = blocks_.find(round_down(offset, window_size()));
    return found != blocks_.end() ? &found->second : nullptr;
  }

  /// What its extents add to `BackupUsage::host_bytes`.
  [[nodiscard]] std::size_t host_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const auto& entry : blocks_) bytes += host_bytes_of(entry.second);
    return bytes;
  }

  [[nodiscard]] bool is_current() const noexcept {
    for (const auto& entry : blocks_) {
      if (!entry.second.is_current()) return false;
    }
    return true;
  }

  /// Makes the blocks describe the `kept` ranges, which the device must have. Current blocks stay
  /// as they are.
  void plan(const std::vector<Range>& kept) {
    reclaim();
    Blocks wanted;
    for (const Range range : kept) {
      split_at(window_size(), range, [&](Range part) {
        if (const BackupBlock* block = block_at(part.begin); block && block->is_current()) return;
        std::vector<FrameRecord>& frames = wanted[round_down(part.begin, window_size())].frames_;
        split_at(context_->frame_size(), part, [&](Range frame) {
          const auto size = static_cast<std::uint32_t>(frame.size());
          frames.push_back({.offset = frame.begin, .size = size, .live_bytes = size});
        });
      });
    }
    drop_if([&](std::size_t window, const BackupBlock& block) {
      return !block.is_current() && !wanted.contains(window);
    });
    for (auto& [window, block] : wanted) blocks_[window].plan(std::move(block.frames_));
  }

  /// Has the blocks that were saved under other options saved again, even if their bytes have not
  /// changed. The device must have all the contents.
  void apply_options(const TagOptions& options) {
    reclaim();
    for (auto& [window, block] : blocks_) {
      if (block.was_saved_as(options)) continue;
      block.mark_outdated();
      block.has_digests_ = false;
    }
  }

  /// For when the device's bytes can change again: in the windows from `offset` on.
  void mark_outdated(std::size_t offset = 0) noexcept {
    for (auto& [window, block] : blocks_) {
      if (window >= offset) block.mark_outdated();
    }
  }

  /// For an extent that has the same bytes as the old one, which goes back in the background.
  void replace_extent(BackupBlock& block, std::unique_ptr<Extent> extent) noexcept {
    give_back_extent(block);
    block.extent_ = std::move(extent);
    count(block);
  }

  /// Returns the old extent. The block is provisional from now.
  std::unique_ptr<Extent> set_extent(BackupBlock& block, std::unique_ptr<Extent> extent) noexcept {
    uncount(block);
    block.extent_.swap(extent);
    block.has_digests_ = false;
    block.is_provisional_ = true;
    count(block);
    return extent;
  }

  // A call that may have got extents ends with one of these.
  void keep_provisional() noexcept {
    for (auto& entry : blocks_) entry.second.is_provisional_ = false;
  }
  void drop_provisional() noexcept {
    drop_if([](std::size_t, const BackupBlock& block) { return block.is_provisional_; });
  }

  /// Drops about `bytes` of the blocks that are in host memory, from the last window down to the
  /// one at `offset`. The device must have their contents. Returns the bytes dropped.
  std::size_t drop_host_blocks(std::size_t bytes, std::size_t offset) noexcept {
    std::size_t dropped = 0;
    for (auto entry = blocks_.end(); dropped < bytes && entry != blocks_.begin();) {
      if ((--entry)->first < offset) break;
      const std::size_t size = host_bytes_of(entry->second);
      if (size == 0) continue;
      dropped += size;
      entry = drop(entry);
    }
    return dropped;
  }

  /// For bytes that were freed. A block is dropped once it has no others.
  void forget(Range range) noexcept {
    auto entry = blocks_.lower_bound(round_down(range.begin, window_size()));
    while (entry != blocks_.end() && entry->first < range.end) {
      BackupBlock& block = entry->second;
      for (FrameRecord& frame : block.frames_in(range)) {
        const std::size_t freed = overlap(frame.range(), range).size();
        frame.live_bytes = static_cast<std::uint32_t>(excess(frame.live_bytes, freed));
      }
      bool is_live = false;
      for (auto frame = block.frames_.begin(); !is_live && frame != block.frames_.end(); ++frame) {
        is_live = frame->is_live();
      }
      entry = is_live ? std::next(entry) : drop(entry);
    }
  }

  enum class Unpinning { at_once, gradual };

  /// Gives all extents back, in the background. The next plan reclaims them if that has not begun,
  /// which saves pinning them again.
  void discard(Unpinning unpinning = Unpinning::at_once) noexcept {
    if (blocks_.empty()) return;
    const std::size_t bytes = host_bytes();
    // Nobody is told when memory under a cap, or space on a disk, is about to come back.
    if (context_->has_host_cap() || usage_.disk_bytes != 0) unpinning = Unpinning::at_once;
    for (const auto& entry : blocks_) uncount(entry.second);
    context_->device().quietly([&] {
      discarded_ = std::make_shared<DiscardedBlocks>(blocks_);
      const auto unpin_gradually = [&] { context_->gradual_unpinning().add(discarded_, bytes); };
      if (unpinning == Unpinning::gradual && context_->device().quietly(unpin_gradually)) return;
      context_->run_in_background([blocks = discarded_] { static_cast<void>(blocks->take()); });
    });
    blocks_.clear();
  }

 private:
  void reclaim() noexcept {
    const std::shared_ptr<DiscardedBlocks> discarded = std::move(discarded_);
    // Under a cap the extents may no longer fit, or another tag may have the better right to them.
    if (!discarded || context_->has_host_cap()) return;
    blocks_ = discarded->take();
    for (auto& [window, block] : blocks_) {
      block.mark_outdated();
      block.is_provisional_ = true;
      count(block);
    }
  }

  void count(const BackupBlock& block) noexcept {
    if (const Extent* extent = block.extent()) usage_.of(extent->medium()) += extent->size();
  }
  void uncount(const BackupBlock& block) noexcept {
    if (const Extent* extent = block.extent()) usage_.of(extent->medium()) -= extent->size();
  }

  void give_back_extent(BackupBlock& block) noexcept {
    uncount(block);
    context_->device().quietly([&] { context_->destroy_in_background(std::move(block.extent_)); });
  }

  Blocks::iterator drop(Blocks::iterator entry) noexcept {
    give_back_extent(entry->second);
    return blocks_.erase(entry);
  }

  template <class Test>
  void drop_if(Test test) noexcept {
    for (auto entry = blocks_.begin(); entry != blocks_.end();) {
      entry = test(entry->first, entry->second) ? drop(entry) : std::next(entry);
    }
  }

  std::shared_ptr<BackupContext> context_;
  BackupUsage& usage_;
  Blocks blocks_;
  std::shared_ptr<DiscardedBlocks> discarded_;
};

}  // namespace vmm::detail
