#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <utility>

#include "shim/cuda_sleeper.hpp"
#include "shim/turns/cupy_cache.hpp"
#include "shim/turns/torch_cache.hpp"

namespace vmm::run {

/// Has the program's own allocators free the memory that they keep for reuse.
///
/// A thread that stands at the gate may have an allocator's lock, or Python's. So another thread
/// takes those, and the caller waits only for as long as memory is being freed.
class AllocatorCaches {
 public:
  AllocatorCaches(const Sleeper& sleeper, const Participant& participant,
                  const Objects& objects) noexcept
      : sleeper_(sleeper), participant_(participant), objects_(objects) {}

  /// The devices must be idle. A free waits for its device with the allocator locked, and work
  /// there may be waiting for the program's next allocation.
  void empty_all() const { empty(TorchCache::find()); }

  /// For a call that lacks memory, and may have PyTorch's lock.
  void empty_cupy() const { empty(std::nullopt); }

  [[nodiscard]] static bool are_there() {
    return TorchCache::is_loaded() || CupyCache::is_loaded();
  }

 private:
  static constexpr Duration longest_free = std::chrono::milliseconds{200};

  void empty(const std::optional<TorchCache>& torch) const {
    static std::atomic<bool> is_emptying = false;
    const bool has_cupy = CupyCache::is_loaded();
    if ((!torch && !has_cupy) || is_emptying.exchange(true)) return;
    // It ends with the thread, or at once if none can be started.
    std::shared_ptr<void> emptying{nullptr, [](void*) { is_emptying = false; }};
    std::promise<void> promise;
    const std::future<void> ended = promise.get_future();
    start_detached_thread([caches = *this, torch, has_cupy, emptying = std::move(emptying),
                           promise = std::move(promise),
                           exit_delay = sleeper_.delay_exit()]() mutable {
      if (torch) caches.on_each_device(*torch);
      if (has_cupy)
        CupyCache::with_interpreter([&](const CupyCache& cupy) { caches.on_each_device(cupy); });
      emptying.reset();
      promise.set_value();
    });
    for (std::uint64_t before = unlimited; participant_.charged() < before;) {
      before = participant_.charged();
      if (ended.wait_for(longest_free) == std::future_status::ready) return;
    }
  }

  /// Without a context, the CUDA runtime would make one on the first device.
  template <class Cache>
  void on_each_device(const Cache& cache) const {
    const std::optional<Captures::Exclusion> no_captures = objects_.captures.try_exclude();
    for (const Device& device : participant_.devices) {
      if (!no_captures || device.arena() == nullptr) continue;
      if (REAL(cuCtxSetCurrent)(device.context()) == CUDA_SUCCESS) cache.empty();
    }
  }

  const Sleeper& sleeper_;
  const Participant& participant_;
  const Objects& objects_;
};

}  // namespace vmm::run
