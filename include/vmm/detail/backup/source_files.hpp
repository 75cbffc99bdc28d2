#pragma once

#include <sys/resource.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "vmm/detail/backup/source_file.hpp"
#include "vmm/detail/base/mutex.hpp"

namespace vmm::detail {

/// `make_shared` for what a file frame owns. The last frame can be freed under the allocator's
/// lock. That is no place to destroy a user's callback, or to close a deleted file, which can take
/// seconds.
template <class T, class... Args>
std::shared_ptr<T> make_destroyed_unlocked(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [](T* object) {
            try {
              Mutex::when_unlocked([object] { delete object; });
            } catch (const std::bad_alloc&) {
              delete object;
            }
          }};
}

/// Opens source files and protects them from writers. One that is protected takes one descriptor
/// however often it is named. Thread-safe.
class SourceFiles {
 public:
  /// A clone goes beside the file, or else into `directory`.
  [[nodiscard]] std::shared_ptr<const SourceFile> open(const FileRange& from,
                                                       const std::string& directory) {
    if (from.read) return make_destroyed_unlocked<SourceFile>(from);
    InputFile file{from.path};
    const Key key{file.version().device, file.version().inode, from.immutable};
    if (auto known = find(key); known && has_bytes_of(*known, file)) return known;
    std::shared_ptr<const SourceFile> fresh = protect(std::move(file), from, directory);
    if (fresh->protection() != Protection::none) remember(key, fresh);
    return fresh;
  }

 private:
  using Protection = SourceFile::Protection;
  /// The device, the inode, and whether it was declared immutable.
  using Key = std::tuple<std::uint64_t, std::uint64_t, bool>;

  static bool has_bytes_of(const SourceFile& known, const InputFile& file) noexcept {
    if (known.protection() == Protection::clone) return known.file().is_current_clone_of(file);
    return known.is_intact() && known.file().version() == file.version();
  }

  /// Files that stay open must leave the program half of its descriptors.
  static bool are_descriptors_short(const InputFile& file) noexcept {
    rlimit limit{};
    return ::getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
           static_cast<rlim_t>(file.descriptor()) >= limit.rlim_cur / 2;
  }

  /// A lease comes before a clone, which does not share the file's page cache.
  std::shared_ptr<const SourceFile> protect(InputFile file, const FileRange& from,
                                            const std::string& directory) {
    const bool may_stay_open = !are_descriptors_short(file);
    const bool is_promised = may_stay_open && (from.immutable || is_in_read_only_image(file));
    auto source = make_destroyed_unlocked<SourceFile>(
        std::move(file), is_promised ? Protection::promise : Protection::none);
    if (is_promised || !may_stay_open) return source;
    if (lease_stops_all_writers(source->file()) && source->try_lease(watcher_, source)) {
      return source;
    }
    std::optional<InputFile> clone = source->file().clone(directory);
    if (!clone) return source;
    return make_destroyed_unlocked<SourceFile>(std::move(*clone), Protection::clone);
  }

  std::shared_ptr<const SourceFile> find(const Key& key) {
    const std::lock_guard lock{mutex_};
    const auto found = files_.find(key);
    return found != files_.end() ? found->second.lock() : nullptr;
  }

  void remember(const Key& key, const std::shared_ptr<const SourceFile>& file) {
    const std::lock_guard lock{mutex_};
    if (files_.size() >= 2 * size_after_pruning_) {
      std::erase_if(files_, [](const auto& entry) { return entry.second.expired(); });
      size_after_pruning_ = files_.size();
    }
    files_.insert_or_assign(key, file);
  }

  Mutex mutex_;
  std::map<Key, std::weak_ptr<const SourceFile>> files_;
  std::size_t size_after_pruning_ = 0;
  LeaseWatcher watcher_;
};

}  // namespace vmm::detail
