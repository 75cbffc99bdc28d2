#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_tag.hpp"
#include "vmm/detail/backup/backup_context.hpp"
#include "vmm/detail/quota/host_memory_watcher.hpp"
#include "vmm/detail/region/host_chunk_pool.hpp"

namespace vmm::detail {

/// An arena's backups in host memory of what the device has too, also those that are being
/// unpinned gradually, and its spare host chunks. They give way when the host runs short, unless a
/// user has a view of them or a call is working on their tag. Thread-safe.
class BackupCache final : private HostMemoryCache {
 public:
  struct Holder {
    std::string name;
    std::shared_ptr<TagState> state;
  };
  /// Gives the tags whose `cache_size` is not zero.
  using FindHolders = std::function<std::vector<Holder>()>;

  /// The context must outlive this.
  BackupCache(std::shared_ptr<AllocatorImpl> allocator, BackupContext& context, FindHolders find)
      : allocator_(std::move(allocator)),
        context_(context),
        find_holders_(std::move(find)),
        watcher_(context.host_memory().topics(), *this) {}

  /// For quiesced tags whose backups may have just become part of the cache. It keeps only as much
  /// of them as the host can spare, and none if it cannot watch them.
  void admit(std::span<const ArenaTag> tags) noexcept {
    std::size_t bytes = context_.gradual_unpinning().bytes();
    for (const ArenaTag& tag : tags) bytes += tag.state->cache_size();
    if (bytes == 0) return;
    std::size_t shortfall = watch(bytes);
    for (const ArenaTag& tag : tags) {
      if (shortfall != 0) shortfall = excess(shortfall, tag.state->shrink_cache(shortfall));
    }
  }

  /// The same for `bytes` that have just become spare host chunks.
  void admit_spares(std::size_t bytes) noexcept {
    if (bytes != 0) allocator_->host_chunks().drop_spares(watch(bytes));
  }

 private:
  /// Returns the bytes that have to go.
  std::size_t watch(std::size_t bytes) noexcept {
    std::size_t shortfall = unlimited;
    context_.device().quietly([&] { shortfall = watcher_.add(bytes); });
    return shortfall;
  }

  [[nodiscard]] std::size_t size() const override {
    std::size_t bytes =
        allocator_->host_chunks().spare_bytes() + context_.gradual_unpinning().bytes();
    for (const Holder& holder : find_holders_()) bytes += holder.state->cache_size();
    return bytes;
  }

  std::size_t shrink(std::size_t bytes) override {
    std::size_t dropped = allocator_->host_chunks().drop_spares(bytes);
    for (const Holder& holder : find_holders_()) {
      if (dropped >= bytes) break;
      TagLock lock{allocator_, holder.name, TagLock::IfBusy::leave_out};
      if (lock.tags().empty() || holder.state->is_viewed()) continue;
      lock.quiesce();
      dropped += holder.state->shrink_cache(bytes - dropped);
    }
    settle();
    return dropped;
  }

  void settle() override { context_.wait_for_background(); }

  const std::shared_ptr<AllocatorImpl> allocator_;
  BackupContext& context_;
  const FindHolders find_holders_;
  HostMemoryWatcher watcher_;  // Last, so that its thread stops first.
};

}  // namespace vmm::detail
