#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <ctime>
#include <memory>
#include <utility>

#include "vmm/detail/backup/discarded_blocks.hpp"
#include "vmm/detail/base/background_thread.hpp"

namespace vmm::detail {

/// Frees the backups that a resume has loaded. Unpinning holds the lock that launches need, so at
/// full speed it would halve the speed of the work that the resume was for. This rests before the
/// first block and after each, and for longer while the process is busy, unless someone waits for
/// the memory. Thread-safe.
class GradualUnpinning {
 public:
  /// `bytes` is the host memory of the blocks.
  void add(std::shared_ptr<DiscardedBlocks> blocks, std::size_t bytes) {
    bytes_ += bytes;
    try {
      const auto start = std::chrono::steady_clock::now() + first_rest;
      thread_.post([this, blocks = std::move(blocks), bytes, start] {
        thread_.rest(start - std::chrono::steady_clock::now());
        free(blocks->take(), bytes);
      });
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
  using Seconds = std::chrono::duration<double>;

  /// The request that caused the wake gets its first tokens in this time.
  static constexpr std::chrono::milliseconds first_rest{100};
  static constexpr double bytes_per_second_if_idle = 16e9;
  /// A block of 64 MiB delays a busy thread by about 4 ms, so this costs it about 6%.
  static constexpr double bytes_per_second_if_busy = 1e9;

  void free(BackupBlocks blocks, std::size_t bytes) noexcept {
    while (!blocks.empty()) {
      const std::size_t size = host_bytes_of(blocks.begin()->second);
      blocks.erase(blocks.begin());
      bytes -= size;
      bytes_ -= size;
      rest_after(static_cast<double>(size));
    }
    bytes_ -= bytes;  // If their backup has taken them back.
  }

  /// A thread that launches work uses a CPU, so a process that uses little is not held up.
  void rest_after(double bytes) noexcept {
    const Seconds if_idle{bytes / bytes_per_second_if_idle};
    const std::clock_t before = std::clock();
    thread_.rest(if_idle);
    const Seconds cpu_time{static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC};
    // The time of other threads is counted only at the kernel's ticks, which a short rest can miss.
    const auto now = std::chrono::steady_clock::now();
    if (cpu_time > if_idle / 4) busy_until_ = now + std::chrono::milliseconds{200};
    if (now < busy_until_) thread_.rest(Seconds{bytes / bytes_per_second_if_busy} - if_idle);
  }

  std::atomic<std::size_t> bytes_ = 0;
  std::chrono::steady_clock::time_point busy_until_;  // Only the thread uses it.
  BackgroundThread thread_;                           // Last, so that it stops first.
};

}  // namespace vmm::detail
