#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/arena_options.hpp"
#include "vmm/backup/lane.hpp"
#include "vmm/backup/slab.hpp"
#include "vmm/coding/cpu_kernels.hpp"
#include "vmm/detail/background.hpp"

namespace vmm::detail {

/// What all the backups of an arena share. Thread-safe.
template <Backend B>
class Store {
 public:
  Store(const Device<B>& device, const ArenaOptions& options)
      : device_(device),
        kernels_(options.kernels.load != nullptr ? options.kernels : built_in_kernels<B>()),
        // Two cores are left for registering, which is what a first pause waits for.
        threads_(options.threads != 0
                     ? options.threads
                     : std::clamp(std::thread::hardware_concurrency(), 4U, 16U) - 2),
        huge_pages_(options.huge_pages),
        host_(std::make_shared<Account>(options.max_host_bytes, nullptr, "the cap on backups",
                                        Resource::host)) {
    if (!has_kernels()) return;
    const typename B::Scope scope{device.context()};
    kernels_.load();  // Now, because device memory may be full when they are needed.
  }

  [[nodiscard]] const Device<B>& device() const noexcept { return device_; }
  [[nodiscard]] bool has_kernels() const noexcept { return kernels_.load != nullptr; }
  [[nodiscard]] const Kernels& kernels() const noexcept { return kernels_; }
  [[nodiscard]] const DigestKey& key() const noexcept { return key_; }
  [[nodiscard]] std::size_t threads() const noexcept { return threads_; }
  [[nodiscard]] const std::shared_ptr<Account>& host() const noexcept { return host_; }

  /// 64 MiB with the usual pages: large enough for link speed, small enough to pipeline.
  [[nodiscard]] std::size_t window_size() const noexcept { return 32 * device_.granularity(); }
  [[nodiscard]] std::size_t part_size() const noexcept {
    return std::min(frame_bytes, device_.granularity());
  }

  [[nodiscard]] HostPages map(std::size_t size) const {
    return HostPages{size, device_.capabilities().numa_node};
  }

  /// Makes a slab, not yet touched, from the front of `pages`.
  [[nodiscard]] std::unique_ptr<Slab<B>> cut(HostPages& pages, std::size_t size,
                                             Charge charge) const {
    if (huge_pages_) pages.prefer_huge(size);
    return std::make_unique<Slab<B>>(pages.take_front(size), size, std::move(charge));
  }

  /// A pinned slab for the library's own use, outside the cap.
  [[nodiscard]] std::shared_ptr<Slab<B>> scratch(std::size_t size) const {
    size = round_up(size, system_page_size());
    check_host_has(size, "get staging memory");
    HostPages pages = map(size);
    std::shared_ptr<Slab<B>> slab = cut(pages, size, {});
    slab->touch({0, size});
    slab->pin(device_);
    return slab;
  }

  /// Runs clean-up in the background, because unpinning is slow and waits for the whole device.
  template <class Task>
  void clean_up(Task task) noexcept {
    if (!device_.quietly([&] { cleaner_.post(task); })) task();
  }
  /// The same for destroying an object that has no other owner.
  void retire(std::shared_ptr<void> object) noexcept {
    if (!object) return;
    device_.quietly([&] { cleaner_.post([doomed = std::move(object)] {}); });
  }
  void finish_cleaning() { cleaner_.drain(); }

  [[nodiscard]] std::unique_ptr<Lane<B>> borrow_lane() {
    std::unique_lock lock{mutex_};
    if (lanes_.empty()) {
      lock.unlock();
      return std::make_unique<Lane<B>>(device_);
    }
    std::unique_ptr<Lane<B>> lane = std::move(lanes_.back());
    lanes_.pop_back();
    return lane;
  }

  void give_back(std::unique_ptr<Lane<B>>& lane) {
    const std::lock_guard lock{mutex_};
    lanes_.push_back(std::move(lane));
  }

 private:
  const Device<B> device_;
  const Kernels kernels_;
  const std::size_t threads_;
  const bool huge_pages_;
  const std::shared_ptr<Account> host_;
  const DigestKey key_ = random_digest_key();
  std::mutex mutex_;
  std::vector<std::unique_ptr<Lane<B>>> lanes_;
  Background cleaner_;
};

}  // namespace vmm::detail
