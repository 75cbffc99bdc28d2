#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/base/mutex.hpp"
#include "vmm/device.hpp"

namespace vmm::detail {

/// A reserved range and the table of what is mapped in it, shared by a `Reservation` and its
/// `Mapping`s. Drivers crash or report success on a bad range, so every range is checked here
/// first.
template <Backend B>
class AddressRange : public std::enable_shared_from_this<AddressRange<B>> {
 public:
  AddressRange(const Device<B>& device, std::size_t size)
      : device_(device), size_(size), data_(B::reserve(device.context(), size, nullptr)) {}
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;

  /// Mappings are left here only if their own unmap was refused. It is tried again, and during a
  /// capture once more after the next wait for the device.
  ~AddressRange() {
    device_.quietly([&] {
      try {
        while (!mappings_.empty()) unmap(mappings_.begin()->first, Wait::device);
      } catch (const Error& error) {
        if (error.cause() == Cause::invalid_state) leave_for_next_wait();
        throw;
      }
      if (!lost_) B::unreserve(device_.context(), data_, size_);
    });
  }

  [[nodiscard]] const Device<B>& device() const noexcept { return device_; }
  [[nodiscard]] std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// `memory` keeps the handle alive for as long as it is mapped.
  void map(std::size_t offset, std::size_t size, const typename B::Handle& handle,
           std::shared_ptr<void> memory) {
    const auto& context = device_.context();
    check_aligned(offset, device_.granularity(), "map");
    check_within(offset, size, size_, "map");
    while (const auto orphan = adopt_orphan(offset, size)) unmap_or_orphan(*orphan);
    const std::lock_guard lock{mutex_};
    check_vacant(offset, size);
    if (lost_) reserve_again();
    was_mapped_ = true;
    const auto entry = mappings_.emplace(offset, Mapped{size, std::move(memory), {}}).first;
    try {
      B::map(context, data_ + offset, size, handle);
    } catch (...) {
      mappings_.erase(entry);
      throw;
    }
  }

  void set_access(std::size_t offset, const Device<B>& user, Access access) {
    const auto& context = device_.context();
    const std::lock_guard lock{mutex_};
    Mapped& mapped = mappings_.at(offset);
    if (user != device_ &&
        std::find(mapped.peers.begin(), mapped.peers.end(), user) == mapped.peers.end()) {
      mapped.peers.push_back(user);
    }
    B::set_access(context, data_ + offset, mapped.size, user.context(), access);
  }

  /// Waits for every device that can reach the mapping.
  void synchronize(std::size_t offset) {
    device_.synchronize();
    std::unique_lock lock{mutex_};
    const std::vector<Device<B>> peers = mappings_.at(offset).peers;
    lock.unlock();
    for (const Device<B>& peer : peers) peer.synchronize();
  }

  void unmap(std::size_t offset, Wait wait) {
    const auto& context = device_.context();
    if (wait == Wait::device) synchronize(offset);
    std::shared_ptr<void> memory;  // Released after the lock.
    const std::lock_guard lock{mutex_};
    const auto entry = mappings_.find(offset);
    B::unmap(context, data_ + offset, entry->second.size);
    memory = std::move(entry->second.memory);
    mappings_.erase(entry);
  }

  /// Unmaps for an owner that is going: now, or once the announced captures have ended. If that
  /// fails, a `map` over it tries again.
  void abandon(std::size_t offset) {
    mark_orphan(offset);
    const auto unmap_orphan = [self = this->shared_from_this(), offset] {
      self->device_.quietly([&] {
        if (const auto orphan = self->adopt_orphan(offset, 1)) self->unmap_or_orphan(*orphan);
      });
    };
    const auto no_captures = queue_of(device_.captures()).exclude_or_postpone(unmap_orphan);
    if (no_captures) unmap_orphan();
  }

  /// Frees the empty range and reserves it again, for a driver that keeps released memory until
  /// then. Another thread's `mmap` can take the addresses in between: that throws, and so does each
  /// `map` until they are vacant again.
  void renew() {
    const auto& context = device_.context();
    const std::lock_guard lock{mutex_};
    if (!mappings_.empty() || !was_mapped_) return;
    B::unreserve(context, data_, size_);
    was_mapped_ = false;
    lost_ = true;
    reserve_again();
  }

 private:
  struct Mapped {
    std::size_t size;
    std::shared_ptr<void> memory;
    std::vector<Device<B>> peers;
    bool orphaned = false;
  };

  /// The task has no `Device`, whose gate would then own itself. The driver keeps memory for as
  /// long as it is mapped. A mapping that peers can reach stays, since that wait does not cover
  /// them.
  void leave_for_next_wait() const {
    std::vector<std::pair<std::byte*, std::size_t>> left;
    for (const auto& [offset, mapped] : mappings_) {
      if (!mapped.peers.empty()) return;
      left.emplace_back(data_ + offset, mapped.size);
    }
    queue_of(device_.captures())
        .leftovers()
        .add(device_.ordinal(), [context = device_.context(), left, data = data_, size = size_] {
          for (const auto& [address, bytes] : left) B::unmap(context, address, bytes);
          B::unreserve(context, data, size);
        });
  }

  void mark_orphan(std::size_t offset) {
    const std::lock_guard lock{mutex_};
    mappings_.find(offset)->second.orphaned = true;
  }

  void unmap_or_orphan(std::size_t offset) {
    try {
      unmap(offset, Wait::device);
    } catch (...) {
      mark_orphan(offset);
      throw;
    }
  }

  /// Takes over a mapping that has no owner and overlaps the bytes, if there is one.
  std::optional<std::size_t> adopt_orphan(std::size_t offset, std::size_t size) {
    const std::lock_guard lock{mutex_};
    const auto after = mappings_.lower_bound(offset + size);
    if (after == mappings_.begin()) return std::nullopt;
    auto& [start, mapped] = *std::prev(after);
    if (start + mapped.size <= offset || !std::exchange(mapped.orphaned, false))
      return std::nullopt;
    return start;
  }

  void check_vacant(std::size_t offset, std::size_t size) const {
    const auto after = mappings_.lower_bound(offset + size);
    if (after == mappings_.begin()) {
      if (after != mappings_.end()) check_equal(after->second.size, size);
      return;
    }
    const auto& [start, mapped] = *std::prev(after);
    if (start + mapped.size > offset) {
      fail(Cause::invalid_argument, "map: " + format_size(size) + " at offset " +
                                        std::to_string(offset) + " overlaps the mapping at " +
                                        std::to_string(start));
    }
    check_equal(mapped.size, size);
  }

  static void check_equal(std::size_t present, std::size_t size) {
    if (B::needs_equal_chunks && present != size) {
      fail(Cause::invalid_argument, std::string("map: on ") + B::name +
                                        " the mappings of a reservation must be equal, but " +
                                        format_size(size) + " is not " + format_size(present));
    }
  }

  void reserve_again() {
    std::byte* got = B::reserve(device_.context(), size_, data_);
    if (got != data_) {
      B::unreserve(device_.context(), got, size_);
      throw OutOfMemory(Resource::address_space,
                        "something else took the addresses at " + format_address(data_), size_, 0);
    }
    lost_ = false;
  }

  const Device<B> device_;
  const std::size_t size_;
  std::byte* const data_;
  Mutex mutex_;
  std::map<std::size_t, Mapped> mappings_;
  bool lost_ = false;
  bool was_mapped_ = false;  // Since it was last reserved.
};

}  // namespace vmm::detail
