#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <utility>

#include "vmm/detail/backup/discarded_blocks.hpp"
#include "vmm/detail/base/background_thread.hpp"

namespace vmm::detail {

/// Frees the backups that a resume has loaded. Unpinning holds the lock that launches need, so at
/// full speed it would halve the speed of the work that the resume was for. This takes the lock for
/// about a fifth of the time, unless someone waits for the memory. Thread-safe.
class GradualUnpinning {
 public:
  /// `bytes` is the host memory of the blocks.
  void add(std::shared_ptr<DiscardedBlocks> blocks, std::size_t bytes) {
    bytes_ += bytes;
    try {
      thread_.post([this, blocks = std::move(blocks), bytes] { free(blocks->take(), bytes); });
    } catch (...) {
      bytes_ -= bytes;
      throw;
    }
  }

  /// At least what is still to be freed.
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  /// Frees the rest at full speed, and waits for that.
  void finish() { thread_.drain(); }

 private:
  static constexpr double bytes_per_second = 12e9;

  void free(BackupBlocks blocks, std::size_t bytes) noexcept {
    while (!blocks.empty()) {
      const std::size_t size = host_bytes_of(blocks.begin()->second);
      blocks.erase(blocks.begin());
      bytes -= size;
      bytes_ -= size;
      thread_.rest(std::chrono::duration<double>{static_cast<double>(size) / bytes_per_second});
    }
    bytes_ -= bytes;  // If their backup has taken them back.
  }

  std::atomic<std::size_t> bytes_ = 0;
  BackgroundThread thread_;  // Last, so that it stops first.
};

}  // namespace vmm::detail
