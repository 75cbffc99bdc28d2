#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/backup/rescue_copy.hpp"
#include "vmm/detail/os/input_file.hpp"
#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// Where a tag's rescue copies go.
struct RescueTarget {
  const HostMemorySource* memory;  ///< It outlives all that makes a copy.
  std::size_t threads;
  Storage storage;
  std::string directory;
  std::shared_ptr<RescueUsage> usage;
};

/// One tag's need for some ranges of a file, while the device may lack those bytes. Before a writer
/// gets the file they are copied, and the copy lasts as long as this.
///
/// One thread at a time may make the copy. Any may call the rest.
class FileHold {
 public:
  /// The ranges are in order, and do not touch.
  FileHold(std::vector<Range> ranges, RescueTarget target)
      : ranges_(std::move(ranges)), target_(std::move(target)) {}

  /// False if a writer may have come before the bytes were copied.
  [[nodiscard]] bool is_reliable() const noexcept { return is_reliable_; }

  /// Clones the file, or else copies the ranges. Returns whether that is done.
  bool rescue_from(const InputFile& file) noexcept {
    if (is_rescued_) return true;
    try {
      clone_ = file.clone(target_.directory);
      if (!clone_) {
        copy([&](std::uint64_t offset, std::span<std::byte> to) { file.read(offset, to); },
             target_.threads, file.is_in_memory() ? std::string{} : file.directory());
      }
      if (file.was_modified()) is_reliable_ = false;  // The kernel has stopped waiting.
      is_rescued_ = true;
    } catch (...) {
      const std::lock_guard lock{mutex_};
      failure_ = std::current_exception();
      is_reliable_ = false;
    }
    return is_rescued_;
  }

  /// Copies the ranges from somewhere else that has them, on this thread.
  void rescue_from(const ReadBytes& read) {
    copy(read, 1, {});
    is_rescued_ = true;
  }

  /// Reads the bytes as they were before any writer came.
  void read(const InputFile& file, std::uint64_t offset, std::span<std::byte> to) const {
    // No writer gets the file until it is rescued, so a read that ends before that is good.
    try {
      if (!is_rescued_) file.read(offset, to);
      if (!is_rescued_) return;
    } catch (Error& error) {
      if (!is_rescued_) {
        if (!is_reliable_) add_context(error, why_lost());
        throw;
      }
    }
    clone_ ? clone_->read(offset, to) : copy_->read(offset, to);
  }

  /// For an error message, if it is not reliable.
  [[nodiscard]] std::string why_lost() const {
    std::string text = "a writer came before the old bytes were copied";
    const std::lock_guard lock{mutex_};
    try {
      if (failure_) std::rethrow_exception(failure_);
    } catch (const std::exception& error) {
      text += std::string(" (") + error.what() + ')';
    }
    return text;
  }

 private:
  /// Tries the tag's own kind of storage, then the other, then any `last_directory`, and
  /// rather than lose the bytes, host memory beyond the cap.
  void copy(const ReadBytes& read, std::size_t threads, const std::string& last_directory) {
    std::exception_ptr first_failure;
    const auto try_copy_to = [&](const auto&... place) {
      if (copy_) return;
      try {
        auto copy = std::make_unique<RescueCopy>(ranges_, target_.usage, place...);
        copy->fill(read, threads);
        copy_ = std::move(copy);
      } catch (const Error&) {
        if (!first_failure) first_failure = std::current_exception();
      }
    };
    if (target_.storage != Storage::disk) try_copy_to(*target_.memory, target_.memory->cap());
    try_copy_to(target_.directory);
    if (target_.storage == Storage::disk) try_copy_to(*target_.memory, target_.memory->cap());
    if (!last_directory.empty()) try_copy_to(last_directory);
    try_copy_to(*target_.memory, std::shared_ptr<Account>{});
    if (!copy_) std::rethrow_exception(first_failure);
  }

  const std::vector<Range> ranges_;
  const RescueTarget target_;
  std::optional<InputFile> clone_;  // These two do not change once it is rescued.
  std::unique_ptr<RescueCopy> copy_;
  std::atomic<bool> is_rescued_{false};
  std::atomic<bool> is_reliable_{true};
  mutable std::mutex mutex_;
  std::exception_ptr failure_;  // Of the last try.
};

}  // namespace vmm::detail
