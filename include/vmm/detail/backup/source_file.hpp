#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "vmm/detail/base/mutex.hpp"
#include "vmm/detail/os/input_file.hpp"
#include "vmm/file_range.hpp"

namespace vmm::detail {

/// What device memory was loaded from: a user's file, or the callback that stands in for one.
/// Thread-safe.
class SourceFile {
 public:
  explicit SourceFile(const FileRange& from) : name_(quoted_file(from.path)), read_(from.read) {
    if (!read_) file_.emplace(from.path);
  }

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] bool was_modified() const noexcept { return file_ && file_->was_modified(); }
  [[nodiscard]] bool is_same_as(const SourceFile& other) const noexcept {
    return file_ && other.file_ && file_->version() == other.file_->version();
  }

  /// Throws unless it has `size` bytes at `offset`.
  void check_has(std::uint64_t offset, std::size_t size) const {
    const std::uint64_t total = file_ ? file_->version().size : UINT64_MAX;
    if (offset <= total && size <= total - offset) return;
    fail(Cause::invalid_argument, name_ + " has " + std::to_string(total) + " bytes, too few for " +
                                      std::to_string(size) + " at offset " +
                                      std::to_string(offset));
  }

  void read(std::uint64_t offset, std::span<std::byte> to) const {
    file_ ? file_->read(offset, to) : read_(offset, to);
  }

  [[noreturn]] void fail_changed(std::uint64_t offset, std::size_t size) const {
    fail(Cause::damaged, name_ + " has changed since it was loaded, in the " + format_size(size) +
                             " at offset " + std::to_string(offset));
  }

 private:
  const std::string name_;
  const decltype(FileRange::read) read_;
  std::optional<InputFile> file_;
};

/// Opens source files, so that each takes one descriptor however often it is named. Thread-safe.
class SourceFiles {
 public:
  [[nodiscard]] std::shared_ptr<const SourceFile> open(const FileRange& from) {
    std::shared_ptr<const SourceFile> fresh{new SourceFile{from}, &destroy};
    if (from.read) return fresh;
    const std::lock_guard lock{mutex_};
    for (std::size_t i = files_.size(); i-- != 0;) {
      std::shared_ptr<const SourceFile> known = files_[i].lock();
      if (known && known->is_same_as(*fresh)) return known;
      if (known) continue;
      files_[i].swap(files_.back());
      files_.pop_back();
    }
    files_.emplace_back(fresh);
    return fresh;
  }

 private:
  /// The last byte that is tied to a file can be freed under the allocator's lock. That is no place
  /// to destroy a user's callback, or to close a deleted file, which can take seconds.
  static void destroy(const SourceFile* file) noexcept {
    try {
      Mutex::when_unlocked([file] { delete file; });
    } catch (const std::bad_alloc&) {
      delete file;
    }
  }

  Mutex mutex_;
  std::vector<std::weak_ptr<const SourceFile>> files_;
};

}  // namespace vmm::detail
