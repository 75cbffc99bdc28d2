#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/arena_hooks.hpp"
#include "vmm/arena_options.hpp"
#include "vmm/detail/allocator/allocator_impl.hpp"
#include "vmm/detail/arena/arena_tag.hpp"
#include "vmm/detail/arena/backup_cache.hpp"
#include "vmm/detail/backup/backup_context.hpp"
#include "vmm/detail/base/mutex.hpp"

namespace vmm::detail {

/// What an arena shares with its transfers: its allocator, and the state and options of each tag.
/// Thread-safe.
class ArenaState {
 public:
  ArenaState(std::shared_ptr<AllocatorImpl> allocator, ArenaOptions options, const Kernels& kernels)
      : allocator_(std::move(allocator)),
        options_(std::move(options)),
        backup_context_(make_process_local<BackupContext>(device(), options_, kernels)) {
    allocator_->host_chunks().set_cap(backup_context_->host_memory().cap());
  }

  [[nodiscard]] const std::shared_ptr<AllocatorImpl>& allocator() const noexcept {
    return allocator_;
  }
  [[nodiscard]] const AnyDevice& device() const noexcept { return allocator_->device(); }
  [[nodiscard]] const ArenaOptions& options() const noexcept { return options_; }
  [[nodiscard]] BackupContext& backup_context() const noexcept { return *backup_context_; }
  [[nodiscard]] BackupCache& backup_cache() noexcept { return backup_cache_; }

  /// Never null.
  [[nodiscard]] std::shared_ptr<const ArenaHooks> hooks() const {
    const std::lock_guard lock{mutex_};
    return hooks_;
  }
  void set_hooks(ArenaHooks hooks) {
    auto shared = std::make_shared<const ArenaHooks>(std::move(hooks));
    const std::lock_guard lock{mutex_};
    hooks_.swap(shared);  // The old ones are destroyed once the mutex is unlocked.
  }

  /// Null for a tag that was never configured, marked or saved, and so is resident and writable.
  [[nodiscard]] std::shared_ptr<TagState> find_state(std::string_view tag) const {
    const std::lock_guard lock{mutex_};
    const auto found = tags_.find(tag);
    return found != tags_.end() ? found->second.state : nullptr;
  }

  [[nodiscard]] bool is_paused(std::string_view tag) const {
    const auto state = find_state(tag);
    return state != nullptr && state->is_paused();
  }

  [[nodiscard]] std::shared_ptr<const TagOptions> options_of(std::string_view tag) const {
    const std::lock_guard lock{mutex_};
    const auto found = tags_.find(tag);
    return found != tags_.end() ? found->second.options : default_options_;
  }

  [[nodiscard]] std::vector<std::string> resident_tags_with_host_backups() const {
    std::vector<std::string> names;
    const std::lock_guard lock{mutex_};
    for (const auto& [name, entry] : tags_) {
      TagState& state = *entry.state;
      if (!state.is_paused() && state.backups().usage().host_bytes != 0) names.push_back(name);
    }
    return names;
  }

  // These two add the state if it is new.
  [[nodiscard]] std::shared_ptr<TagState> state_of(std::string_view tag) {
    const std::lock_guard lock{mutex_};
    return entry_of(tag).state;
  }
  [[nodiscard]] ArenaTag tag(const LockedTag& locked) {
    const std::lock_guard lock{mutex_};
    const Entry& entry = entry_of(locked.name());
    return {locked, entry.state.get(), entry.options};
  }

  void set_options(const ArenaTag& tag, std::shared_ptr<const TagOptions> options) noexcept {
    tag.memory.set_overflow(options->overflow);
    tag.state->set_overflow(options->overflow);
    const std::lock_guard lock{mutex_};
    tags_.find(std::string_view{tag.memory.name()})->second.options.swap(options);
  }

  /// For a quiesced tag that has no memory.
  void remove(const LockedTag& locked) {
    Entry removed;  // Destroyed once the mutex is unlocked.
    const std::lock_guard lock{mutex_};
    locked.remove();
    const auto found = tags_.find(std::string_view{locked.name()});
    if (found == tags_.end()) return;
    removed = std::move(found->second);
    tags_.erase(found);
  }

 private:
  struct Entry {
    /// Shared with the allocator, since a buffer and so its backup can outlive the arena.
    std::shared_ptr<TagState> state;
    /// Shared, so that users' hooks are never copied or destroyed under the lock.
    std::shared_ptr<const TagOptions> options;
  };

  [[nodiscard]] std::vector<BackupCache::Holder> tags_with_cache() const {
    std::vector<BackupCache::Holder> holders;
    const std::lock_guard lock{mutex_};
    for (const auto& [name, entry] : tags_) {
      if (entry.state->cache_size() != 0) holders.push_back({name, entry.state});
    }
    return holders;
  }

  Entry& entry_of(std::string_view tag) {
    if (const auto found = tags_.find(tag); found != tags_.end()) return found->second;
    const auto added =
        tags_.emplace(tag, Entry{std::make_shared<TagState>(backup_context_), default_options_})
            .first;
    try {
      allocator_->extend_tag(tag, added->second.state);
    } catch (...) {
      tags_.erase(added);
      throw;
    }
    return added->second;
  }

  const std::shared_ptr<AllocatorImpl> allocator_;
  const ArenaOptions options_;
  const std::shared_ptr<BackupContext> backup_context_;
  const std::shared_ptr<const TagOptions> default_options_ = std::make_shared<TagOptions>();
  mutable Mutex mutex_;
  std::shared_ptr<const ArenaHooks> hooks_ = std::make_shared<ArenaHooks>();
  std::map<std::string, Entry, std::less<>> tags_;
  // Last, because its thread reads the others.
  BackupCache backup_cache_{allocator_, *backup_context_, [this] { return tags_with_cache(); }};
};

}  // namespace vmm::detail
