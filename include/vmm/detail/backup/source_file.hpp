#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/backup/file_hold.hpp"
#include "vmm/detail/os/input_file.hpp"
#include "vmm/detail/os/lease_watcher.hpp"
#include "vmm/file_range.hpp"

namespace vmm::detail {

/// What device memory was loaded from: a user's file, or the callback that stands in for one. Once
/// it is shared it is thread-safe.
class SourceFile final : public LeaseHolder {
 public:
  /// What keeps the bytes from changing.
  enum class Protection {
    none,     ///< Nothing, so no frame is tied to it.
    promise,  ///< The caller's word.
    lease,    ///< Writers wait, while what any `FileHold` needs is copied.
    clone,    ///< It is read from a clone that has no name.
  };

  explicit SourceFile(const FileRange& from)
      : name_(quoted_file(from.path)), read_(from.read), protection_(Protection::promise) {}
  SourceFile(InputFile file, Protection protection)
      : name_(file.name()), file_(std::move(file)), protection_(protection) {}

  /// For a file with no protection that is not shared yet. `self` owns it.
  bool try_lease(LeaseWatcher& watcher, const std::shared_ptr<SourceFile>& self) {
    if (!lease_.emplace(file_->descriptor()).take(watcher.thread_id())) return false;
    protection_ = Protection::lease;
    watcher.watch(file_->descriptor(), self);
    return true;
  }

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] Protection protection() const noexcept { return protection_; }
  /// Not for a callback.
  [[nodiscard]] const InputFile& file() const noexcept { return *file_; }
  [[nodiscard]] bool was_modified() const noexcept { return file_ && file_->was_modified(); }

  /// Whether it is still protected, and has the bytes that it had as far as can be known.
  [[nodiscard]] bool is_intact() const noexcept {
    if (protection_ == Protection::none || is_given_up_ || was_modified()) return false;
    return protection_ != Protection::lease || FileLease::is_unbroken(file_->descriptor());
  }

  /// For a leased file. If it fails, the file is never intact again.
  [[nodiscard]] bool try_add_hold(const std::shared_ptr<FileHold>& hold) const {
    const std::lock_guard lock{mutex_};
    if (!is_intact()) {
      is_given_up_ = true;
      return false;
    }
    if (holds_.size() == holds_.capacity()) {
      std::erase_if(holds_, [](const auto& old) { return old.expired(); });
    }
    holds_.push_back(hold);
    return true;
  }

  bool give_way() noexcept override {
    {
      const std::lock_guard lock{mutex_};
      is_given_up_ = true;  // From now on `holds_` does not change.
    }
    bool are_all_rescued = true;
    for (const std::weak_ptr<FileHold>& weak : holds_) {
      const std::shared_ptr<FileHold> hold = weak.lock();
      if (hold && !hold->rescue_from(*file_)) are_all_rescued = false;
    }
    // The writer waits as long as the kernel lets it, since room may appear or the tags be resumed.
    if (!are_all_rescued && !was_modified()) return false;
    lease_->unlock();
    return true;
  }

  /// Throws unless it has `size` bytes at `offset`.
  void check_has(std::uint64_t offset, std::size_t size) const {
    const std::uint64_t total = file_ ? file_->version().size : UINT64_MAX;
    if (offset <= total && size <= total - offset) return;
    fail(Cause::invalid_argument, name_ + " has " + std::to_string(total) + " bytes, too few for " +
                                      std::to_string(size) + " at offset " +
                                      std::to_string(offset));
  }

  /// `hold` may be null.
  void read(const FileHold* hold, std::uint64_t offset, std::span<std::byte> to) const {
    if (hold != nullptr) return hold->read(*file_, offset, to);
    file_ ? file_->read(offset, to) : read_(offset, to);
  }

 private:
  const std::string name_;
  const ReadBytes read_;
  const std::optional<InputFile> file_;
  std::optional<FileLease> lease_;  // After the file, so that it is released first.
  Protection protection_;
  mutable std::mutex mutex_;
  mutable std::vector<std::weak_ptr<FileHold>> holds_;
  mutable std::atomic<bool> is_given_up_{false};  // It changes under the mutex.
};

}  // namespace vmm::detail
