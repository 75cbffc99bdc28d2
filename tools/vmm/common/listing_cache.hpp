#pragma once

#include <sys/stat.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <mutex>
#include <tuple>

#include "common/registry.hpp"

namespace vmm::run {

/// The registry's listing, for a process that needs it often. While no process starts or ends, it
/// costs one system call. It is thread-safe.
class ListingCache {
 public:
  /// If the registry cannot be read, it gives those that were there before and are still alive.
  [[nodiscard]] static std::shared_ptr<const Listing> current() {
    static auto* const cache = new ListingCache;
    return cache->get();
  }

 private:
  using Stamp = std::tuple<ino_t, time_t, long>;

  /// Two changes of a folder can get the same time if they are closer than this.
  static constexpr Duration stamp_resolution = std::chrono::milliseconds{30};

  static bool is_alive(const Process& process) { return process.status->life.shows_life(); }

  std::shared_ptr<const Listing> get() {
    const std::lock_guard lock{mutex_};
    struct stat folder{};
    const bool exists = ::stat(registry_path().c_str(), &folder) == 0;
    const Stamp stamp{folder.st_ino, folder.st_mtim.tv_sec, folder.st_mtim.tv_nsec};
    if (std::exchange(stamp_, stamp) != stamp) stamp_seen_at_ = now();
    const bool is_current = listed_at_ > stamp_seen_at_ + stamp_resolution &&
                            std::ranges::all_of(listing_->processes, is_alive);
    if (!is_current && !(exists && try_to_list())) drop_the_dead();
    return listing_;
  }

  bool try_to_list() try {
    const AtEnd refill{SpareDescriptors::refill};
    const Time start = now();
    listing_ = std::make_shared<const Listing>(list_processes(listing_->processes));
    listed_at_ = start;
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }

  void drop_the_dead() {
    Listing left = *listing_;
    std::erase_if(left.processes, [](const Process& each) { return !is_alive(each); });
    listing_ = std::make_shared<const Listing>(std::move(left));
  }

  std::mutex mutex_;
  std::shared_ptr<const Listing> listing_ = std::make_shared<const Listing>();
  Stamp stamp_;
  Time stamp_seen_at_{};
  Time listed_at_{};
};

}  // namespace vmm::run
