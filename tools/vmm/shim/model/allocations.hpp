#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "shim/cuda_device.hpp"
#include "shim/model/contexts.hpp"

namespace vmm::run {

/// One allocation of the program.
struct Allocation {
  enum class Place {
    pausable,  ///< In a tag that sleeps.
    shared,    ///< In the arena's `shared_tag`.
    driver,    ///< It is the driver's own.
  };

  CUdeviceptr address = 0;
  std::size_t size = 0;
  std::size_t charged = 0;
  Device* device = nullptr;
  Place place = Place::driver;
  CUcontext own_context = nullptr;  ///< If set, the allocation ends with it.
};

/// All that the program has allocated, wherever it lies. It is thread-safe.
class Allocations {
 public:
  /// Makes the program's call as it was given, and returns the address.
  using AskDriver = std::function<CUdeviceptr()>;

  explicit Allocations(const Contexts& contexts) noexcept : contexts_(contexts) {}

  /// As `cuMemAlloc`.
  CUdeviceptr allocate(Device& device, std::size_t size, const AskDriver& ask_driver) {
    if (contexts_.current_if_own() != nullptr || device.open_arena() == nullptr) {
      return allocate_in_driver(device, size, ask_driver);
    }
    if (size >= device.page_size()) return allocate_pages(device, size);
    // Only the driver can share part of a page, so it gets the first small allocations.
    if (small_bytes_in_driver_ + size <= most_small_bytes_in_driver) {
      return allocate_in_driver(device, size, ask_driver);
    }
    return add(device, size, alignment, Allocation::Place::pausable, [&](void** data) {
      return LIBVMM(vmm_allocate)(device.arena(), round_up(size, alignment), pooled_tag, data);
    });
  }

  /// The device's arena must be open, here and next.
  CUdeviceptr allocate_pages(Device& device, std::size_t size) {
    const CUdeviceptr address = add(
        device, size, device.page_size(), Allocation::Place::pausable,
        [&](void** data) { return LIBVMM(vmm_allocate)(device.arena(), size, large_tag, data); });
    device.publish();
    return address;
  }

  CUdeviceptr allocate_in_stream_order(Device& device, std::size_t size, CUstream stream) {
    uses_stream_order_ = true;
    return add(device, size, alignment, Allocation::Place::pausable, [&](void** data) {
      return LIBVMM(vmm_allocate_async)(device.arena(), round_up(size, alignment), stream,
                                        pooled_tag, data);
    });
  }

  /// It cannot be paused, but it is counted.
  CUdeviceptr allocate_in_driver(Device& device, std::size_t size, const AskDriver& ask_driver) {
    return add(device, size, alignment, Allocation::Place::driver, [&](void** data) {
      try {
        *data = pointer_to(ask_driver());
      } catch (const Failure& failure) {
        if (failure.code == CUDA_ERROR_OUT_OF_MEMORY) throw Shortage{device.ordinal(), size};
        throw;
      }
      return VMM_OK;
    });
  }

  /// Frees in the order of a stream, or else after all work. `ask_driver` makes the program's call.
  void free(CUdeviceptr address, std::optional<CUstream> stream,
            const std::function<void()>& ask_driver) {
    const std::optional<Allocation> allocation = take(address);
    try {
      if (!allocation || allocation->place == Allocation::Place::driver) {
        ask_driver();
      } else if (stream) {
        check(LIBVMM(vmm_deallocate_async)(allocation->device->arena(), pointer_to(address),
                                           *stream));
      } else {
        free_in_arena(*allocation);
      }
    } catch (...) {
      if (allocation) insert(*allocation);
      throw;
    }
    if (allocation) uncharge(*allocation);
  }

  /// For a call that the driver would allow during a capture. Then `free_postponed` does it.
  void free_when_possible(CUdeviceptr address) {
    {
      const std::lock_guard lock{mutex_};
      if (std::ranges::find(postponed_, address) != postponed_.end()) {
        throw Failure{CUDA_ERROR_INVALID_VALUE, "it has been freed already"};
      }
      postponed_.push_back(address);
    }
    free_postponed();
  }

  void free_postponed() {
    if (contexts_.has_capture()) return;
    std::unique_lock lock{mutex_};
    const std::vector<CUdeviceptr> addresses = std::exchange(postponed_, {});
    lock.unlock();
    for (const CUdeviceptr address : addresses) free(address, std::nullopt, [] {});
  }

  /// For the allocations that have ended with their context.
  void forget_if(const std::function<bool(const Allocation&)>& has_ended) {
    const std::lock_guard lock{mutex_};
    std::erase_if(all_, [&](const auto& entry) {
      if (!has_ended(entry.second)) return false;
      uncharge(entry.second);
      std::erase(postponed_, entry.first);
      return true;
    });
  }

  /// The allocation in an arena that has `address`.
  [[nodiscard]] std::optional<Allocation> find_in_arena(CUdeviceptr address) const {
    const std::lock_guard lock{mutex_};
    const auto after = all_.upper_bound(address);
    if (after == all_.begin()) return std::nullopt;
    const Allocation& found = std::prev(after)->second;
    const bool is_inside = address - found.address < found.size;
    return is_inside && found.place != Allocation::Place::driver ? std::optional{found}
                                                                 : std::nullopt;
  }

  /// Keeps an allocation resident from now on, since somebody else is about to use it.
  void share(const Allocation& allocation) {
    Device& device = *allocation.device;
    if (allocation.charged % device.page_size() != 0) {
      throw Failure{CUDA_ERROR_NOT_SUPPORTED, "only whole pages can be shared"};
    }
    check(LIBVMM(vmm_move_buffer)(device.arena(), pointer_to(allocation.address), shared_tag));
    {
      const std::lock_guard lock{mutex_};
      Allocation::Place& place = all_.at(allocation.address).place;
      if (std::exchange(place, Allocation::Place::shared) == Allocation::Place::shared) return;
    }
    device.status().unpausable += allocation.charged;
    device.publish();
  }

 private:
  /// As the driver's. Sizes are rounded to it, so every address in a pool is a multiple of it.
  static constexpr std::size_t alignment = 512;
  static constexpr std::size_t small_size = std::size_t{2} << 20U;
  static constexpr std::size_t most_small_bytes_in_driver = std::size_t{16} << 20U;

  template <class Allocate>
  CUdeviceptr add(Device& device, std::size_t size, std::size_t unit, Allocation::Place place,
                  Allocate allocate) {
    const std::size_t charged = round_up(size, unit);
    device.limit().charge(charged);
    void* data = nullptr;
    try {
      check(allocate(&data), device.ordinal(), charged);
    } catch (...) {
      device.limit().uncharge(charged);
      throw;
    }
    const bool is_in_driver = place == Allocation::Place::driver;
    if (is_in_driver) device.status().unpausable += charged;
    if (is_in_driver && size < small_size) small_bytes_in_driver_ += size;
    insert({address_of(data), size, charged, &device, place,
            is_in_driver ? contexts_.current_if_own() : nullptr});
    return address_of(data);
  }

  void insert(const Allocation& allocation) {
    const std::lock_guard lock{mutex_};
    all_[allocation.address] = allocation;
  }

  std::optional<Allocation> take(CUdeviceptr address) {
    const std::lock_guard lock{mutex_};
    auto node = all_.extract(address);
    return node ? std::optional{node.mapped()} : std::nullopt;
  }

  void free_in_arena(const Allocation& allocation) const {
    vmm_arena* arena = allocation.device->arena();
    check(LIBVMM(vmm_deallocate)(arena, pointer_to(allocation.address)));
    // The driver gives such memory back at once. Stream order is quick only with a cache.
    if (!uses_stream_order_) check(LIBVMM(vmm_trim)(arena, 0, nullptr));
    allocation.device->publish();
  }

  void uncharge(const Allocation& allocation) noexcept {
    if (allocation.place == Allocation::Place::driver && allocation.size < small_size) {
      small_bytes_in_driver_ -= allocation.size;
    }
    allocation.device->limit().uncharge(allocation.charged);
    if (allocation.place != Allocation::Place::pausable) {
      allocation.device->status().unpausable -= allocation.charged;
    }
  }

  const Contexts& contexts_;
  std::atomic<std::size_t> small_bytes_in_driver_ = 0;
  std::atomic<bool> uses_stream_order_ = false;
  mutable std::mutex mutex_;
  std::map<CUdeviceptr, Allocation> all_;
  std::vector<CUdeviceptr> postponed_;
};

}  // namespace vmm::run
