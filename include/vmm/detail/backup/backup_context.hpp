#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/arena_options.hpp"
#include "vmm/detail/backup/copy_streams.hpp"
#include "vmm/detail/backup/gradual_unpinning.hpp"
#include "vmm/detail/backup/host_memory_source.hpp"
#include "vmm/detail/backup/source_files.hpp"
#include "vmm/detail/backup/tiers.hpp"
#include "vmm/detail/base/background_thread.hpp"
#include "vmm/detail/codec/digest.hpp"

namespace vmm::detail {

/// What all the backups of an arena share. Thread-safe.
class BackupContext {
 public:
  BackupContext(const AnyDevice& device, const ArenaOptions& options, const Kernels& kernels)
      : device_(device),
        kernels_(kernels),
        // Two cores are left for registering, which is what a first pause waits for.
        threads_(options.threads != 0
                     ? options.threads
                     : std::clamp(std::thread::hardware_concurrency(), 4U, 16U) - 2),
        host_memory_(device, options) {
    // Both now, because device memory may be full when they are needed.
    if (has_kernels()) {
      const AnyBackend::Scope scope{device.context()};
      kernels_.load();
    }
    try {
      spare_streams_.push_back(std::make_unique<CopyStreams>(device_));
    } catch (const OutOfMemory& error) {
      if (error.resource() != Resource::device) throw;  // A pause can do without them.
    }
  }

  [[nodiscard]] const AnyDevice& device() const noexcept { return device_; }
  [[nodiscard]] bool has_kernels() const noexcept { return kernels_.load != nullptr; }
  [[nodiscard]] const Kernels& kernels() const noexcept { return kernels_; }
  [[nodiscard]] const DigestKey& key() const noexcept { return key_; }
  /// How many threads touch new host memory, digest it, or read files.
  [[nodiscard]] std::size_t threads() const noexcept { return threads_; }
  [[nodiscard]] const HostMemorySource& host_memory() const noexcept { return host_memory_; }
  [[nodiscard]] bool has_host_cap() const noexcept {
    return host_memory_.cap()->limit() != unlimited;
  }
  [[nodiscard]] const Tiers& tiers() const noexcept { return tiers_; }

  [[nodiscard]] SourceFiles& source_files() noexcept { return source_files_; }

  /// 64 MiB with the usual pages: large enough for link speed, small enough to pipeline.
  [[nodiscard]] std::size_t window_size() const noexcept { return 32 * device_.granularity(); }
  /// No frame crosses a page.
  [[nodiscard]] std::size_t frame_size() const noexcept {
    return std::min(frame_bytes, device_.granularity());
  }

  // Storage is given back in the background, since unpinning is slow and waits for the whole
  // device.

  template <class Task>
  void run_in_background(Task task) noexcept {
    if (!device_.quietly([&] { background_.post(task); })) task();
  }
  /// For an object that has no other owner.
  void destroy_in_background(std::shared_ptr<void> object) noexcept {
    if (object) device_.quietly([&] { background_.post([owned = std::move(object)] {}); });
  }
  [[nodiscard]] GradualUnpinning& gradual_unpinning() noexcept { return gradual_unpinning_; }
  void wait_for_background() {
    gradual_unpinning_.finish();
    background_.drain();
  }
  /// Before storage is taken: what is on its way back counts against every limit. What is unpinned
  /// gradually gives way to the host memory budget by itself, like any cache.
  void wait_for_storage() {
    if (has_host_cap()) gradual_unpinning_.finish();
    background_.drain();
  }

  [[nodiscard]] std::unique_ptr<CopyStreams> borrow_streams() {
    std::unique_lock lock{mutex_};
    if (spare_streams_.empty()) {
      lock.unlock();
      return std::make_unique<CopyStreams>(device_);
    }
    std::unique_ptr<CopyStreams> streams = std::move(spare_streams_.back());
    spare_streams_.pop_back();
    return streams;
  }

  /// If it throws, the caller still has them.
  void return_streams(std::unique_ptr<CopyStreams>& streams) {
    const std::lock_guard lock{mutex_};
    spare_streams_.push_back(std::move(streams));
  }

 private:
  const AnyDevice device_;
  const Kernels kernels_;
  const std::size_t threads_;
  const DigestKey key_ = random_digest_key();
  const HostMemorySource host_memory_;
  const Tiers tiers_ = make_tiers(host_memory_, key_);
  SourceFiles source_files_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<CopyStreams>> spare_streams_;
  GradualUnpinning gradual_unpinning_;
  BackgroundThread background_;
};

}  // namespace vmm::detail
