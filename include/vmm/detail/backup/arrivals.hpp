#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <map>
#include <mutex>
#include <span>
#include <utility>

#include "vmm/any_backend.hpp"
#include "vmm/detail/base/range.hpp"

namespace vmm::detail {

/// Tells other threads which addresses have been loaded. Thread-safe.
class Arrivals {
 public:
  /// Lists addresses that are to arrive. Call `open` after the last.
  void expect(Range addresses) {
    const std::lock_guard lock{mutex_};
    entries_[addresses.end] = {addresses.begin};
  }

  void open() noexcept {
    update([&] { open_ = true; });
  }

  /// The addresses can be used after `event`, or now if it is null. It must last until `close`.
  void announce(Range addresses, const AnyEvent* event) noexcept {
    update([&] { entries_.find(addresses.end)->second = {addresses.begin, true, event}; });
  }

  /// Everything has arrived, or nothing more will. Only the first call counts.
  void close(std::exception_ptr failure) noexcept {
    update([&] {
      if (!std::exchange(closed_, true)) failure_ = std::move(failure);
    });
  }

  [[nodiscard]] bool is_closed() const noexcept {
    const std::lock_guard lock{mutex_};
    return closed_;
  }

  /// Whether a user's work may be running on the memory.
  [[nodiscard]] bool were_awaited() const noexcept {
    const std::lock_guard lock{mutex_};
    return awaited_;
  }

  /// Waits until the addresses are on their way, and holds back `stream` until they are there.
  void block(StreamHandle stream, std::span<const Range> addresses) {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return open_ || closed_; });
    for (const Range range : addresses) {
      for (auto it = entries_.upper_bound(range.begin);
           !closed_ && it != entries_.end() && it->second.begin < range.end; ++it) {
        changed_.wait(lock, [&] { return it->second.announced || closed_; });
        if (!closed_ && it->second.event != nullptr) it->second.event->block(stream);
      }
    }
    if (failure_) std::rethrow_exception(failure_);
    awaited_ = true;
  }

 private:
  struct Entry {
    std::uintptr_t begin = 0;
    bool announced = false;
    const AnyEvent* event = nullptr;
  };

  template <class Change>
  void update(Change change) noexcept {
    const std::lock_guard lock{mutex_};
    change();
    changed_.notify_all();
  }

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uintptr_t, Entry> entries_;  // By their ends.
  bool open_ = false;
  bool closed_ = false;
  bool awaited_ = false;
  std::exception_ptr failure_;
};

}  // namespace vmm::detail
